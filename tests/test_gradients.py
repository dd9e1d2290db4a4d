"""`ort_mlx.gradient`: each op family, what a GPU does differently, and what is refused."""

import numpy as np
import onnx
import ort_mlx
import pytest
from harness import ALL_ON_MLX, assert_same, f32, i64, normal, on_cpu, parse
from ort_mlx.cli import report
from ort_mlx.training import _partition
from properties import PROPERTIES
from properties.gradients import compare_gradients, difference_along

RNG = np.random.default_rng
# They make no floats of floats, only make shapes, or have no gradient.
WITHOUT = """attention_gradient bits blockwise_int8 cast determinant dynamic_quantize embed_norm generated
    integer_conv non_max_suppression qlinear_average_pool qlinear_elementwise qlinear_softmax windows"""
REFUSED = {"Unique", "QuantizeLinear", "ms.DynamicQuantizeMatMul", "ms.QGemm", "ScatterElements", "ScatterND"}
# Their first input has one.
PARTLY_REFUSED = {"Dropout", "Resize", "Upsample", "ms.MatMulNBits", "ms.QMoE"}


def gradient(model, wrt, loss="y", **options):
    return ort_mlx.gradient(model, loss, wrt, **ALL_ON_MLX, **options)


@pytest.mark.parametrize("name", [it for it in PROPERTIES if it not in WITHOUT.split()])
def test_finite_differences(name, seeds, record_property):
    compared, refusals, count = 0, set(), max(len(seeds) // 6, 1)
    for first in range(0, 200, count):
        compared += compare_gradients(name, range(first, first + count), refusals, **ALL_ON_MLX)
        if compared >= 2:
            break
    assert compared >= 2 and all(
        op in REFUSED or (op in PARTLY_REFUSED and it != "x0") for op, it in refusals
    )
    record_property("gradients compared with finite differences", compared)


def assert_slopes(model, feed, wrt, **options):
    """Of a scalar `y`, on each of three calls."""
    differentiate, reference = gradient(model, wrt, **options), on_cpu(model)
    for feed in [feed | {it: feed[it] * scale for it in wrt} for scale in f32([1, 0.9, 0.8])]:
        value, slopes = differentiate(feed)
        assert_same([value], reference.run(["y"], feed), 1e-4)
        for name in wrt:
            direction = np.sign(slopes[name]) + 0.5 * RNG(1).normal(size=feed[name].shape)
            total = lambda it: float(reference.run(["y"], feed | {name: it})[0].sum())  # noqa: B023, E731
            want = difference_along(total, feed[name], direction / 8)
            assert (slopes[name] * direction / 8).sum() == pytest.approx(want, 1e-2)


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Loop(three, yes, x) <body = b (int64 i, bool c, float[N,4] s) => (bool d, float[N,4] t) "
        "{ d = Identity(c) p = MatMul(s, w) t = Tanh(p) }>",
        "m = ReduceMax<keepdims=0>(x) c = Greater(m, zero) h = If(c) <then_branch = a () => (float[N,4] t) "
        "{ t = MatMul(x, w) }, else_branch = b () => (float[N,4] e) { e = Neg(x) }>",
        "r, h = Scan(w, x) <num_scan_inputs = 1, body = b (float[4,4] s, float[4] u) "
        "=> (float[4,4] t, float[4] o) { p = Add(s, u) t = Tanh(p) o = MatMul(u, t) }>",
        "p = MatMul(x, w) a = Mul(p, p) keep = Greater(a, zero) at = NonZero(keep) "
        "i = Transpose(at) h = GatherND(p, i)",
        "p = MatMul(x, w) s = SplitToSequence(p) t = SequenceErase(s) h = ConcatFromSequence<axis=0>(t)",
    ],
)
def test_a_gradient_passes_control_flow_and_evaluations(nodes):
    text = f"g (float[N,4] x, float[4,4] w) => (y) {{ {nodes} q = Mul(h, h) y = ReduceSum<keepdims=0>(q) }}"
    model = parse(text, three=i64(3), yes=True, zero=f32(0))
    assert_slopes(
        model, {"x": f32(RNG(2).random((3, 4))), "w": f32(RNG(3).normal(0, 0.5, (4, 4)))}, ["x", "w"]
    )


def test_a_deep_model_holds_few_of_its_layers_at_once(monkeypatch):
    layer = "n{0} = LayerNormalization(x{0}, gain) p{0} = MatMul(n{0}, w{0}) "
    layer += "t{0} = Tanh(p{0}) x{1} = Add(x{0}, t{0})"
    weights = {f"w{n}": f32(RNG(n).normal(0, 0.03, (64, 64))) for n in range(200)}
    body = " ".join(layer.format(n, n + 1) for n in range(200))
    model, runs = parse(f"g (float[N,64] x0) => (x200) {{ {body} }}", **weights, gain=np.ones(64, "f4")), []
    x = normal(1024, 64)
    for kept in 1 << 30, 0:
        monkeypatch.setattr(_partition, "_KEPT_BYTES", kept)
        with report.collecting() as events:
            slopes = gradient(model, weights, "x200")({"x0": x}, x)[1]
        runs.append((list(slopes.values()), report.of_kind(events, "whole")[0]["peak"] / x.nbytes))
    assert_same(runs[1][0], runs[0][0], 1e-4)
    assert runs[1][1] < runs[0][1] / 2


