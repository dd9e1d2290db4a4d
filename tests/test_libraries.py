"""Libraries that create their own sessions give their CPU results under `ort-mlx exec`, unchanged."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import ort_mlx
import pytest
from harness import EXAMPLES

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
