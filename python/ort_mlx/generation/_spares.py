"""The caches of texts that have ended, for prompts that begin as they do."""

import contextlib

from ._batches import Batch, new_batch
from ._decoder import Decoder
from ._group import Group
from ._sequence import Sequence, common_length

_MOST = 8
# A shorter text is read again about as quickly as its cache is copied.
_WORTH_COPYING = 64


class Spares:
    def __init__(self, decoder: Decoder) -> None:
        # The latest is the last.
        self._decoder, self._kept = decoder, list[tuple[Batch, list[int]]]()
        # Few where the budget cannot take them back: among ranks, and in NumPy.
        self._most = 2 if decoder.is_split else _MOST if decoder.handle else 1

    def keep(self, group: Group) -> None:
        """Of its sequences that have ended. No step may be running."""
        decoder = self._decoder
        for index, it in enumerate(group.sequences):
            # Closed from another thread, it may lack a token that its state has seen.
            is_known = decoder.can_rewind or (decoder.takes_any_step and it.cached <= len(it.tokens))
            if not it.ending or it.fixed or not is_known:
                continue
            tokens = it.tokens[: it.cached]
            if len(group.sequences) == 1:
                self._add(group.batch, tokens)
            elif len(tokens) >= _WORTH_COPYING and (
                copy := self._copy(group.batch, len(tokens), group.rows_of(index))
            ):
                self._add(copy, tokens)

    def _add(self, batch: Batch, tokens: list[int]) -> None:
        if batch.set_spare(True):
            others = [it for it in self._kept if it[1] != tokens[: len(it[1])]]
            self._kept = [*others, (batch, tokens)][-self._most :]

    def _copy(self, batch: Batch, count: int, place: dict[str, int]) -> Batch | None:
        """`None` if there is no room for it."""
        with contextlib.suppress(RuntimeError):
            return new_batch(self._decoder, [(batch, place | {"to": 0, "count": count})])
        return None

    def rewound_for(self, sequence: Sequence) -> Batch | None:
        """The cache that shares most with it. One that would lose much is copied, as its text may go on."""

        def usable(tokens: list[int]) -> int:
            shared = common_length(tokens, sequence.tokens[:-1])
            return shared * (self._decoder.can_rewind or shared == len(tokens))

        shared, index = max(((usable(it), n) for n, (_, it) in enumerate(self._kept)), default=(0, 0))
        if not shared:
            return None
        kept, tokens = self._kept.pop(index)
        batch = kept if kept.set_spare(False) else None
        if batch and self._most > 1 and len(tokens) - shared >= _WORTH_COPYING:
            batch = self._copy(kept, shared, {"sequence": 0, "sequences": 1, "from": 0})
            self._add(kept, tokens)
        if batch:
            sequence.cached, sequence.reused = shared, min(shared, sequence.prompt_length)
        return batch
