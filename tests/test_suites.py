"""The checking tools of tests/tools, each in its own process, and the cases of tests/cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CORPUS, RUNTIME
from shipped import CASES

TOOLS = Path(__file__).parent / "tools"
MODELS = [
    "minilm",
    "minilm-int8",
    "minilm-fp16",
    "minilm-fused",
    "whisper-encoder",
    "whisper-decoder",
    "piper",
    "silero-vad",
    "resnet50",
    "resnet18-qdq",
    "distilgpt2",
    "vit-opset23",
]
MODELS += [
    "ocr-detector",
    "ocr-reader",
    "ocr-direction",
    "yolox",
    "basic-pitch",
    "magika",
    "detr",
    "t5-encoder",
    "t5-decoder",
    "wav2vec2",
    "sd-unet-fp16",
    "sd-vae-fp16",
    "detector",
]
MODELS += ["smollm2-int4", "smollm2-int4-fp16", "smollm2-fp32", "smollm2-optimum"]


def run_tool(name, *arguments):
    result = subprocess.run(
        [sys.executable, TOOLS / name, *arguments], capture_output=True, text=True, check=False
    )
    print(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]


def test_the_standards_node_tests():
    listed = ["--list=wrong", "--list=error", "--list=crash"]
    # Older releases of onnx and ONNX Runtime have and pass fewer tests.
    least = 1526 if RUNTIME >= (1, 32) else 1280
    run_tool("conformance.py", f"--min-pass={least}", f"--jobs={(os.cpu_count() + 1) // 2}", *listed)


def test_threads_memory_bad_input_and_teardown():
    run_tool("stress.py")


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    CASES[name]()


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_real_model_runs_as_one_partition(name):
    run_tool("compare.py", "--max-partitions", "1", "--only", f"^{name}$", CORPUS)
