"""Each spelling is fused, keeps the CPU provider's answers, and a near miss stays as it was written."""

import re

import ml_dtypes
import numpy as np
import pytest
from harness import (
    MICROSOFT,
    RUNTIME,
    assert_same,
    check,
    check_error,
    f32,
    i64,
    normal,
    on_mlx,
    parse,
    primitives,
)

LOWEST = np.finfo("f4").min
CONSTANTS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "zero": 0,
    "root2": 2**0.5,
    "inverse_root2": 0.5**0.5,
    "epsilon": 1e-3,
}
CONSTANTS |= {"slope": (2 / np.pi) ** 0.5, "bend": 0.044715, "lowest": LOWEST, "low": -9, "scale": 0.25}


def fusions(capfd, inputs, body, feeds, outputs="y", opset=17, **weights):
    """Checks the answers, and returns the log."""
    used = {name: f32(value) for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **used, **weights)
    check(model, *feeds, log_level=0)
    return capfd.readouterr().err


def attention_calls(graphs):
    """For each graph, how many Metal fuses and how many it does not."""
    return {(it["attention_fused_on_metal"], it["attention_unfused_on_metal"]) for it in graphs()}


def applied(log):
    found = re.search(r"fused: ([\w, ]+)", log)
    return found[1] if found else ""


ROWS = [{"x": normal(2, 3, 8, mean=3)}, {"x": normal(1, 1, 8)}, {"x": normal(0, 2, 8)}]
CENTRED = "m = ReduceMean <axes = [2]> (x) c = Sub(x, m)"
DEVIATION = "s = Pow(c, two) v = ReduceMean <axes = [2]> (s) e = Add(v, epsilon) d = Sqrt(e)"
CUBIC = "p = Pow(x, three) b = Mul(p, bend) s = Add(x, b) i = Mul(s, slope) t = Tanh(i) g = Add(t, one)"
ELEMENTWISE = [
    ("1 GELU", "d = Div(x, root2) e = Erf(d) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"),
    ("1 GELU", "d = Mul(inverse_root2, x) e = Erf(d) g = Add(one, e) h = Mul(half, x) y = Mul(g, h)"),
    ("1 GELU", f"{CUBIC} h = Mul(x, half) y = Mul(h, g)"),
    ("", "d = Div(x, two) e = Erf(d) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"),
    ("1 layer norm", f"{CENTRED} {DEVIATION} y = Div(c, d)"),
    ("1 layer norm", f"{CENTRED} {DEVIATION} n = Div(c, d) g = Mul(gain, n) y = Add(g, shift)"),
    ("1 layer norm", f"{CENTRED} {DEVIATION} n = Div(c, d) y = Mul(n, wider)"),
    ("1 layer norm", f"{CENTRED} {DEVIATION} y = Div(c, d)".replace("[2]", "[1]")),
    ("1 RMS norm", f"c = Neg(x) {DEVIATION} r = Div(one, d) n = Mul(c, r) y = Mul(gain, n)"),
    ("1 RMS norm", f"{CENTRED.replace('[2]', '[1]')} {DEVIATION} y = Div(c, d)"),
    ("", f"{CENTRED} {DEVIATION} n = Div(c, d) y = Add(n, v)"),
    ("1 biased product", "p = MatMul(x, a) y = Add(shift, p)"),
    ("1 biased product", "p = MatMul(x, a) y = Add(p, wider)"),
    (
        "1 biased product, 1 merged product",
        "p = MatMul(x, a) q = Add(p, shift) r = MatMul(x, b_matrix) y = Concat <axis = 2> (q, r)",
    ),
]


@pytest.mark.parametrize(("want", "body"), ELEMENTWISE)
def test_norms_activations_and_products(want, body, capfd):
    weights = {
        "gain": normal(8),
        "shift": normal(8),
        "wider": normal(2, 1, 1, 8),
        "a": normal(8, 8),
        "b_matrix": normal(8, 5),
    }
    assert applied(fusions(capfd, "float[B,T,8] x", body, ROWS, **weights)) == want


def test_a_near_miss_logs_its_condition(capfd):
    log = fusions(capfd, "float[B,T,8] x", f"{CENTRED} {DEVIATION} y = Div(c, d)", ROWS, outputs="y, v")
    assert 'no layer norm at Div (output "y"): an intermediate is used elsewhere' in log


