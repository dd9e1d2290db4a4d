"""Memory and work grow no faster than the job."""

import numpy as np
import ort_mlx
import pytest
from harness import RUNTIME, Node, assert_same, check, check_error, f32, normal, on_cpu, on_mlx, parse
from ort_mlx.cli import report

MIB = 1 << 20


def peak_of(model, feed):
    ours = on_mlx(model, device="cpu")
    assert_same(ours.run(None, feed), on_cpu(model).run(None, feed))
    return ort_mlx.memory()[-1]["working_peak"]


def product(kind):
    return parse(f"g ({kind}[] a, {kind}[] b) => (y) {{ y = MatMul(a, b) }}")


@pytest.mark.parametrize("kind", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(
    "shapes", [[(70, 300), (300, 60)], [(3, 1, 40, 257), (2, 257, 30)], [(12, 33000), (33000, 12)]], ids=str
)
def test_a_large_integer_product_wraps_round_as_the_cpu_providers(kind, shapes):
    rng, limits = np.random.default_rng(0), np.iinfo(kind)
    drawn = [rng.integers(limits.min, limits.max, it, kind, endpoint=True) for it in shapes]
    all_ones = [np.full(it, -1).astype(kind) for it in shapes]
    ours, theirs = on_mlx(product(kind)), on_cpu(product(kind))
    for feed in (dict(zip("ab", it)) for it in (drawn, all_ones)):
        assert_same(ours.run(None, feed), theirs.run(None, feed))


def test_an_integer_product_holds_no_term_for_each_multiplication():
    feed = {name: np.ones((300, 300), "i4") for name in "ab"}
    assert peak_of(product("int32"), feed) < 300**3 * 4 / 4


WIDE_WINDOWS = {
    "peaks and their places": Node("MaxPool", normal(1, 16, 128, 128), kernel_shape=[15, 15], outputs=2),
    "dilated peaks": Node(
        "MaxPool", normal(1, 16, 128, 128), kernel_shape=[15, 15], dilations=[2, 3], strides=[2, 1]
    ),
    "dilated means": Node(
        "AveragePool", normal(1, 16, 16000), kernel_shape=[101], dilations=[3], pads=[7, 9]
    ),
    "a resize both ways": Node(
        "Resize", normal(1, 3, 32, 2048), None, f32([1, 1, 64, 1 / 64]), mode="linear"
    ),
}


@pytest.mark.parametrize("node", WIDE_WINDOWS.values(), ids=WIDE_WINDOWS)
def test_a_window_does_not_multiply_the_memory(node):
    assert peak_of(node.model(), node.feed()) < 32 * MIB


@pytest.mark.parametrize(
    ("keys", "attributes"),
    [(2600, {"is_causal": 1}), (2000, {"softcap": 3.0}), (2400, {"is_causal": 1})],
    ids=str,
)
def test_scores_that_are_stored_come_a_part_at_a_time(keys, attributes):
    rng, (q, k) = np.random.default_rng(0), (normal(1, 24, n, 4) for n in (2600, keys))
    mask = None if keys == 2600 else rng.random((2600 if "softcap" in attributes else 1, keys)) < 0.9
    node = Node("Attention", q, k, k, mask, opset=23, **attributes)
    ours = on_mlx(node.model(), device="cpu")
    [got] = ours.run(None, node.feed())
    assert ort_mlx.memory()[-1]["working_peak"] < 24 * 2600 * keys * 4, "as much as all the scores"
    for row in 0, 267, 268, 1500, 2599:
        scores = k[0] @ q[0, :, row, :, None] / 2
        seen = np.ones(keys, bool) if mask is None else mask[row % len(mask)].copy()
        if "softcap" in attributes:
            scores = 3 * np.tanh(scores / 3)
        else:
            seen[row + 1 :] = False
        weights = np.exp(scores) * seen[:, None]
        assert_same([got[0, :, row]], [(weights * k[0]).sum(1) / weights.sum(1)], 1e-4)


REGION_OPS = {
    "average": "y = RoiAlign <output_height = 4, output_width = 4> (x, boxes, images)",
    "greatest": 'y = RoiAlign <output_height = 4, output_width = 4, mode = "max"> (x, boxes, images)',
    "pooled": "y = MaxRoiPool <pooled_shape = [4, 4]> (x, numbered)",
}


def regions(op, boxes, channels):
    inputs = "float[N,C,H,W] x, float[R,4] boxes, int64[R] images, float[R,5] numbered"
    images = np.arange(len(boxes)) % 2
    feed = {"x": normal(2, channels, 120, 120), "boxes": np.float32(boxes), "images": images}
    feed["numbered"] = np.column_stack([images, boxes]).astype("f4")
    return parse(f"g ({inputs}) => (y) {{ {op} }}", opset=21), feed


@pytest.mark.parametrize("op", REGION_OPS.values(), ids=REGION_OPS)
def test_one_large_region_does_not_make_the_others_large(op):
    boxes = np.tile([10, 10, 14, 14], (400, 1))
    boxes[7] = [0, 0, 119, 119]
    assert peak_of(*regions(op, boxes, 64)) < 40 * MIB


@pytest.mark.parametrize("op", REGION_OPS.values(), ids=REGION_OPS)
def test_regions_of_many_sizes_keep_their_order(op):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 50, (60, 2))
    check(*regions(op, np.hstack([corners, corners + 2 ** rng.uniform(0, 6, (60, 2))]), 3), tolerance=1e-4)


