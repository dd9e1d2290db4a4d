"""`ort-mlx generate`, `chat` and `embed`, and how they find a model."""

import json
import re
import shutil
import wave

import numpy as np
import pytest
from chat_models import Babbler
from commands import refusal, task
from corpus import MINILM, SENTENCES, SMOLLM
from harness import assert_same
from huggingface_hub import constants
from ort_mlx.cli import hub, report, sources
from ort_mlx.cli.model import on_cpu
from transformers import AutoTokenizer

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    return Babbler(tmp_path_factory.mktemp("babbler"))


def test_generate_prints_only_the_greedy_reply_to_the_templates_prompt(babbler):
    result = task("generate", babbler.folder, "--prompt", "why", "--max-tokens", 12, "--system-prompt", "be")
    assert (result.stdout, result.stderr) == (babbler.after("s:be\nu:why\na:", 12) + "\n", "")


def test_a_piped_prompt_as_windows_saves_it(babbler):
    given = b"\xef\xbb\xbfone\r\ntwo"
    result = task("generate", babbler.folder, "-p", "-", "-m", 12, "--ignore-chat-template", given=given)
    assert result.stdout == babbler.after("one\ntwo", 12) + "\n"


def test_chat_keeps_the_conversation_and_its_cache_until_it_is_reset(babbler):
    result = task("chat", babbler.folder, "-m", 8, "--verbose", given=b"one\n\ntwo\nr\ntwo\nq\nthree\n")
    first = babbler.after(so_far := "u:one\na:", 8)
    replies = [first, babbler.after(f"{so_far}{first}\nu:two\na:", 8), babbler.after("u:two\na:", 8)]
    assert result.stdout == "".join(f"{it}\n" for it in replies)
    assert int(re.findall(r"(\d+) of them cached", result.stderr)[1]) >= len(so_far) + 7


def test_each_mistake_gives_one_clear_line(babbler, tmp_path):
    cloned = shutil.copytree(babbler.folder, tmp_path / "cloned")
    (cloned / "model.onnx").write_text(LFS_POINTER)
    for arguments, message in [
        (["./absent"], "./absent does not exist"),
        ([cloned], "model.onnx is a Git LFS pointer"),
        ([tmp_path], "holds several models, expected one of its folders: cloned"),
        ([babbler.folder, "--temp", "-1"], "temperature is -1.0, expected a number of at least 0"),
    ]:
        assert message in refusal("generate", "-p", "hi", *arguments)
    assert "expected text saved as UTF-8" in refusal(
        "generate", cloned, "-p", "-", given="hi".encode("utf-16")
    )
    assert "is a language model, expected Whisper" in refusal("transcribe", babbler.folder, silence(tmp_path))


def silence(folder):
    with wave.open(str(path := folder / "silence.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(3200))
    return path


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("gpt2", ("gpt2", None, "")),
        ("a/b.1:onnx/m.onnx", ("a/b.1", None, "onnx/m.onnx")),
        ("https://huggingface.co/a/b/", ("a/b", None, "")),
        ("hf.co/a/b?library=onnx#use", ("a/b", None, "")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1/cpu/int4", ("a/b", "refs/pr/1", "cpu/int4")),
        ("https://huggingface.co/a/b/resolve/main/my%20m.onnx?download=true", ("a/b", "main", "my m.onnx")),
        ("a/b:../c", None),
        ("./a", None),
        ("https://example.org/a/b", None),
    ],
)
def test_names_on_the_hub(name, want):
    assert hub.on_hub(name) == want


def reference_vectors(folder, texts, pool=lambda states: states.mean(0), **limits):
    tokenizer, session = AutoTokenizer.from_pretrained(folder), on_cpu(str(folder / "onnx/model.onnx"))
    feeds = (dict(tokenizer([it], return_tensors="np", **limits)) for it in texts)
    vectors = np.stack([pool(session.run(None, it)[0][0]) for it in feeds])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def printed_vectors(result):
    return np.array([json.loads(it) for it in result.stdout.splitlines()], "f4")


def test_embed_from_a_pasted_url():
    result = task("embed", f"https://huggingface.co/{MINILM}/blob/main/onnx/model.onnx", *SENTENCES[:3])
    assert task("embed", MINILM, "--truncate", *SENTENCES[:3]).stderr == ""
    assert_same(
        [printed_vectors(result)], [reference_vectors(sources.locate(MINILM).folder, SENTENCES[:3])], 1e-4
    )


def test_embed_follows_the_folders_pooling_and_cuts_no_text_unasked(tmp_path):
    folder = shutil.copytree(
        sources.locate(MINILM).folder, tmp_path / "model", ignore=shutil.ignore_patterns("*quant*")
    )
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    texts = [SENTENCES[3], "", SENTENCES[2]]
    (lines := tmp_path / "lines.txt").write_bytes("\r\n".join([*texts, ""]).encode("utf-8-sig"))
    assert "line 3 of" in refusal("embed", folder, "--input", lines)
    task("embed", folder, "--input", lines, "--truncate", "--output", saved := tmp_path / "vectors.npy")
    want = reference_vectors(folder, texts, lambda states: states[0], truncation=True, max_length=16)
    assert_same([np.load(saved)], [want], 1e-4)


@pytest.mark.parametrize("kind", ["text", "embedding"])
def test_the_models_run_on_mlx(kind, babbler):
    source, args = (
        sources.locate(MINILM if kind == "embedding" else str(babbler.folder)),
        type("Args", (), {"option": []}),
    )
    with report.collecting() as events:
        (source.for_embedding if kind == "embedding" else source.for_generating)(args)
    placement = report.placement_from(events)
    assert (source.kind, len(placement.partitions), placement.declined) == (kind, 1, [])


@pytest.mark.full
def test_a_model_from_the_hub_is_converted_once_and_follows_a_conversation(tmp_path):
    places = {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": constants.HF_HOME}
    first = task(
        "generate", SMOLLM, "--prompt", "What is the capital of France?", "--max-tokens", 10, **places
    )
    assert "Paris" in first.stdout and "converting" in first.stderr
    questions = b"What is the capital of France?\nAnd of Italy?\n"
    second = task("chat", SMOLLM, "--max-tokens", 10, given=questions, HF_HUB_OFFLINE="1", **places)
    assert (
        second.stdout.startswith(first.stdout)
        and "Rome" in second.stdout
        and "converting" not in second.stderr
    )