def test_equal_initializers_stay_apart_and_can_be_replaced(tmp_path):
    text = "g (float[N,64] x) => (y) { p = MatMul(x, a) t = Add(x, x) q = MatMul(t, b) y = Add(p, q) }"
    zeros, x, slope = np.zeros((64, 32), "f4"), normal(3, 64), normal(3, 32)
    onnx.save(parse(text, a=zeros, b=zeros), tmp_path / "model.onnx", save_as_external_data=True)
    differentiate = gradient(tmp_path / "model.onnx", ["a", "b"])
    for feed in {}, {"b": zeros + 1}:
        value, slopes = differentiate({"x": x} | feed, slope)
        assert_same([value, *slopes.values()], [2 * x @ feed.get("b", zeros), x.T @ slope, 2 * x.T @ slope])


def test_weights_behind_links_are_read_as_in_the_hubs_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    model = parse("g (float[N,64] x) => (y) { y = MatMul(x, w) }", w=(w := normal(64, 64)))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    for number, path in enumerate([tmp_path / "model.onnx", tmp_path / "data"]):
        path.symlink_to(path.rename(blobs / str(number)))
    slopes = gradient(tmp_path / "model.onnx", "x")({"x": normal(1, 64)}, np.ones((1, 64)))[1]
    assert_same([slopes["x"]], [w.sum(1)[None]])


@pytest.mark.parametrize(
    ("op", "want"), [("Elu", [0, 1]), ("Softplus", [0, 1]), ("Sigmoid", [0, 0]), ("Mish", [0, 1])]
)
def test_an_overflow_on_the_unused_side_leaves_the_gradient_finite(op, want):
    differentiate = gradient(parse(f"g (float[N] x) => (y) {{ y = {op}(x) }}"), "x")
    np.testing.assert_allclose(differentiate({"x": f32([-200, 200])}, [1, 1])[1]["x"], want, atol=1e-6)


def test_a_float16_gradient_that_overflows_is_computed_again():
    text = "g (float16[N,64] x) => (y) { a = MatMul(x, small) b = MatMul(a, large) y = Identity(b) }"
    model = parse(text, small=np.eye(64, dtype="f2") / 1024, large=np.eye(64, dtype="f2") * 1024)
    slopes = gradient(model, "x")({"x": normal(2, 64, dtype="f2")}, np.full((2, 64), 500))[1]
    assert_same([slopes["x"]], [np.full((2, 64), 500, "f2")])


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_is_fused_forward_and_our_kernel_backward(host_runner, causal):
    inputs = ", ".join(f"float[1,H{it},L,64] {it}" for it in "qkv")
    body = f"a = Attention<is_causal={causal}>(q, k, v) s = Mul(a, a) y = ReduceSum<keepdims=0>(s)"
    feed = {it: f32(RNG(ord(it)).normal(size=(1, 2 if it == "q" else 1, 40, 64))) for it in "qkv"}
    with report.collecting() as events:
        assert_slopes(parse(f"g ({inputs}) => (y) {{ {body} }}", 23), feed, list("qkv"), compile="never")
    launches = 3 * (host_runner is not None or ort_mlx.get_device() != "cpu")
    assert [it["launches"] for it in report.of_kind(events, "whole graph")] == [launches] * 3
    assert [it["attention_fused_on_metal"] for it in report.of_kind(events, "graph")] == [1] * 3


def test_a_kernel_without_a_gradient_gives_way_to_its_composed_form(host_runner):
    model = parse("g (float[N] x) => (y) { c = CumSum(x, axis) s = Mul(c, c) y = ReduceSum(s) }", axis=i64(0))
    x = normal(4096)
    assert_same([gradient(model, "x")({"x": x})[1]["x"]], [(2 * x.cumsum())[::-1].cumsum()[::-1]], 1e-4)


@pytest.mark.parametrize(
    ("nodes", "wrt", "message"),
    [
        ("y = Neg(x)", "w", 'the loss does not depend on "w"'),
        ("f = Floor(w) y = Add(x, f)", "w", 'the loss does not depend on "w"'),
        ("s = Shape(w) y = Reshape(x, s)", "w", 'the loss does not depend on "w"'),
        ("d = Det(x) y = Add(x, d)", "x", r'Det \(output "d"\): it has no gradient by its input "x"'),
        (
            "q = QuantizeLinear(x, one) d = DequantizeLinear(q, one) y = Add(x, d)",
            "x",
            "QuantizeLinear.*no gradient",
        ),
        ("s = Cast<to=8>(x) y = Cast<to=1>(s)", "x", "needs every node on MLX, which declines Cast.*string"),
        ("y = Neg(x)", "z", '"z" is unknown, expected an input or an initializer'),
        ("y = Gather(x, i)", "i", '"i" is int64, expected floats'),
    ],
)
def test_what_has_no_gradient_is_named_before_any_call(nodes, wrt, message):
    model = parse(f"g (float[2,2] x) => (y) {{ {nodes} }}", w=normal(2, 2), one=f32(1), i=i64([0]))
    with pytest.raises(ValueError, match=message):
        gradient(model, wrt)


def test_bad_input_is_named_and_the_next_call_works():
    differentiate = gradient(parse("g (int64[N] i) => (y) { y = Gather(w, i) }", w=normal(4)), "w")
    bad = [
        ({"i": [0, 4]}, [1, 1], "Gather.*index 4 is out of range, expected -4 to 3"),
        ({"i": [0, 1]}, None, r"shape \[2\], expected a scalar or a slope"),
        ({"i": [0, 1]}, [1], r"the slope has shape \[1\]"),
        ({"i": [0.5, 1]}, [1, 1], r'"i" is float64 \[2\], expected int64 \[any\]'),
        ({}, [1], 'the input "i" is not fed'),
        ({"i": [0], "j": [0]}, [1], '"j" is fed'),
    ]
    for feed, slope, message in bad * 2:
        with pytest.raises((ValueError, RuntimeError), match=message):
            differentiate(feed, slope)
        assert differentiate({"i": [3, 3]}, [1, 2])[1]["w"].tolist() == [0, 0, 0, 3]