def test_very_many_regions_are_pooled_a_part_at_a_time():
    op = "y = RoiAlign <output_height = 4, output_width = 4, sampling_ratio = 2> (x, boxes, images)"
    corners = np.random.default_rng(0).uniform(0, 100, (2100, 2))
    check(*regions(op, np.hstack([corners, corners + 9]), 64), tolerance=1e-4)


def changing_a_sequence(change):
    return parse(
        f"""g (int64 n, float[4] start) => (y) {{
            none = SequenceEmpty()
            last, all = Loop(n, "", start, none) <body = turn (int64 i, bool c, float[4] a, seq(float[4]) old)
                => (bool d, float[4] b, seq(float[4]) new) {{
                d = Identity(c)
                b = Add(a, start)
                {change}
            }}>
            y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        }}""",
        two=np.int64(2),
    )


CHANGES = {
    "at the end": "new = SequenceInsert(old, b)",
    "in the middle": "half = Div(i, two) new = SequenceInsert(old, b, half)",
    "with erasing": """one = SequenceInsert(old, b) both = SequenceInsert(one, a) half = Div(i, two)
        taken = SequenceAt(both, half) rest = SequenceErase(both, half) gone = SequenceErase(rest)
        new = SequenceInsert(gone, taken)""",
}


@pytest.mark.skipif(RUNTIME < (1, 27), reason="the loop is ONNX Runtime's")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_loop_may_change_a_long_sequence_anywhere(change):
    check(changing_a_sequence(change), *({"n": np.array(n), "start": normal(4)} for n in (128, 129, 300)))


@pytest.mark.skipif(RUNTIME < (1, 27), reason="the loop is ONNX Runtime's")
def test_a_loop_that_appends_keeps_no_graph_for_each_length():
    ours = on_mlx(changing_a_sequence(CHANGES["at the end"]))
    with report.collecting() as events:
        ours.run(None, {"n": np.array(300), "start": normal(4)})
    assert len(report.of_kind(events, "graph")) < 10


def lstm():
    return parse(
        'g (float[T,1,8] x) => (y) { y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r) }',
        w=normal(2, 32, 8, std=0.1),
        r=normal(2, 32, 8, std=0.1),
    )


def ways_of(session, lengths):
    with report.collecting() as events:
        for length in lengths:
            session.run(None, {"x": normal(length, 1, 8)})
    return [it["way"] for it in report.of_kind(events, "graph")]


def test_a_huge_graph_is_never_compiled():
    ours = on_mlx(lstm(), device="cpu")
    assert ways_of(ours, [3, 3, 3, 4000, 4000]) == ["built", "compiled", "built", "built"]


def test_large_graphs_are_not_kept_for_each_length():
    lengths = range(1400, 1412)
    ways = ways_of(on_mlx(lstm(), device="cpu"), [*lengths, *lengths])
    assert 0 < ways.count("recorded") < len(lengths)


def test_graphs_count_toward_the_budget():
    idle, other = on_mlx(lstm(), device="cpu"), on_mlx(lstm(), device="cpu")
    ort_mlx.release_memory()
    assert ways_of(idle, [1400, 1401, 1400, 1401, 1400]).count("recorded") == 2
    try:
        ort_mlx.set_memory_budget(ort_mlx.process_memory()["active"] + 8 * MIB, 0)
        ways_of(other, [1])
        assert ways_of(idle, [1400]) == ["built"]
    finally:
        ort_mlx.set_memory_budget()


TURN = "at = Cast <to = 7> (a) row = Gather(table, at) b = Add(a, step)"
COUNTED = {
    "passed on": f"""y, rows = Loop(n, "", x) <body = t (int64 i, bool c, float[1] a)
        => (bool d, float[1] b, float[1] row) {{ d = Identity(c) {TURN} }}>""",
    "constant": f"""y, rows = Loop(n, yes, x) <body = t (int64 i, bool c, float[1] a)
        => (bool d, float[1] b, float[1] row) {{ d = Identity(yes) {TURN} }}>""",
    "scan": f"""s = Unsqueeze(n, zero) steps = Expand(one, s)
        y, rows = Scan(x, steps) <num_scan_inputs = 1, body = t (float[1] a, float each)
        => (float[1] b, float[1] row) {{ {TURN.replace("step", "each")} }}>""",
}


@pytest.mark.skipif(RUNTIME < (1, 27), reason="the loop is ONNX Runtime's")
@pytest.mark.parametrize("loop", COUNTED.values(), ids=COUNTED)
def test_a_counted_loop_seldom_waits_and_still_makes_its_checks(loop):
    constants = {"step": np.float32([1]), "one": np.float32([1]), "yes": True, "zero": np.int64([0])}
    model = parse(f"g (int64 n, float[1] x) => (y, rows) {{ {loop} }}", table=normal(300), **constants)
    ours, feed = on_mlx(model, device="cpu"), {"n": np.array(300), "x": np.float32([0])}
    with report.collecting(count=True) as events:
        got = ours.run(None, feed)
    assert_same(got, on_cpu(model).run(None, feed))
    assert len(report.of_kind(events, "wait")) < 10
    for turns in 301, 1000:
        check_error(ours, feed | {"n": np.array(turns)}, "Gather", "expected")
    assert_same(ours.run(None, feed), got)