def test_a_spelled_float16_norm_does_not_overflow():
    body = f"{CENTRED} {DEVIATION} y = Div(c, d)"
    model = parse(
        f"g (float16[B,T,8] x) => (y) {{ {body} }}", 17, two=np.float16(2), epsilon=np.float16(1e-3)
    )
    check(model, {"x": normal(2, 3, 8, dtype="f2", std=2000)})


ATAN2 = """ratio = Div(im, re) a = Atan(ratio) up = Greater(im, zero) more = Add(a, pi) less = Sub(a, pi)
    turned = Where(up, more, less) left = Less(re, zero) y = Where(left, turned, a)"""


def test_the_phase_of_an_empty_bin_is_zero():
    model = parse(
        f"""g (float[1,N,2] x) => (y) <float zero = {{0}}, float pi = {{3.1415927}}> {{
            bins = DFT(x) re, im = Split <axis = 2, num_outputs = 2> (bins) {ATAN2} }}"""
    )
    check(model, {"x": normal(1, 8, 2)})
    assert_same(on_mlx(model).run(None, {"x": np.zeros((1, 8, 2), "f4")}), [np.zeros((1, 8, 1), "f4")])


def test_the_phase_of_a_negative_real_bin_is_half_a_turn_forward():
    model = parse(
        f"""g (float[1,1,2] x) => (y) <float zero = {{0}}, float pi = {{3.1415927}}> {{
            bins = DFT(x) re, im = Split <axis = 2, num_outputs = 2> (bins) {ATAN2} }}"""
    )
    assert_same(on_mlx(model).run(None, {"x": f32([[[-1, 0]]])}), [f32([[[np.pi]]])])


def test_an_exported_atan2_of_other_values_keeps_its_nan(capfd):
    feed = {"im": f32([0, 0, 1, -1, 0]), "re": f32([1, -1, 0, 0, 0])}
    assert applied(fusions(capfd, "float[N] im, float[N] re", ATAN2, [feed], pi=f32(np.pi))) == ""


HEADS = "float[B,H,L,D] q, float[B,G,D,S] k, float[B,G,S,E] v, bool[B,1,L,S] keep"
SOFTMAX = "w = Softmax <axis = -1> (m) y = MatMul(w, v)"
GUARDED = "w = Softmax <axis = -1> (m) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, v)"
ATTENTION = [
    f"m = MatMul(q, k) {SOFTMAX}",
    f"p = MatMul(q, k) s = Div(p, three) b = Where(keep, zero, lowest) m = Add(s, b) {SOFTMAX}",
    "a = Mul(q, scale) c = Mul(half, k) s = MatMul(a, c) "
    f"b = Where(keep, zero, minus_infinity) m = Add(b, s) {GUARDED}",
    f"p = MatMul(q, k) s = Mul(p, scale) m = Where(keep, s, lowest) {SOFTMAX}",
    "p = MatMul(q, k) s = Mul(p, scale) drop = Not(keep) f = Where(drop, lowest, s) "
    f"b = Where(keep, zero, low) m = Add(f, b) {SOFTMAX}",
    "dims = Shape <start = 3> (q) d = Cast <to = 1> (dims) r = Sqrt(d) "
    f"p = MatMul(q, k) m = Div(p, r) {SOFTMAX}",
]


def heads(queries, keys, size=32, key_heads=2, batch=2):
    keep = np.random.default_rng(0).random((batch, 1, queries, keys)) < 0.7
    keep[0, 0, 0] = False
    return {
        "q": normal(batch, 2, queries, size),
        "k": normal(batch, key_heads, size, keys),
        "v": normal(batch, key_heads, keys, size),
        "keep": keep,
    }


@pytest.mark.parametrize("body", ATTENTION)
def test_attention_lands_on_a_path_that_metal_fuses(body, capfd, graphs):
    feeds = [heads(20, 20), heads(1, 9), heads(12, 5, size=40), heads(9, 9, size=64, key_heads=1)]
    log = fusions(capfd, HEADS, body, feeds, minus_infinity=f32(-np.inf))
    assert applied(log) == "1 attention"
    assert attention_calls(graphs) == {(1, 0)}


