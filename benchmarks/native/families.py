"""A model of `family_graphs` in mlx-lm, generating through its own loop."""

import time

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from family_graphs import Decoder
from llama_graph import BITS, BLOCK
from mlx_lm.generate import generate_step
from mlx_lm.models import cache, gemma3_text, qwen3_5


def _arrays(weight: tuple[np.ndarray, np.ndarray] | np.ndarray) -> dict[str, mx.array]:
    """By the ending of their names, and settled as `Layer.settled` does."""
    parts = {"": weight}
    if isinstance(weight, tuple):
        packed, scales = weight
        words = np.ascontiguousarray(packed).reshape(*scales.shape[:-1], -1).view(np.uint32)
        parts = {".weight": words, ".scales": scales, ".biases": scales * -(2 ** (BITS - 1))}
    return {ending: mx.array(np.ascontiguousarray(it)) * 1 for ending, it in parts.items()}


class Generator:
    def __init__(self, decoder: Decoder) -> None:
        sizes, weights = decoder.sizes, decoder.for_mlx_lm
        if sizes["model_type"] == "qwen3_5":
            self.model = qwen3_5.TextModel(qwen3_5.TextModelArgs.from_dict(sizes))
        else:
            self.model = gemma3_text.Model(gemma3_text.ModelArgs.from_dict(sizes))
            self.model.sanitize({})
        nn.quantize(self.model, BLOCK, BITS, class_predicate=lambda name, _: name in weights)
        arrays = {key: _arrays(it) for key, it in {id(it): it for it in weights.values()}.items()}
        self.model.load_weights(
            [(name + ending, part) for name, it in weights.items() for ending, part in arrays[id(it)].items()]
        )
        mx.eval(self.model.parameters())
        self.cache = cache.make_prompt_cache(self.model)

    def prefill(self, prompt: np.ndarray) -> np.ndarray:
        """The last token's logits, from one pass."""
        self.cache = cache.make_prompt_cache(self.model)
        last = self.model.model(mx.array(prompt[None]), self.cache)[:, -1]
        logits = self.model.model.embed_tokens.as_linear(last)
        mx.eval(logits, [it.state for it in self.cache])
        return np.array(logits[0])

    def step(self, token: int) -> np.ndarray:
        return np.array(self.model(mx.array([[token]]), self.cache)[0, 0])

    def step_seconds(self, prompt: np.ndarray, tokens: int) -> list[float]:
        self.prefill(prompt)
        steps = generate_step(mx.array([0]), self.model, max_tokens=tokens + 2, prompt_cache=self.cache)
        return list(np.diff([time.perf_counter() for _ in steps])[1:])
