"""The memory budget, giving memory back, and the report."""

import contextlib
import gc
import os
import re
import resource
import select
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import ort_mlx
import pytest
import test_decoder_cache as decoding
from harness import ALL_ON_MLX, assert_same, i64, normal, on_cpu, on_mlx, parse, placement, with_fallback

MIB, WIDTH = 2**20, 512
INCLUDE = Path(__file__).parent.parent / "include"


@pytest.fixture(autouse=True)
def a_process_without_sessions():
    gc.collect()
    ort_mlx.release_memory()
    yield
    ort_mlx.set_memory_budget()


def chain(layers, width=WIDTH):
    """At the default width, each layer has 1 MiB of weights."""
    body = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(p{n})" for n in range(layers))
    weights = {f"w{n}": normal(width, width, std=width**-0.5) for n in range(layers)}
    return parse(f"chain (float[N,{width}] x0) => (x{layers}) {{ {body} }}", **weights)


class Loaded:
    def __init__(self, model, feed=None, **options):
        self.session, self.feed = on_mlx(model, **options), feed or {"x0": normal(4, WIDTH)}
        self.id, self.first = ort_mlx.memory()[-1]["id"], self.session.run(None, self.feed)
        if not options:
            assert_same(self.first, on_cpu(model).run(None, self.feed), 1e-4)

    def run(self):
        assert all(map(np.array_equal, self.session.run(None, self.feed), self.first))

    def __getitem__(self, part):
        return next(it[part] for it in ort_mlx.memory() if it["id"] == self.id)


def in_use():
    counts = ort_mlx.process_memory()
    return counts["active"] + counts["spare"]


def test_the_report_agrees_with_mlx(tmp_path):
    before = ort_mlx.process_memory()["active"]
    onnx.save(chain(2), path := tmp_path / "model.onnx")
    loaded, from_file = Loaded(chain(6), {"x0": normal(1024, WIDTH)}), ort_mlx.session(path, **ALL_ON_MLX)
    pair = decoding.Pair(decoding.sessions_for(decoding.decoder(), "device"), 600, batch=8)
    pair.step(300, [300] * 8)
    report = ort_mlx.memory()[-3:]
    assert [it["model"] for it in report] == ["chain", str(path), "g"]
    assert report[0]["weights"] == pytest.approx(6 * MIB, rel=0.02)
    assert report[2]["cache"] == 4 * 8 * decoding.KEY_HEADS * 512 * decoding.HEAD * 4
    assert loaded["working_peak"] >= 4 * MIB
    held = sum(it["weights"] + it["cache"] for it in report)
    assert held == pytest.approx(ort_mlx.process_memory()["active"] - before, rel=0.1)
    del from_file
    assert str(path) not in [it["model"] for it in ort_mlx.memory()]


def test_the_working_peak_counts_one_run():
    """On the CPU, where no library adds a workspace: the input, and one to all twelve results of 2 MiB."""
    assert 4 * MIB <= Loaded(chain(6), {"x0": normal(1024, WIDTH)}, device="cpu")["working_peak"] <= 27 * MIB


def test_changing_shapes_do_not_pile_up_spare_buffers():
    if ort_mlx.get_device() == "cpu":
        pytest.skip("MLX's CPU back end has a lower limit of its own")
    loaded = Loaded(chain(2))
    for rows in range(64, 6400, 64):
        loaded.session.run(None, {"x0": np.ones((rows, WIDTH), "f4")})
    # The buffer that crosses the limit is still kept.
    assert 0 < ort_mlx.process_memory()["spare"] <= max(9 * loaded["working_peak"], 280 * MIB)


def test_three_models_take_turns_in_a_budget_for_two():
    ort_mlx.set_memory_budget(22 * MIB, reserve=4 * MIB)
    models = []
    for _ in range(3):
        models.append(Loaded(chain(8)))
        assert in_use() <= 18 * MIB
    for turn in [0, 1, 2] * 3 + [2, 2, 1, 0]:
        models[turn].run()
        assert in_use() <= 18 * MIB
    # The least recently used went first, and only one had to.
    assert [it["spilled"] > 0 for it in models] == [False, False, True]
    assert models[2]["spilled"] == pytest.approx(8 * MIB, rel=0.02) and models[2]["weights"] == 0


def test_threads_share_a_budget_that_holds_one_model():
    ort_mlx.set_memory_budget(7 * MIB, reserve=0)
    models = [Loaded(chain(4)) for _ in range(3)]

    def work(index):
        for _ in range(15):
            models[index % 3].run()
            assert ort_mlx.process_memory()["active"] <= 7 * MIB

    with ThreadPoolExecutor(7) as pool:
        releases = pool.submit(lambda: [ort_mlx.release_memory() for _ in range(20)])
        list(pool.map(work, range(6)))
        releases.result()


