"""Published models, as they were exported, generate and transcribe as they do on the CPU provider."""

import wave
from pathlib import Path

import numpy as np
import ort_mlx
import pytest
from corpus import GPT2, SENTENCES, SMOLLM, WHISPER
from harness import CORPUS, assert_same, session_options
from huggingface_hub import snapshot_download
from more_models import T5
from ort_mlx import generate
from ort_mlx.cli import report
from ort_mlx.cli.model import on_cpu
from small_decoders import Reference, load
from test_builder import build

pytestmark = pytest.mark.full

QUOTED = " ".join(SENTENCES[4:])


def exported(folder, source, **graphs):
    """The corpus keeps only the graphs of optimum's exports."""
    for file in sorted(snapshot(source, "*.json", "*.txt").glob("*.*")):
        if file.suffix in (".json", ".txt"):
            (folder / file.name).write_bytes(file.read_bytes())
    for name, model in graphs.items():
        (folder / f"{name}.onnx").symlink_to(CORPUS / model / "model.onnx")
    return folder


def snapshot(source, *patterns):
    return Path(snapshot_download(source, allow_patterns=list(patterns)))


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.mark.parametrize(
    ("name", "source"), [("smollm2-fp32", None), ("smollm2-optimum", SMOLLM), ("distilgpt2", GPT2)]
)
def test_greedy_tokens_alone_in_a_batch_rewound_and_with_speculation(name, source, tmp_path):
    model = load(exported(tmp_path, source, model=name) if source else CORPUS / name, prefill_piece=16)
    reference = Reference(on_cpu(str(CORPUS / name / "model.onnx")))
    texts = [f"{QUOTED} {QUOTED[:60]}", SENTENCES[0][:-1], SENTENCES[2][:50]]
    prompts, counts = [model.tokenizer.encode(it) for it in texts], [24, 10, 16]
    want = [reference.greedy(*it) for it in zip(prompts, counts)]

    def start(index, **settings):
        return generate(model, texts[index], max_tokens=counts[index], end_tokens=[], **settings)

    assert (alone := start(0, speculate=False)).tokens() == want[0]
    assert model.tokenizer.decode(prompts[0] + want[0], skip_special_tokens=True) == texts[0] + alone.text()
    assert (guessed := start(0)).tokens() == want[0]
    assert guessed.reused_tokens == len(prompts[0]) - 1
    assert guessed.steps < 0.8 * counts[0]
    with report.collecting(count=True) as events:
        assert [it.tokens() for it in [start(index) for index in range(3)]] == want
    assert len(report.of_kind(events, "cache")) < 0.7 * sum(counts)


def test_a_4_bit_draft_does_not_change_the_reply():
    model, draft = load(CORPUS / "smollm2-fp32"), load(CORPUS / "smollm2-int4")
    helped = generate(model, chat("Explain rain."), max_tokens=16, draft=draft)
    assert helped.text() == generate(model, chat("Explain rain."), max_tokens=16, speculate=False).text()
    assert helped.steps < 12


def test_speculation_saves_steps_on_a_reply_that_quotes_its_prompt():
    model = load(CORPUS / "smollm2-fp32")
    question = chat(f"Fix the spelling in this text: {QUOTED.replace('ferry', 'fery')}")
    reply = generate(model, question, max_tokens=64)
    print(f"{len(reply.tokens())} tokens in {reply.steps} steps: {reply.text()}")
    assert reply.steps < 0.5 * len(reply.tokens())
    assert reply.text() == generate(model, question, max_tokens=64, speculate=False).text()


def test_characters_of_several_tokens_come_whole():
    model, line = load(CORPUS / "smollm2-fp32"), "東京 🦊 naïve\n"
    tokens = list(generate(model, line * 4, max_tokens=len(model.tokenizer.encode(line))))
    assert "".join(it.text for it in tokens) == line
    assert "" in [it.text for it in tokens]


def without_a_cache(decoder, tokens, **encoded):
    """The last logits of a merged decoder."""
    pasts = [it for it in decoder.get_inputs() if it.name.startswith("past")]
    feed = {it.name: np.zeros((1, it.shape[1], 0, it.shape[3]), "f4") for it in pasts}
    feed |= {"input_ids": np.array([tokens]), "use_cache_branch": np.array([False]), **encoded}
    return decoder.run(["logits"], feed)[0][0, -1]


