"""Our events in ONNX Runtime's own profile."""

import json
from pathlib import Path

import ort_mlx
import pytest
from harness import ALL_ON_MLX, RUNTIME, check_error, i64, normal, on_mlx, parse, session_options

pytestmark = pytest.mark.skipif(RUNTIME < (1, 25), reason="a provider cannot add events")

NAME = 'an "odd" \\ name'
MODEL = parse("g (int64[N] i) => (y) { x = Gather(w, i) y = MatMul(x, w) }", w=normal(64, 64))
MODEL.graph.node[1].name = NAME
FEED = {"i": i64([1, 2])}


def profiled(folder):
    options = session_options()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return ort_mlx.session(MODEL.SerializeToString(), options, **ALL_ON_MLX)


def read(path):
    events = json.loads(Path(path).read_text())
    return events, [it for it in events if it["name"].startswith("MLX ")]


def lies_in(inner, outer):
    """Each time is rounded to a microsecond, from its own clock."""
    return outer["ts"] - 50 <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 50


def test_loading_and_each_run_show_what_their_time_went_to(tmp_path):
    session, other = profiled(tmp_path), on_mlx(MODEL)
    for _ in range(3):
        session.run(None, FEED)
        other.run(None, FEED)
    events, ours = read(session.end_profiling())
    names = [it["name"].removeprefix("MLX ") for it in ours]
    assert names == ["fuse", "plan", "load weights", *["build", "evaluate"] * 3]
    assert [it["args"]["graph"] for it in ours[3::2]] == ["built", "compiled", "replayed"]
    # Tools count the events that name a provider as nodes.
    assert not any("provider" in it.get("args", {}) for it in ours)
    assert ours[-1]["args"]["last_node"] == "MatMul 'an 'odd' ? name'"
    [loading] = [it for it in events if it["name"] == "session_initialization"]
    kernels = [it for it in events if it["name"].endswith("kernel_time")]
    assert all(map(lies_in, ours, [loading] * 3 + [it for it in kernels for _ in range(2)]))
    session.run(None, FEED)


def test_a_failed_run_does_not_bring_other_sessions_into_the_profile(tmp_path):
    session = profiled(tmp_path)
    check_error(session, {"i": i64([64])}, "64")
    on_mlx(MODEL).run(None, FEED)
    assert len(read(session.end_profiling())[1]) == 3