@pytest.mark.parametrize("fill", [-np.inf, np.inf, np.nan])
@pytest.mark.parametrize("mask", ["b = Where(keep, zero, fill) m = Add(s, b)", "m = Where(keep, s, fill)"])
def test_a_row_that_softmax_makes_nan_is_nan(mask, fill, capfd):
    feeds = [heads(20, 20), heads(1, 9), heads(12, 5, size=40)]
    log = fusions(capfd, HEADS, f"s = MatMul(q, k) {mask} {SOFTMAX}", feeds, fill=f32(fill))
    assert applied(log) == "1 attention" or fill != -np.inf


SPLIT = "a = Mul(x, scale) b = Reshape(a, split) h = Transpose <perm = [0, 2, 1, 3]> (b)"


@pytest.mark.parametrize(
    ("body", "outputs", "want"),
    [
        (f"{SPLIT} m = MatMul(h, k) {SOFTMAX}", "y", "1 attention, 1 moved scale"),
        (f"{SPLIT} q = Reshape(h, rows) m = MatMul(q, k) {SOFTMAX}", "y", "1 attention, 1 moved scale"),
        (f"{SPLIT} y = MatMul(h, k)", "y", "1 moved scale"),
        (f"{SPLIT} m = MatMul(h, k) {SOFTMAX}", "y, a", "1 attention"),
    ],
)
def test_queries_that_are_scaled_before_they_are_split(body, outputs, want, capfd):
    feeds = [{"x": normal(1, n, 64), "k": normal(2, 32, 7), "v": normal(2, 7, 32)} for n in (5, 1)]
    inputs = "float[1,L,64] x, float[2,32,S] k, float[2,S,32] v"
    shapes = {"split": i64([0, 0, 2, 32]), "rows": i64([2, -1, 32])}
    assert applied(fusions(capfd, inputs, body, feeds, outputs, **shapes)) == want


def test_attention_that_metal_cannot_fuse_is_counted(capfd, graphs):
    fusions(capfd, HEADS, ATTENTION[0], [heads(20, 20, size=160)])
    assert attention_calls(graphs) == {(0, 1)}


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        ("float[A,B,C] q, float[A,C,D] k, float[A,D,E] v", ATTENTION[0], [(6, 9, 4), (6, 4, 9), (6, 9, 3)]),
        ("float[A,B,C] q, float[C,D] k, float[D] v", ATTENTION[0], [(6, 9, 4), (4, 9), (9,)]),
        (
            "float[1,1,B,C] q, float[A,F,C,D] k, float[A,F,D,E] v",
            ATTENTION[0],
            [(1, 1, 9, 4), (2, 3, 4, 9), (2, 3, 9, 3)],
        ),
        (
            "float[A,B,C] q, float[A,C,D] k, float[A,D,E] v",
            ATTENTION[0].replace("-1", "1"),
            [(6, 9, 4), (6, 4, 9), (6, 9, 3)],
        ),
    ],
)
def test_attention_of_unusual_shapes(inputs, body, shapes, capfd):
    assert (
        applied(fusions(capfd, inputs, body, [dict(zip("qkv", (normal(*shape) for shape in shapes)))]))
        == "1 attention"
    )


@pytest.mark.parametrize(
    ("body", "outputs"), [(ATTENTION[0], "y, w"), (ATTENTION[3].replace("lowest", "low"), "y")]
)
def test_attention_stays_when_fusing_would_change_it(body, outputs, capfd):
    assert applied(fusions(capfd, HEADS, body, [heads(5, 5)], outputs)) == ""


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("rows", "parameters", "attributes", "want"),
    [
        (128, (), "", "1 quantized product"),
        (70, (24,), "<axis = 1>", "1 quantized product"),
        (80, (3, 24), "<axis = 0, block_size = 32>", "1 quantized product"),
        (80, (5, 24), "<axis = 0, block_size = 16>", ""),
        (80, (80,), "<axis = 0>", ""),
    ],
)
def test_dequantized_weights_go_into_the_product(dtype, rows, parameters, attributes, want, capfd):
    limits, rng = ml_dtypes.iinfo(dtype), np.random.default_rng(0)
    weights, zeros = (
        rng.integers(limits.min, limits.max + 1, dims).astype(dtype) for dims in ((rows, 24), parameters)
    )
    body = f"w = DequantizeLinear {attributes} (weights, scales, zeros) y = MatMul(x, w)"
    feeds = [{"x": normal(2, 20, rows)}, {"x": normal(1, 1, rows)}]
    log = fusions(
        capfd,
        f"float[B,T,{rows}] x",
        body,
        feeds,
        opset=21,
        weights=weights,
        zeros=zeros,
        scales=normal(*parameters),
    )
    assert applied(log) == want


