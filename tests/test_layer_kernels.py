"""The kernels of whole layers against the CPU provider, on the same three paths as `test_kernels.py`."""

import numpy as np
import pytest
from harness import RUNTIME, Const, Node, assert_same, f32, normal, on_cpu, on_mlx, primitives
from ort_mlx import get_device

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
needs_linear_attention = pytest.mark.skipif(RUNTIME < (1, 26), reason="the op is newer")


def agrees(run, node, launches=1, tolerance=None):
    model = node.model()
    assert_same(run(model, node.feed(), launches), on_cpu(model).run(None, node.feed()), tolerance)


def recurrent(op, steps, batch, hidden, direction="bidirectional", everything=True, **attributes):
    ways, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    inputs = [normal(steps, batch, 5), *(Const(normal(ways, width, n, std=n**-0.5)) for n in (5, hidden))]
    if everything:
        lengths = (steps - np.arange(batch, dtype="i4") * 2).clip(0)
        inputs += [normal(ways, 2 * width), lengths, normal(ways, batch, hidden)]
        inputs += [normal(ways, batch, hidden), normal(ways, 3 * hidden)] * (op == "LSTM")
    return Node(
        op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=hidden, direction=direction, **attributes
    )


CELLS = [
    ("RNN", {}),
    ("GRU", {}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
    ("LSTM", {}),
    ("LSTM", {"input_forget": 1, "clip": 0.7}),
]


@pytest.mark.parametrize(("op", "attributes"), CELLS, ids=str)
def test_recurrent_layers(run, op, attributes):
    agrees(run, recurrent(op, 7, 6, 3, **attributes))
    agrees(run, recurrent(op, 4, 2, 70, "reverse", **attributes))
    agrees(run, recurrent(op, 9, 1, 32, "forward", everything=False, **attributes))


ACTIVATIONS = [
    (["Relu", "Softsign", "Softplus"], [], []),
    (["HardSigmoid", "LeakyRelu", "Elu"], [0.3, 0.2, 0.9], [0.4]),
    (["ScaledTanh", "ThresholdedRelu", "Affine"], [0.8, 0.25, 0.5], [0.6, 0.1]),
]


@pytest.mark.parametrize(("names", "alphas", "betas"), ACTIVATIONS, ids=str)
def test_every_activation_of_a_recurrent_layer(run, names, alphas, betas):
    numbers = {"activation_alpha": alphas or None, "activation_beta": betas or None}
    agrees(run, recurrent("LSTM", 3, 2, 4, "forward", everything=False, activations=names, **numbers))


def test_directions_with_their_own_activations(run):
    agrees(run, recurrent("RNN", 5, 2, 4, activations=["Tanh", "Relu"]), launches=2)


def test_a_recurrent_layer_passes_nan_on(run):
    node = recurrent("LSTM", 4, 2, 32, "forward", everything=False, clip=5.0)
    node.inputs[0][2, 1, 0] = np.nan
    y = run(node.model(), node.feed(), 1)[0][:, 0]
    assert np.isnan(y[2:, 1]).all() and np.isfinite(y[:2]).all() and np.isfinite(y[:, 0]).all()


@pytest.mark.skipif(get_device() == "cpu", reason="the host would take minutes")
def test_a_very_long_sequence_takes_several_launches(run):
    # Coupled gates and weak peepholes keep the cell state's rounding errors from growing with the steps.
    node = recurrent("LSTM", 4100, 3, 512, "forward", input_forget=1)
    node.inputs[7][:] /= 4
    agrees(run, node, launches=2)


def linear_attention(tokens, heads, depth, width, rule="gated_delta", dtype="f4", by_key=False, rates=None):
    query_heads, key_heads, states = heads
    sizes = query_heads * depth, key_heads * depth, states * width
    inputs = [normal(2, tokens, size, std=depth**-0.5) for size in sizes]
    inputs += [
        normal(2, states, depth, width),
        -abs(normal(2, tokens, states * (depth if by_key else 1))) / 9,
    ]
    inputs += [abs(normal(2, tokens, rates or states)).clip(0, 1)]
    attributes = {"q_num_heads": query_heads, "kv_num_heads": states, "update_rule": rule}
    return Node("ms.LinearAttention", *(it.astype(dtype) for it in inputs), outputs=2, **attributes)


@needs_linear_attention
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention(run, rule):
    agrees(run, linear_attention(37, (2, 2, 2), 40, 19, rule))
    agrees(run, linear_attention(17, (6, 1, 2), 5, 3, rule, by_key=True, rates=1))
    agrees(run, linear_attention(1, (2, 2, 4), 128, 16, rule, "f2"))


@pytest.mark.parametrize(
    "layer",
    [
        *(pytest.param(lambda n, op=op: recurrent(op, n, 2, 8), id=op) for op in GATES),
        pytest.param(
            lambda n: linear_attention(n, (2, 2, 2), 8, 8), id="LinearAttention", marks=needs_linear_attention
        ),
    ],
)
def test_launches_do_not_grow_with_the_sequence(host_runner, layer):
    if not host_runner and get_device() == "cpu":
        pytest.skip("the CPU device runs the composed form")
    counts = []
    for node in layer(5), layer(200):
        evaluations = primitives(on_mlx(node.model(), compile="never"), node.feed())
        counts.append(sum(sum(it.values()) for it in evaluations))
    assert counts[0] == counts[1] < 100


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing(run, mode):
    for scales, antialias in ([1, 1, 2.5, 3], 0), ([1, 1, 0.2, 0.4], 1):
        node = Node("Resize", normal(2, 3, 21, 13), None, Const(f32(scales)), mode=mode, antialias=antialias)
        agrees(run, node, launches=2)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("border", ["zeros", "border", "reflection"])
def test_sampling_a_grid(run, mode, border):
    for corners, image in (0, [6, 10]), (1, [7, 5]), (0, [3, 4, 5]):
        if mode != "cubic" or len(image) == 2:
            grid = normal(2, 40, *[2] * (len(image) - 1), len(image), std=2)
            # Halfway between pixels, where `nearest` takes the even one.
            grid[0, :11, ..., 0] = np.linspace(-1, 1, 11).reshape(-1, *[1] * (len(image) - 1))
            attributes = {"mode": mode, "padding_mode": border, "align_corners": corners}
            agrees(run, Node("GridSample", normal(2, 3, *image), grid, **attributes))


def test_sampling_outside_sees_nothing_of_the_border(run):
    x, grid = np.full([1, 2, 3, 3], np.inf, "f4"), f32([[[[-3, 0], [0, 4], [0.2, 0.3], [9e9, -9e9]]]])
    node = Node("GridSample", x, grid)
    np.testing.assert_array_equal(run(node.model(), node.feed(), 1)[0][0, :, 0], [[0, 0, np.inf, 0]] * 2)


@needs_linear_attention
@pytest.mark.parametrize("kind", ["f4", "f2"])
def test_a_causal_convolution_with_its_state(run, kind):
    for tokens, taps, has_more in (1, 4, True), (2, 4, True), (19, 4, True), (5, 2, False):
        shapes = [(2, 9, tokens), (9, 1, taps), *[(9,), (2, 9, taps - 1)] * has_more]
        inputs, activation = (normal(*it, dtype=kind) for it in shapes), "silu" if has_more else "none"
        agrees(run, Node("ms.CausalConvWithState", *inputs, outputs=2, activation=activation))


@pytest.mark.parametrize("kind", ["f4", "f2"])
def test_the_statistics_of_a_group_norm(run, kind):
    for shape, groups in ([2, 12, 9, 7], 3), ([1, 2, 5], 2), ([1, 300, 17, 1], 2):
        x = normal(*shape, mean=30, dtype=kind)
        gain, shift = (normal(shape[1], dtype=kind) for _ in range(2))
        # With such a mean the CPU provider is the inexact one.
        rows = x.astype("f8").reshape(shape[0], groups, -1)
        rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
        want = (rows.reshape(shape).swapaxes(1, -1) * gain + shift).swapaxes(1, -1).astype(kind)
        node = Node("GroupNormalization", x, gain, shift, num_groups=groups)
        assert_same(run(node.model(), node.feed(), 2), [want])


def test_dynamic_quantization(run):
    for x in normal(3, 700), -abs(normal(5)), normal(300_000, mean=9), np.zeros(9, "f4"), f32(2.5):
        agrees(run, Node("DynamicQuantizeLinear", x, outputs=3), launches=2)


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("u1", "u1"), ("i1", "i1")])
def test_a_product_of_bytes_is_exact(run, left, right):
    rng = np.random.default_rng(0)

    def draw(kind, *shape):
        return np.asarray(rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind, endpoint=True))

    # Sums far beyond what a float holds exactly.
    extremes = [np.full(shape, np.iinfo(it).max, it) for shape, it in [((2, 9001), left), ((9001, 8), right)]]
    for a, b, a_zero, b_zero in [
        (draw(left, 2, 5, 83), draw(right, 83, 41), draw(left), draw(right, 41)),
        (draw(left, 64), draw(right, 64, 32), draw(left), draw(right)),
        (*extremes, *(np.array(np.iinfo(it).min, it) for it in (left, right))),
    ]:
        node, want = (
            Node("MatMulInteger", a, b, a_zero, b_zero),
            (a.astype("i4") - a_zero) @ (b.astype("i4") - b_zero),
        )
        assert_same(run(node.model(), node.feed(), 1), [want])
