"""What loading leaves in memory, and the `precision` option."""

import gc
import re

import ml_dtypes
import numpy as np
import onnx
import ort_mlx
import pytest
from harness import CORPUS, assert_same, check, check_error, f32, i64, normal, on_cpu, on_mlx, parse

# Eight times each type's rounding of one value.
TOLERANCES = {"fp16": 2**-8, "bf16": 2**-5}
both_precisions = pytest.mark.parametrize("precision", TOLERANCES)


def bytes_held(model, capfd, **options):
    """The log counts all sessions, so a model without weights is loaded first."""
    gc.collect()
    capfd.readouterr()
    sessions = [on_mlx(it, 1, **options) for it in (parse("g (float[N] x) => (y) { y = Neg(x) }"), model)]
    before, after = map(int, re.findall(r"MLX holds (\d+) bytes", capfd.readouterr().err))
    del sessions
    return after - before


def tied(head):
    table = normal(2000, 64, std=0.2)
    body = "x = Gather(table, ids) t = Tanh(x) y = MatMul(t, head)"
    return parse(f"g (int64[N] ids) => (y) {{ {body} }}", table=table, head=head(table)), table.nbytes


def nearly_transposed(table):
    head = table.T.copy()
    head[-1, -1] += 1
    return head


@pytest.mark.parametrize(
    ("head", "copies"),
    [(lambda it: it.T.copy(), 1), (lambda it: it.reshape(64, -1), 1), (nearly_transposed, 2)],
)
def test_tied_weights_are_held_once(head, copies, capfd):
    model, size = tied(head)
    check(model, {"ids": i64([0, 1999, 7])})
    assert bytes_held(model, capfd) == pytest.approx(copies * size, rel=0.1)


def test_tied_4_bit_weights_stay_packed_and_are_held_once(capfd):
    packed, scales = np.random.default_rng(0).integers(0, 256, [4096, 8, 16], "u1"), normal(4096, 8)
    model = parse(
        """g (int64[N] ids) => (y) {
            x = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, scales)
            y = com.microsoft.MatMulNBits <K = 256, N = 4096, bits = 4, block_size = 32> (x, head, scales)
        }""",
        table=packed.reshape(4096, -1),
        head=packed,
        scales=scales,
    )
    check(model, {"ids": i64([3, 4095])})
    assert bytes_held(model, capfd) <= 1.3 * (packed.nbytes + scales.nbytes)


