"""Bad folders, prompts and settings get an error that names the cause, and the model still works."""

import codecs
import contextlib
import gc
import json

import numpy as np
import onnx
import ort_mlx
import pytest
from ort_mlx import generate
from small_decoders import CONTEXT, VOCABULARY, WIDTH, Reference, build, drawn, load, save


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1, VOCABULARY], {}, "a token is 40, expected an integer from 0 to 39"),
        ([-1], {}, "a token is -1"),
        ([1.5], {}, "a token is 1.5"),
        (np.ones((1, 2), int), {}, r"a token is array\(\[1, 1\]\)"),
        (b"text", {}, "the prompt is a bytes"),
        ("text", {}, "has no tokenizer.json"),
        ([0] * CONTEXT, {}, "the prompt has 2400 tokens, expected fewer than the model's 2400"),
        ([1], {"max_tokens": 0}, "max_tokens is 0, expected an integer of at least 1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"temperature": -1}, "temperature is -1, expected a number of at least 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5, expected a number from 0 to 1"),
        ([1], {"min_p": "0.1"}, "min_p is '0.1'"),
        ([1], {"top_k": -1}, "top_k is -1"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty is 0, expected a number above 0"),
        ([1], {"seed": -1}, "seed is -1"),
        ([1], {"end_tokens": "stop"}, "an end token is 's'"),
        ([1], {"language": "en"}, "takes no audio"),
        ([1], {"draft": "folder"}, "expected a model from load_model"),
    ],
)
def test_a_bad_request(tmp_path, prompt, settings, message):
    model = load(save(tmp_path, build("grouped")))
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        generate(model, prompt, **settings)
    assert len(generate(model, np.array([1, 2]), max_tokens=np.int64(2)).tokens()) == 2


def test_a_failure_reaches_only_its_own_reply(tmp_path):
    ours = load(save(tmp_path, model := build("joined"), vocab_size=None))
    bad, good = generate(ours, [3, 77]), generate(ours, drawn(4), max_tokens=9)
    assert good.tokens() == Reference(model).greedy(drawn(4), 9)
    with pytest.raises(RuntimeError, match=r'Gather \(output "word"\): index 77 is out of range'):
        bad.tokens()
    assert bad.finish_reason == "error"


@pytest.mark.parametrize("is_read", [True, False])
def test_a_failed_reply_does_not_keep_its_model_loaded(tmp_path, is_read):
    gc.collect()
    before, ours = len(ort_mlx.memory()), load(save(tmp_path, build("joined"), vocab_size=None))
    bad, good = generate(ours, [3, 77]), generate(ours, drawn(4))
    next(good)
    assert bad.finish_reason == "error" and len(ort_mlx.memory()) == before + 1
    if is_read:
        with contextlib.suppress(RuntimeError):
            next(bad)
    del ours, bad, good
    # Closing the open reply frees the rest for the second pass.
    gc.collect()
    gc.collect()
    assert len(ort_mlx.memory()) == before


def test_a_sequence_that_fails_in_a_batch_leaves_the_others_whole(tmp_path):
    places = np.random.default_rng(0).normal(0, 0.5, (20, WIDTH))
    ours = load(save(tmp_path, model := build("joined", places=places)))
    bad, good = generate(ours, drawn(15)), generate(ours, drawn(2), max_tokens=14)
    assert good.tokens() == Reference(model).greedy(drawn(2), 14)
    assert [next(bad).id for _ in range(6)] == Reference(model).greedy(drawn(15), 6)
    with pytest.raises(RuntimeError, match="index 20 is out of range"):
        next(bad)


def test_a_chosen_token_that_the_model_cannot_read(tmp_path):
    head = np.zeros((WIDTH, VOCABULARY))
    model = build(
        "grouped",
        extra="logits = Add(words_by_rows, odds)",
        head=head,
        odds=range(VOCABULARY),
        words=head.T[:30],
    )
    reply = generate(load(save(tmp_path, model)), [1])
    assert next(reply).id == 39
    with pytest.raises(RuntimeError, match="index 39 is out of range, expected -30 to 29"):
        next(reply)


def test_logits_of_nan_give_no_token(tmp_path):
    odds = np.where(np.arange(VOCABULARY) == 7, np.nan, 0)
    model = load(save(tmp_path, build("grouped", extra="logits = Add(words_by_rows, odds)", odds=odds)))
    with pytest.raises(RuntimeError, match="the logits: the greatest is NaN, expected a finite number"):
        next(generate(model, [1]))


def test_a_draft_with_another_vocabulary(tmp_path):
    model, draft = (load(save(tmp_path / str(it), build("grouped"), vocab_size=it)) for it in (40, 50))
    with pytest.raises(ValueError, match="the draft has a vocabulary of 50, expected the model's 40"):
        generate(model, [1], draft=draft)


def test_bad_folders(tmp_path):
    def fails(message, **options):
        with pytest.raises(Exception, match=message):
            ort_mlx.load_model(tmp_path / "model", **options)

    fails("model is no folder")
    folder = save(tmp_path / "model", model := build("joined"))
    fails(r"has no other\.onnx", file="other.onnx")
    fails("max_batch is 0", max_batch=0)
    fails('provider option device is "npu"', device="npu")
    model.graph.input.append(onnx.helper.make_tensor_value_info("image", 1, [1]))
    save(folder, model)
    fails('has the input "image", which generate cannot fill')
    model.graph.input[-1].name = "past_key_values.9.state"
    save(folder, model)
    fails(r'the input "past_key_values.9.state" .* is float32 \[1\], expected a cache')
    (folder / "config.json").write_text("{")
    fails(r"config\.json is not JSON")
    # A failed load must not change the next session of this thread.
    outputs = Reference(ort_mlx.session(build("joined").SerializeToString())).logits([1, 2])
    assert outputs.shape == (VOCABULARY,)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_that_an_editor_saved(tmp_path, encoding):
    end = Reference(model := build("joined")).greedy([1], 1)
    text = json.dumps({"eos_token_id": end}, indent=1).replace("\n", "\r\n")
    (save(tmp_path / "my model é", model) / "generation_config.json").write_bytes(
        codecs.encode(text, encoding)
    )
    assert generate(tmp_path / "my model é", [1]).tokens() == []
