"""Shortcuts in chains of views, and constants that compiled graphs compute once, change no result."""

import math

import numpy as np
import ort_mlx
from harness import assert_same, check, f32, i64, make_model, normal, on_mlx, parse, primitives
from test_random_graphs import Graph

SIZE = 48


class Views(Graph):
    """Values of known shapes, which reshapes, transposes and slices connect."""

    def __init__(self, seed):
        super().__init__(seed)
        self.shapes = {"x": self.factors(SIZE)}

    def factors(self, size):
        dims = []
        for _ in range(self.rng.integers(4)):
            dims.append(int(self.rng.choice([it for it in range(1, size + 1) if size % it == 0])))
            size //= dims[-1]
        return [size, *dims]

    def grow(self, a):
        op, rng, shape = self.op, self.rng, self.shapes[a]
        size, axis, order = math.prod(shape), int(rng.integers(len(shape))), rng.permutation(len(shape))
        target, split, width = self.factors(size), self.factors(shape[-1])[:2], int(rng.choice([1, 4, 6, 12]))
        split = [*shape[:-1], shape[-1] // split[0], split[0]] if len(shape) < 5 else shape
        count = self.factors(shape[axis])[0]
        start = int(rng.integers(shape[axis] - count + 1))
        start -= start % count * int(rng.integers(2))
        cut = [*shape[:axis], count, *shape[axis + 1 :]]
        peer = str(rng.choice([name for name, it in self.shapes.items() if math.prod(it) == size]))
        broadcast = [dim if rng.integers(2) else 1 for dim in shape[rng.integers(len(shape) + 1) :]]
        steps = [
            lambda: (op("Reshape", a, i64(target)), target),
            lambda: (op("Reshape", a, i64(split)), split),
            lambda: (op("Transpose", a, perm=order), [shape[it] for it in order]),
            lambda: (op("Slice", a, i64([start]), i64([start + count]), i64([axis])), cut),
            lambda: (op("Tanh", a), shape),
            lambda: (op("Add", self.weight(*broadcast), a), shape),
            lambda: (op("Sub", op("Reshape", peer, i64(shape)), a), shape),
            lambda: (
                op("Where", op("Less", self.weight(*broadcast), f32(0)), a, self.weight(shape[-1])),
                shape,
            ),
            lambda: (op("LayerNormalization", a, self.weight(shape[-1]), epsilon=0.5), shape),
            lambda: (op("MatMul", a, self.weight(shape[-1], width)), [*shape[:-1], width]),
        ]
        name, self.shapes[name] = steps[rng.choice(len(steps), p=[0.16] * 4 + [0.06] * 6)]()
        return name


def test_random_chains_of_views(seeds, record_property):
    for seed in range(4 * len(seeds)):
        graph, values = Views(seed), ["x"]
        for _ in range(14):
            values.append(graph.grow(str(graph.rng.choice(values[-2:]))))
        feed = {"x": normal(*graph.shapes["x"])}
        try:
            # An output may be one difference of equal values. All that it is made from are of about 1.
            check(make_model(graph.nodes, feed, values[2::3], graph.weights), feed, scales=[1] * 5)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    record_property("generated models compared with the CPU provider", 4 * len(seeds))


def test_reshapes_between_row_wise_ops_cancel():
    graph = """g (float[A,B,8] x) => (y) {
        p = MatMul(x, a) q = Add(p, bias) g = Tanh(q) r = MatMul(g, b) s = Add(r, bias) y = Add(s, x) }"""
    session = on_mlx(parse(graph, a=normal(8, 8), b=normal(8, 8), bias=normal(8)))
    want = {"Reshape": 2, "AddMM": 2, "Tanh": 1, "Add": 1, "Contiguous": 1}
    assert primitives(session, {"x": normal(2, 3, 8)}, fused=False) == [want]


MASKED = """g (float[N,N] x) => (y)  {
    dims = Shape(x) ones = ConstantOfShape <value = float[1] {1}> (dims)
    mask = Trilu(ones) y = Mul(x, mask) }"""


def test_a_mask_made_from_shapes_is_computed_once_and_counted():
    """On the CPU device, since a GPU fuses so simple a mask into the product."""
    session, x = on_mlx(parse(MASKED), device="cpu"), normal(100, 100)
    assert primitives(session, {"x": x}, fused=False) == [{"Multiply": 1, "Contiguous": 1}]
    assert_same(session.run(None, {"x": x}), [np.triu(x)])
    assert ort_mlx.memory()[-1]["cache"] == x.nbytes
    ort_mlx.release_memory()
    assert ort_mlx.memory()[-1]["cache"] == 0


def test_masks_for_many_shapes_stay_within_a_bound():
    session = on_mlx(parse(MASKED), device="cpu")
    for side in range(470, 520):
        x = normal(side, side)
        for _ in range(3):
            assert_same(session.run(None, {"x": x}), [np.triu(x)])
    assert 2**23 < ort_mlx.memory()[-1]["cache"] <= 2**24


def test_a_graph_compiled_on_equal_inputs_tells_them_apart():
    """The first turn gets one array as both carried values, and that array is a constant of the body too."""
    graph = """g (int64 turns) => (a, b) { a, b = Loop(turns, , w, w) <body =
        body (int64 i, bool go, float[2000] p, float[2000] q) => (bool more, float[2000] r, float[2000] s) {
            more = Identity(go) r = Add(p, w) s = Sub(q, r) }> }"""
    check(parse(graph, w=normal(2000)), {"turns": i64(4)}, compile="always")


def test_windows_slide_over_a_stepped_vector():
    graph = """g (float[1,1,N] x) => (y) {
        s = Slice(x, start, end, axis, step) y = AveragePool <kernel_shape = [10]> (s) }"""
    model = parse(graph, start=i64([0]), end=i64([99]), axis=i64([2]), step=i64([2]))
    check(model, {"x": normal(1, 1, 30)})
