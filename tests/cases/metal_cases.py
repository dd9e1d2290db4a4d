"""One model for each known fault of MLX's Metal kernels, at a size that triggers it. See docs/metal.md.

They have the form of `field_cases`. Only on a Mac can they meet the faults themselves.
"""

import numpy as np
from field_cases import Case, Draw, build, i64

_TYPES = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64", "bool": "bool"}


def one_feed(body: str, feed: dict[str, np.ndarray], opset: int = 22, **weights: np.ndarray) -> Case:
    """`body` makes `y`."""
    inputs = ", ".join(f"{_TYPES[it.dtype.name]}{list(it.shape) or ''} {name}" for name, it in feed.items())
    return build(f"g ({inputs}) => (y) {{ {body} }}", opset, **weights), [feed]


def _convolution(node: str, x: tuple[int, ...], w: tuple[int, ...], dtype: str = "f4") -> Case:
    draw = Draw(0)
    return one_feed(f"y = {node} (x, w)", {"x": draw(*x, dtype=dtype)}, w=draw(*w, dtype=dtype))


def _attention(q: tuple[int, ...], k: tuple[int, ...]) -> Case:
    draw = Draw(0)
    return one_feed("y = Attention(q, k, v)", {"q": draw(*q, std=3), "k": draw(*k), "v": draw(*k)}, 23)


# Faults that the pinned MLX has, and that we go round.


def case_trailing_padding_depthwise() -> Case:
    return _convolution("Conv <pads = [0, 3], group = 16>", (2, 16, 9), (16, 1, 4))


def case_trailing_padding_winograd() -> Case:
    return _convolution("Conv <pads = [0, 0, 1, 1]>", (1, 128, 62, 68), (128, 128, 3, 3))


def case_trailing_padding_in_depth() -> Case:
    return _convolution("Conv <pads = [0, 0, 0, 1, 0, 0]>", (1, 16, 2, 2, 2), (16, 16, 2, 1, 1))


def case_half_winograd() -> Case:
    return _convolution("Conv <pads = [1, 1, 1, 1]>", (1, 128, 64, 64), (128, 128, 3, 3), "f2")


def case_unfolded_transposed_convolution() -> Case:
    """An inverse STFT, which Metal would unfold into 111 GB."""
    return _convolution("ConvTranspose <strides = [256]>", (1, 1026, 100), (1026, 1, 1024))


def case_column_of_biases() -> Case:
    draw = Draw(0)
    body = "left, c, right = Split <axis = 1, num_outputs = 3> (d) y = Gemm(a, b, c)"
    return one_feed(body, {"a": draw(4, 2), "d": draw(4, 3)}, b=draw(2, 1))


def case_einsum_that_sums_outside_its_product() -> Case:
    feed = {"a": np.full((8, 2, 64), 4.5, "f2"), "b": np.ones(2, "f2")}
    return one_feed('y = Einsum <equation = "ijk,j->j"> (a, b)', feed)


def case_one_head_stored_sequence_first() -> Case:
    draw = Draw(0)
    feed = {"x": draw(2, 2, 1, 64, std=3), "k": draw(2, 1, 1024, 64), "v": draw(2, 1, 1024, 64)}
    return one_feed("q = Transpose <perm = [1, 2, 0, 3]> (x) y = Attention(q, k, v)", feed, 23)


def case_half_scores() -> Case:
    """Scores near 50,000 that differ by less than float16's step there."""
    draw = Draw(0)
    q, k = np.full((2, 1, 1, 9, 160), 64, "f2")
    k[..., 0] += np.arange(9) / 4
    body = "s = MatMul(q, k) t = Mul(s, scale) w = Softmax(t) y = MatMul(w, v)"
    feed = {"q": q, "k": k.swapaxes(2, 3).copy(), "v": draw(1, 1, 9, 160, dtype="f2")}
    return one_feed(body, feed, scale=np.float16(1 / 16))


def case_half_partial_sums() -> Case:
    keys = np.zeros((1, 1, 4095, 64), "f2")
    feed = {"q": np.zeros((1, 1, 256), "f2"), "k": keys, "v": keys + 4000}
    body = """y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
        (q, "", "", k, v, last, total)"""
    return one_feed(body, feed, last=np.int32([4095]), total=np.int32(4096))


def case_exclusive_scan_of_a_view() -> Case:
    body = "s = Slice(x, zero, two, one) y = CumProd <exclusive = 1> (s, axis)"
    bounds = {"zero": i64([0]), "two": i64([2]), "one": i64([1]), "axis": i64(0)}
    return one_feed(body, {"x": Draw(0)(70, 3, mean=1, std=0.05)}, 26, **bounds)


def case_positions_in_a_broadcast() -> Case:
    return one_feed("e = Expand(x, size) y = NonZero(e)", {"x": np.float32([1])}, size=i64([5000]))


def case_fused_remainder() -> Case:
    feed = {"x": np.float32([1e10, 1, -7e8]), "d": np.float32([3, 0.1, 9])}
    return one_feed("y = Mod <fmod = 1> (x, d)", feed)


def case_narrow_scatter_into_a_slice() -> Case:
    body = "n = Where(keep, x, u) s = Slice(n, one, end) y = ScatterND(s, at, u)"
    feed = {"x": Draw(0)(9, dtype="f2"), "u": np.float16([5]), "keep": np.ones(9, bool)}
    return one_feed(body, feed, one=i64([1]), end=i64([9]), at=i64([[0]]))


