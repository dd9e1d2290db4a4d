"""The caches of sequences that are decoded together: on the device, or in NumPy for `Run`."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from .._native import TYPE_CODES, Handle, generating
from ._decoder import Decoder
from ._graph import Feed, sent
from ._ranks import together

T = TypeVar("T")
Choice = dict[str, Any]
# A token, and its logits if they were asked for.
Chosen = tuple[int, list[float | None] | None]
# What the library does differently after a failure, such as keeping float32 where float16 overflowed.
Precautions = dict[str, bool]


class Step(NamedTuple):
    # For each sequence.
    held: list[int]
    added: int
    # `None` for those that the running step is choosing.
    tokens: list[list[int]] | None
    fixed: Feed
    # For each sequence, one for each of its last tokens that gets a successor.
    choices: list[Choice]
    precautions: Precautions


class Outcome(NamedTuple):
    """After a failure the batch is of no more use."""

    # Of the step that was running.
    tokens: list[Chosen] | None = None
    failure: str | None = None
    remedy: Precautions | None = None


class Batch(Protocol):
    # A step can be started on the tokens that the one before it is still choosing.
    overlaps: bool

    def advance(self, step: Step) -> Outcome:
        """Starts a step, and tells how the one before it ended."""

    def finish(self) -> Outcome:
        """Waits for the step that is running."""

    def set_spare(self, is_spare: bool) -> bool:
        """A spare batch loses its caches when memory is short. Returns whether it still has them."""


# Each with the rows of a sequence that a new batch takes from it.
Sources = Sequence[tuple[Batch, dict[str, int]]]


def new_batch(decoder: Decoder, sources: Sources = ()) -> Batch:
    """Only a decoder on the device takes sources."""
    if decoder.is_split:
        return SplitBatch(decoder, sources)
    return DeviceBatch(decoder, sources) if decoder.handle else HostBatch(decoder)


class DeviceBatch:
    overlaps = True

    def __init__(self, decoder: Decoder, sources: Sources) -> None:
        moves = [(batch.handle, rows) for batch, rows in sources if isinstance(batch, DeviceBatch)]
        self.decoder = decoder
        self.handle: Handle = Handle(generating("batch", decoder=decoder.handle, sources=moves))

    def advance(self, step: Step) -> Outcome:
        return self._take("advance", step)

    def _take(self, how: str, step: Step) -> Outcome:
        decoder = self.decoder
        inputs = sent(decoder.feed(step.held, step.added, step.tokens, step.fixed))
        if step.tokens is None:
            name = decoder.names.tokens
            inputs[name] = {"chosen": TYPE_CODES[decoder.graph.inputs[name].dtype]}
        extent = {"held": step.held, "added": step.added}
        described = {
            "inputs": inputs,
            "extent": extent,
            "choices": step.choices,
            "precautions": step.precautions,
        }
        return Outcome(**generating(how, batch=self.handle, step=described))

    def finish(self) -> Outcome:
        return Outcome(**generating("finish", batch=self.handle))

    def set_spare(self, is_spare: bool) -> bool:
        return bool(generating("set_spare", batch=self.handle, is_spare=is_spare))


class SplitBatch(DeviceBatch):
    """Every rank has one, with its share of the caches."""

    overlaps, _numbers = False, itertools.count()

    def __init__(self, decoder: Decoder, sources: Sources) -> None:
        self.decoder, self._outcome = decoder, Outcome()
        self.number: int = next(self._numbers)
        if decoder.followers:
            weakref.finalize(self, decoder.followers.released.append, self.number)
        moves = [(batch.number, rows) for batch, rows in sources if isinstance(batch, SplitBatch)]
        self._on_all_ranks(
            "begin", moves, lambda: together(lambda: DeviceBatch.__init__(self, decoder, sources))
        )

    def _on_all_ranks(self, kind: str, details: object, work: Callable[[], T]) -> T:
        followers = self.decoder.followers
        return followers.do((self.number, kind, details), work) if followers else work()

    def advance(self, step: Step) -> Outcome:
        self._outcome = self._on_all_ranks("advance", step, lambda: self._take("step_together", step))
        return Outcome()

    def finish(self) -> Outcome:
        return self._outcome

    def set_spare(self, is_spare: bool) -> bool:
        """It stays, since one rank's memory must not decide what the others keep."""
        return True


class HostBatch:
    """Of one sequence."""

    overlaps = False

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.tokens = decoder, list[Chosen]()
        self.pasts = {it.past: np.zeros((1, it.heads, 0, it.width), it.dtype) for it in decoder.caches}
        self.pasts |= {it.past: np.zeros((1, *it.dims), it.dtype) for it in decoder.states}

    def advance(self, step: Step) -> Outcome:
        decoder, [held] = self.decoder, step.held
        changing = [it for it in decoder.caches if it.grows or not held]
        self.pasts |= {it.past: self.pasts[it.past][:, :, :held] for it in changing}
        feed = {**decoder.feed(step.held, step.added, step.tokens, step.fixed), **self.pasts}
        names = {it.past: it.present for it in changing} | {it.past: it.present for it in decoder.states}
        logits, *presents = decoder.graph.session.run([decoder.names.logits, *names.values()], feed)
        self.pasts |= zip(names, presents)
        last = logits[:, -len(step.choices) :]
        self.tokens = generating("choose", logits=last, choices=step.choices, device=decoder.device)
        return Outcome()

    def finish(self) -> Outcome:
        return Outcome(self.tokens)

    def set_spare(self, is_spare: bool) -> bool:
        return True
