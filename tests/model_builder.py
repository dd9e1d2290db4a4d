"""Puts small models with drawn weights through onnxruntime-genai's model builder, and runs them there."""

import contextlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import ort_mlx
from harness import assert_same
from ort_mlx.cli import report
from small_decoders import load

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


def save_drawn(kind, config, folder):
    """Returns the model, in transformers."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        for it in model.parameters():
            is_matrix = it.ndim > 1 and it.numel() % 32 == 0
            it.copy_(exact_in_every_precision(it) if is_matrix else it + torch.randint_like(it, -4, 5) / 8)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"t{n}": n for n in range(500)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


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


def on_cpu(folder):
    import onnxruntime_genai as og

    return og.Model(str(folder))


def logits_of(model, text=TOKENS, adapter=None):
    import onnxruntime_genai as og

    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=64)
    generator, logits = og.Generator(model, settings), []
    if adapter:
        generator.set_active_adapter(*adapter)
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
    """In a batch with a shorter text, and then alone, from its cache if that can be rewound."""
    model, settings = load(folder, prefill_piece=10), {"max_tokens": 8, "end_tokens": [], "logits": True}
    _other = ort_mlx.generate(model, TOKENS[:3], max_tokens=4, end_tokens=[])
    for _ in range(3):
        tokens = list(ort_mlx.generate(model, TOKENS[:PROMPT], **settings))
        want = logits_of(reference, TOKENS[:PROMPT] + [it.id for it in tokens[:-1]])
        assert_near(np.array([it.logits for it in tokens]), want, provider, precision)


def assert_can_be_tuned(folder):
    """The model in `folder / "model"` learns one text, and its fused form gives that the same loss."""
    from chat_models import CHARACTERS, with_tokenizer
    from made_up_tasks import write
    from tuning import finetune, log_softmax

    text = "the quick brown fox jumps."
    tokens = with_tokenizer(folder / "model", CHARACTERS, None).encode(text)
    data = write(folder / "data", [{"text": text}])
    before, after = finetune(
        folder / "model", data, folder / "out", validation=data, steps=6
    ).validation.values()
    fused, terms = load(folder / "out/fused"), []
    for at in range(1, len(tokens)):
        [token] = ort_mlx.generate(fused, tokens[:at], max_tokens=1, end_tokens=[], logits=True)
        terms.append(-log_softmax(token.logits)[tokens[at]])
    assert after < 0.8 * before and abs(np.mean(terms) - after) < 0.02 * after
