"""The ways round Metal's faults that no argument shows are in the graph. Those for the others are held by
`mlx/guard.rs`, which fails their cases in test_suites.py on every back end."""

import subprocess
import sys

import metal_cases as cases
import numpy as np
import ort_mlx
import pytest
from harness import assert_same, normal, on_cpu, on_mlx, primitives
from onnx import helper
from ort_mlx.cli import report


def counted(case, **options):
    model, [feed] = case()
    return primitives(on_mlx(model, **options), feed)[-1]


def test_one_head_of_few_queries_is_packed():
    # The other is the output.
    assert counted(cases.case_one_head_stored_sequence_first)["Contiguous"] == 2


def test_the_sinks_of_a_smooth_softmax_are_packed():
    model, [feed] = cases.case_half_partial_sums()
    plain = primitives(on_mlx(model), feed)[-1]["Contiguous"]
    model.graph.node[0].attribute.append(helper.make_attribute("smooth_softmax", 1))
    assert primitives(on_mlx(model), feed)[-1]["Contiguous"] == plain + 1


def test_an_exclusive_scan_reads_a_packed_array():
    assert counted(cases.case_exclusive_scan_of_a_view)["Contiguous"] == 2


def test_a_float_remainder_is_never_fused():
    count = counted(cases.case_fused_remainder, compile="always")
    assert count["Remainder"] == 1 and any(it.startswith("Compiled") for it in count)


def test_a_narrow_scatter_cannot_reuse_its_input():
    assert counted(cases.case_narrow_scatter_into_a_slice)["Depends"] == 1


def test_a_fused_kernel_of_too_many_buffers_is_not_launched(capfd):
    model, [feed] = cases.case_fused_kernel_of_many_buffers()
    session = on_mlx(model, 2, compile="always")
    for _ in range(3):
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))
    assert capfd.readouterr().err.count("more buffers than Metal has") == 1


def test_a_transposed_convolution_runs_in_phases():
    """Its five taps are held as two for each of four phases."""
    body, x, w = "y = ConvTranspose <strides = [4]> (x, w)", normal(1, 256, 9), normal(256, 64, 5)
    model, [feed] = cases.one_feed(body, {"x": x}, w=w)
    session = on_mlx(model)
    assert_same(session.run(None, feed), on_cpu(model).run(None, feed))
    assert ort_mlx.memory()[-1]["weights"] == w.nbytes // 5 * 8


def half_calls(model, feed, graphs):
    """For each graph of a first run, its attention calls in half precision."""
    on_mlx(model).run(None, feed)
    return [it["attention_in_half_precision"] for it in graphs()]


def test_unfused_attention_is_in_float32(graphs):
    model, [feed] = cases.case_half_scores()
    assert half_calls(model, feed, graphs) == [0]


def test_grouped_attention_that_is_infinite_is_repeated_in_float32(graphs):
    model, [feed] = cases.case_half_partial_sums()
    assert half_calls(model, feed | {"v": feed["v"] * 0}, graphs) == [1]
    assert half_calls(model, feed | {"v": feed["v"] * np.float16(np.inf)}, graphs) == [1, 0]


def test_only_resident_weights_are_wired():
    def limits(work):
        with report.collecting() as events:
            work()
        return [it["bytes"] for it in report.of_kind(events, "wired")]

    def resident():
        return sum(it["weights"] for it in ort_mlx.memory())

    def allowed():
        return [resident() + 16 * 2**20 if resident() else 0]

    model, [feed] = cases.one_feed("y = MatMul(x, w)", {"x": normal(9000, 1024)}, w=normal(1024, 1024))
    sessions = [on_mlx(model)]
    for _ in range(2):
        assert limits(lambda: sessions[0].run(None, feed)) == allowed()
        assert limits(lambda: sessions[0].run(None, feed)) == []
        before = resident()
        assert limits(ort_mlx.release_memory)[-1:] == allowed()
        assert before - resident() >= 4 * 2**20
    sessions[0].run(None, feed)
    assert limits(sessions.clear) == allowed()


NO_DEVICE = """#include <stdexcept>
namespace mlx::core {
size_t get_active_memory() { throw std::runtime_error("Failed to load the metallib"); }
}"""


@pytest.mark.skipif(sys.platform != "linux", reason="replaces one of MLX's functions by preloading")
@pytest.mark.parametrize("device", ["auto", "gpu", "cpu"])
def test_a_device_that_does_not_start_is_named_as_the_cause(device, tmp_path, monkeypatch):
    stand_in, path = tmp_path / "no_device.so", tmp_path / "model.onnx"
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", stand_in]
    subprocess.run(compiler, input=NO_DEVICE, text=True, check=True)
    path.write_bytes(cases.case_column_of_biases()[0].SerializeToString())
    monkeypatch.setenv("LD_PRELOAD", str(stand_in))
    code = f"import sys, ort_mlx; ort_mlx.session(sys.argv[1], device='{device}')"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "MLX cannot start: Failed to load the metallib" in result.stderr
