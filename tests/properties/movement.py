import numpy as np
from harness import Node, i64
from onnx import numpy_helper

from .draw import EVERY_TYPE, NUMBERS, generator


def anything(g, least_rank=1, least=0):
    return g.tensor(g.shape(g.int(least_rank, 4), least), g.pick(*EVERY_TYPE))


@generator()
def shapes(g):
    x = anything(g, 0)
    return g.pick(
        Node("Shape", x, start=g.pick(None, -9, -2, 1), end=g.pick(None, -1, 2, 9)),
        Node(g.pick("Size", "Identity"), x),
        Node("Flatten", x, axis=g.int(-x.ndim, x.ndim)),
    )


@generator()
def reshape(g):
    x = anything(g)
    cut = g.int(0, x.ndim - 1)
    copied = i64([*[0] * cut, -1, *[1] * g.flag()])
    return g.pick(Node("Reshape", x, copied), Node("Reshape", x, i64(x.shape[::-1]), allowzero=1))


@generator()
def squeeze(g):
    rank, old = g.int(1, 4), g.flag()
    axes, shape = g.axes(rank, 1), g.shape(rank)
    for axis in axes:
        shape[axis] = 1
    full = g.tensor(shape, g.pick(*EVERY_TYPE))
    op, x = g.pick(("Squeeze", full), ("Unsqueeze", full.squeeze(tuple(axes))))
    if op == "Squeeze" and g.flag():
        return Node(op, x)
    return Node(op, x, opset=11, axes=axes) if old else Node(op, x, g.parameter(axes))


@generator()
def transpose(g):
    x = anything(g)
    return Node("Transpose", x, perm=g.pick(None, g.model.permutation(x.ndim).tolist()))


@generator()
def concat(g):
    x = anything(g)
    axis = g.axis(x.ndim)

    def part():
        shape = list(x.shape)
        shape[axis] = g.dim()
        return g.tensor(shape, x.dtype)

    return Node("Concat", *(part() for _ in range(g.int(1, 4))), axis=axis)


@generator()
def split(g):
    shape, count, form = g.shape(g.int(1, 3)), g.int(1, 3), g.int(0, 3)
    axis, sizes = g.axis(len(shape)), g.ints(count, 0, 3)
    shape[axis] = [sum(sizes), sum(sizes), count * g.dim(), g.dim(5, 9)][form]
    x, common = g.tensor(shape, g.pick(*EVERY_TYPE)), {"axis": axis, "outputs": count}
    return [
        Node("Split", x, g.parameter(sizes), **common),
        Node("Split", x, opset=11, split=sizes, **common),
        Node("Split", x, opset=13, **common),
        Node("Split", x, num_outputs=count, **common),
    ][form]


@generator()
def slicing(g):
    x = anything(g)
    axes = g.axes(x.ndim, 1)

    def bounds():
        return i64([[g.free(-7, 7), g.free(-7, 7), 2**63 - 1, -(2**63)][g.free(0, 3)] for _ in axes])

    steps = g.parameter([g.pick(1, 1, 2, -1, -2, 9, -9) for _ in axes])
    old = Node(
        "Slice",
        x,
        opset=9,
        starts=g.ints(len(axes), -4, 2),
        ends=g.ints(len(axes), -2, 6),
        axes=[a % x.ndim for a in axes],
    )
    return g.pick(
        *[Node("Slice", x, bounds(), bounds(), g.parameter(axes), g.pick(steps, steps, None))] * 3, old
    )


@generator()
def repeats(g):
    shape, dtype = g.shape(g.int(0, 4)), g.pick(*EVERY_TYPE)
    x = g.tensor(g.broadcastable(shape), dtype)
    return g.pick(
        Node("Expand", x, i64(g.broadcastable(shape))),
        Node("Tile", g.tensor([2, *shape], dtype), i64(g.shape(len(shape) + 1, most=3))),
    )


@generator()
def pad(g):
    mode, rank = g.pick("constant", "edge", "reflect", "wrap"), g.int(1, 4)
    x = g.tensor(g.shape(rank, 0 if mode == "constant" else 5, 6), g.pick("f4", "f8", "i4", "i8", "u1"))
    axes = g.pick(None, g.axes(rank, 1))
    amounts = [g.free(-1 if x.size and min(x.shape) > 2 else 0, 2) for _ in range(2 * len(axes or x.shape))]
    new = Node(
        "Pad", x, i64(amounts), g.pick(None, g.weight([], x.dtype)), axes and g.parameter(axes), mode=mode
    )
    old = Node(
        "Pad",
        x.astype("f4"),
        opset=10,
        pads=g.ints(2 * rank, 0, 3),
        value=1.5,
        mode=mode.replace("wrap", "edge"),
    )
    return g.pick(new, new, old)


@generator()
def center_crop_pad(g):
    x = g.tensor(g.shape(g.int(1, 3), 1))
    axes = g.axes(x.ndim, 1)
    return Node("CenterCropPad", x, i64(g.shape(len(axes), 1, 8)), axes=axes)


@generator()
def blocks(g):
    side, (n, c, h, w) = g.int(1, 3), g.shape(4, 1, 3)
    return g.pick(
        Node("DepthToSpace", g.tensor([n, c * side * side, h, w]), blocksize=side, mode=g.pick("DCR", "CRD")),
        Node("SpaceToDepth", g.tensor([n, c, h * side, w * side]), blocksize=side),
    )


@generator()
def triangles(g):
    x = g.tensor(g.shape(g.int(2, 4)), g.pick("f4", "i8", "?"))
    eye = Node("EyeLike", g.tensor(g.shape(2)), k=g.int(-6, 6), dtype=g.pick(None, 7, 11))
    return g.pick(eye, Node("Trilu", x, g.pick(None, g.tensor([], "i8", -6, 6)), upper=g.flag()))


@generator()
def generated(g):
    dtype = g.pick("f4", "f8", "i2", "i4", "i8")
    start, limit, delta = (
        np.array(it, dtype) for it in (g.free(-9, 9), g.free(-9, 9) * g.pick(1, 300), g.pick(1, 2, -1, -3))
    )
    value = numpy_helper.from_array(g.tensor([1], g.pick(*EVERY_TYPE), rng=g.model))
    filled = Node("ConstantOfShape", i64(g.shape(g.int(0, 4), most=9)), value=g.pick(None, value))
    return g.pick(Node("Range", start, limit, delta), filled)


@generator()
def one_hot(g):
    indices = g.tensor(g.shape(g.int(1, 3), 1), "i8", -7, 7)
    return Node(
        "OneHot", indices, i64(g.dim(1)), g.weight([2], g.pick("f4", "i8")), axis=g.axis(indices.ndim + 1)
    )


@generator()
def reverse_sequence(g):
    x, time = g.tensor(g.shape(g.int(2, 4), 1), g.pick(*NUMBERS)), g.flag()
    return Node(
        "ReverseSequence",
        x,
        g.tensor([x.shape[1 - time]], "i8", 1, x.shape[time]),
        time_axis=time,
        batch_axis=1 - time,
    )
