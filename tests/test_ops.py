"""What random draws miss: edge values, declines, bad input and types without a CPU kernel."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    Const,
    Node,
    assert_same,
    check,
    check_error,
    check_values,
    f32,
    i64,
    normal,
    on_cpu,
    on_mlx,
    parse,
    placement,
    with_fallback,
)
from onnx import TensorProto

INF, NAN, LOWEST_I32 = np.inf, np.nan, -(2**31)
EDGES = f32([-INF, -1e30, -100, -1, -0.0, 0, 1e-8, 0.5, 1.5, 2.5, 80, 1e30, INF, NAN])


def i32(values):
    return np.array(values, np.int32)


RUNS = [
    *(
        Node(op, EDGES)
        for op in [
            "Abs",
            "Neg",
            "Sign",
            "Round",
            "Floor",
            "Ceil",
            "Relu",
            "Erf",
            "Tanh",
            "Sigmoid",
            "Softplus",
            "IsNaN",
            "IsInf",
        ]
    ),
    Node("Max", EDGES, EDGES[::-1].copy()),
    Node("Min", EDGES, Const(f32(NAN))),
    Node("Cast", EDGES, to=TensorProto.BOOL),
    Node("Cast", f32([65519, 65520, 1e-8, -2049]), to=TensorProto.FLOAT16),
    Node("Cast", i64([2**53 + 1, -(2**63), 300]), to=TensorProto.UINT8),
    Node("BitCast", f32([1, -2]), opset=26, to=TensorProto.INT32),
    Node("Div", i32([-7, 7, -7, 7]), i32([2, -2, -1, 1])),
    Node("Div", np.uint64([2**64 - 1, 9]), np.uint64([2, 2**63])),
    Node("Mod", i64([-7, 7, -(2**62) - 1]), Const(i64([3, -3, 2**61]))),
    Node("Pow", i64([1, -1, -1, 2, 3]), i64([-3, -3, -2, -1, 30])),
    Node("Pow", f32([-2, -2, 0, 4]), f32([3, 0.5, 0, -0.5])),
    Node("Equal", i64([2**53, 2**32]), i64([2**53 + 1, 0])),
    Node("Softmax", f32([[0, -INF, 1], [1e30, 1e30, -1e30]])),
    Node("Softmax", normal(2, 5000, dtype="f2")),
    Node("LogSoftmax", f32([[10000, 10001, 10002]])),
    Node("ReduceSum", np.ones(5000, "f2")),
    Node("ReduceMean", np.full(4096, 100, "f2")),
    Node("ReduceMax", np.array([[True, False], [False, False]]), Const(i64([1]))),
    Node("ReduceLogSumExp", f32([[1000, 1001], [-1000, -1001]]), Const(i64([1]))),
    Node("CumSum", np.ones(3000, "f2"), i64(0)),
    Node("MatMul", i64([[2**40 + 1, 3]]), i64([[2**20 + 1], [5]])),
    Node("MatMulInteger", np.full((2, 3000), 255, "u1"), Const(np.full((3000, 2), 253, "u1"))),
    Node(
        "Resize",
        f32([1, 2, 3]),
        None,
        None,
        Const(i64([11])),
        coordinate_transformation_mode="half_pixel_symmetric",
        nearest_mode="floor",
    ),
    Node(
        "ms.QLinearSoftmax", np.uint8([0, 9, 3]), f32(1), None, f32(1 / 10.9), np.array(2, "u1")
    ).with_attribute("opset", 13),
    Node("Reshape", normal(0, 3, 4), Const(i64([-1, 0, 2]))),
    Node("Concat", normal(0, 7), normal(2, 3), axis=0),
    Node("Gather", normal(0, 3), i64([]), axis=0),
    Node("NonZero", f32(3)),
    Node("Conv", normal(1, 64, 9, 9), Const(normal(32, 64, 3, 3)), pads=[1, 1, 1, 1]),
    Node("Conv", normal(1, 16, 9, 9), Const(normal(16, 1, 3, 3)), group=16),
    Node("Swish", normal(5), opset=24, alpha=0.5),
    Node("Attention", *(normal(1, 2, 20, 160) for _ in range(3)), opset=23, is_causal=1),
    Node("Attention", *(normal(1, 2, 20, 40) for _ in range(3)), np.tri(20, k=-3, dtype=bool), opset=23),
]


@pytest.mark.parametrize("node", RUNS, ids=repr)
def test_matches_the_cpu_provider(node):
    check(node.model(), node.feed())


def group_norm_with_swish(x, groups):
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups).astype("f8")
    y = (
        (grouped - grouped.mean((1, 3), keepdims=True)) / np.sqrt(grouped.var((1, 3), keepdims=True) + 1e-5)
    ).reshape(x.shape) * 2 + 1
    return f32(y / (1 + np.exp(-y)))


IMAGE = normal(2, 3, 3, 4)
# The CPU provider lacks these, dies on them, or departs from the standard.
VALUES = [
    (Node("Div", i32([LOWEST_I32, 4]), i32([-1, -1])), i32([LOWEST_I32, -4])),
    (Node("Mod", i32([LOWEST_I32]), i32([-1])), i32([0])),
    (Node("BitShift", np.uint32([1, 1]), np.uint32([31, 32]), direction="LEFT"), np.uint32([2**31, 0])),
    (Node("MatMul", normal(2, 3, 0), normal(2, 0, 1)), np.zeros((2, 3, 1), "f4")),
    (Node("Range", i64(2**60), i64(2**60 + 3000), i64(2)), 2**60 + np.arange(0, 3000, 2)),
    (Node("ReduceMin", normal(2, 0), i64([-1])), f32([[INF], [INF]])),
    (Node("Einsum", normal(2, 0), normal(0, 3), equation="ij,jk"), np.zeros((2, 3), "f4")),
    (Node("Pad", f32([1, 2, 3]), i64([5, 0]), mode="reflect"), f32([2, 1, 2, 3, 2, 1, 2, 3])),
    (
        Node("DFT", f32([[[4, 0], [2, 0], [9, 9]]]), i64(2), inverse=1, onesided=1),
        f32([[[3], [1]]]),
    ),
    (Node("TopK", np.uint64([1, 2**63, 5]), i64([2]), outputs=2), np.uint64([2**63, 5]), i64([1, 2])),
    (
        Node("ScatterND", np.uint64([1, 2**63]), i64([[0], [0]]), np.uint64([2**63 + 1, 7]), reduction="max"),
        np.uint64([2**63 + 1, 2**63]),
    ),
    (
        Node(
            "RNN",
            f32([[[1], [2]]]),
            f32([[[1]]]),
            f32([[[1]]]),
            hidden_size=1,
            layout=1,
            activations=["Relu"],
        ),
        f32([[[[1]], [[3]]]]),
    ),
    (
        Node("ms.GroupNorm", IMAGE, f32([2] * 4), f32([1] * 4), groups=2, activation=1),
        group_norm_with_swish(IMAGE, 2),
    ),
    (
        Node(
            "ms.GroupNorm",
            IMAGE.transpose(0, 3, 1, 2).copy(),
            f32([2] * 4),
            f32([1] * 4),
            groups=2,
            activation=1,
            channels_last=0,
        ),
        group_norm_with_swish(IMAGE, 2).transpose(0, 3, 1, 2),
    ),
]


@pytest.mark.parametrize("row", VALUES, ids=lambda row: repr(row[0]))
def test_gives_the_known_values(row):
    check_values(*row)


DECLINES = [
    (Node("Sin", normal(2, dtype="f8")), "input 0 is float64, supported: float32, float16, bfloat16"),
    (Node("Cast", normal(2), to=TensorProto.STRING), "output 0 is a string tensor"),
    (Node("Relu", normal(*[1] * 11)), "input 0 has rank 11, supported: at most 10"),
    (
        Node("ms.Inverse", normal(2, 2)),
        "the op is not supported",
    ),
    (Node("Conv", normal(*[2] * 6), normal(*[2] * 6)), "the weights have rank 6, supported: 3 to 5"),
    (Node("Resize", np.uint8([[[[1, 2]]]]), None, f32([1, 1, 2, 2]), mode="linear"), "input 0 is uint8"),
    (
        Node("ScatterND", i64([1]), i64([[0]]), i64([2]), reduction="mul"),
        "reduction mul is not supported for int64",
    ),
    (Node("ArgMax", normal(3), select_last_index=2), "select_last_index is 2, must be 0 or 1"),
    (
        Node(
            "BatchNormalization", normal(1, 2, 3), *(normal(2, 3) ** 2 for _ in range(4)), opset=7, spatial=0
        ),
        "spatial is 0, supported: 1",
    ),
]


@pytest.mark.parametrize(("node", "reason"), DECLINES, ids=lambda it: repr(it)[:60])
def test_declines_with_a_reason(node, reason, capfd):
    session, op = with_fallback(node.model(), log_level=1), node.op.removeprefix("ms.")
    assert placement(session) == ([], [op])
    assert f'declined {op} "node": {reason}' in capfd.readouterr().err
    assert_same(session.run(None, node.feed()), on_cpu(node.model()).run(None, node.feed()))


X = normal(4, 3)
# A node that runs, the inputs that then go bad, and what the error says.
ERRORS = [
    (Node("Add", X, normal(3)), {1: normal(2)}, "shapes [4, 3] and [2] cannot be broadcast"),
    (Node("MatMul", X, normal(3, 2)), {1: normal(4, 2)}, "shapes [4, 3] and [4, 2] cannot be multiplied"),
    (Node("Div", i64([4]), i64([2])), {1: i64([0])}, "integer division by zero"),
    (Node("Mod", i32([4]), i32([3])), {1: i32([0])}, "integer division by zero"),
    (Node("Gather", X, i64([1])), {1: i64([4])}, "index 4 is out of range, expected -4 to 3"),
    (Node("Gather", X, i64([1])), {1: i64([-(2**40)])}, f"index {-(2**40)} is out of range"),
    (Node("Gather", X, i64([1])), {0: normal(0, 3)}, "out of range for a dimension of 0"),
    (
        Node("GatherElements", X, i64([[1, 1, 1]])),
        {1: i64([[1, 1, 1, 1]])},
        "does not fit in the data's [4, 3]",
    ),
    (Node("GatherND", X, i64([[1, 2]])), {1: i64([[1, 3]])}, "index 3 is out of range, expected -3 to 2"),
    (Node("ScatterND", X, i64([[1]]), normal(1, 3)), {1: i64([[2**32]])}, "index 4294967296 is out of range"),
    (
        Node("ScatterElements", X, i64([[1]]), normal(1, 1)),
        {2: normal(1, 2)},
        "updates has shape [1, 2], expected [1, 1]",
    ),
    (Node("Reshape", X, i64([2, -1])), {1: i64([5, -1])}, "shape [4, 3] cannot be reshaped to [5, -1]"),
    (Node("Reshape", X, i64([2, -1])), {1: i64([-1, -1])}, "may have one -1"),
    (Node("Squeeze", X[:1], i64([0])), {0: X}, "axis 0 of shape [4, 3] cannot be squeezed"),
    (Node("Slice", X, i64([0]), i64([2]), i64([0]), i64([1])), {4: i64([0])}, "a step is 0"),
    (Node("Split", X, i64([1, 3]), outputs=2), {1: i64([1, 4])}, "parts of [1, 4] do not add up"),
    (Node("Concat", X, X, axis=0), {1: normal(4, 2)}, "shapes [4, 3] and [4, 2] cannot be joined"),
    (Node("ReduceSum", X, i64([0])), {1: i64([2])}, "axis 2 is out of range for a tensor of rank 2"),
    (Node("TopK", X, i64([2]), outputs=2), {1: i64([4])}, "k is 4, expected 0 to 3"),
    (
        Node("Expand", f32([1]), i64([2, 2])),
        {1: i64([2**20, 2**20])},
        "1099511627776 elements, supported: at most",
    ),
    (Node("ConstantOfShape", i64([2])), {0: i64([-1])}, "negative dimension"),
    (Node("Tile", X, i64([1, 2])), {1: i64([2**62, 2])}, "too large"),
    (Node("Range", i64(0), i64(3), i64(1)), {2: i64(0)}, "delta is 0"),
    (Node("Pad", X, i64([1, 1, 1, 1])), {1: i64([2**62, 0, 0, 0])}, "too large"),
    (
        Node("Conv", normal(1, 2, 5), Const(normal(3, 2, 3))),
        {0: normal(1, 4, 5)},
        "the input has 4 channels, expected 2",
    ),
    (
        Node("Conv", normal(1, 2, 5), Const(normal(3, 2, 3))),
        {0: normal(1, 2, 1)},
        "a kernel of [3] does not fit",
    ),
    (Node("LayerNormalization", X, normal(3)), {0: normal(4, 2)}, "the scale has shape [3]"),
    (
        Node("Resize", normal(1, 1, 2, 2), None, f32([1, 1, 2, 2])),
        {2: f32([1, 1, NAN, 2])},
        "expected positive numbers",
    ),
    (
        Node("Attention", *[normal(1, 2, 3, 8)] * 3, opset=23),
        {2: normal(1, 2, 4, 8)},
        "the value has shape [1, 2, 4, 8], expected [1, 2, 3, 8]",
    ),
    (
        Node("GRU", normal(2, 1, 1), normal(1, 3, 1), normal(1, 3, 1), None, i32([2]), hidden_size=1),
        {4: i32([3])},
        "sequence length 3 is out of range, expected 0 to 2",
    ),
    (
        Node("NegativeLogLikelihoodLoss", X, i64([0, 1, 2, 0])),
        {1: i64([0, 1, 7, 0])},
        "label 7 is out of range",
    ),
]


@pytest.mark.parametrize(("node", "bad", "message"), ERRORS, ids=lambda it: repr(it)[:40])
def test_bad_input_names_its_cause_and_the_session_lives(node, bad, message):
    session, want = on_mlx(node.model()), on_cpu(node.model()).run(None, node.feed())
    for _ in range(2):
        check_error(
            session, node.feed() | {f"x{n}": value for n, value in bad.items()}, f'{node.op} "node"', message
        )
        assert_same(session.run(None, node.feed()), want)


def test_bfloat16_follows_float32():
    """The CPU provider has hardly any bfloat16 kernels, so it runs the same graph in float32."""
    graph = """g (float[2,3,64] x, float[64,64] w, float[64] gain) => (float[2,3,64] y) {
        a = Cast <to = T> (x) b = Cast <to = T> (w) c = Cast <to = T> (gain)
        product = MatMul(a, b) normed = LayerNormalization(product, c) bent = Gelu(normed)
        share = Softmax(bent) total = ReduceSum(share) sum = Mul(bent, total) y = Cast <to = 1> (sum) }"""
    feed = {
        name: normal(*shape, dtype=ml_dtypes.bfloat16).astype("f4")
        for name, shape in [("x", (2, 3, 64)), ("w", (64, 64)), ("gain", (64,))]
    }
    want, session = (
        on_cpu(parse(graph.replace("= T", "= 1"))).run(None, feed),
        on_mlx(parse(graph.replace("= T", "= 16"))),
    )
    for _ in range(3):
        assert_same(session.run(None, feed), want, tolerance=4 * 2**-8)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("shape", [(3, 5), (67, 33)])
def test_four_bit_values_in_weights_and_between_nodes(dtype, shape):
    limits, rng = ml_dtypes.iinfo(dtype), np.random.default_rng(0)
    weights, zero = (
        rng.integers(limits.min, limits.max + 1, dims).astype(dtype) for dims in (shape, shape[1:])
    )
    model = parse(
        """g (float[A,B] x) => (float[A,B] stored, float[A,B] rounded) {
            stored = DequantizeLinear(weights, scale, zero)
            [narrow] q = QuantizeLinear(x, scale, zero)
            [widen] rounded = DequantizeLinear(q, scale, zero) }""",
        weights=weights,
        zero=zero,
        scale=f32(2.0 ** rng.integers(-3, 0, shape[1:])),
    )
    feed = {"x": normal(*shape)}
    check(model, feed)
    for name in ("narrow", "widen"):
        session = with_fallback(model, cpu_nodes=name)
        assert len(placement(session)[1]) == 1
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


def test_boxes_of_equal_scores_are_taken_in_their_order():
    boxes = f32([[[0, 3 * n, 1, 3 * n + 1] for n in range(5)]])
    node = Node("NonMaxSuppression", boxes, f32([[[-0.0, -2, 0.0, -1, -1]]]), i64([9]))
    check_values(node, i64([[0, 0, n] for n in (0, 2, 3, 4, 1)]))
