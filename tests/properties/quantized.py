"""Scales are powers of two or steps of 1/255, so many results are ties. Integers are compared exactly."""

import numpy as np
from harness import Node

from .draw import generator
from .spatial import window


def scales(g, shape, low=-6, high=-2):
    powers = 2.0 ** g.tensor(shape, "i4", low, high)
    return np.asarray(powers * g.pick(1, 256 / 255 * g.tensor(shape, "i4", 1, 3)), "f4")


def coded(g, shape, dtype, parameters=()):
    return g.whole_range(shape, dtype), scales(g, parameters), g.whole_range(parameters, dtype)


def coding(g, dtype):
    return scales(g, []), g.whole_range([], dtype)


def small(g, shape, dtype):
    """Some x86 kernels saturate sums of two products, which seven-bit weights avoid."""
    return g.tensor(shape, dtype, -63, 63)


@generator()
def quantize(g):
    shape, dtype, form = (
        g.shape(g.int(1, 4), 1, 7),
        g.pick("i1", "u1", "i2", "u2"),
        g.pick("tensor", "axis", "block"),
    )
    axis, block = g.axis(len(shape)), g.int(2, 4) * (form == "block")
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // max(block, 1))
    integers, scale, zero = coded(
        g, shape, dtype, {"tensor": [], "axis": [shape[axis]], "block": blocked}[form]
    )
    common = {"axis": axis, "block_size": block}
    x = (g.tensor(shape, "i4", -900, 900) / 128).astype("f4")
    return g.pick(
        Node("QuantizeLinear", x, scale, zero, **common),
        Node("DequantizeLinear", integers, scale, g.pick(None, zero), **common),
    )


@generator()
def dynamic_quantize(g):
    x = g.tensor([*g.shape(g.int(0, 2), 1), 5], "i4", -100, 155).astype("f4") * g.pick(1, 1, 0)
    x[..., :2] = np.array([-100, 155]) * x.any()
    return Node("DynamicQuantizeLinear", x / 8, outputs=3)


@generator()
def integer_matmul(g):
    m, k, n = g.dim(1), g.dim(1, g.pick(9, 700)), g.dim(2)
    (a, a_scale, a_zero), dtype, columns = (
        coded(g, [*g.shape(g.int(0, 1), 1), m, k], "u1"),
        g.pick("u1", "i1"),
        g.pick([], [n]),
    )
    b, b_scale, b_zero, bias = (
        small(g, [k, n], dtype),
        scales(g, columns),
        small(g, columns, dtype),
        g.pick(None, g.tensor([n])),
    )
    output = scales(g, [], 0, 2), g.whole_range([], "u1")
    spanning = np.concatenate([a, np.zeros_like(a), np.full_like(a, 255)], -2).astype("f4") - 100
    return g.pick(
        Node("MatMulInteger", a, b, g.pick(None, a_zero), g.pick(None, b_zero)),
        Node("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, *output),
        Node("ms.MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, bias),
        Node("ms.DynamicQuantizeMatMul", spanning, b, b_scale, b_zero, bias),
        Node(
            "ms.QGemm",
            a.reshape(-1, k),
            a_scale,
            a_zero,
            b.T.copy(),
            b_scale,
            b_zero,
            g.tensor([n], "i4"),
            *g.pick(output, ()),
            transB=1,
        ),
    )


@generator()
def integer_conv(g):
    rank, groups, inputs, filters = g.int(1, 2), g.int(1, 2), g.pick(2, 70), 4
    attributes = window(g, rank) | {"group": groups}
    x, x_scale, x_zero = coded(g, [g.dim(1, 2), groups * inputs, *g.shape(rank, 5, 7)], "u1")
    weights, zero = small(g, [filters, inputs, *attributes["kernel_shape"]], "u1"), small(g, [], "u1")
    rest = (
        scales(g, g.pick([], [filters])),
        zero,
        scales(g, [], 0, 2),
        g.whole_range([], "u1"),
        g.pick(None, g.tensor([filters], "i4", -999, 999)),
    )
    return g.pick(
        Node("ConvInteger", x, weights, x_zero, zero, **attributes),
        Node("QLinearConv", x, x_scale, x_zero, weights, *rest, **attributes),
    )


@generator()
def qlinear_elementwise(g):
    dtype, shape = g.pick("u1", "i1"), [g.dim(1), g.dim(1), 2, 4]
    a, b = coded(g, shape, dtype), coded(g, shape, dtype)
    both = [coded(g, g.pick(shape, g.broadcastable(shape)), dtype) for _ in range(2)]
    output = coding(g, dtype)
    return g.pick(
        Node(g.pick("ms.QLinearAdd", "ms.QLinearMul"), *both[0], *both[1], *output),
        Node("ms.QLinearSigmoid", *a, *output),
        Node("ms.QLinearLeakyRelu", *a, *output, alpha=0.25),
        Node("ms.QLinearGlobalAveragePool", *a, *output),
        Node("ms.QLinearConcat", *output, *a, *b, axis=g.axis(4)),
        Node("ms.QLinearWhere", g.tensor(g.broadcastable(shape), "?"), *a, *b, *output),
    )


@generator(1)
def qlinear_softmax(g):
    """No scale makes an exponential exact, so a value beside a tie can land one step away."""
    dtype = g.pick("u1", "i1")
    output = np.asarray(1 / g.pick(256, 200.5), "f4"), np.asarray(np.iinfo(dtype).min, dtype)
    # The CPU provider overflows on an axis of one element.
    x = coded(g, g.shape(3, 2), dtype)
    return Node("ms.QLinearSoftmax", *x, *output, axis=g.axis(3)).with_attribute("opset", g.pick(11, 13))


@generator()
def qlinear_average_pool(g):
    dtype, rank, last = g.pick("u1", "i1"), g.int(1, 3), g.flag()
    x = coded(g, [g.dim(1, 2), *g.shape(rank + 1, 5, 8)], dtype)
    output = coding(g, dtype)
    counting = g.pick({}, {"count_include_pad": 1}, {"ceil_mode": 1})
    return Node(
        "ms.QLinearAveragePool", *x, *output, channels_last=last, **counting, **window(g, rank, dilated=False)
    )
