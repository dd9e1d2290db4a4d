"""The `ort-mlx` command, run as users run it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import ort_mlx
import pytest
import shipped
from harness import CORPUS, Node, assert_same, f32, normal, on_cpu, parse, with_fallback
from ort_mlx.cli import model as cli_model
from ort_mlx.cli import self_tests

HOSTILE = '<img src=x onerror="document.title=1">\x1b[2J'


def command(*arguments, status=0, cwd=None):
    result = subprocess.run(
        [sys.executable, "-m", "ort_mlx", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def as_json(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status).stdout)


def save_split_model(path, blocks, padding=0):
    """Each block is a product and `padding` more nodes on MLX, and a float64 Sin on the CPU."""
    body = ""
    for n in range(blocks):
        body += f"p{n} = MatMul(x{n}, w) t{n}_0 = Add(p{n}, bias) "
        body += "".join(f"t{n}_{k + 1} = Tanh(t{n}_{k}) " for k in range(padding))
        body += f"d{n} = Cast <to = 11> (t{n}_{padding}) s{n} = Sin(d{n}) x{n + 1} = Cast <to = 1> (s{n}) "
    body += f"y = MatMul(x{blocks}, w)"
    model = parse(
        f"g (float[batch,length,8] x0) => (float[batch,length,8] y) {{ {body} }}",
        w=normal(8, 8, std=0.3),
        bias=normal(8),
    )
    next(node for node in model.graph.node if node.op_type == "Sin").name = HOSTILE
    onnx.save(model, path)
    return path


@pytest.fixture
def split(tmp_path):
    return save_split_model(tmp_path / "model.onnx", 2)


def test_check_groups_declined_nodes_by_reason(split):
    found = as_json("check", split.parent)
    assert (found["nodes_on_mlx"], found["nodes_on_cpu"], found["partitions"]) == (9, 2, [3, 4, 2])
    assert found["fusions"] == {"biased product": 2}
    (group,) = found["declined"]
    assert group["nodes"] == [f'Sin "{HOSTILE}"', 'Sin (output "s1")'] and "float64" in group["reason"]
    text = command("check", split).stdout
    assert text.startswith("9 of 11 nodes on MLX, in 3 partitions") and "\x1b" not in text


def test_check_counts_bodies_and_expanded_functions(tmp_path):
    model = parse(
        """g (float[N] x, bool c) => (float[N] y) { m = Mish(x)
        y = If(c) <then_branch = a () => (float[N] p) { p = Neg(m) },
                   else_branch = b () => (float[N] q) { q = Abs(m) }> }"""
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    assert as_json("check", path)["partitions"] == [4]
    found = as_json("check", path, "-o", "cpu_nodes=Mish")
    assert (found["nodes_on_mlx"], found["nodes_on_cpu"]) == (6, 0)


def planted(tmp_path, count):
    """The model's copy of a function is spoiled, so our op and the CPU provider's differ."""
    body = "a = Tanh(x) b = Neg(a) x0 = Exp(b) "
    for n in range(count):
        body += f"q{n}, s{n}, o{n} = ort_mlx.BlockwiseQuantize(x{n}) "
        body += f"d{n} = ort_mlx.BlockwiseDequantize(q{n}, s{n}) x{n + 1} = Sin(d{n}) "
    model = parse(f"g (float[N,9] x) => (float[N,9] y) {{ {body} y = Neg(x{count}) }}")
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    ort_mlx.functions.attach(model)
    next(node for node in model.functions[0].node if node.output[0] == "products").op_type = "Add"
    onnx.save(model, tmp_path / "model.onnx")
    return model, tmp_path / "model.onnx"


@pytest.mark.parametrize(("count", "setting"), [(1, "BlockwiseDequantize_d0"), (3, "BlockwiseDequantize")])
def test_diff_names_a_planted_fault_and_its_setting_restores_the_result(tmp_path, count, setting):
    model, path = planted(tmp_path, count)
    found = as_json("diff", path, status=1)
    assert (found["diverging"][0], found["cpu_nodes"]) == (
        'BlockwiseDequantize "BlockwiseDequantize_d0"',
        setting,
    )
    feed = {"x": normal(2, 9)}
    assert_same(with_fallback(model, cpu_nodes=setting).run(None, feed), on_cpu(model).run(None, feed))
    assert f"cpu_nodes={setting}" in command("diff", path, status=1).stdout
    assert "They agree" in command("diff", path, "-o", f"cpu_nodes={setting}").stdout


def test_diff_finds_a_difference_that_only_a_fusion_makes(tmp_path):
    model = parse(
        """g (float[1,N,2] signal) => (float[1,N,1] z) <float zero = {0}, float pi = {3.1415927}> {
            bins = DFT(signal) x, y = Split <axis = 2, num_outputs = 2> (bins)
            ratio = Div(y, x) a = Atan(ratio) up = Greater(y, zero) more = Add(a, pi) less = Sub(a, pi)
            turned = Where(up, more, less) left = Less(x, zero) phase = Where(left, turned, a)
            z = Neg(phase) }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", signal=np.zeros((1, 4, 2), "f4"))
    assert as_json("diff", tmp_path, "--inputs", tmp_path / "inputs.npz", status=1)["cpu_nodes"] == "phase"


