"""Drives onnxruntime-genai for the decoding benchmark."""

import importlib.util
import json
import time
from pathlib import Path

import numpy as np
import ort_mlx
from llama_graph import POSITIONS

IS_INSTALLED = importlib.util.find_spec("onnxruntime_genai") is not None
NO_FALLBACK = {"model": {"decoder": {"session_options": {"session.disable_cpu_ep_fallback": "1"}}}}


class GenaiLoop:
    def __init__(self, folder: Path, kv_cache: str) -> None:
        import onnxruntime_genai as og

        config = og.Config(str(folder))
        config.overlay(json.dumps(NO_FALLBACK))
        self.model = ort_mlx.genai_model(config, kv_cache=kv_cache)
        settings = og.GeneratorParams(self.model)
        # Drawn weights may say the end token at any time.
        settings.set_search_options(
            max_length=POSITIONS, min_length=POSITIONS, past_present_share_buffer=True
        )
        self.generator = og.Generator(self.model, settings)

    def feed(self, tokens: np.ndarray) -> np.ndarray:
        self.generator.append_tokens(tokens.astype(np.int32))
        return self.generator.get_logits().ravel()

    def prefill(self, prompt: np.ndarray) -> np.ndarray:
        self.generator.rewind_to(0)
        return self.feed(prompt)

    def step_seconds(self, context: int, tokens: int) -> list[float]:
        """Rewinds to `context`, and times each later token."""
        self.generator.rewind_to(context)
        self.feed(np.zeros(1))
        times = []
        for _ in range(tokens + 2):
            self.generator.generate_next_token()
            times.append(time.perf_counter())
        return list(np.diff(times)[1:])
