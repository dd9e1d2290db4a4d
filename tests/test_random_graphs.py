"""Small random graphs agree with the CPU provider. They mix layouts, views, host values and sync points."""

import numpy as np
from harness import assert_same, f32, i64, make_model, on_cpu, on_mlx
from onnx import helper

CHANNELS = 4


class Graph:
    """Every value that `grow` returns is float32 [N, CHANNELS, H, W], so that any two can meet."""

    def __init__(self, seed):
        self.rng, self.nodes, self.weights = np.random.default_rng(seed), [], {}

    def constant(self, value):
        self.weights[f"c{len(self.weights)}"] = value
        return f"c{len(self.weights) - 1}"

    def weight(self, *shape):
        return self.constant(f32(self.rng.normal(0, 0.4, shape)))

    def op(self, op, *inputs, **attributes):
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def grow(self, a, b):
        op, axis = self.op, int(self.rng.integers(4))

        def channels(x, work):
            return op("Transpose", work(op("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])

        def length():
            return op("Gather", op("Shape", a), i64(axis))

        def nonzero_count():
            return op("Cast", op("Size", op("NonZero", op("Greater", "x", f32(0)))), to=1)

        steps = [
            lambda: op(str(self.rng.choice(["Relu", "Tanh", "Neg", "Sigmoid", "Identity"])), a),
            lambda: op(str(self.rng.choice(["Add", "Sub", "Max"])), a, b),
            lambda: op("Mul", op("Tanh", a), b),
            lambda: op("Add", a, self.weight(CHANNELS, 1, 1)),
            lambda: op("Conv", a, self.weight(CHANNELS, CHANNELS, 3, 3), pads=[1] * 4),
            lambda: op(
                "Conv",
                op("Concat", a, b, axis=1),
                self.weight(CHANNELS, 2 * CHANNELS, 1, 1),
                self.weight(CHANNELS),
            ),
            lambda: op("MaxPool", a, kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
            lambda: op("Softmax", a, axis=axis),
            lambda: op("Sub", a, op("ReduceMean", b, i64([axis]))),
            lambda: op("CumSum", op("Tanh", a), i64(axis)),
            lambda: op("Slice", a, i64([-1]), i64([-99]), i64([axis]), i64([-1])),
            lambda: op("Reshape", op("Flatten", a, axis=axis), op("Shape", b)),
            lambda: op("Div", a, op("Cast", length(), to=1)),
            lambda: op("Gather", a, op("Range", op("Neg", length()), i64(0), i64(1)), axis=axis),
            lambda: op("Expand", op("ReduceMax", a, i64([axis])), op("Shape", b)),
            lambda: op("Where", op("Less", "x", f32(0)), a, b),
            lambda: op("Add", a, op("Sin", nonzero_count())),
            lambda: channels(
                a,
                lambda x: op("Add", op("MatMul", x, self.weight(CHANNELS, CHANNELS)), self.weight(CHANNELS)),
            ),
            lambda: op(
                "MatMul",
                op("Softmax", op("MatMul", op("Tanh", a), op("Transpose", "x", perm=[0, 1, 3, 2]))),
                b,
            ),
        ]
        return steps[self.rng.integers(len(steps))]()


def test_random_graphs(seeds, record_property):
    record_property("generated models compared with the CPU provider", len(seeds))
    for seed in seeds:
        graph, values = Graph(seed), ["x"]
        for _ in range(10):
            values.append(graph.grow(*map(str, graph.rng.choice(values[-4:], 2))))
        shapes = [(n, CHANNELS, h, w) for n, h, w in graph.rng.integers(1, 5, (2, 3))]
        feeds = [{"x": f32(graph.rng.normal(size=shapes[which]))} for which in (0, 0, 0, 1, 0, 1, 0, 1, 1)]
        model = make_model(graph.nodes, feeds[0], {*values[-2:], values[5]}, graph.weights)
        ours, reference = on_mlx(model), on_cpu(model)
        for feed in feeds:
            try:
                assert_same(ours.run(None, feed), reference.run(None, feed), tolerance=1e-4)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error