@pytest.mark.parametrize("cpu_nodes", ["", "Relu"])
def test_t5_translates(tmp_path, cpu_nodes):
    folder = exported(tmp_path, T5, encoder_model="t5-encoder", decoder_model_merged="t5-decoder")
    model = ort_mlx.load_model(folder, session_options(), cpu_nodes=cpu_nodes) if cpu_nodes else load(folder)
    assert model.keeps_cache_on_device == (not cpu_nodes)
    tokens = list(generate(model, text := "translate English to German: Thank you.", logits=True))
    assert "".join(it.text for it in tokens) == "Vielen Dank."

    ids = np.array([model.tokenizer.encode(text)])
    encoder, decoder = (on_cpu(str(CORPUS / f"t5-{it}/model.onnx")) for it in ("encoder", "decoder"))
    [states] = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    encoded = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones_like(ids)}
    assert_same(
        [tokens[-1].logits], [without_a_cache(decoder, [0, *(it.id for it in tokens[:-1])], **encoded)]
    )


@pytest.fixture(scope="module")
def whisper():
    return snapshot(WHISPER, "*.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")


@pytest.fixture(scope="module")
def speech():
    import soxr

    feed = dict(np.load(CORPUS / "piper/feeds_2.npz"))
    return soxr.resample(on_cpu(str(CORPUS / "piper/model.onnx")).run(None, feed)[0].ravel(), 22050, 16000)


@pytest.mark.parametrize("precision", ["model", "fp16"])
def test_whisper_gives_the_cpu_providers_transcript(whisper, speech, precision):
    from transformers import WhisperFeatureExtractor

    with report.collecting() as events:
        model = load(whisper, precision=precision)
    # Its attention maps are outputs, which would rule that out.
    assert [it["counts"]["attention"] for it in report.of_kind(events, "fusions")] == [16, 4]
    reply = generate(model, speech)
    assert "signed contract before Friday" in reply.text()
    assert reply.text() == generate(model, speech, language="en").text()

    encoder, decoder = (on_cpu(str(CORPUS / f"whisper-{it}/model.onnx")) for it in ("encoder", "decoder"))
    features = WhisperFeatureExtractor()(speech, sampling_rate=16000, return_tensors="np")["input_features"]
    states = encoder.run(["last_hidden_state"], {"input_features": features})[0]
    tokens = model.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    for token in [*reply.tokens(), end := model.tokenizer.eos_token_id]:
        assert without_a_cache(decoder, tokens, encoder_hidden_states=states)[: end + 1].argmax() == token
        tokens.append(token)


@pytest.mark.parametrize(("provider", "precision"), [("cpu", "fp32"), ("cuda", "fp16")])
def test_whisper_from_the_model_builder(whisper, speech, provider, precision, tmp_path):
    build(
        snapshot("openai/whisper-tiny", "*.json", "*.txt", "model.safetensors"), tmp_path, provider, precision
    )
    assert generate(load(tmp_path), speech).text() == generate(load(whisper), speech).text()


@pytest.mark.parametrize("provider", ["cpu", "webgpu"])
def test_whisper_in_onnxruntime_genai(speech, provider, tmp_path):
    import onnxruntime_genai as og

    with wave.open(audio := str(tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((speech * 32767).astype("<i2").tobytes())

    def transcript(model):
        start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        settings, processor = og.GeneratorParams(model), model.create_multimodal_processor()
        settings.set_search_options(max_length=24, batch_size=1)
        generator = og.Generator(model, settings)
        generator.set_inputs(processor([start], audios=og.Audios.open(audio)))
        while not generator.is_done():
            generator.generate_next_token()
        return processor.decode(generator.get_sequence(0))

    source = snapshot("openai/whisper-tiny", "*.json", "*.txt", "model.safetensors")
    build(source, tmp_path / "reference", "cpu", "fp32")
    build(source, tmp_path / "built", provider, "fp32")
    with report.collecting() as events:
        model = ort_mlx.genai_model(tmp_path / "built")
    placement = report.placement_from(events)
    assert len(placement.partitions) == 2 and not placement.declined
    assert transcript(model) == transcript(og.Model(str(tmp_path / "reference"))) != ""


def test_whisper_names_bad_audio(whisper):
    model, second = load(whisper), np.zeros(16000)
    for audio, settings, message in [
        ("talk.wav", {}, "the prompt is str, expected a vector of mono samples"),
        (second.astype("i2"), {}, r"the prompt is int16 \[16000\]"),
        (np.zeros((9, 2)), {}, r"the prompt is float64 \[9, 2\]"),
        (second + np.nan, {}, "the audio has NaN"),
        (np.zeros(480_001), {}, "the audio has 480001 samples, expected at most 480000, at 16000 a second"),
        (second, {"language": "English"}, "language is 'English', expected one of: af, am"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, audio, **settings)