def test_a_convolution_chain_with_everything_that_keeps_its_layout():
    model = parse(
        """g (float[N,4,H,W] x) => (y, mean, flat) {
            a = Conv <pads = [1, 1, 1, 1]> (x, w) b = Mul(a, per_channel) c = Add(b, x) d = Relu(c)
            e = Concat <axis = 1> (d, x) f = Pad(e, pads) left, right = Split <axis = 1, num_outputs = 2> (f)
            g = Sub(left, right) h = Resize(g, "", scales) i = AveragePool <kernel_shape = [2, 2]> (h)
            mean = ReduceMean <keepdims = 0> (i, axes) flat = Flatten(i) y = Add(i, higher) }""",
        w=normal(4, 4, 3, 3),
        per_channel=normal(4, 1, 1),
        pads=i64([0, 0, 1, 2, 0, 0, 0, 1]),
        scales=f32([1, 1, 2, 1]),
        axes=i64([1, 3]),
        higher=normal(2, 1, 1, 1, 1),
    )
    check(model, {"x": normal(2, 4, 5, 6)}, {"x": normal(1, 4, 4, 4)})


def rotary_body(high_start="middle", low_start="first", axis="last", order="minus, low_half"):
    return f"""dims = Shape <start = 3> (x) middle = Div(dims, pair)
        high_half = Slice(x, {high_start}, end, {axis}) minus = Neg(high_half)
        low_half = Slice(x, {low_start}, middle, {axis}) swapped = Concat <axis = -1> ({order})
        a = Mul(x, cos) b = Mul(sin, swapped) y = Add(a, b)"""


@pytest.mark.parametrize(
    ("want", "body"),
    [
        ("1 rotary", rotary_body()),
        ("1 rotary", rotary_body(high_start="pair", low_start="pair")),
        ("1 rotary", rotary_body(low_start="first", high_start="back")),
        ("", rotary_body(order="low_half, minus")),
    ],
)
def test_rotary(want, body, capfd):
    """Tables whose halves differ, tables that broadcast, and a head of odd size."""
    sizes = [([2, 3, 5, 8], [2, 1, 5, 8]), ([1, 3, 5, 8], [2, 1, 1, 8]), ([2, 3, 5, 8], [1, 1, 5, 1])]
    sizes += [([1, 1, 2, 7], [1, 1, 2, 7])] * (body == rotary_body())
    feeds = [{"x": normal(*x), "cos": normal(*table), "sin": normal(*table)} for x, table in sizes]
    numbers = {"pair": 2, "first": 0, "last": 3, "end": 2**62, "back": -4}
    inputs = "float[B,H,S,D] x, float[?,1,?,?] cos, float[?,1,?,?] sin"
    assert applied(fusions(capfd, inputs, body, feeds, **{k: i64([v]) for k, v in numbers.items()})) == want


FOLDED = "p = MatMul(q, k) u = Reshape(p, there) b = Add(u, mask) m = Reshape(b, back)"
MAPS = "w = Softmax <axis = -1> (m) maps = Reshape(w, there) r = Reshape(maps, back) y = MatMul(r, v)"


@pytest.mark.parametrize("body", [f"{FOLDED} {SOFTMAX}", f"{FOLDED} {MAPS}", f"m = MatMul(q, k) {MAPS}"])
@pytest.mark.parametrize(
    ("there", "back", "kernels"), [([2, 3, 9, 9], [6, -1, 9], 1), ([2, 3, 9, 9], [1, 54, 9], 0)]
)
def test_attention_with_reshaped_scores(body, there, back, kernels, capfd, graphs):
    feed = {"q": normal(6, 9, 4), "k": normal(6, 4, 9), "v": normal(6, 9, 3), "mask": normal(2, 1, 9, 9)}
    inputs = "float[A,B,C] q, float[A,C,D] k, float[?,D,E] v, float[?,1,B,D] mask"
    log = fusions(capfd, inputs, body, [feed], there=i64(there), back=i64(back))
    assert applied(log) == "1 attention"
    assert attention_calls(graphs) == {(kernels, 0)}


