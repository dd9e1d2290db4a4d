"""Our kernels against float64: on the GPU, on the host with --host-kernels, or else their composed forms."""

import kernel_cases as cases
import numpy as np
import pytest
from harness import assert_same, check_error, i64, on_cpu, on_mlx

# Each a share of the largest value. Half precision rounds the result, and for attention also Y.
TOLERANCES = {"f4": 1e-5, "f2": 4e-3, "bf16": 3e-2}


def assert_close(got, want, tolerance):
    for ours, exact in zip(got, want, strict=True):
        assert ours.shape == exact.shape
        np.testing.assert_allclose(ours.astype("f8"), exact, 0, tolerance * np.abs(exact).max(initial=0))


# Shape, axis and launches. One launch is a whole axis, and each two more are a level of runs.
SCANS = [
    ([3], 0, 1),
    ([70, 5], -1, 1),
    ([5, 131], 1, 1),
    ([3, 2500], 1, 3),
    ([40001], 0, 3),
    ([2, 63, 7], 1, 1),
    ([2, 201, 5], -2, 3),
    ([2309, 2], 0, 5),
    ([4, 1, 3], 1, 0),
    ([0, 9], 1, 0),
    ([3, 0], 1, 0),
]


@pytest.mark.parametrize("kind", ["f4", "f2", "bf16", "i4", "i8"])
@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_cumulative_sum(run, kind, reverse, exclusive):
    rng, models = np.random.default_rng(reverse + 2 * exclusive), {}
    for shape, axis, launches in SCANS:
        limits = np.iinfo(kind) if kind[0] == "i" else None
        x = rng.integers(limits.min, limits.max, shape, kind) if limits else cases.draw(rng, shape, kind)
        feed, options = {"x": x.T.copy(), "axis": i64(axis)}, {"reverse": reverse, "exclusive": exclusive}
        if x.ndim not in models:
            models[x.ndim] = cases.model_of("CumSum", feed, "y", "xy" * (kind == "bf16"), "x", **options)
        got, want = run(models[x.ndim], feed, launches), [cases.cumulative_sum(x, axis, **options)]
        assert_same(got, want) if limits else assert_close(got, want, TOLERANCES[kind])


def test_cumulative_sum_with_a_new_axis_for_the_same_shape(run):
    x = np.arange(36, dtype="i4").reshape(6, 6)
    model = cases.model_of("CumSum", {"x": x, "axis": i64(0)}, "y")
    for axis in (0, 0, 0, 1, 1, -2):
        assert_same(run(model, {"x": x, "axis": i64(axis)}, 1), [x.cumsum(axis, "i4")])


def test_half_precision_is_summed_in_float32(run):
    feed = {"x": np.ones(5000, "f2"), "axis": i64(0)}
    assert run(cases.model_of("CumSum", feed, "y"), feed, 3)[0][-1] == 5000


def edge_blocks():
    ties = np.r_[127, np.arange(-127, 127) + 0.5, np.nextafter(np.float32(0.5), np.float32(0))]
    ramp, special = np.linspace(-1, 1, 256), np.r_[np.nan, np.inf, -np.inf, np.zeros(253)]
    blocks = [
        ties,
        0 * ramp,
        special,
        special + ramp,
        *(ramp * peak for peak in (1e-40, 1e-9, 1.1e-5, 1e7, 3e38)),
    ]
    return np.float32(blocks)


@pytest.mark.parametrize("kind", ["f4", "f2", "bf16"])
def test_blockwise_quantization(run, kind):
    rng = np.random.default_rng(0)
    tensors = [
        cases.draw(rng, shape, kind, 3) for shape in ([], [3], [256], [2, 131], [5, 7, 37], [4, 512], [0, 3])
    ]
    for x in tensors + [edge_blocks()] * (kind == "f4"):
        want = cases.quantize(x)
        model = cases.model_of(
            "BlockwiseQuantize", {"x": x}, "qso", "x" * (kind == "bf16"), "x" * (x.ndim > 0)
        )
        feed, stored = {"x": x.T.copy()}, {"q": want[0], "scales": want[1]}
        back = cases.model_of("BlockwiseDequantize", stored, "y")
        for results in (
            run(model, feed, x.size > 0),
            *(on_cpu(model).run(None, feed) for _ in range(kind != "bf16")),
        ):
            for got, exact in zip(results, want, strict=True):
                np.testing.assert_array_equal(got, exact, strict=True)
        for (got,) in run(back, stored, x.size > 0), on_cpu(back).run(None, stored):
            np.testing.assert_array_equal(got, cases.dequantize(*want[:2]), strict=True)


def test_quantizing_at_the_edges():
    q, scales, _ = cases.quantize(edge_blocks())
    assert scales.tolist() == [1, 1, 1, np.float16(1 / 127), 1, 2**-24, 2**-24, 65504, 65504]
    assert q[0, [127, 128, 129, 255]].tolist() == [-1, 1, 2, 0]
    assert q[2, :4].tolist() == [0, 127, -127, 0]


