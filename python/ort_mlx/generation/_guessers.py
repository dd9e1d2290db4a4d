"""Guesses of the next tokens, which the model then checks in one step."""

import copy

from ._decoder import Decoder
from ._group import Group
from ._sequence import Sequence, common_length


class Lookup:
    """Finds the last few tokens earlier in the text, and guesses that it goes on as it did there."""

    _MATCHED = 3

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = self._MATCHED

    def has_guess(self, tokens: list[int]) -> bool:
        for end in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[end - self._MATCHED : end])] = self._indexed = end
        return tuple(tokens[-self._MATCHED :]) in self._after

    def guess(self, tokens: list[int], most: int) -> list[int]:
        start = self._after[tuple(tokens[-self._MATCHED :])]
        # A match close to the end is a cycle.
        return (tokens[start : start + most] * most)[:most]


class Draft:
    """Lets a smaller model go on from the text, with the same sampling."""

    # Each guess costs a step of its own.
    MOST = 4

    def __init__(self, decoder: Decoder, context: int | None, target: Sequence) -> None:
        sampling = copy.copy(target.sampling)
        sampling.shows_logits = False
        self._sequence = Sequence(list(target.tokens), 0, sampling)
        self._group, self._context, self._known = Group(decoder, [self._sequence]), context, 0

    def has_guess(self, tokens: list[int]) -> bool:
        return not self._context or len(tokens) < self._context

    def guess(self, tokens: list[int], most: int) -> list[int]:
        own, known = self._sequence, self._known
        agreed = known + common_length(own.tokens[known:], tokens[known:])
        own.tokens[known:], own.cached = tokens[known:], min(own.cached, agreed, len(tokens) - 1)
        own.limit, own.ending = min(len(tokens) + most, self._context or len(tokens) + most), None
        self._known = len(tokens)
        while not own.ending:
            self._group.advance(stays_as_it_is=True)
            if self._group.is_broken:
                self._group = Group(self._group.decoder, [own])
        if own.error:
            raise own.error
        return own.tokens[len(tokens) :]
