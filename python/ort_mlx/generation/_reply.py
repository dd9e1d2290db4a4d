"""What `generate` returns."""

import collections
import weakref
from collections.abc import Callable
from typing import NamedTuple, Self

from .._native import Tensor
from ._scheduler import Scheduler
from ._sequence import Ending, Sequence


class Token(NamedTuple):
    id: int
    # Empty for a special token, and until a character that spans several tokens is complete.
    text: str
    # What it was chosen from, with `logits=True`.
    logits: Tensor | None


def _close(scheduler: Scheduler, sequence: weakref.ref[Sequence]) -> None:
    """The scheduler holds a sequence until it has ended."""
    if held := sequence():
        scheduler.close(held)


class Reply:
    """An iterator over the new tokens. Closing or dropping it stops the work."""

    def __init__(self, scheduler: Scheduler, sequence: Sequence, decode: Callable[[int], str]) -> None:
        self._scheduler, self._sequence, self._decode, self._given = (
            scheduler,
            sequence,
            decode,
            list[str](),
        )
        # A sequence's error leads back to replies through its traceback, so the finalizer must not hold it.
        self._close = weakref.finalize(self, _close, scheduler, weakref.ref(sequence))
        self._close.atexit = False
        scheduler.add(sequence)

    def __iter__(self) -> Self:
        return self

    def _is_ready(self) -> bool:
        return bool(self._sequence.ending) or self.prompt_tokens + len(self._given) < self._sequence.shown

    def work_a_step(self) -> bool:
        """Returns whether `next` would answer at once. A long prompt can so be given up while it is read."""
        steps = self.steps
        self._scheduler.work_until(lambda: self._is_ready() or self.steps > steps)
        return self._is_ready()

    def __next__(self) -> Token:
        sequence = self._sequence
        place = sequence.prompt_length + len(self._given)
        self._scheduler.work_until(self._is_ready)
        if place >= sequence.shown or not self._close.alive:
            raise sequence.error or StopIteration
        token = sequence.tokens[place]
        self._given.append(text := self._decode(token))
        return Token(token, text, sequence.logits.pop(place, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def tokens(self) -> list[int]:
        """All of the reply, once it has ended."""
        self.text()
        return self._sequence.tokens[self.prompt_tokens :][: len(self._given)]

    def text(self) -> str:
        """All of the reply, once it has ended."""
        collections.deque(self, maxlen=0)
        return "".join(self._given)

    @property
    def finish_reason(self) -> Ending | None:
        return self._sequence.ending

    @property
    def prompt_tokens(self) -> int:
        return self._sequence.prompt_length

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens were still in the cache."""
        return self._sequence.reused

    @property
    def steps(self) -> int:
        """How often the model has run for it."""
        return self._sequence.steps
