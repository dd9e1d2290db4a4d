"""Drives `ort_mlx.generate` for the decoding benchmark."""

import itertools
import random
import time

import numpy as np
import ort_mlx
from llama_graph import VOCABULARY
from ort_mlx._native import hold
from ort_mlx.generation._sequence import Speculation

FORCED, WRONG = 0, 1


class Gambler:
    """For a model that always says the same token: each guess is right with that chance."""

    def __init__(self, share: float) -> None:
        self.share, self.chance = share, random.Random(0)

    def has_guess(self, tokens: list[int]) -> bool:
        return True

    def guess(self, tokens: list[int], most: int) -> list[int]:
        return [FORCED if self.chance.random() < self.share else WRONG for _ in range(most)]


class OwnLoop:
    def __init__(self, model: ort_mlx.generation.Model) -> None:
        self.model, self.first_tokens = model, itertools.count()
        self.forcing = hold(np.where(np.arange(VOCABULARY) == FORCED, 0, -np.inf).astype("f4"))

    def reply(
        self, prompt: np.ndarray | list[int], tokens: int, logits: bool = False
    ) -> ort_mlx.generation.Reply:
        """Of exactly that many tokens, without speculation."""
        return ort_mlx.generate(
            self.model, prompt, max_tokens=tokens, end_tokens=[], speculate=False, logits=logits
        )

    def prefill(self, prompt: np.ndarray) -> None:
        """A new first token each time keeps the last cache from being of use."""
        self.reply([next(self.first_tokens), *prompt[1:]], 1).tokens()

    def step_seconds(self, prompt: np.ndarray, tokens: int) -> list[float]:
        # The last step is left out, since it builds no next one.
        reply = self.reply(prompt, tokens + 3)
        return list(np.diff([time.perf_counter() for _ in reply])[1:-1])

    def mean_seconds(self, prompt: np.ndarray, tokens: int, accepted_share: float | None) -> list[float]:
        """Of a token in one reply. `None` makes no guesses."""
        reply = self.reply(prompt, tokens + 1)
        # Drawn weights have near ties, so no recorded reply would come out the same again.
        reply._sequence.sampling.biases = self.forcing, self.forcing
        next(reply)
        if accepted_share is not None:
            reply._sequence.speculation = Speculation(Gambler(accepted_share))
        start = time.perf_counter()
        reply.tokens()
        return [(time.perf_counter() - start) / tokens]