def test_caches_go_before_weights():
    loaded = Loaded(chain(4))
    pair = decoding.Pair(decoding.sessions_for(decoding.decoder(), "device"), 600, batch=8)
    pair.step(300, [300] * 8)
    ort_mlx.set_memory_budget(ort_mlx.process_memory()["active"] - MIB, reserve=0)
    assert (ort_mlx.memory()[-1]["cache"], loaded["spilled"]) == (0, 0)
    pair.step(1, [301] * 8)


def shared_weights():
    """A tied table, a weight that both branches read, and a convolution's."""
    table = normal(2048, 320, std=0.1)
    model = parse(
        """g (int64[N] ids, bool flag) => (y, c) <int64[3] dims = {1, 320, -1}> {
            x = Gather(table, ids)
            h = If(flag) <then_branch = a () => (float[N,320] p) { p = MatMul(x, w) },
                          else_branch = b () => (float[N,320] q) { n = Neg(x) q = MatMul(n, w) }>
            y = MatMul(h, head) r = Reshape(h, dims) c = Conv(r, filters) }""",
        table=table,
        head=table.T.copy(),
        w=normal(320, 320, std=0.1),
        filters=normal(7, 320, 3, std=0.1),
    )
    return model, {"ids": i64([5, 2047, 9]), "flag": np.array(False)}


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"weights": "int8"}, {"weights": "int4"}])
def test_released_weights_come_back_as_they_were(options):
    before, loaded = in_use(), Loaded(*shared_weights(), **options)
    weights = loaded["weights"]
    for _ in range(2):
        loaded.run()
        loaded.run()
        ort_mlx.release_memory()
        assert in_use() - before < 0.05 * weights
        assert loaded["spilled"] > 0.95 * weights
        loaded.run()
        assert ort_mlx.process_memory()["active"] - before == pytest.approx(weights, rel=0.1)


def test_a_model_that_cannot_fit_is_refused_with_the_figures():
    ort_mlx.set_memory_budget(10 * MIB, reserve=4 * MIB)
    small = Loaded(chain(2))
    figures = f"{8 * MIB} bytes of weights does not fit: "
    figures += f"the memory budget is {10 * MIB} bytes, of which {4 * MIB} are reserved"
    with pytest.raises(Exception, match=figures):
        on_mlx(chain(8))
    small.run()
    ort_mlx.set_memory_budget(MIB)
    with pytest.raises(Exception, match="to bring back does not fit"):
        small.run()
    ort_mlx.set_memory_budget()
    small.run()


def test_a_full_disk_loses_nothing():
    loaded, limits = Loaded(chain(4)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="weights could not be written to"):
            ort_mlx.release_memory()
        ort_mlx.set_memory_budget(MIB)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert loaded["spilled"] == 0
    loaded.run()


def test_the_file_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    loaded = Loaded(chain(1))
    ort_mlx.release_memory()
    assert loaded["spilled"] > 0 and not list(tmp_path.iterdir())


def open_files():
    """Probed by number, since a listing would need a file of its own."""
    found = {}
    for number in range(1024):
        with contextlib.suppress(OSError):
            found[number] = os.fstat(number)
    return found


def test_300_partitions_and_300_sessions_spill_to_one_file():
    model, feed = chain(300, 40), {"x0": normal(4, 40)}
    split, want = with_fallback(model, cpu_nodes="Tanh"), on_cpu(model).run(None, feed)
    assert len(placement(split)[0]) == 300
    sessions, before = [Loaded(chain(1, 40), feed) for _ in range(300)], open_files()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        ort_mlx.release_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(open_files()) == len(before) + 1
    assert sum(it["spilled"] for it in ort_mlx.memory()) >= 600 * 40 * 40 * 4
    assert_same(split.run(None, feed), want, 1e-3)
    for it in sessions:
        it.run()


def test_a_closed_session_gives_its_room_on_disk_back():
    sessions, before = [Loaded(chain(layers)) for layers in (4, 4, 4)], open_files()
    ort_mlx.release_memory()
    [file] = open_files().keys() - before.keys()
    del sessions[1]
    assert os.fstat(file).st_blocks * 512 == pytest.approx(8 * MIB, rel=0.05)
    sessions += [Loaded(chain(layers)) for layers in (5, 3)]
    ort_mlx.release_memory()
    assert os.fstat(file).st_size <= 17.5 * MIB
    while sessions:
        sessions.pop().run()
    assert file not in open_files()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((100, 100), "the reserve is 100 bytes, expected less than the budget of 100"), ((-1,), "budget is -1")],
)
def test_a_bad_budget_changes_nothing(arguments, message):
    before = ort_mlx.process_memory()["budget"]
    with pytest.raises((RuntimeError, ValueError), match=message):
        ort_mlx.set_memory_budget(*arguments)
    assert ort_mlx.process_memory()["budget"] == before