@pytest.mark.parametrize(("columns", "block"), [(32, 32), (64, 64), (100, 128)])
def test_4_bit_rows_of_one_block(columns, block):
    """MLX's CUDA back end has a kernel of its own for these."""
    model = parse(
        f"""g (float[N,{columns}] x) => (y) {{
            y = com.microsoft.MatMulNBits <K = {columns}, N = 16, bits = 4, block_size = {block}>
                (x, w, scales)
        }}""",
        w=np.random.default_rng(0).integers(0, 256, [16, 1, block // 2], "u1"),
        scales=normal(16, 1),
    )
    check(model, {"x": normal(1, columns)}, {"x": normal(9, columns)})


@both_precisions
def test_half_precision_halves_the_weights(precision, capfd):
    model, size = tied(lambda it: it.T.copy())
    assert bytes_held(model, capfd, precision=precision) == pytest.approx(size / 2, rel=0.1)


HEADS = "Reshape({0}, heads) {0}h = Transpose <perm = [0, 2, {1}]> ({0}r)"
NETWORKS = {
    "attention": f"""q = MatMul(x, w) k = MatMul(x, u) p = MatMul(x, z) v = Add(p, bias)
        qr = {HEADS.format("q", "1, 3")} kr = {HEADS.format("k", "3, 1")} vr = {HEADS.format("v", "1, 3")}
        s = MatMul(qh, kh) d = Div(s, eight) m = Add(d, mask) a = Softmax(m) y = MatMul(a, vh)""",
    "convolution": "c = Conv <pads = [1, 1]> (x, filters) r = Relu(c) y = LayerNormalization(r, bias)",
    "gemm": "f = Flatten <axis = 2> (x) g = Gemm <transB = 1, alpha = 0.5> (f, w, bias) y = Sigmoid(g)",
    "branch": """y = If(yes) <then_branch = a () => (float[?,?,?] p) { p = MatMul(x, w) },
        else_branch = b () => (float[?,?,?] q) { q = MatMul(x, u) }>""",
}


@both_precisions
@pytest.mark.parametrize("name", NETWORKS)
def test_half_precision_rounds_and_keeps_the_types(precision, name):
    weights = {it: normal(64, 64, std=0.12) for it in "wuz"} | {"filters": normal(40, 12, 3, std=0.2)}
    weights |= {"bias": normal(64), "heads": i64([2, 12, 2, 32]), "eight": f32(8), "yes": np.array(True)}
    model = parse(f"g (float[B,12,64] x, float[12] mask) => (y) {{ {NETWORKS[name]} }}", **weights)
    feed = {"x": normal(2, 12, 64), "mask": f32([0] * 9 + [np.finfo("f4").min] * 3)}
    check(model, feed, tolerance=TOLERANCES[precision], precision=precision)
    got, want = on_mlx(model, precision=precision).run(None, feed)[0], on_cpu(model).run(None, feed)[0]
    assert np.abs(got - want).max() > TOLERANCES[precision] / 100


@both_precisions
def test_half_precision_sums_in_float32(precision):
    model = parse(
        "g (float[N,8192] x) => (y, total) { y = MatMul(x, ones) total = ReduceSum(y) }",
        ones=np.ones([8192, 16], "f4"),
    )
    got = on_mlx(model, precision=precision).run(None, {"x": np.ones([3, 8192], "f4")})
    assert_same(got, [np.full([3, 16], 8192, "f4"), f32([[8192 * 48]])])


def test_what_float16_cannot_hold_stays_in_float32():
    """Weights beyond its range, and a product of positions with a few frequencies."""
    model = parse(
        "g (float[N,1] x, float[N,64] h) => (y, z) { a = MatMul(x, rates) y = Sin(a) z = MatMul(h, huge) }",
        rates=f32([[1, 0.5, 0.25]]),
        huge=normal(64, 64, std=1e6),
    )
    check(model, {"x": f32([[4097], [5001]]), "h": normal(2, 64)}, precision="fp16")


def layers(rows=4096, width=1344, hidden=840, dtype="f4"):
    """A tied table, siblings, a biased product, a Gemm, and an inner size that fills no group.

    It is large enough that a GPU's rounding of each buffer to whole pages does not count.
    """
    table = normal(rows, width, dtype=dtype, std=0.1)
    weights = {"table": table, "head": table.T.copy(), "bias": normal(hidden, dtype=dtype)}
    weights |= {it: normal(width, hidden, dtype=dtype, std=0.1) for it in ("a", "b")}
    weights["back"] = normal(width, hidden, dtype=dtype, std=0.1)
    body = """x = Gather(table, ids) p = MatMul(x, a) q = Add(p, bias) r = MatMul(x, b) g = Mul(q, r)
        h = Gemm <transB = 1> (g, back) y = MatMul(h, head)"""
    return parse(f"g (int64[N] ids) => (y) {{ {body} }}", **weights), sum(
        it.nbytes for it in weights.values()
    ) - table.nbytes


@pytest.mark.parametrize(
    ("options", "dtype", "share", "error"),
    [
        ({"weights": "int8"}, "f4", 0.31, 0.03),
        ({"weights": "int4"}, "f4", 0.18, 0.3),
        ({"weights": "int8", "precision": "fp16"}, "f4", 0.29, 0.03),
        ({"weights": "INT4", "precision": "bf16"}, "f4", 0.16, 0.3),
        ({"weights": "int8"}, "f2", 0.58, 0.03),
    ],
)
def test_weights_are_quantized_while_loading(options, dtype, share, error, capfd):
    """The shares are the bits, a scale and a bias for each 64 values, and one matrix's padding."""
    model, size = layers(dtype=dtype)
    assert bytes_held(model, capfd, **options) <= share * size
    session, reference = on_mlx(model, **options), on_cpu(model)
    for ids in [0, 5, -1, 700] * 4, [3], [3], [3]:
        got, want = (it.run(None, {"ids": i64(ids)})[0].astype("f8") for it in (session, reference))
        assert error / 10 < np.linalg.norm(got - want) / np.linalg.norm(want) < error
    assert session.run(None, {"ids": i64([])})[0].shape == (0, 4096)
    check_error(session, {"ids": i64([4096])}, "index 4096 is out of range")


@pytest.mark.parametrize("perm", ["", "<perm = [1, 0]>"])
def test_a_transposed_weight_is_quantized(perm):
    model = parse(
        f"g (float[N,512] x) => (y) {{ t = Transpose {perm} (w) y = MatMul(x, t) }}", w=normal(1024, 512)
    )
    session, feed = on_mlx(model, weights="int8"), {"x": normal(3, 512)}
    assert ort_mlx.memory()[-1]["weights"] < 0.31 * 4 * 1024 * 512
    assert_same(session.run(None, feed), on_cpu(model).run(None, feed), 0.03)


def test_a_table_of_angles_is_not_quantized():
    model = parse("g (int64[N] ids) => (y) { y = Gather(table, ids) }", table=normal(2048, 64))
    check(model, {"ids": i64([0, 2047])}, weights="int4")


def test_a_table_of_4_bit_values_stays_packed(capfd):
    table = np.random.default_rng(0).integers(-8, 8, [2048, 256]).astype(ml_dtypes.int4)
    body = "y = com.microsoft.GatherBlockQuantized(table, ids, scales)"
    model = parse(f"g (int64[N] ids) => (y) {{ {body} }}", table=table, scales=normal(2048, 2))
    check(model, {"ids": i64([0, 2047])})
    assert bytes_held(model, capfd) <= 1.3 * table.size / 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("weights", "of", "cosine", "share"), [("int8", np.min, 0.999, 0.3), ("int4", np.mean, 0.9, 0.18)]
)
def test_minilm_keeps_its_embeddings(weights, of, cosine, share, capfd):
    model, feed = onnx.load(CORPUS / "minilm/model.onnx"), dict(np.load(CORPUS / "minilm/feeds_1.npz"))
    held = bytes_held(model, capfd, weights=weights) / bytes_held(model, capfd)
    tokens = (it.run(None, feed)[0] for it in (on_mlx(model, weights=weights), on_cpu(model)))
    got, want = ((it * feed["attention_mask"][..., None]).sum(1) for it in tokens)
    cosines = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    print(f"{weights}: cosine {cosines.mean():.4f}, at least {cosines.min():.4f}; {held:.1%} of the memory")
    assert of(cosines) >= cosine and held <= share
