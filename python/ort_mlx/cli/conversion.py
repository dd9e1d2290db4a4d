"""Converts a model from transformers' files to ONNX once, with onnxruntime-genai's builder."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .model import require_fetched
from .result import printable, progress

_NEEDED = ("onnxruntime_genai", "torch", "onnx_ir", "transformers")


def _place_for(source: Path, name: str) -> Path:
    """A changed source gets a new place."""
    files = sorted(it.resolve() for it in source.iterdir() if it.is_file())
    stamp = repr([(str(it), it.stat().st_size, it.stat().st_mtime_ns) for it in files])
    label = re.sub(r"[^\w.-]+", "-", name)[-60:].strip(".-")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "ort-mlx" / f"{label}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}"


def converted(source: Path, name: str, is_whisper: bool) -> Path:
    """A language model gets 4-bit weights with float16 around them. Whisper stays in float32."""
    if (place := _place_for(source, name)).is_dir():
        return place
    if missing := [it for it in _NEEDED if not importlib.util.find_spec(it)]:
        raise ImportError(
            f"{name} has no ONNX file, and converting needs {missing[0]}: pip install 'ort-mlx[convert]'"
        )
    for path in source.glob("*.safetensors"):
        require_fetched(path)
    print(f"ort-mlx: converting {printable(name)} to ONNX, once, in {place}", file=sys.stderr)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as scratch:
        _build(source, built := Path(scratch, "model"), name, is_whisper)
        if (settings := source / "generation_config.json").is_file():
            shutil.copyfile(settings, built / settings.name)
        # Another process may have been quicker.
        if not place.is_dir():
            built.rename(place)
    return place


def _build(source: Path, built: Path, name: str, is_whisper: bool) -> None:
    form = ["-p", "fp32", "-e", "cpu"] if is_whisper else ["-p", "int4", "-e", "webgpu"]
    # A model's own Python code is never run.
    extras = ["hf_token=false", "hf_remote=false", *["exclude_embeds=false"] * (not is_whisper)]
    places = ["-i", str(source), "-o", str(built), "-c", str(built.parent)]
    command = [
        sys.executable,
        "-P",
        "-m",
        "onnxruntime_genai.models.builder",
        *places,
        *form,
        "--extra_options",
        *extras,
    ]
    last = ""
    with (
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as builder,
        progress("converting") as bar,
    ):
        for line in filter(str.strip, builder.stdout or ()):
            last = printable(line.strip())
            bar.set_postfix_str(last[:50], refresh=False)
            bar.update()
    if builder.returncode:
        raise RuntimeError(f"{name} could not be converted: {last}")