@pytest.mark.parametrize(("axis", "expanded"), [(2, [2, 2, 3, 7, 8]), (1, [2, 3, 2, 7, 8])])
def test_attention_with_repeated_key_heads(axis, expanded, capfd):
    """Only repeats along axis 2 are in the order of grouped attention."""
    body = "".join(
        f"{x}1 = Unsqueeze({x}, axis) {x}2 = Expand({x}1, expanded) {x}3 = Reshape({x}2, merged) "
        for x in "kv"
    )
    body += "t = Transpose <perm = [0, 1, 3, 2]> (k3) m = MatMul(q, t) w = Softmax(m) y = MatMul(w, v3)"
    feed = {"q": normal(2, 6, 3, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 8)}
    shapes = {"axis": i64([axis]), "expanded": i64(expanded), "merged": i64([2, 6, 7, 8])}
    inputs = "float[B,H,L,D] q, float[B,G,S,D] k, float[B,G,S,D] v"
    assert applied(fusions(capfd, inputs, body, [feed], **shapes)) == "1 attention"


def test_half_precision_attention_with_a_float32_softmax(capfd):
    body = "s = MatMul(q, k) m = Cast <to = 1> (s) w = Softmax(m) n = Cast <to = 10> (w) y = MatMul(n, v)"
    feed = {name: normal(2, 2, 9, 9, dtype="f2", std=0.5) for name in "qkv"}
    inputs = ", ".join(f"float16[B,H,L,L] {name}" for name in "qkv")
    assert applied(fusions(capfd, inputs, body, [feed])) == "1 attention"


def test_an_unread_output_of_a_branch_does_not_keep_attention_apart(capfd):
    branch = f"() => (float[?,?,?,?] y, float[?,?,?,?] w) {{ {ATTENTION[0]} }}"
    body = f"result, unread = If(keep) <then_branch = a {branch}, else_branch = b {branch}>"
    feed = heads(5, 5) | {"keep": np.array(True)}
    inputs = HEADS.replace("bool[B,1,L,S]", "bool")
    assert applied(fusions(capfd, inputs, body, [feed], "result")) == "2 attention"


