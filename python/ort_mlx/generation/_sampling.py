"""How each token is chosen. `src/generate/sampling.rs` does the choosing."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from .._native import Handle
from ._batches import Choice


def checked_number(name: str, value: object, wanted: str, fits: Callable[[float], bool]) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value) and fits(float(value))):
        raise ValueError(f"{name} is {value!r}, expected a number {wanted}")
    return float(value)


def checked_count(name: str, value: object, least: int, most: float = math.inf) -> int:
    # Each token of a prompt comes here, and the abstract class is slow to ask.
    kinds = (int, np.integer, numbers.Integral)
    if not (isinstance(value, kinds) and least <= (count := operator.index(value)) <= most):
        wanted = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}, expected an integer {wanted}")
    return count


@dataclass
class Sampling:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None
    shows_logits: bool = False
    # Added to the logits of the first new token, and of each later one.
    biases: tuple[Handle | None, Handle | None] = (None, None)
    # Says from the new tokens which words and timestamps may follow, so steps cannot overlap.
    timing: Callable[[list[int]], dict[str, list[int]]] | None = None

    def __post_init__(self) -> None:
        self._fixed = {
            "temperature": checked_number(
                "temperature", self.temperature, "of at least 0", lambda it: it >= 0
            ),
            "top_k": min(checked_count("top_k", self.top_k, 0), 2**31),
            "top_p": checked_number("top_p", self.top_p, "from 0 to 1", lambda it: 0 <= it <= 1),
            "min_p": checked_number("min_p", self.min_p, "from 0 to 1", lambda it: 0 <= it <= 1),
            "repetition_penalty": checked_number(
                "repetition_penalty", self.repetition_penalty, "above 0", lambda it: it > 0
            ),
        }
        seed = None if self.seed is None else checked_count("seed", self.seed, 0)
        self._key: list[int] = np.random.SeedSequence(seed).generate_state(2).tolist()

    def choice(self, index: int, seen: Iterable[int]) -> Choice:
        """For the new token of that index."""
        return self._fixed | {
            "shows_logits": bool(self.shows_logits),
            "bias": self.biases[index > 0],
            "seen": list(set(seen)) if self.repetition_penalty != 1 else [],
            "key": [self._key[0], (self._key[1] + index) % 2**32],
        }