def case_fused_kernel_of_many_buffers() -> Case:
    draw, groups = Draw(0), [[f"x{group}_{n}" for n in range(8)] for group in range(6)]
    sums = " ".join(f"s{index} = Sum({', '.join(names)})" for index, names in enumerate(groups))
    return one_feed(
        f"{sums} y = Sum(s0, s1, s2, s3, s4, s5)", {name: draw(4) for it in groups for name in it}
    )


# Faults of earlier releases, which the pinned one has fixed.


def case_batch_past_8192_keys() -> Case:
    return _attention((2, 8, 1, 64), (2, 1, 8192, 64))


def case_fourier_rows_that_leave_a_group_unfilled() -> Case:
    feed = {f"x{length}": Draw(length)(1, length, 2) for length in (17, 22, 33, 127)}
    transforms = " ".join(f"f{name} = DFT({name})" for name in feed)
    return one_feed(f"{transforms} y = Concat <axis = 1> (fx17, fx22, fx33, fx127)", feed)


def case_scan_of_a_transposed_view() -> Case:
    feed = {"x": Draw(0)(3, 4, 2, mean=1)}
    return one_feed("t = Transpose(x) y = CumProd(t, axis)", feed, 26, axis=i64(1))


def case_transposed_convolution_of_a_long_kernel() -> Case:
    return _convolution("ConvTranspose", (1, 16, 20), (16, 16, 17))


def case_sorting_long_rows() -> Case:
    rows = np.random.default_rng(0).permutation(4_200_000).reshape(2, -1).astype("f4")
    return one_feed("values, y = TopK(x, k)", {"x": rows}, k=i64([8]))


def case_convolution_of_many_filters() -> Case:
    return _convolution("Conv", (1, 5, 16, 16), (32800, 5, 1, 1))


def case_bias_that_cancels_a_half_product() -> Case:
    weights = {"b": np.full((2, 2), 128, "f2"), "c": np.float16([-60000] * 2)}
    return one_feed("y = Gemm(a, b, c)", {"a": np.full((1, 2), 256, "f2")}, **weights)


def _sorted_experts(tokens: int, width: int) -> Case:
    draw, rng = Draw(0), np.random.default_rng(0)
    weights = {
        "w": rng.integers(0, 256, (4, width, width // 2), "u1"),
        "s": draw(4, width, width // 32, std=0.02),
    }
    body = 'y = com.microsoft.QMoE <k = 1, block_size = 32> (x, router, w, s, "", w, s)'
    return one_feed(body, {"x": draw(tokens, width), "router": draw(tokens, 4)}, **weights)


def case_sorted_experts_of_a_ragged_width() -> Case:
    return _sorted_experts(80, 96)


def case_sorted_experts_past_32768_rows() -> Case:
    return _sorted_experts(32801, 64)


# What reading Metal's code left in doubt.


def case_attention_with_heads_of_512() -> Case:
    return _attention((1, 8, 1, 512), (1, 1, 1024, 512))


def case_two_pass_attention_at_its_thread_limit() -> Case:
    return _attention((1, 4, 8, 128), (1, 1, 4096, 128))


def case_fourier_at_its_thread_limit() -> Case:
    """The powers are whole numbers and are rounded, since the CPU provider is off by 1e-3 here."""
    spectra = {f"x{n}": np.random.default_rng(n).integers(-3, 4, (1, n, 2)) for n in (2187, 4000, 4050)}
    feed = {
        name: np.fft.ifft(it @ [1, 1j]).astype("c8")[..., None].view("f4") for name, it in spectra.items()
    }
    transforms = " ".join(f"f{name} = DFT({name})" for name in feed)
    powers = "all = Concat <axis = 1> (fx2187, fx4000, fx4050) p = ReduceSumSquare(all, parts)"
    return one_feed(f"{transforms} {powers} y = Round(p)", feed, parts=i64([2]))


def case_wide_sums_at_their_thread_limit() -> Case:
    body = """a = ReduceSum <keepdims = 0> (rows, one) b = ReduceSum <keepdims = 0> (columns, zero)
        y = Concat <axis = 0> (a, b)"""
    feed = {"rows": np.arange(8192).reshape(2, -1), "columns": np.arange(31 * 1024).reshape(-1, 31)}
    return one_feed(body, feed, zero=i64([0]), one=i64([1]))


def case_thin_product_of_a_broadcast_row() -> Case:
    draw = Draw(0)
    weights = {"size": i64([32, 64]), "w": draw(64, 32, dtype="f2")}
    return one_feed("e = Expand(x, size) y = MatMul(e, w)", {"x": draw(1, 64, dtype="f2")}, **weights)


def case_hidden_rows_give_nan() -> Case:
    """For each of Metal's three attention kernels."""
    draw, feeds = Draw(0), []
    model = build("""g (float[1,2,L,64] q, float[1,1,64,S] k, float[1,1,S,64] v, float[L,S] mask) => (y) {
        s = MatMul(q, k) m = Add(s, mask) w = Softmax(m) r = MatMul(w, v) y = IsNaN(r) }""")
    for queries, keys in (2, 20), (9, 20), (2, 4096):
        mask = np.zeros((queries, keys), "f4")
        mask[0] = -np.inf
        operands = draw(1, 2, queries, 64), draw(1, 1, 64, keys), draw(1, 1, keys, 64), mask
        feeds.append(dict(zip(["q", "k", "v", "mask"], operands)))
    return model, feeds
