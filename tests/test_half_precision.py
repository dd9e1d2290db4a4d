"""float16 keeps float32's range between nodes, while products stay in half precision."""

import numpy as np
import onnxruntime as ort
import ort_mlx
import pytest
from harness import (
    RUNTIME,
    assert_same,
    check,
    check_error,
    i64,
    make_model,
    normal,
    on_cpu,
    on_mlx,
    parse,
    primitives,
)
from ort_mlx.cli import report
from test_random_graphs import Graph

WIDTH, HALF, FLOAT = 128, 10, 1


def f16(values):
    return np.array(values, np.float16)


def repeats(session, feed):
    with report.collecting() as events:
        session.run(None, feed)
    return len(report.of_kind(events, "overflow"))


class Large(Graph):
    """Every value is [N, T, WIDTH]. `sizes` has their rough magnitudes, which go far beyond float16."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype, self.sizes = dtype, {"x": 300}

    def number(self, value):
        return self.constant(f16(value).astype(self.dtype))

    def weight(self, *shape, mean=0, std=WIDTH**-0.5):
        return self.number(self.rng.normal(mean, std, shape))

    def scaled(self, x, factor):
        """In steps that float16 holds."""
        for _ in range(3):
            x = self.op("Mul", x, self.number(factor ** (1 / 3)))
        return x

    def unit(self, x):
        return self.op("Div", x, self.op("ReduceMax", self.op("Abs", x)))

    def grow(self, a, b):
        op, size, other = self.op, self.sizes[a], self.sizes[b]
        own_type, square = HALF if self.dtype == "f2" else FLOAT, (WIDTH, WIDTH)

        def turned(x):
            return op("Transpose", x, perm=[0, 2, 1])

        def product(x):
            return op("MatMul", x, self.weight(*square))

        def gain():
            return self.weight(WIDTH, mean=1, std=0.1)

        def attention():
            keys = turned(product(self.scaled(self.unit(b), 0.02)))
            scores = op("Mul", op("MatMul", product(self.scaled(a, 9e4 / size)), keys), self.number(2e-4))
            return op("MatMul", op("Softmax", scores), product(a))

        def last_then_first(x):
            parts = [op("Slice", x, i64([start]), i64([end]), i64([2])) for start, end in [(9, 999), (0, 9)]]
            return op("Concat", *parts, axis=2)

        steps = [
            lambda: (self.scaled(a, 300), size * 300),
            lambda: (op("Mul", a, b), size * other),
            lambda: (op("Add", a, b), size + other),
            lambda: (op("Relu", product(a)), size),
            lambda: (op("Add", product(a), self.weight(WIDTH)), size),
            lambda: (product(product(a)), size),
            lambda: (op("Tanh", self.scaled(product(a), 0.3 / size)), 1),
            lambda: (op("Div", b, op("ReduceL2", product(a), i64([2]))), other / size / 11),
            lambda: (op("LayerNormalization", op("Add", product(a), b), gain(), gain()), 1),
            lambda: (op("RMSNormalization", op("Add", b, product(a)), gain()), 1),
            lambda: (op("LayerNormalization", product(a), gain()), 1),
            lambda: (turned(op("Conv", turned(a), self.weight(*square, 3), pads=[1, 1])), size),
            lambda: (op("Gelu", last_then_first(product(a))), size),
            lambda: (op("CumSum", product(a), i64(1)), size * 2),
            lambda: (op("Cast", op("Neg", op("Cast", a, to=FLOAT)), to=own_type), size),
            lambda: (attention(), size),
        ]
        name, size = steps[self.rng.integers(len(steps))]()
        if not 1 <= size <= 1e8:
            name, size = self.scaled(self.unit(name), 3000), 1000
        self.sizes[name] = size
        return name


def large_graph(seed, dtype):
    graph, values = Large(seed, dtype), ["x"]
    for _ in range(7):
        values.append(graph.grow(*map(str, graph.rng.choice(values[-3:], 2))))
    shapes = [(n, t, WIDTH) for n, t in graph.rng.integers(1, 5, (2, 2))]
    feeds = [
        {"x": f16(graph.rng.normal(0, std, shapes[which])).astype(dtype)}
        for which, std in [(0, 300), (0, 200), (0, 400), (1, 300), (0, 250), (1, 300)]
    ]
    outputs = [graph.unit(value) for value in values[-2:]]
    return make_model(graph.nodes, feeds[0], outputs, graph.weights, 23), feeds


def test_graphs_with_large_values(seeds, record_property):
    """The CPU provider overflows in some moves and norms, so the same graph in float32 is the reference."""
    repeated = 0
    for seed in seeds:
        (model, feeds), (wide_model, wide_feeds) = large_graph(seed, "f2"), large_graph(seed, "f4")
        ours, narrowed, reference = on_mlx(model), on_mlx(wide_model, precision="fp16"), on_cpu(wide_model)
        repeated += repeats(ours, feeds[0])
        for feed, wide_feed in zip(feeds, wide_feeds):
            want = reference.run(None, wide_feed)
            try:
                assert_same(ours.run(None, feed), [f16(it) for it in want], 1e-2)
                assert_same(narrowed.run(None, wide_feed), want, 1e-2)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error
    assert len(seeds) / 5 <= repeated < len(seeds), "both ways must be drawn"
    record_property("generated models compared with the CPU provider", 2 * len(seeds))


WEIGHTS = {
    "w": normal(WIDTH, WIDTH, dtype="f2"),
    "filters": normal(9, WIDTH, 1, dtype="f2"),
    "packed": np.random.default_rng(0).integers(0, 256, [512, 4, 16], "u1"),
    "scales": normal(512, 4, dtype="f2", std=0.2),
    "experts": normal(2, WIDTH, WIDTH, dtype="f2"),
    "thrice": normal(WIDTH, 3 * WIDTH, dtype="f2", std=1e-5) * f16([1] * 2 * WIDTH + [6e4] * WIDTH),
    "bias": normal(3 * WIDTH, dtype="f2"),
    "tiny": f16(2**-16),
    "large": f16(6e4),
    "hidden": f16(-np.inf),
    "rows": i64([-1, WIDTH]),
    "first": i64([0]),
    "pair": i64([0, 1]),
    "yes": np.array(True),
}
PRODUCT = "p = MatMul(x, w) s = Mul(p, tiny)"
# In each, a product is beyond float16 for a large x, and what follows would take its infinity for a number.
OVERFLOWS = {
    "saturating": f"{PRODUCT} y = Tanh(s)",
    "reciprocal": "p = MatMul(x, w) a = Abs(p) m = ReduceMax(a) y = Div(x, m)",
    "maximum": f"{PRODUCT} y = Min(s, tiny)",
    "comparison": "p = MatMul(x, w) twice = Add(large, large) y = Greater(p, twice)",
    "position": f"{PRODUCT} y = ArgMax <axis = 2> (s)",
    "size": "p = MatMul(x, w) twice = Add(large, large) m = Less(p, twice) y = NonZero(m)",
    "index": f"{PRODUCT} a = Abs(s) i = Cast <to = 7> (a) y = Gather(bias, i)",
    "threshold": f"{PRODUCT} y = ThresholdedRelu <alpha = -9.0> (s)",
    "float32 result": "p = MatMul(x, w) y = Cast <to = 1> (p)",
    "large operand": "a = Mul(x, large) b = MatMul(a, w) c = Mul(b, tiny) y = Mul(c, tiny)",
    "convolution": "t = Transpose <perm = [0, 2, 1]> (x) c = Conv(t, filters) y = Mul(c, tiny)",
    "activated Gemm": """r = Reshape(x, rows) y = com.microsoft.FusedGemm
        <activation = "HardSigmoid", activation_alpha = 1e-6, activation_beta = 0.5> (r, w)""",
    "Einsum": 'p = Einsum <equation = "bij,jk->bik"> (x, w) y = Mul(p, tiny)',
    "4 bits": """a = Neg(x) p = com.microsoft.MatMulNBits <K = 128, N = 512, bits = 4, block_size = 32>
        (a, packed, scales) y = Mul(p, tiny)""",
    "projected attention": "p = com.microsoft.Attention <num_heads = 2> (x, thrice, bias) y = Mul(p, tiny)",
    "keys": """k = MatMul(x, w) a = Mul(x, tiny) q = Mul(a, large) t = Transpose <perm = [0, 2, 1]> (k)
        s = MatMul(a, t) d = Mul(s, tiny) m = Softmax(d) y = MatMul(m, a)""",
    "heads": """k = MatMul(x, w) a = Mul(x, tiny)
        y = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 1e-5> (a, k, a)""",
    "branch": f"""y = If(yes) <then_branch = a () => (float16[?,?,?] r) {{ {PRODUCT} r = Tanh(s) }},
        else_branch = b () => (float16[?,?,?] n) {{ n = Neg(x) }}>""",
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_run_is_repeated_only_when_a_product_overflows(name):
    if name == "branch" and RUNTIME < (1, 27):
        pytest.skip("older releases keep control flow")
    model = parse(f"g (float16[B,T,{WIDTH}] x) => (y) {{ {OVERFLOWS[name]} }}", **WEIGHTS)
    x = np.random.default_rng(1).normal(size=(2, 3, WIDTH))
    large, small = {"x": f16(x * 9000)}, {"x": f16(x / 64)}
    assert np.isfinite(on_cpu(model).run(None, large)[0]).all()
    check(model, large)
    session = on_mlx(model)
    assert [repeats(session, feed) for feed in [small, large] * 3] == [0, 1] * 3


@pytest.mark.parametrize(("gain", "weights", "shift"), [(1, 9000, 0), (9000, 1, 0), (1, 1, 9000), (1, 1, 0)])
def test_keys_of_normalized_rows_are_marked_only_if_they_can_overflow(gain, weights, shift):
    body = """s = Add(x, x) n = LayerNormalization(s, gain, shift) k = MatMul(n, keys) a = Mul(x, tiny)
        y = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 1e-5> (a, k, a)"""
    constants = {"gain": f16([gain] * WIDTH), "shift": f16([shift] * WIDTH), "keys": WEIGHTS["w"] * weights}
    model = parse(f"g (float16[B,T,{WIDTH}] x) => (y) {{ {body} }}", tiny=f16(2**-4), **constants)
    feed, overflows = {"x": normal(2, 3, WIDTH, dtype="f2")}, max(gain, weights, shift) > 1
    check(model, feed)
    assert repeats(on_mlx(model), feed) == overflows
    if not overflows:
        marked = parse(
            f"g (float16[B,T,{WIDTH}] x) => (y) {{ {body} }}",
            tiny=f16(2**-4),
            **constants | {"keys": WEIGHTS["w"] * 900},
        )
        plain, careful = (primitives(on_mlx(it), feed, fused=False)[0] for it in (model, marked))
        assert careful["Subtract"] - plain["Subtract"] == 2


def test_an_infinite_result_or_a_nan_input_is_passed_on():
    model = parse(f"g (float16[B,{WIDTH}] x) => (p, y) {{ {PRODUCT} y = Tanh(s) }}", **WEIGHTS)
    x = normal(4, WIDTH, dtype="f2")
    x[1, 0], x[2, 0], x[3, 0] = np.nan, np.inf, 6e4
    check(model, {"x": x})


def test_a_mask_of_minus_infinity_repeats_nothing():
    body = "p = MatMul(x, w) m = Where(keep, p, hidden) y = Softmax(m) z = Add(m, m)"
    model = parse(f"g (float16[B,{WIDTH}] x, bool[B,?] keep) => (y, z) {{ {body} }}", **WEIGHTS)
    feed = {"x": normal(2, WIDTH, dtype="f2", std=0.1), "keep": normal(2, WIDTH) > 0}
    check(model, feed)
    assert repeats(on_mlx(model), feed) == 0


def test_a_bad_index_is_still_an_error_after_an_overflow():
    body = f"{PRODUCT} i = Cast <to = 7> (s) y = Gather(pair, i)"
    session = on_mlx(parse(f"g (float16[B,{WIDTH}] x) => (y) {{ {body} }}", **WEIGHTS))
    check_error(session, {"x": normal(2, WIDTH, dtype="f2", std=9000)}, "Gather", "expected -2 to 1")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("float", "a = Cast <to = 10> (x) y = Div(a, large)"),
        ("float", "a = Cast <to = 10> (x) y = Cast <to = 1> (a)"),
        ("float", "a = Cast <to = 10> (x) b = Identity(a) y = Cast <to = 1> (b)"),
        ("int64", "a = Cast <to = 10> (x) y = Div(a, large)"),
        ("float16", "a = Mul(x, x) y = Cast <to = 7> (a)"),
        ("float16", "a = Mul(x, x) y = IsInf(a)"),
    ],
)
def test_the_models_own_casts_round_where_the_cpu_providers_do(kind, body):
    x = np.array([51, 2049, 1e3 if kind == "float16" else 1e5]).astype({"float": "f4"}.get(kind, kind))
    check(parse(f"g ({kind}[N] x) => (y) {{ {body} }}", **WEIGHTS), {"x": x})


def test_weights_and_products_stay_in_half_precision():
    body = "a = Tanh(x) p = MatMul(a, w) y = Sigmoid(p)"
    model = parse(f"g (float16[B,1024] x) => (y) {{ {body} }}", w=normal(1024, 1024, dtype="f2"))
    session, feed = on_mlx(model), {"x": normal(3, 1024, dtype="f2")}
    assert len(primitives(session, feed)) == 1
    assert ort_mlx.memory()[-1]["weights"] == pytest.approx(2 * 1024 * 1024, rel=0.02)


def test_a_decoders_cache_survives_a_repeated_run():
    """The stream overflows after attention, whose cache must get each row once."""
    model = parse(
        f"""g (float16[1,S,{WIDTH}] x, float16[1,2,P,64] past_k, float16[1,2,P,64] past_v, int32[1] last,
            int32 total, float16 gain) => (y, k, v) {{
            h = MatMul(x, small)
            a, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
                (h, h, h, past_k, past_v, last, total)
            b = Mul(a, gain) p = MatMul(b, w) y = Div(p, gain) }}""",
        small=normal(WIDTH, WIDTH, dtype="f2", std=0.1),
        w=WEIGHTS["w"],
    )
    session, reference = on_mlx(model, kv_cache="device"), on_cpu(model)
    binding, caches = session.io_binding(), [np.zeros((1, 2, 8, 64), "f2") for _ in "kv"]
    pasts = [it.copy() for it in caches]
    binding.bind_output("y")
    for name, cache in zip("kv", caches):
        value = ort.OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(f"past_{name}", value)
        binding.bind_ortvalue_output(name, value)
    for total, gain in enumerate([1, 1, 3e4, 1, 3e4, 3e4, 1], 1):
        feed = {"x": normal(1, 1, WIDTH, dtype="f2"), "last": np.int32([total - 1]), "gain": f16(gain)}
        feed["total"] = np.array(total, "i4")
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        with report.collecting() as events:
            session.run_with_iobinding(binding)
        y, *pasts = reference.run(None, feed | {"past_k": pasts[0], "past_v": pasts[1]})
        assert_same([binding.get_outputs()[0].numpy(), *caches], [y, *pasts])
        assert len(report.of_kind(events, "overflow")) == (gain > 1)
