"""Under `device=auto`, calls that are too small for a GPU run on the CPU provider.

With --host-kernels the CPU device acts as a GPU, so CI sees this too."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import RUNTIME, assert_same, check_error, normal, on_cpu, parse, session_options
from ort_mlx.cli import check, report
from properties import PROPERTIES, Draw
from test_counts import models_of
from workloads import WORKLOADS, noise

needs_bodies = pytest.mark.skipif(RUNTIME < (1, 27), reason="the loop is ONNX Runtime's")


@pytest.fixture
def gpu(host_runner):
    if not host_runner and ort_mlx.get_device() == "cpu":
        pytest.skip("there is no GPU")


def by_default(model, log_level=4, settings=(), **options):
    given = session_options(log_level)
    for key, value in dict(settings).items():
        given.add_session_config_entry(key, value)
    return ort_mlx.session(model.SerializeToString(), given, **options)


def ran(session, feed):
    """The results, and who computed them."""
    with report.collecting(count=True) as events:
        results = session.run(None, feed)
    is_small = bool(report.of_kind(events, "small call"))
    assert is_small or report.of_kind(events, "wait")
    return results, "CPU provider" if is_small else "MLX"


def layer(width=256):
    return parse(
        "g (float[N,K] x) => (y) { a = MatMul(x, w) y = Tanh(a) }", w=normal(width, 8 * width, std=0.05)
    )


def test_each_run_goes_where_its_shapes_say(gpu, capfd):
    model = layer()
    ours, theirs = by_default(model, log_level=1), on_cpu(model)
    for rows, where in [(1, "CPU provider"), (4096, "MLX"), (0, "CPU provider"), (9, "CPU provider")] * 2:
        feed = {"x": normal(rows, 256)}
        results, runner = ran(ours, feed)
        assert runner == where
        assert_same(results, theirs.run(None, feed))
    log = capfd.readouterr().err
    assert "[[1, 256]] imply" in log and log.count("such calls run on the CPU provider") == 2


def test_a_known_small_call_leaves_mlx_alone(gpu):
    ours = by_default(layer())
    ours.run(None, {"x": normal(8, 256)})
    with report.collecting(count=True) as events:
        ours.run(None, {"x": normal(5, 256)})
    assert {it["event"] for it in events} == {"small call", "copy"}


@pytest.mark.skipif(RUNTIME < (1, 28), reason="there is no allocator of ours")
def test_a_large_result_is_not_copied_and_outlives_its_session(gpu):
    model, feeds = (
        parse("g (float[N] x) => (y, z) { y = Neg(x) z = Neg(x) }"),
        [normal(50_000) for _ in range(3)],
    )
    ours = by_default(model)
    ours.run(None, {"x": feeds[0]})
    with report.collecting(count=True) as events:
        results = [ours.run(None, {"x": x}) for x in feeds]
    assert [it["event"] for it in events] == ["small call"] * 3
    del ours
    for x, (y, z) in zip(feeds, results):
        y[:] = 0
        np.testing.assert_array_equal(z, -x)


def test_a_growing_length_is_seldom_surveyed(gpu, capfd):
    ours = by_default(layer(8), log_level=1)
    for rows in range(1, 300):
        ours.run(None, {"x": normal(rows, 8)})
    assert 1 < capfd.readouterr().err.count("imply about") < 25


def test_a_fed_size_counts_as_a_shape(gpu):
    model = parse("g (int64[2] dims, float[1] x) => (y) { a = Expand(x, dims) b = Sin(a) y = ReduceMax(b) }")
    ours = by_default(model)
    runners = [ran(ours, {"dims": np.int64([n, n]), "x": normal(1)})[1] for n in (4, 3000, 3)]
    assert runners == ["CPU provider", "MLX", "CPU provider"]


STAYS = {
    "no fallback": lambda: by_default(layer(), settings={"session.disable_cpu_ep_fallback": "1"}),
    "a chosen device": lambda: by_default(layer(), device="cpu" if ort_mlx.get_device() == "cpu" else "gpu"),
    "precision": lambda: by_default(layer(), precision="fp16"),
    "weights": lambda: by_default(layer(), weights="int4"),
    "a seed": lambda: by_default(parse("g (float[N,K] x) => (y) { y = RandomUniformLike <seed = 1.0> (x) }")),
    "large weights": lambda: by_default(
        parse("g (float[N,K] x) => (y) { i = ArgMax(x) y = Gather(w, i) }", w=np.ones((9 << 20, 1), "f4"))
    ),
    "no CPU kernel": lambda: by_default(
        parse("g (float[N,K] x) => (y) { a = Cast <to = 16> (x) b = Cos(a) y = Cast <to = 1> (b) }")
    ),
}


@pytest.mark.parametrize("make", STAYS.values(), ids=STAYS)
def test_what_stays_on_mlx(gpu, make):
    assert ran(make(), {"x": normal(1, 256)})[1] == "MLX"


def test_a_machine_without_a_gpu_sees_no_change(host_runner):
    if host_runner or ort_mlx.get_device() != "cpu":
        pytest.skip("there is a GPU")
    assert ran(by_default(layer()), {"x": normal(1, 256)})[1] == "MLX"


def test_bad_input_gets_our_message_and_the_session_lives(gpu):
    model = parse("g (int64[N] at) => (y) { a = Neg(at) y = Gather(table, a) }", table=normal(5))
    ours, good = by_default(model), {"at": np.int64([1, 2])}
    for _ in range(2):
        check_error(ours, {"at": np.int64([1, 9])}, "Gather", "-9", "expected")
        results, runner = ran(ours, good)
        assert runner == "CPU provider"
        assert_same(results, on_cpu(model).run(None, good))


LOOP = """g (int64 n, float[2] x, float[2] step) => (y, rows, items) {
    none = SequenceEmpty()
    y, all, rows = Loop(n, "", x, none) <body = b (int64 i, bool c, float[2] a, seq(float) s)
    => (bool d, float[2] next, seq(float) t, float[2] row) <float[2] own = {0.5, 0.25}> {
        d = Identity(c) m = Mul(a, own) t = Identity(s)
        next = If(c) <then_branch = yes () => (float[2] p) { p = Add(m, step) },
                      else_branch = no () => (float[2] q) { q = Add(m, outer) }>
        row = Sub(next, outer) }>
    more = SequenceInsert(all, y) items = ConcatFromSequence <axis = 0> (more) }"""


@needs_bodies
def test_bodies_keep_their_captures_and_constants(gpu):
    model = parse(LOOP, outer=normal(2))
    feed = {"n": np.array(20_000), "x": normal(2), "step": normal(2)}
    with report.collecting(count=True) as events:
        results = by_default(model).run(None, feed)
    assert report.of_kind(events, "small call")
    assert len(report.of_kind(events, "evaluation")) < 1000, "the survey went through every turn"
    assert_same(results, on_cpu(model).run(None, feed))


@needs_bodies
def test_a_long_small_call_can_be_terminated(gpu):
    model = parse(
        """g (int64 n, float[2] x) => (y) { y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] a)
        => (bool d, float[2] next) { d = Identity(c) next = Cos(a) }> }"""
    )
    ours, options = by_default(model), ort.RunOptions()
    threading.Timer(1, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        ours.run(None, {"n": np.array(1 << 50), "x": normal(2)}, options)
    assert ran(ours, {"n": np.array(3), "x": normal(2)})[1] == "CPU provider"


def test_threads_share_a_session_and_memory_can_be_released(gpu):
    model, feeds = layer(), [{"x": normal(1 + n % 7, 256)} for n in range(200)]
    ours, theirs = by_default(model), on_cpu(model)

    def run(feed):
        if len(feed["x"]) == 3:
            ort_mlx.release_memory()
        return ran(ours, feed)

    with ThreadPoolExecutor(4) as pool:
        for feed, (results, runner) in zip(feeds, pool.map(run, feeds)):
            assert runner == "CPU provider"
            assert_same(results, theirs.run(None, feed))
    ours.run(None, feeds[0])
    held = ort_mlx.memory()[-1]["cache"]
    ort_mlx.release_memory()
    assert ort_mlx.memory()[-1]["cache"] < held


def test_every_kind_of_node_survives_being_written_as_a_model(gpu, host_runner):
    small = total = 0
    for name, (generate, tolerance) in PROPERTIES.items():
        for seed in range(3):
            node = generate(Draw(seed, 0, 0))
            try:
                want = on_cpu(node.model()).run(None, node.feed())
            except Exception:  # noqa: BLE001
                continue
            with report.collecting() as events:
                got = by_default(node.model(), compile="never").run(None, node.feed())
            if report.of_kind(events, "loaded")[0]["small_calls"]:
                assert report.of_kind(events, "small call"), f"{name}: {node}"
                assert_same(got, want, tolerance)
                small += 1
            total += 1
    assert small > 0.8 * total


@needs_bodies
def test_silero_vad(gpu, tmp_path):
    workload, feed = WORKLOADS["silero-vad"], {"pieces": noise(8, 1, 576)}
    [path] = models_of(workload, tmp_path)
    with report.collecting() as events:
        got = workload.drive(ort_mlx.session(path))(feed)
    assert len(report.of_kind(events, "small call")) == 8
    assert_same(got, workload.drive(on_cpu(onnx.load(path)))(feed))


def test_check_says_so(gpu, tmp_path):
    onnx.save(layer(), path := tmp_path / "model.onnx")
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)

    def text(*arguments):
        return check.run(parser.parse_args([str(path), *arguments])).text

    assert "too small for the GPU" in text()
    assert "microseconds" in text("--dim", "N=1", "--dim", "K=256")
    assert "CPU provider" not in text("--dim", "N=4096", "--dim", "K=256")


def test_a_4_bit_zero_point_keeps_its_range_on_the_cpu_provider(gpu):
    model = parse(
        "g (float[N] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }", s=np.float32(1)
    )
    model.graph.initializer.append(onnx.helper.make_tensor("z", onnx.TensorProto.UINT4, [], [3]))
    [result], runner = ran(by_default(model), {"x": np.float32([-9, 4, 99])})
    assert (runner, result.tolist()) == ("CPU provider", [-3, 4, 12])
