"""The wheel and a git install, each in a fresh environment outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ort_mlx
import pytest
from commands import serving
from corpus import MINILM, WHISPER
from harness import CORPUS
from test_transcribe import RATE, spoken, write

REPOSITORY = Path(__file__).parent.parent
CLEAN = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "ORT_MLX_LIBRARY")}
NEWEST_MLX = "mlx" if sys.platform == "darwin" else "mlx[cpu]"

# The branches share a weight. Before ONNX Runtime 1.27 each is a partition and the If stays outside.
RUN_A_MODEL = '''
import numpy as np, onnx, onnx.parser, onnxruntime as ort, ort_mlx
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
g (bool c, float[N,40] x) => (float[N,40] y) {
    h = MatMul(x, w)
    y = If(c) <then_branch = a () => (float[N,40] p) { p = MatMul(h, w) },
               else_branch = b () => (float[N,40] q) { t = Tanh(h) q = MatMul(t, w) }> }""")
w, x = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32) / 4
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
options = ort.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
session = ort_mlx.session(model.SerializeToString(), options)
for c, want in [(True, x @ w @ w), (False, np.tanh(x @ w) @ w)] * 3:
    np.testing.assert_allclose(session.run(None, {"c": np.array(c), "x": x})[0], want, atol=1e-5)
parts = session.get_provider_graph_assignment_info()
left = [node.op_type for part in parts if part.ep_name != ort_mlx.get_ep_name() for node in part.get_nodes()]
assert left == (["If"] if ort.__version__ < "1.27" else []), left
'''
BY_DEFAULT = RUN_A_MODEL.replace("ort_mlx.session(", "ort.InferenceSession(").replace(
    "options)", "options, ['CPUExecutionProvider'])"
)
OPTIONS_FOR_ONE_SESSION = '''
import onnx.parser, onnxruntime as ort, ort_mlx
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
g (float[N] x) => (float[N] y) { y = Tanh(x) }""").SerializeToString()
options = ort.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
sessions = [ort_mlx.session(model, options, **it) for it in ({}, {"cpu_nodes": "Tanh"}, {})]
assert [it.get_provider_graph_assignment_info()[0].ep_name[:3] for it in sessions] == ["MLX", "CPU", "MLX"]
'''
USE_MLX = """
import mlx.core as mx, transformers
from transformers import AutoConfig
assert (mx.ones((8, 8)) @ mx.ones((8, 8))).sum().item() == 512
"""


class Environment:
    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.folder = folder

    def run(self, *arguments):
        result = subprocess.run(
            [self.folder / "bin/python", *arguments],
            cwd=self.folder,
            env=CLEAN,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, *packages):
        self.run("-m", "pip", "install", "-q", "--upgrade", *packages)


def wheel():
    return next(REPOSITORY.glob("dist/ort_mlx-*.whl"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_library_exports_only_its_own_symbols():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", "--format=just-symbols", ort_mlx.get_library_path()], text=True
    )
    declared = re.findall(r"(ort_mlx_\w+)\(", (REPOSITORY / "include/ort_mlx.h").read_text())
    public = {name for name in listing.split() if not name.startswith("ort_mlx_private_")}
    assert public == {"CreateEpFactories", "ReleaseEpFactory", *declared}


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_beside_mlx_and_transformers(source, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel() if source == "wheel" else f"git+{REPOSITORY.as_uri()}")
    environment.run("-c", RUN_A_MODEL)
    for name in ("minilm", "piper"):
        for subcommand in (["check"], ["diff"], ["bench", "--runs", "1"]):
            assert " on MLX" in environment.run("bin/ort-mlx", *subcommand, CORPUS / name)
    environment.install(NEWEST_MLX, "transformers")
    for runtime in ("onnxruntime==1.24.4", "onnxruntime==1.27.0", "onnxruntime"):
        environment.install(runtime)
        environment.run("-c", USE_MLX + RUN_A_MODEL + USE_MLX)
        environment.run("-c", RUN_A_MODEL + USE_MLX + RUN_A_MODEL)
        environment.run("-c", "import ort_mlx\nort_mlx.make_default()" + BY_DEFAULT)
        environment.run("-c", OPTIONS_FOR_ONE_SESSION)
        environment.run("bin/ort-mlx", "doctor")
    environment.run("bin/ort-mlx", "doctor", "--full")


@pytest.mark.full
def test_the_commands_work_with_the_extras_alone(tmp_path):
    """Those do not bring PyTorch."""
    (environment := Environment(tmp_path)).install(f"{wheel()}[serve]")
    question = ["--prompt", "What is the capital of France?", "--max-tokens", "8"]
    assert "Paris" in environment.run("bin/ort-mlx", "generate", CORPUS / "smollm2-fp32", *question)
    assert len(json.loads(environment.run("bin/ort-mlx", "embed", MINILM, "A text"))) == 384
    talk = write(tmp_path / "talk.mp3", *[spoken("Please send me the signed contract.", RATE)] * 2)
    assert "signed contract" in environment.run("bin/ort-mlx", "transcribe", WHISPER, talk)
    with serving(CORPUS / "smollm2-fp32", program=[tmp_path / "bin/ort-mlx"], environment=CLEAN) as client:
        messages = [{"role": "user", "content": question[1]}]
        answer = client.chat.completions.create(model="any", messages=messages, max_tokens=8)
    assert "Paris" in answer.choices[0].message.content


@pytest.mark.full
@pytest.mark.parametrize("version", ["1.23.2", "1.24.3"])
def test_an_older_runtime_is_told_the_version_it_needs(version, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"onnxruntime=={version}")
    environment.install("--no-deps", wheel())
    for register in (
        "ort_mlx.register()",
        "ort.register_execution_provider_library('mlx', ort_mlx.get_library_path())",
    ):
        code = "import onnxruntime as ort, ort_mlx\n"
        code += f"try:\n    {register}\nexcept Exception as error:\n    print(error)"
        assert f"needs ONNX Runtime 1.24.4 or later, and this is {version}" in environment.run("-c", code)
