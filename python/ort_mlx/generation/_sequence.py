"""One text that is being continued."""

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from .._library import get_device
from .._native import Tensor
from ._batches import Choice, Chosen, Precautions
from ._graph import Feed
from ._sampling import Sampling

Ending = Literal["stop", "length", "closed", "error"]


class Guesser(Protocol):
    def has_guess(self, tokens: list[int]) -> bool: ...

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """What may follow. The tokens begin with those of the last call."""


@functools.cache
def _rows_in_one_pass() -> int:
    """Quantized products read their weights once for up to 5 rows on Metal, and for 8 to 16 on CUDA."""
    return 16 if "CUDA" in get_device() else 5


@dataclass
class Speculation:
    guesser: Guesser
    most: int = field(default_factory=lambda: _rows_in_one_pass() - 1)
    # A wrong guess costs time, so each in a row doubles the number of tokens before the next.
    pause: int = 0
    resumes_at: int = 0

    def is_due(self, tokens: list[int]) -> bool:
        return len(tokens) >= self.resumes_at and self.guesser.has_guess(tokens)

    def note(self, accepted: int, length: int) -> None:
        longest_pause = 128
        self.pause = 0 if accepted else min(2 * self.pause + 1, longest_pause)
        self.resumes_at = length + self.pause // 2


@dataclass(eq=False)
class Sequence:
    # The prompt's, then the new ones.
    tokens: list[int]
    # The most tokens that it may come to.
    limit: int
    sampling: Sampling
    end_tokens: Collection[int] = ()
    # Inputs that every step gets.
    fixed: Feed = field(default_factory=dict)
    speculation: Speculation | None = None
    precautions: Precautions = field(default_factory=lambda: {"keeps_range": False, "avoids_tapes": False})
    # A batch failed with it, and only by itself can it show whether it was the cause.
    stays_alone: bool = False
    # How many of the tokens the cache has, or will have after the running step.
    cached: int = 0
    # By the place of their token, if they were asked for.
    logits: dict[int, Tensor] = field(default_factory=dict)
    reused: int = 0
    steps: int = 0
    ending: Ending | None = None
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        # The end token is not shown. Another thread may read this while tokens are added.
        self.shown = len(self.tokens)

    def choice(self, ahead: int = 0, guessed: Iterable[int] = ()) -> Choice:
        """For the token that comes `ahead` places after the next."""
        index = len(self.tokens) - self.prompt_length + ahead
        choice, timing = (
            self.sampling.choice(index, itertools.chain(self.tokens, guessed)),
            self.sampling.timing,
        )
        return choice | {"timing": timing(self.tokens[self.prompt_length :])} if timing else choice

    def add(self, chosen: Chosen) -> None:
        if self.ending:
            return
        token, logits = chosen
        if logits:
            # JSON has no infinity. Logits with NaN or +inf have failed their step.
            self.logits[len(self.tokens)] = np.array([-np.inf if it is None else it for it in logits], "f4")
        self.tokens.append(token)
        if token in self.end_tokens:
            self.ending = "stop"
        else:
            self.shown = len(self.tokens)
            if len(self.tokens) >= self.limit:
                self.ending = "length"

    def close(self) -> None:
        self.ending = self.ending or "closed"

    def fail(self, error: BaseException) -> None:
        if not self.ending:
            self.error, self.ending = error, "error"


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second)))
