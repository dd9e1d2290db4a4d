"""`RunOptions.terminate` stops a loop that runs inside a partition."""

import time
from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import ort_mlx
import pytest
from harness import RUNTIME, f32, i64, on_mlx, parse, session_options

pytestmark = pytest.mark.skipif(RUNTIME < (1, 27), reason="older releases drive loops themselves")

BODY = """body = turn (int64 i, bool go, float[2] a) => (bool on, float[2] b)
    { on = Identity(go) b = Add(a, one) }"""
LOOPS = {
    "counted": f'y = Loop(turns, "", x) <{BODY}>',
    "until": """y = Loop("", yes, x) <body = turn (int64 i, bool go, float[2] a) => (bool on, float[2] b) {
        next = Add(i, step) on = Less(next, turns) b = Add(a, one) }>""",
    "in a branch": f"""y = If(yes) <then_branch = t () => (float[2] z) {{ z = Loop(turns, "", x) <{BODY}> }},
        else_branch = e () => (float[2] w) {{ w = Neg(x) }}>""",
}
# Were the flag ignored, a test would fail in a few minutes and not hang.
MANY = 10**7


def model(loop="counted"):
    inputs = "int64 turns, float[2] x, bool yes"
    return parse(f"g ({inputs}) => (float[2] y) {{ {LOOPS[loop]} }}", one=f32(1), step=i64(1))


def run(session, turns, options=None):
    return session.run(None, {"turns": i64(turns), "x": f32([0, 1]), "yes": i64(1).astype("?")}, options)[0]


def warmed(session):
    """A GPU takes seconds to compile the kernels of a first run, and cannot be stopped meanwhile."""
    run(session, 20)
    return session


def assert_stops(running, options):
    time.sleep(0.3)
    assert not running.done()
    options.terminate = True
    assert "terminate flag" in str(running.exception(timeout=5))


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_stops_and_the_session_lives(loop):
    session, options = warmed(on_mlx(model(loop))), ort.RunOptions()
    with ThreadPoolExecutor() as pool:
        assert_stops(pool.submit(run, session, MANY, options), options)
    options.terminate = False
    assert list(run(session, 3, options)) == [3, 4]


def test_only_the_run_whose_flag_is_set_stops():
    session, options = warmed(on_mlx(model())), [ort.RunOptions(), ort.RunOptions()]
    with ThreadPoolExecutor() as pool:
        for it in zip([pool.submit(run, session, MANY, it) for it in options], options):
            assert_stops(*it)


def test_a_loop_stops_in_parallel_execution_mode():
    settings, options = session_options(), ort.RunOptions()
    settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = warmed(ort_mlx.session(model().SerializeToString(), settings))
    with ThreadPoolExecutor() as pool:
        assert_stops(pool.submit(run, session, MANY, options), options)


def test_a_long_loop_that_nobody_stops_ends_and_logs_nothing(capfd):
    session, turns, took = on_mlx(model(), device="cpu"), 500, 0
    capfd.readouterr()
    while took < 0.5:
        turns, start = turns * 2, time.monotonic()
        assert list(run(session, turns)) == [turns, turns + 1]
        took = time.monotonic() - start
    assert capfd.readouterr().err == ""