def test_a_long_loop_does_not_block_a_short_run():
    slow = on_mlx(
        parse("""g (int64 turns, float[2] x) => (y) {
            y = Loop(turns, "", x) <body = b (int64 i, bool go, float[2] v)
            => (bool on, float[2] w) { on = Identity(go) w = Cos(v) }> }""")
    )
    quick, started = Loaded(chain(1)), time.perf_counter()
    looping = threading.Thread(target=slow.run, args=(None, {"turns": i64(20000), "x": normal(2)}))
    looping.start()
    ends = [started]
    while looping.is_alive():
        quick.run()
        ends.append(time.perf_counter())
    assert np.diff(ends).max() < (ends[-1] - started) / 4


def test_the_c_header(tmp_path):
    program = """#include <stdio.h>
        #include "ort_mlx.h"
        int main(void) {
          OrtMlxProcessMemory process;
          if (ort_mlx_set_memory_budget(1000, ORT_MLX_DEFAULT) || ort_mlx_release_memory()) return 1;
          if (ort_mlx_memory(&process, NULL, 0) || !ort_mlx_memory(NULL, NULL, 0)) return 2;
          printf("%zu %zu %zu %s", process.budget, process.reserve, process.sessions,
                 ort_mlx_error_message());
        }"""
    library = Path(ort_mlx.get_library_path())
    command = [
        "cc",
        "-std=c99",
        "-Wall",
        "-Werror",
        f"-I{INCLUDE}",
        "-xc",
        "-",
        "-xnone",
        library,
        f"-Wl,-rpath,{library.parent}",
    ]
    subprocess.run([*command, "-o", tmp_path / "main"], input=program, text=True, check=True)
    assert subprocess.check_output(tmp_path / "main", text=True).startswith("1000 100 0 a pointer is null")


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_a_gigabyte_needs_little_more(tmp_path):
    onnx.save(chain(64, 2048), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    size, code = (tmp_path / "weights").stat().st_size, "import sys, numpy, ort_mlx\n"
    code += "session = ort_mlx.session(sys.argv[1])\nsession.run(None, {'x0': numpy.ones((1, 2048), 'f4')})\n"
    child = subprocess.Popen(
        [sys.executable, "-c", code + "print(flush=True)\ninput()", tmp_path / "model.onnx"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with child:
        samples = []
        while not samples or not select.select([child.stdout], [], [], 0.002)[0]:
            samples.append(anonymous_bytes(child.pid))
        settled = anonymous_bytes(child.pid)
        child.communicate(b"\n")
    print(f"peak {max(samples) / size:.2f}, settled {settled / size:.2f} times {size} bytes")
    assert child.returncode == 0 and max(samples) <= 1.5 * size and size <= settled <= 1.1 * size


def anonymous_bytes(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
@pytest.mark.parametrize("unregisters", [False, True])
def test_the_foreign_calls_are_clean_under_valgrind(tmp_path, unregisters):
    """Python and the loader have findings of their own, so only those in our library or the runtime count."""
    tests = [
        "test_memory.py::test_released_weights_come_back_as_they_were",
        "test_decoder_cache.py::test_rewinds_and_later_prompts",
        "test_control_flow.py",
        "test_execution.py",
        "test_shared_outputs.py::test_held_outputs_count_until_they_are_dropped",
    ]
    command = [
        "valgrind",
        f"--log-file={tmp_path}/log",
        "--num-callers=40",
        "--undef-value-errors=no",
        "--error-limit=no",
    ]
    outliving = ["-c", "import test_shared_outputs; kept = test_shared_outputs.outlive_everything()"]
    command += [sys.executable, *(outliving if unregisters else ["-m", "pytest", *tests])]
    environment = {key: it for key, it in os.environ.items() if key != "LD_PRELOAD"} | {
        "PYTHONMALLOC": "malloc"
    }
    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)
    findings = re.split(r"\n==\d+== \n", (tmp_path / "log").read_text())
    assert "ERROR SUMMARY" in findings[-1]
    assert not [
        it
        for it in findings
        if re.search("ort_mlx|mlx_|onnxruntime", it) and "Invalid" in it and "_dl_" not in it
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_input_that_cannot_be_copied_fails_its_run():
    program = """
import resource
import numpy as np
from harness import check_error, on_mlx, parse
session = on_mlx(parse("g (float[N] x) => (y) { y = ReduceSum(x) }"), device="cpu")
small, large = ({"x": np.ones(it, "f4")} for it in (4, 1 << 28))
session.run(None, small)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20), -1))
check_error(session, large, "ort-mlx")
assert session.run(None, small) == [4]
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)
