import numpy as np
from harness import Node, f32, i64

from .draw import EVERY_TYPE, FLOATS, NUMBERS, generator


@generator()
def gather(g):
    data = g.tensor(g.shape(g.int(1, 4)), g.pick(*EVERY_TYPE))
    axis = g.axis(data.ndim)
    return Node(
        "Gather", data, g.indices(g.shape(g.int(0, 2)), data.shape[axis], g.pick("i4", "i8")), axis=axis
    )


@generator()
def gather_elements(g):
    data = g.tensor(g.shape(g.int(1, 4), 1), g.pick(*EVERY_TYPE))
    axis, shape = g.axis(data.ndim), [g.dim(0, dim) for dim in data.shape]
    shape[axis] = g.dim()
    return Node("GatherElements", data, g.indices(shape, data.shape[axis], g.pick("i4", "i8")), axis=axis)


@generator()
def gather_nd(g):
    data = g.tensor(g.shape(g.int(1, 4), 1), g.pick(*EVERY_TYPE))
    shared = g.int(0, data.ndim - 1)
    lead = [*data.shape[:shared], *g.shape(g.int(0, 2))]
    indices = np.stack(
        [g.indices(lead, length) for length in data.shape[shared : g.int(shared + 1, data.ndim)]], -1
    )
    return Node("GatherND", data, indices, batch_dims=shared)


def scattered(g):
    """A reduction, and a way to draw values that it keeps in range."""
    dtype = g.pick("f4", "f8", "i4", "i8", "i8", "i1")
    reduction = g.pick("none", "add", "max", "min", *(["mul"] if dtype != "i8" else []))
    return (
        reduction,
        lambda shape: (
            g.tensor(shape, dtype, -(2**59), 2**59) if dtype == "i8" else g.tensor(shape, dtype, -2, 2)
        ),
    )


@generator()
def scatter_elements(g):
    (reduction, values), dims = scattered(g), g.shape(g.int(1, 3), 1)
    axis, shape = g.axis(len(dims)), [g.dim(0, dim) for dim in dims]
    distinct = np.argsort(g.values.random(dims), axis)[tuple(map(slice, shape))] - dims[axis] * g.flag()
    indices = distinct if reduction == "none" else g.indices(shape, dims[axis])
    return Node("ScatterElements", values(dims), indices, values(shape), axis=axis, reduction=reduction)


@generator()
def scatter_nd(g):
    (reduction, values), dims = scattered(g), g.shape(g.int(1, 4), 1)
    depth = g.int(1, len(dims))
    cells = int(np.prod(dims[:depth]))
    flat = g.values.choice(cells, g.dim(0, cells), replace=reduction != "none")
    indices = np.stack(np.unravel_index(flat, dims[:depth]), -1) - i64(dims[:depth]) * g.flag()
    return Node("ScatterND", values(dims), indices, values([len(flat), *dims[depth:]]), reduction=reduction)


@generator()
def tensor_scatter(g):
    (batch, heads, capacity, width), circular = g.shape(4, 1), g.flag()
    count = g.free(1, capacity)
    starts = g.tensor([batch], "i8", 0, 20 if circular else capacity - count)
    cache, update = g.tensor([batch, heads, capacity, width]), g.tensor([batch, heads, count, width])
    return Node(
        "TensorScatter",
        cache,
        update,
        g.pick(None, starts),
        opset=24,
        mode="circular" if circular else "linear",
    )


@generator()
def reductions(g):
    op = g.pick(
        *(
            f"Reduce{it}"
            for it in ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
        )
    )
    dtype = g.pick(*(FLOATS if "Log" in op else NUMBERS))
    low, high = (
        (0.5, 1.5)
        if op == "ReduceLogSum" or (op == "ReduceProd" and dtype[0] == "f")
        else (-1, 1)
        if op == "ReduceProd"
        else (-9, 9)
    )
    x = g.tensor(g.shape(g.int(1, 4), int(dtype[0] == "i" or op == "ReduceMean")), dtype, low, high)
    # The CPU provider overlooks negative axes when its input is empty.
    axes, keep, fed = g.axes(x.ndim), g.flag(), g.flag()
    axes = axes if x.size and fed else [axis % x.ndim for axis in axes]
    if fed:
        return Node(op, x, i64(axes), keepdims=keep, noop_with_empty_axes=g.flag())
    return g.pick(Node(op, x, opset=11, axes=axes or None, keepdims=keep), Node(op, x, g.parameter(axes)))


@generator()
def ranking(g):
    x = g.tensor(g.shape(g.int(1, 4), 1), "i4", -2, 2).astype(g.pick(*NUMBERS))
    axis = g.axis(x.ndim)
    return g.pick(
        Node(g.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.flag(), select_last_index=g.flag()),
        Node("TopK", x, i64([g.free(0, x.shape[axis])]), axis=axis, largest=g.flag(), outputs=2),
        Node("TopK", x.astype("f4"), opset=9, k=1, axis=axis, outputs=2),
    )


@generator()
def cumulative(g):
    x = g.tensor(g.shape(g.int(1, 4)), g.pick(*NUMBERS), -2, 2)
    op, opset = g.pick(("CumSum", 22), ("CumProd", 26))
    return Node(op, x, g.parameter(g.axis(x.ndim)), opset=opset, exclusive=g.flag(), reverse=g.flag())


@generator()
def filters(g):
    x = g.tensor(g.shape(g.int(1, 3)), "i4", -1, 1).astype(g.pick("f4", "i8"))
    axis = g.pick(None, g.axis(x.ndim))
    return g.pick(
        Node("NonZero", x.astype(g.pick(x.dtype, "?"))),
        # Too many for the host to look through.
        Node("NonZero", g.tensor([g.free(130, 140), 2, 64], "i4", -1, 1).astype(x.dtype)),
        Node("Compress", x, g.tensor([g.dim()], "?"), axis=axis),
        Node(
            "Unique", x if x.size else np.ones([2] * x.ndim, x.dtype), axis=axis, sorted=g.flag(), outputs=4
        ),
    )


@generator()
def non_max_suppression(g):
    batch, classes, count = g.dim(1, 2), g.dim(1, 3), g.dim(0, g.pick(20, 150))
    boxes, scores = (
        g.tensor([batch, count, 4], low=0, high=4),
        g.tensor([batch, classes, count], low=0, high=1),
    )
    settings = i64([g.free(0, 9)]), f32([g.pick(0.0, 0.2, 0.6)]), g.pick(None, f32([0.4]))
    return Node("NonMaxSuppression", boxes, scores, *settings, center_point_box=g.flag())
