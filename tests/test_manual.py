"""The manual's Python samples and `ort-mlx` command lines run as printed, and its links hold."""

import json
import re
import shlex
import subprocess
import sys

import onnx
import ort_mlx
import pytest
from harness import CORPUS, EXAMPLES, normal, parse
from test_task_commands import silence

PAGES = [EXAMPLES.parent / "README.md", *sorted(EXAMPLES.parent.glob("docs/*.md"))]


def samples():
    for page in PAGES:
        for language, text in re.findall(
            r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
        ):
            if language == "python":
                yield pytest.param(
                    ["-c", text], id=page.stem, marks=[pytest.mark.full] * ('"folder"' in text)
                )
            for line in re.findall(r"^ort-mlx (.*)", text, re.MULTILINE):
                arguments = shlex.split(line, comments=True)
                # A server does not end, and its own tests run it.
                if (name := arguments[0]) != "serve":
                    needs_a_large_model = name in ("chat", "generate", "transcribe") or "folder" in arguments
                    marks = [pytest.mark.full] * needs_a_large_model
                    yield pytest.param(["-m", "ort_mlx", *arguments], id=name, marks=marks)


@pytest.mark.parametrize("arguments", list(samples()))
def test_sample(arguments, tmp_path):
    onnx.save(
        parse("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", w=normal(8, 8)),
        tmp_path / "model.onnx",
    )
    (tmp_path / "app.py").write_text("import onnxruntime\nonnxruntime.InferenceSession('model.onnx')")
    (tmp_path / "folder").symlink_to(CORPUS / "smollm2-int4")
    silence(tmp_path).rename(tmp_path / "talk.wav")
    (tmp_path / "reviews.csv").write_text("text,label\n" + "A fine film,good\nA dull film,bad\n" * 5)
    (tmp_path / "answers.jsonl").write_text('{"prompt": "One, two,", "completion": "three"}\n' * 10)
    (tmp_path / "hosts.json").write_text(json.dumps([{"ssh": "localhost", "ips": ["127.0.0.1"]}] * 2))
    if ort_mlx.get_device() == "cpu":
        arguments = [it.replace('"gpu"', '"cpu"') for it in arguments]
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, input=b"")


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings
        ]