@pytest.mark.parametrize("flat", [False, True])
def test_quantized_products_of_one_input_merge(flat, capfd):
    rng, weights, body = np.random.default_rng(0), {}, ""
    for name, rows, block in [("a", 5, 32), ("b", 12, 32), ("c", 7, 64)]:
        blocks = -(-80 // block)
        weights[f"{name}_bytes"] = rng.integers(0, 256, [rows, blocks, block // 2], "u1")
        for part, value in [
            ("scales", normal(rows, blocks)),
            ("zeros", rng.integers(0, 256, [rows, -(-blocks // 2)], "u1")),
        ]:
            weights[f"{name}_{part}"] = value.ravel() if flat else value
        weights[f"{name}_bias"] = normal(rows)
        body += f"""{name} = com.microsoft.MatMulNBits <K = 80, N = {rows}, bits = 4, block_size = {block}>
            (x, {name}_bytes, {name}_scales, {name}_zeros, "", {name}_bias) """
    assert (
        applied(fusions(capfd, "float[B,80] x", body, [{"x": normal(3, 80)}], "a, b, c", **weights))
        == "1 merged product"
    )


BLOCK = """n = LayerNormalization(x, gain, shift) p = MatMul(n, a) q = Add(p, shift) g = Relu(q)
    r = MatMul(g, b) s = Add(r, other) t = Add(s, x)"""


@pytest.mark.parametrize(
    ("gather", "index", "narrowed"),
    [
        ("y = Gather <axis = 1> (t, at)", 0, True),
        ("y = Gather <axis = -2> (t, at)", [-1], True),
        ("y = Gather <axis = 0> (t, at)", -1, True),
        ("y = Gather <axis = 1> (t, at)", [0, -1], False),
        ("y = Gather <axis = 2> (t, at)", 0, False),
        ("u = Softmax <axis = 1> (t) y = Gather <axis = 1> (u, at)", 0, False),
        ("u = Gather <axis = 1> (t, at) y = Add(u, r)", [0], False),
    ],
)
def test_only_a_gathered_row_is_computed(gather, index, narrowed, capfd):
    shapes = [((2, 5, 8), (2, 5, 8)), ((3, 4, 8), (1, 1, 8)), ((1, 1, 8), (2, 3, 8))]
    feeds = [{"x": normal(*x), "other": normal(*other)} for x, other in shapes]
    weights = {"gain": normal(8), "shift": normal(8), "a": normal(8, 8), "b": normal(8, 8), "at": i64(index)}
    log = fusions(capfd, "float[A,B,8] x, float[C,D,8] other", f"{BLOCK} {gather}", feeds, **weights)
    assert ("single row" in applied(log)) == narrowed


def test_rows_that_do_not_fit_are_an_error_though_only_one_is_computed():
    graph = """g (float[1,A,8] x, float[1,B,8] z) => (y) {
        p = MatMul(x, a) s = Add(p, z) y = Gather <axis = 1> (s, at) }"""
    session = on_mlx(parse(graph, a=normal(8, 8), at=i64(0)))
    check_error(session, {"x": normal(1, 3, 8), "z": normal(1, 5, 8)}, "[1, 5, 8]", "3 rows")
    check_error(session, {"x": normal(1, 0, 8), "z": normal(1, 1, 8)}, "index 0 is out of range")


def test_a_residual_goes_into_its_product(capfd):
    shapes = [((2, 3, 8), (2, 3, 8)), ((2, 3, 8), (1, 1, 8)), ((2, 3, 8), (1, 3, 1)), ((1, 1, 8), (2, 3, 8))]
    feeds = [{"x": normal(*x), "z": normal(*z)} for x, z in [*shapes, ((0, 3, 8), (0, 3, 8))]]
    log = fusions(
        capfd, "float[A,B,8] x, float[C,D,E] z", "p = MatMul(x, a) y = Add(z, p)", feeds, a=normal(8, 8)
    )
    assert applied(log) == "1 residual product"


GROUP_NORMS = [
    ("1 group norm", [0, 2, -1], "s = Shape(c)", 1),
    # Other shapes: groups that cut through channels or images, and a result that stays flat.
    ("1 group norm", [0, 8, -1], "s = Shape(c)", 1),
    ("1 group norm", [-1, 2, 6], "s = Shape(c)", 1),
    ("1 group norm", [0, 2, -1], "s = Constant <value_ints = [0, -1]> ()", 1),
    ("", [0, 2, -1], "s = Shape(c)", 3),
]


@pytest.mark.parametrize("source", ["Conv(x, w)", "Neg(x)"])
@pytest.mark.parametrize(("want", "groups", "shape", "gain"), GROUP_NORMS, ids=str)
def test_a_group_norm_as_pytorch_exports_it(want, groups, shape, gain, source, capfd):
    body = f"""c = {source} g = Reshape(c, groups) n = InstanceNormalization <epsilon = 0.01> (g, gain, shift)
        {shape} y = Reshape(n, s)"""
    weights = {"w": normal(4, 4, 1, 1), "groups": i64(groups), "gain": np.full(groups[1], gain, "f4")}
    feeds = [{"x": normal(2, 4, 3, 6, mean=2)}, {"x": normal(1, 4, 6, 1)}]
    log = fusions(capfd, "float[N,4,H,W] x", body, feeds, shift=np.zeros(groups[1], "f4"), **weights)
    assert applied(log) == want


def test_a_factor_of_one_is_dropped_unless_it_changes_the_rank_or_makes_an_output():
    graph = """g (float[3] x) => (y, z) {
        a = Div(x, one) b = Mul(a, one) c = Mul(b, wide) y = Neg(c) z = Mul(x, one) }"""
    model, feed = parse(graph, one=f32(1), wide=f32([[1]])), {"x": normal(3)}
    check(model, feed)
    [counts] = primitives(on_mlx(model, device="cpu"), feed)
    assert (counts["Divide"], counts["Multiply"]) == (0, 2)


@pytest.mark.skipif(RUNTIME < (1, 30), reason="the op is newer")
def test_layers_look_their_multimodal_angles_up_once():
    sizes = "rotary_embedding_dim = 8, num_heads = 2"
    turn = f"{MICROSOFT}.MRotaryEmbedding <mrope_section = [2, 1, 1], {sizes}>"
    body = " ".join(f"{after} = {turn} ({before}, at, cos, sin)" for before, after in ("xq", "qk", "ky"))
    tables = {"cos": normal(9, 4), "sin": normal(9, 4)}
    model = parse(f"g (float[1,3,16] x, int64[3,1,3] at) => (y) {{ {body} }}", **tables)
    check(model, feed := {"x": normal(1, 3, 16), "at": np.arange(9).reshape(3, 1, 3)})
    [counts] = primitives(on_mlx(model, device="cpu", compile="never"), feed)
    assert counts["GatherAxis"] == 2