def diff_of(tmp_path, model, *flags, status=0, **feed):
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    np.savez(tmp_path / "inputs.npz", **feed)
    arguments = ["diff", tmp_path, "--inputs", tmp_path / "inputs.npz", *flags]
    assert ("They agree." in command(*arguments, status=status).stdout) == (status == 0)
    return as_json(*arguments, status=status)


def test_diff_cannot_tell_when_the_cpu_provider_differs_from_itself(tmp_path):
    """Its optimizer makes one Gelu of the five nodes, which rounds otherwise, and Sin magnifies that."""
    body = """d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) g = Mul(m, half)
        p = MatMul(g, w) q = Mul(p, tenth) s = Mul(q, large) y = Sin(s)"""
    constants = {"root": f32(2**0.5), "one": f32(1), "half": f32(0.5), "tenth": f32(0.1), "large": f32(3e8)}
    model = parse(f"g (float[N,64] x) => (float[N,64] y) {{ {body} }}", w=normal(64, 64), **constants)
    found = diff_of(tmp_path, model, status=3, x=normal(8, 64))
    assert found["agrees"] is None and "differs from itself" in found["doubt"]
    assert diff_of(tmp_path, model, "--tolerance", 4, x=normal(8, 64))["agrees"]


def test_diff_blames_no_node_for_rounding_that_the_model_magnifies(tmp_path):
    model = parse(
        "g (float[N,999] x) => (y) { r = ReduceSum <axes = [1]> (x) s = Mul(r, large) y = Sin(s) }",
        11,
        large=f32(1e7),
    )
    found = diff_of(tmp_path, model, status=3, x=normal(32, 999))
    assert found["doubt"].startswith('ReduceSum (output "r") differs by only') and found["cpu_nodes"] == "r"


@pytest.mark.parametrize(
    ("op", "flags", "why"), [("Neg", ["-o", "cpu_nodes=Neg"], "no node"), ("Log", [], "NaN")]
)
def test_diff_cannot_tell_when_nothing_was_compared(tmp_path, op, flags, why):
    model = parse(f"g (float[N] x) => (y) {{ y = {op}(x) }}")
    assert why in diff_of(tmp_path, model, *flags, status=3, x=f32([-1, -2]))["doubt"]


