"""The Llama of `llama_graph` in mlx-lm, generating through its own loop."""

import json
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from llama_graph import (
    ARCHITECTURES,
    BITS,
    BLOCK,
    END_TOKEN,
    EPSILON,
    HEAD,
    ROPE_BASE,
    VOCABULARY,
    Architecture,
    Matrix,
    draw_matrices,
)
from mlx_lm.generate import generate_step
from mlx_lm.models import cache, llama

from .export import Stored
from .layers import Layer, Run

IN_THE_SUITE = ARCHITECTURES["135M"]


def lay_out(matrices: dict[str, Matrix]) -> Stored:
    weights = {}
    for name, (packed, scales) in matrices.items():
        weights[f"{name}.weight"] = packed.reshape(len(packed), -1).view(np.uint32)
        weights[f"{name}.scales"], weights[f"{name}.biases"] = scales, scales * -(2 ** (BITS - 1))
    return weights


def assign(layer: nn.Module, matrix: Layer, rows: slice = slice(None)) -> None:
    layer.update({part: matrix[part][rows] for part in ("weight", "scales", "biases")})


def configuration(size: Architecture) -> dict[str, object]:
    return {
        "model_type": "llama",
        "hidden_size": size.width,
        "num_hidden_layers": size.layers,
        "intermediate_size": size.hidden,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": EPSILON,
        "rope_theta": ROPE_BASE,
    }


def save(size: Architecture, matrices: dict[str, Matrix], folder: Path) -> Path:
    """As a folder for mlx-lm's commands."""
    folder.mkdir(exist_ok=True)
    Generator.of(size, matrices).model.save_weights(str(folder / "model.safetensors"))
    settings = {"quantization": {"group_size": BLOCK, "bits": BITS}, "eos_token_id": END_TOKEN}
    (folder / "config.json").write_text(json.dumps(configuration(size) | settings))
    return folder


class Generator:
    @classmethod
    def of(cls, size: Architecture, matrices: dict[str, Matrix]) -> "Generator":
        return cls(size, Layer({key: mx.array(it) for key, it in lay_out(matrices).items()}).settled())

    def __init__(self, size: Architecture, matrices: Layer) -> None:
        self.model = llama.Model(llama.ModelArgs(**configuration(size)))
        self.model.set_dtype(mx.float16)
        nn.quantize(self.model, group_size=BLOCK, bits=BITS)
        assign(self.model.model.embed_tokens, matrices / "words")
        keys, values = size.width, size.width + size.key_heads * HEAD
        for n, layer in enumerate(self.model.layers):
            for part, rows in {"q": slice(keys), "k": slice(keys, values), "v": slice(values, None)}.items():
                assign(layer.self_attn[f"{part}_proj"], matrices / size.stored_as(f"{n}.qkv"), rows)
            assign(layer.self_attn.o_proj, matrices / size.stored_as(f"{n}.o"))
            for part in ("gate", "up", "down"):
                assign(layer.mlp[f"{part}_proj"], matrices / size.stored_as(f"{n}.{part}"))
        mx.eval(self.model.parameters())
        self.cache = cache.make_prompt_cache(self.model)

    def prefill(self, prompt: np.ndarray, cache_to_host: bool = False) -> np.ndarray:
        """The last token's logits, from one pass."""
        self.cache = cache.make_prompt_cache(self.model)
        last = self.model.model(mx.array(prompt[None]), self.cache)[:, -1]
        logits = self.model.model.embed_tokens.as_linear(last)
        rows = [it[:, :, : len(prompt)] for layer in self.cache for it in (layer.keys, layer.values)]
        results = [logits, mx.stack(rows)] if cache_to_host else [logits]
        mx.eval(results)
        on_host = [np.array(it) for it in results]
        return on_host[0][0]

    def step(self, token: int) -> np.ndarray:
        """The logits after one more token."""
        return np.array(self.model(mx.array([[token]]), self.cache)[0, 0])

    def step_seconds(self, context: int, tokens: int) -> list[float]:
        """Rewinds to `context`, and times each later token."""
        cache.trim_prompt_cache(self.cache, self.cache[0].offset - context)
        steps = generate_step(mx.array([0]), self.model, max_tokens=tokens + 2, prompt_cache=self.cache)
        return list(np.diff([time.perf_counter() for _ in steps])[1:])


def convert(_: str) -> Stored:
    """The model was built from these same draws."""
    return lay_out(draw_matrices(IN_THE_SUITE))


def build(model: Layer) -> Run:
    generator = Generator(IN_THE_SUITE, model)

    def run(case: dict[str, np.ndarray]) -> list[np.ndarray]:
        logits = generator.prefill(case["input_ids"][0])
        if later := int(case["tokens"]) - 1:
            first = mx.array([logits.argmax().item()])
            list(generate_step(first, generator.model, max_tokens=later, prompt_cache=generator.cache))
        return [logits]

    return run
