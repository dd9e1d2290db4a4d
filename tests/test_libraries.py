"""Libraries that create their own sessions give their CPU results under `ort-mlx exec`, unchanged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import ort_mlx
import pytest
from harness import CORPUS, EXAMPLES

pytestmark = pytest.mark.full
PYTHON = EXAMPLES.parent / "target/corpus-venv/bin/python"
PROGRAMS = {
    "sentence-transformers": """
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx")
result = model.encode(["The train was late again.", "How long should I boil an egg?"])
""",
    "optimum": """
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer
model = ORTModelForCausalLM.from_pretrained("distilbert/distilgpt2", export=True)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
prompt = tokenizer("The bridge was closed, so", return_tensors="pt")
result = model.generate(**prompt, max_new_tokens=12, do_sample=False).numpy()
""",
    # PyTorch says that it has a Mac's GPU, and keeps what is sent there.
    "pipeline": """
import torch, transformers.pipelines.base
from optimum.onnxruntime import ORTModelForFeatureExtraction
transformers.pipelines.base.is_torch_mps_available, move = lambda: True, torch.Tensor.to
torch.Tensor.to = lambda x, *to, **named: x if "mps" in str([to, named]) else move(x, *to, **named)
model = ORTModelForFeatureExtraction.from_pretrained("Xenova/all-MiniLM-L6-v2", file_name="model.onnx")
extract = transformers.pipeline("feature-extraction", model, tokenizer="Xenova/all-MiniLM-L6-v2")
assert extract.device.type == "mps"
result = extract("The train was late again.")
""",
    "piper": """
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
files = [hf_hub_download("rhasspy/piper-voices", it) for it in (voice, voice + ".json")]
without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
result = next(iter(PiperVoice.load(*files).synthesize("Thank you.", without_noise))).audio_float_array
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_library(name, tmp_path):
    (tmp_path / "app.py").write_text(PROGRAMS[name] + "import numpy, sys\nnumpy.save(sys.argv[1], result)")
    # Their environment gets our package alone, and keeps its own releases of the rest.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/ort_mlx").symlink_to(Path(ort_mlx.__file__).parent)
    settings = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "capture_output": True,
        "text": True,
    }
    for arguments in ["app.py", "cpu.npy"], ["-m", "ort_mlx", "exec", "--json", "app.py", "mlx.npy"]:
        done = subprocess.run([PYTHON, *arguments], check=False, **settings)
        assert done.returncode == 0, done.stderr[-3000:]
    used = [it for it in json.loads(done.stderr.splitlines()[-1])["sessions"] if it["runs"]]
    assert used and all(it["nodes_on_mlx"] > 100 and it["nodes_on_cpu"] == 0 for it in used)
    want = np.load(tmp_path / "cpu.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "mlx.npy"), want, 0, 1e-3 * np.abs(want).max() * (want.dtype.kind == "f")
    )


GENAI = """import onnxruntime_genai as og, sys
from ort_mlx.cli import report
with report.collecting() as events:
    model = og.Model(og.Config(sys.argv[1]) if sys.argv[2] == "config" else sys.argv[1])
settings = og.GeneratorParams(model)
settings.set_search_options(max_length=16, do_sample=False)
generator = og.Generator(model, settings)
generator.append_tokens(og.Tokenizer(model).encode("The capital of France"))
while not generator.is_done():
    generator.generate_next_token()
placement = report.placement_from(events)
print(len(placement.partitions), len(placement.declined), generator.get_sequence(0).tolist())"""


def test_an_onnxruntime_genai_program(tmp_path):
    (program := tmp_path / "app.py").write_text(GENAI)
    want, *ours = (
        subprocess.check_output([sys.executable, *how, program, CORPUS / "smollm2-fp32", source], text=True)
        for how, source in [([], "folder"), *((["-m", "ort_mlx", "exec"], it) for it in ("folder", "config"))]
    )
    assert want.startswith("0 0 [") and ours == [want.replace("0 0", "1 0", 1)] * 2