def test_diff_sees_a_fault_in_small_outputs(tmp_path):
    model, _ = planted(tmp_path, 1)
    model.graph.node[-1].CopyFrom(onnx.helper.make_node("Mul", ["x1", "tiny"], ["y"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(f32(1e-9), "tiny"))
    assert diff_of(tmp_path, model, status=1)["cpu_nodes"] == "BlockwiseDequantize_d0"


def test_diff_compares_without_the_cpu_providers_rounding_of_inputs(tmp_path):
    product = "com.microsoft.MatMulNBits <K = 256, N = 64, bits = 4, block_size = 32, accuracy_level = 4>"
    model = parse(
        f"g (float[N,256] x) => (y) {{ t = Tanh(x) y = {product} (t, w, scales) }}",
        w=np.random.default_rng(0).integers(0, 256, (64, 8, 16), np.uint8),
        scales=normal(64, 8),
    )
    found = diff_of(tmp_path, model, x=normal(4, 256))
    assert found["accuracy_levels_cleared"] == 1 and found["difference"] < 1e-5


def test_diff_accepts_a_model_with_random_ops(tmp_path):
    onnx.save(
        parse("g (float[N,9] x) => (float[N,9] y) { r = RandomNormalLike(x) y = Add(r, x) }", 21),
        tmp_path / "a.onnx",
    )
    assert as_json("diff", tmp_path).items() >= {"agrees": True, "nodes_on_mlx": 1}.items()


def test_bench_times_providers_and_nodes(split, tmp_path):
    found = as_json("bench", split, "--dim", "length=5", "--runs", "3", "--profile", tmp_path / "trace.json")
    assert found["inputs"] == {"x0": [1, 5, 8]}
    assert [it["provider"] for it in found["providers"][:2]] == [
        "MLXExecutionProvider",
        "CPUExecutionProvider",
    ]
    assert all(0 < it["p10_ms"] <= it["median_ms"] and it["load_ms"] > 0 for it in found["providers"][:2])
    slices = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(slices) == 7 and {it["name"] for it in slices} == set(found["ms_by_node"])


def test_doctor_passes_and_covers_every_family():
    results = as_json("doctor")["tests"]
    assert set(results.values()) == {"ok"}
    root = Path(__file__).parent.parent
    families = set(re.findall(r"(\w+)::OPS,", (root / "src/ops/mod.rs").read_text()))
    assert families - set(self_tests.FAMILIES) == {"functions", "overflow", "shares"}
    kernels = {
        re.sub("^attention_.*", "attention_gradient", it.stem) for it in root.glob("kernels/metal/*.metal")
    }
    # Each of these two only prepares another's launch.
    assert kernels - {"channel_moments", "byte_range"} == set(self_tests.KERNELS)


@pytest.mark.full
def test_the_full_doctor_runs_the_properties_and_the_cases():
    results = as_json("doctor", "--full")["tests"]
    assert {name: it for name, it in results.items() if it != "ok"} == {}
    assert set(results) > set(shipped.CHECKS)


@pytest.mark.full
def test_the_full_doctor_reports_what_fails():
    printed = command("doctor", "--full", "-o", "cpu_nodes=Conv", status=1).stdout
    assert re.search(r"case_half_winograd +FAILED: .*CPU EP", printed)
    assert re.search(r"property conv\w* +FAILED: \d+ of 10 seeds failed seed \d+: Conv", printed)


def test_the_reference_runs_without_kleidiai():
    model = Node("Neg", normal(2)).model()
    for session in on_cpu(model), cli_model.on_cpu(model.SerializeToString()):
        assert session.get_session_options().get_session_config_entry("mlas.disable_kleidiai") == "1"


def test_doctor_reports_what_fails():
    assert re.search(
        r"conv +FAILED: Conv .* is declined", command("doctor", "-o", "cpu_nodes=Conv", status=1).stdout
    )


PROGRAM = """import sys, numpy as np
from onnxruntime import InferenceSession
session = InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for _ in range(3):
    session.run(None, {"x0": np.ones((1, 2, 8), "f4")})
print(__name__, sys.argv[2:])
sys.exit(7)"""


@pytest.mark.parametrize("how", [["app.py"], ["-m", "app"]])
def test_exec_runs_an_unchanged_program(split, how):
    (split.parent / "app.py").write_text(PROGRAM)
    result = command("exec", *how, "model.onnx", "--json", "-m", status=7, cwd=split.parent)
    assert result.stdout == "__main__ ['--json', '-m']\n"
    assert "model.onnx: 9 of 11 nodes on MLX, in 3 partitions; runs: 3" in result.stderr


def test_exec_keeps_mlx_through_set_providers_and_counts_the_later_runs_apart(split):
    move = """session.set_providers(["CPUExecutionProvider"])
session.run(None, {"x0": np.ones((1, 2, 8), "f4")})"""
    (split.parent / "app.py").write_text(PROGRAM.replace("sys.exit(7)", move))
    first, second = command("exec", "app.py", "model.onnx", cwd=split.parent).stderr.splitlines()[-2:]
    small = ", the small ones on the CPU provider" * (ort_mlx.get_device() != "cpu")
    assert first.endswith(f"9 of 11 nodes on MLX, in 3 partitions; runs: 3{small}")
    assert second.endswith(f"9 of 11 nodes on MLX, in 3 partitions; runs: 1{small}")


WORKERS = """import multiprocessing, sys, onnxruntime as ort
def placed():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    parts = ort.InferenceSession("model.onnx", options).get_provider_graph_assignment_info()
    return sum(len(it.get_nodes()) for it in parts if it.ep_name.startswith("MLX"))
ON_IMPORT = placed()
def work():
    return ON_IMPORT, placed()
def main():
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(*pool.apply(work))
    return 7
if __name__ == "__main__":
    sys.exit(main())"""


@pytest.mark.parametrize(
    ("program", "method"), [("app.py", "spawn"), ("app.py", "forkserver"), ("tool", "spawn")]
)
def test_exec_reaches_worker_processes_of_scripts_and_of_installed_commands(
    split, program, method, monkeypatch
):
    (split.parent / "app.py").write_text(WORKERS)
    (about := split.parent / "app-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: app\nVersion: 1")
    (about / "entry_points.txt").write_text("[console_scripts]\ntool = app:main")
    monkeypatch.setenv("PYTHONPATH", str(split.parent), prepend=":")
    assert command("exec", program, method, status=7, cwd=split.parent).stdout == "9 9\n"


@pytest.mark.parametrize("name", ["check", "diff", "bench"])
def test_each_mistake_gives_one_clear_line(split, name):
    folder = split.parent
    (folder / "cut").write_bytes(split.read_bytes()[:100])
    np.savez(folder / "shape.npz", x0=normal(1, 2, 7))
    np.savez(folder / "type.npz", x0=np.full((1, 2, 8), 1e300))
    (folder / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.savez(folder / "name.npz", x=normal(1, 2, 8))
    for arguments, message in [
        (["none.onnx"], "none.onnx does not exist"),
        (["cut"], "cut failed:Protobuf parsing failed"),
        ([split, "--inputs", "shape.npz"], "x0 for the following indices index: 2 Got: 7 Expected: 8"),
        ([split, "--inputs", "type.npz"], 'input "x0" has the value 1e+300, expected what float32'),
        (["pointer.onnx"], "pointer.onnx is a Git LFS pointer"),
        ([split, "--inputs", "name.npz"], 'name.npz has "x", and the inputs are: x0'),
        ([split, "--dim", "width=3"], "expected a count for one of: batch, length"),
        ([split, "-o", "device=tpu"], 'device is "tpu", valid values'),
    ]:
        result = command(name, *arguments, status=2, cwd=folder)
        assert (
            re.fullmatch(r"ort-mlx: [^\n]+\n", result.stderr)
            and message in result.stderr
            and not result.stdout
        )


def test_names_stay_text_in_the_picture(split, tmp_path):
    command("check", split, "--html", page := tmp_path / "page.html")
    assert "<img" not in page.read_text() and page.read_text().count("<rect") == 5


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_picture_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    command("check", save_split_model(tmp_path / "model.onnx", 4, 1000), "--html", tmp_path / "page.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        seen = []
        page.on("request", lambda it: seen.append(it.url))
        page.on("pageerror", seen.append)
        page.goto(address := (tmp_path / "page.html").as_uri())
        assert page.locator("rect").count() == 9 and page.locator("tr").count() == 4021
        assert page.locator("svg").bounding_box()["height"] < 1000
        page.locator("svg a").first.click()
        assert page.get_by_text('Tanh (output "t0_500")').is_visible()
        page.get_by_role("searchbox").fill("onerror")
        assert page.locator("tr:visible").count() == 1 and "<img" in page.locator("tr:visible").inner_text()
        assert page.title().endswith("on MLX") and seen == [address]


@pytest.mark.full
@pytest.mark.parametrize("name", ["minilm", "piper"])
def test_real_models(name, tmp_path):
    assert as_json("check", CORPUS / name)["nodes_on_cpu"] == 0
    assert as_json("diff", CORPUS / name, "--inputs", CORPUS / name / "feeds_0.npz")["agrees"]
    assert as_json("bench", CORPUS / name, "--runs", "2", "--profile", tmp_path / "trace.json")["ms_by_node"]


@pytest.mark.full
def test_a_model_on_the_hub_with_drawn_inputs():
    assert as_json("diff", "Xenova/all-MiniLM-L6-v2:onnx/model.onnx", "--dim", "sequence_length=9")["agrees"]