# Batch, heads, key heads, queries, keys, head size and value head size; then type, mask and causality.
ATTENTION = [
    ((2, 4, 2, 37, 45, 32, 32), "f4", None, False),
    ((1, 1, 1, 1, 2, 32, 32), "f4", None, False),
    ((1, 2, 1, 70, 67, 64, 64), "f4", None, True),
    ((1, 1, 1, 33, 100, 64, 64), "f4", None, True),
    ((2, 2, 2, 9, 35, 37, 37), "f4", "bool", True),
    ((1, 1, 1, 1, 7, 37, 37), "f4", "bool", False),
    ((2, 2, 1, 35, 9, 40, 56), "f4", "additive", False),
    ((1, 2, 1, 20, 34, 40, 56), "f4", "lowest", False),
    ((1, 1, 1, 34, 34, 120, 120), "f4", None, False),
    ((1, 2, 1, 41, 18, 128, 128), "f2", "additive", True),
    ((1, 2, 2, 17, 40, 80, 80), "bf16", "bool", False),
    ((2, 2, 1, 5, 6, 16, 16), "f4", "additive", True),
    ((1, 1, 1, 5, 6, 160, 160), "f2", "bool", False),
    ((0, 2, 1, 5, 6, 32, 32), "f4", None, False),
    ((1, 2, 1, 0, 6, 32, 32), "f4", None, False),
]


@pytest.mark.parametrize(("sizes", "kind", "mask", "causal"), ATTENTION, ids=str)
def test_attention_gradient(run, sizes, kind, mask, causal):
    launches, outputs = 3 * (32 <= sizes[-1] <= 128 and 0 not in sizes), ["dQ", "dK", "dV"]
    for seed, scale, transposed in [(0, None, []), (1, 0.25, ["Q", "K", "V", "Y", "dY", "mask"])]:
        feed, want = cases.attention_case(seed, sizes, kind, mask, causal, scale)
        feed = {name: it.T.copy() if name in transposed else it for name, it in feed.items()}
        bfloat = [it for it in [*feed, *outputs] if kind == "bf16" and it != "mask"]
        attributes = {"is_causal": causal} | ({"scale": scale} if scale else {})
        model = cases.model_of("AttentionGrad", feed, outputs, bfloat, transposed, **attributes)
        assert_close(run(model, feed, launches), want, TOLERANCES[kind])
        if kind != "bf16" and 0 not in sizes:
            assert_close(on_cpu(model).run(None, feed), want, TOLERANCES[kind])


@pytest.mark.parametrize("dims", [[2, 1, 1, 1], [1, 2, 9, 1], [9, 1], [1], []], ids=str)
def test_a_mask_that_is_the_same_for_all_keys_changes_no_gradient(run, dims):
    feed, want = cases.attention_case(0, (2, 2, 1, 9, 35, 40, 56))
    feed["mask"] = cases.draw(np.random.default_rng(0), dims, "f4")
    assert_close(run(cases.model_of("AttentionGrad", feed, "abc"), feed, 3), want, TOLERANCES["f4"])


def test_attention_gradient_repeats_exactly(run):
    feed, _ = cases.attention_case(0, (1, 4, 1, 40, 40, 32, 32))
    model = cases.model_of("AttentionGrad", feed, "abc")
    first, second = (run(model, feed, 3) for _ in range(2))
    assert all(np.array_equal(*pair) for pair in zip(first, second))


# Batch, tokens, heads, key heads, head size and turned pairs; then type, packing and interleaving.
PROMPTS = [
    ((1, 1, 9, 3, 64, 32), "f2", True, False),
    ((2, 5, 4, 2, 16, 8), "f4", False, True),
    ((3, 7, 3, 1, 24, 5), "f4", False, False),
    ((2, 3, 2, 2, 16, 3), "bf16", True, True),
    ((2, 3, 2, 1, 8, 0), "f4", False, False),
    ((1, 1, 1, 1, 2, 1), "f4", True, False),
    ((1, 4, 2, 1, 7, 2), "f4", True, False),
]


@pytest.mark.parametrize(("sizes", "kind", "packed", "interleaved"), PROMPTS, ids=str)
def test_rotating_heads(run, sizes, kind, packed, interleaved):
    for transposed in False, True:
        model, feed, want = cases.prompt_case(sizes, kind, packed, interleaved, transposed)
        assert_close(run(model, feed, sizes[4] % 2 == 0), want, TOLERANCES[kind])


@pytest.mark.parametrize("kind", ["f4", "f2", "bf16"])
def test_adding_and_normalizing(run, kind):
    for shape in (
        [1, 1, 576],
        [2, 3, 131],
        [5, 2050],
        [1, 1500],
        [2, 8200],
        [1, 2, 128],
        [2, 2, 127],
        [0, 3, 256],
    ):
        model, feed, want = cases.residual_case(shape, kind, transposed=shape[0] > 1)
        assert_close(run(model, feed, shape[-1] >= 128 and 0 not in shape), want, TOLERANCES[kind])


@pytest.mark.parametrize(
    "norm",
    [
        "LayerNormalization(s, gain)",
        "LayerNormalization(s, gain, shift)",
        "SimplifiedLayerNormalization(s, gain)",
    ],
)
@pytest.mark.parametrize("carried", ["s", "n"])
def test_adding_and_normalizing_mixed_types(run, norm, carried):
    for shape in [2, 3, 131], [5, 644]:
        model, feed, want = cases.mixed_residual_case(shape, norm, carried)
        assert_close(run(model, feed, 1), want, TOLERANCES["f2"])


def test_operands_that_do_not_fit_are_named():
    feed, _ = cases.attention_case(0, (1, 2, 1, 3, 4, 8, 8), mask="bool")
    session = on_mlx(cases.model_of("AttentionGrad", feed, "abc"))
    check_error(session, feed | {"dY": feed["K"]}, 'AttentionGrad "node"', "dY has shape [1, 1, 4, 8]")
    check_error(session, feed | {"mask": feed["mask"][..., :3]}, "does not broadcast to the scores")
    feed = {"q": np.zeros(300, "i1"), "scales": np.ones(1, "f2")}
    session = on_mlx(cases.model_of("BlockwiseDequantize", feed, "y"))
    check_error(session, feed, "scales has shape [1], expected [2] for 300 values")
