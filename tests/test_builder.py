"""Small random decoders go through onnxruntime-genai's model builder, and run with the right logits."""

import contextlib
import functools
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import ort_mlx
import pytest
from harness import assert_same
from ort_mlx.cli import report
from small_decoders import load

pytestmark = pytest.mark.full

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
FAMILIES = {
    "Qwen3": {"head_dim": 64, "tie_word_embeddings": True},
    "Qwen2": {},
    "Gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "GptOss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "Phi3": {"original_max_position_embeddings": 128},
}
# A share of the largest logit. The reference is float32 throughout, where the model rounds after each node.
TOLERANCES = {"float32": 1e-4, "float16": 8 * 2**-11, "bfloat16": 8 * 2**-8}
TOKENS = np.random.default_rng(0).integers(3, 512, 24).tolist()
PROMPT = 17


def exact_in_every_precision(weight):
    """Sixteen levels, and an extreme in each block of 32, so that the builder's int4 loses nothing."""
    import torch

    blocks = torch.randint(-7, 8, (weight.numel() // 32, 32))
    blocks[:, 0] = -8
    return (blocks * (torch.randint(0, 2, (len(blocks), 1)) * 2 - 1) / 64).reshape(weight.shape)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """For a family, its folder and the logits after the prompt and after each further token."""
    import tokenizers
    import torch
    import transformers

    @functools.cache
    def make(family):
        torch.manual_seed(0)
        kind, folder = getattr(transformers, f"{family}ForCausalLM"), tmp_path_factory.mktemp(family)
        model = kind(kind.config_class(**SIZES | FAMILIES[family], attn_implementation="eager")).eval()
        with torch.no_grad():
            for it in model.parameters():
                it.copy_(
                    exact_in_every_precision(it) if it.ndim > 1 else it + torch.randint_like(it, -4, 5) / 8
                )
            logits = model(torch.tensor([TOKENS])).logits[0, PROMPT - 1 :].numpy()
        model.save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.BPE({f"t{n}": n for n in range(500)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return folder, logits

    return make


def build(source, folder, provider, precision, *extra):
    import onnxruntime_genai as og

    script = Path(og.__file__).parent / "models" / "builder.py"
    arguments = ["-i", source, "-o", folder, "-c", folder / "cache", "-e", provider, "-p", precision]
    arguments += ["--extra_options", "hf_token=false", *extra]
    with (
        mock.patch.object(sys, "argv", [str(it) for it in [script, *arguments]]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        contextlib.redirect_stdout(None),
    ):
        runpy.run_path(str(script), run_name="__main__")


def on_mlx_alone(folder):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"session.disable_cpu_ep_fallback": "1"}}}}')
    with report.collecting() as events:
        model = ort_mlx.genai_model(config)
    assert len(report.of_kind(events, "partition")) == 1
    return model


def logits_of(model, text=TOKENS):
    import onnxruntime_genai as og

    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=64)
    generator, logits = og.Generator(model, settings), []
    for tokens in [text[:PROMPT], *([it] for it in text[PROMPT:])]:
        generator.append_tokens(tokens)
        logits.append(generator.get_logits().ravel().copy())
    return np.array(logits)


def computed_in(provider, precision):
    if precision == "int4":
        return "float32" if provider == "cpu" else "float16"
    return {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[precision]


def assert_near(got, want, provider, precision):
    print(f"largest difference: {np.abs(got - want).max() / np.abs(want).max():.2g} of the largest logit")
    assert_same([got], [want], TOLERANCES[computed_in(provider, precision)])


def assert_generates(folder, reference, provider, precision):
    """In a batch with a shorter text, and then alone from its rewound cache."""
    model, settings = load(folder, prefill_piece=10), {"max_tokens": 8, "end_tokens": [], "logits": True}
    _other = ort_mlx.generate(model, TOKENS[:3], max_tokens=4, end_tokens=[])
    for _ in range(3):
        tokens = list(ort_mlx.generate(model, TOKENS[:PROMPT], **settings))
        want = logits_of(reference, TOKENS[:PROMPT] + [it.id for it in tokens[:-1]])
        assert_near(np.array([it.logits for it in tokens]), want, provider, precision)


def on_cpu(folder):
    import onnxruntime_genai as og

    return og.Model(str(folder))


@pytest.mark.parametrize("precision", ["int4", "fp16", "bf16"])
@pytest.mark.parametrize("provider", ["cpu", "webgpu", "cuda"])
def test_qwen3_gives_transformers_logits(provider, precision, source, tmp_path):
    folder, want = source("Qwen3")
    build(folder, tmp_path, provider, precision)
    assert_near(logits_of(model := on_mlx_alone(tmp_path)), want, provider, precision)
    assert_generates(tmp_path, model, provider, precision)


@pytest.mark.parametrize(("provider", "precision"), [("cpu", "fp32"), ("webgpu", "fp16"), ("cuda", "bf16")])
@pytest.mark.parametrize("family", list(FAMILIES)[1:])
def test_other_attention_gives_the_cpu_builds_logits(family, provider, precision, source, tmp_path):
    build(source(family)[0], tmp_path / "reference", "cpu", "fp32")
    build(source(family)[0], tmp_path, provider, precision)
    got, want = logits_of(on_mlx_alone(tmp_path)), logits_of(on_cpu(tmp_path / "reference"))
    assert_near(got, want, provider, precision)
    assert_generates(tmp_path, on_cpu(tmp_path / "reference"), provider, precision)


@pytest.mark.parametrize("granularity", ["tensor", "channel"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_cache_gives_the_cpu_providers_logits(bits, granularity, source, tmp_path):
    steps = np.random.default_rng(0).uniform(3, 5, (2, 2, 128 if granularity == "channel" else 1)) / 2 ** (
        bits - 1
    )
    (scales := tmp_path / "scales.json").write_text(
        json.dumps({"scales": dict(zip(["k_scales", "v_scales"], steps.tolist()))})
    )
    extra = [f"kv_cache_quant_scheme=int{bits}_per_{granularity}", f"kv_cache_scale_file={scales}"]
    build(source("Qwen3")[0], tmp_path, "cpu", "fp32", *extra)
    assert_near(logits_of(on_mlx_alone(tmp_path)), logits_of(on_cpu(tmp_path)), "cpu", "fp32")
    assert_generates(tmp_path, on_cpu(tmp_path), "cpu", "fp32")
