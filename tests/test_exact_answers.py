"""Answers that depend on an order or on a tie are the CPU provider's, on every back end."""

import numpy as np
import pytest
from harness import RUNTIME, Const, Node, check, f32, normal

RNG = np.random.default_rng(0)


def check_node(node):
    check(node.model(), node.feed())


@pytest.mark.parametrize("dtype", ["f4", "f2", "i8", "u1", "?"])
@pytest.mark.parametrize("stored", [np.asarray, Const])
def test_the_last_update_of_a_repeated_index_wins(dtype, stored):
    """There are enough updates to spread over many threads of a GPU."""

    def values(*shape):
        return RNG.integers(0, 2 if dtype == "?" else 200, shape).astype(dtype)

    check_node(Node("ScatterElements", values(5, 3), stored(RNG.integers(-5, 5, (4000, 3))), values(4000, 3)))
    check_node(
        Node("ScatterND", values(5, 2, 3), stored(RNG.integers(-2, 2, (40, 100, 2))), values(40, 100, 3))
    )


def test_unpooling_takes_the_last_value_of_a_repeated_index():
    check_node(
        Node("MaxUnpool", normal(1, 2, 40, 40), RNG.integers(0, 9, (1, 2, 40, 40)), kernel_shape=[2, 2])
    )


def with_nans(*shape):
    x = RNG.integers(-3, 4, shape).astype("f4")
    return np.where(RNG.random(shape) < 0.3, f32(np.nan), x)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(("shape", "axis"), [((60, 4), 1), ((4, 60), 0), ((9, 5, 9), 1), ((30, 3000), 1)])
def test_a_nan_wins_only_in_first_place(op, last, shape, axis):
    check_node(Node(op, with_nans(*shape), axis=axis, select_last_index=last))


@pytest.mark.skipif(RUNTIME < (1, 32), reason="older CPU providers have another rule for a lone vector")
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_a_nan_in_a_vector(op):
    check_node(Node(op, f32([1, np.nan, 3, -2, np.nan])))


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("op", ["ms.QLinearAdd", "ms.QLinearMul"])
@pytest.mark.parametrize("steps", [(2, 1, 2), (1, 1, 2), (3, 5, 6), (255, 1, 2)])
@pytest.mark.parametrize("zeros", [(128, 0, 0), (7, 250, 131)])
def test_every_pair_of_quantized_values(dtype, op, steps, zeros):
    offset = np.iinfo(dtype).min
    every = (np.arange(256) + offset).astype(dtype)
    a, b, y = ([Const(f32(s / 255)), Const(np.array(z + offset, dtype))] for s, z in zip(steps, zeros))
    rows, columns = np.meshgrid(every, every)
    for left, right in [(rows, columns), (rows, every[:, None]), (every[:, None], rows), (every, every[-1:])]:
        check_node(Node(op, left, *a, right, *b, *y))


@pytest.mark.parametrize("kernel", [(17, 17), (300,), (7, 7, 7)])
def test_an_integer_convolution_whose_one_channel_sums_beyond_float32(kernel):
    x, w = (RNG.integers(250, 256, (1, 2, *(size + more for size in kernel))).astype("u1") for more in (2, 0))
    assert np.prod(kernel) * 250 * 250 > 2**24
    check_node(Node("ConvInteger", x, Const(w), pads=[1] * 2 * len(kernel)))
