"""`TopK` of a long axis, which sorts only a part of it."""

import numpy as np
import pytest
from harness import Const, Node, assert_same, check, i64, on_mlx, primitives


def top_k(x, k, **attributes):
    return Node("TopK", x, Const(i64([k])), outputs=2, **attributes)


@pytest.mark.parametrize("kind", ["f4", "f2", "i4", "i8"])
@pytest.mark.parametrize("largest", [0, 1])
def test_it_agrees_with_the_cpu_provider_among_many_ties(kind, largest):
    rng = np.random.default_rng(0)
    for shape, axis, k, spread in ([3, 5003], 1, 50, 900), ([2, 4096, 3], -2, 7, 2), ([2049], 0, 1, 99):
        node = top_k(rng.integers(-spread, spread, shape).astype(kind), k, axis=axis, largest=largest)
        check(node.model(), node.feed())


@pytest.mark.parametrize("largest", [0, 1])
def test_nan_comes_after_the_worst_number_and_zeros_tie(largest):
    x, worst = np.full(5000, np.nan, "f4"), -np.inf if largest else np.inf
    x[[4999, 700, 3000, 4000]] = worst, worst, -0.0, 0.0
    x[1] = -x[1]
    node = top_k(x, 6, largest=largest)
    assert_same(on_mlx(node.model()).run(None, node.feed())[1:], [i64([3000, 4000, 700, 4999, 0, 1])])


def test_the_extreme_integers_are_found_beside_the_padding():
    x = np.full(4099, np.iinfo("i4").min, "i4")
    x[-1] += 1
    node = top_k(x, 3)
    check(node.model(), node.feed())


def test_only_a_long_axis_is_taken_in_blocks():
    nodes = [top_k(np.zeros(length, "f4"), 5) for length in (2048, 2049)]
    sorts = [primitives(on_mlx(it.model(), device="cpu"), it.feed())[0]["ArgSort"] for it in nodes]
    assert sorts == [1, 3]
