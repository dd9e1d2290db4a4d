"""Decides which sequences are decoded together. It has no thread: whoever waits for a token does the work."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from ._decoder import Decoder
from ._group import Group
from ._sequence import Sequence
from ._spares import Spares


class Scheduler:
    def __init__(self, decoder: Decoder, max_batch: int) -> None:
        self._decoder, self._max_batch = decoder, max_batch
        self._waiting = collections.deque[Sequence]()
        self._groups: list[Group] = []
        self._spares = Spares(decoder)
        self._turn, self._is_working = threading.Condition(), False

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def work_until(self, is_done: Callable[[], bool]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: is_done() or not self._is_working)
                if is_done():
                    return
                self._is_working = True
            with self._working():
                self._regroup()
                self._admit()
                for group in self._groups:
                    with _failing_only([group]):
                        group.advance(stays_as_it_is=len(self._groups) == 1 or not self._decoder.can_batch)
                self._regroup()

    def close(self, sequence: Sequence) -> None:
        """Frees its cache at once, unless another thread is at work and will."""
        with self._turn:
            if sequence.ending:
                return
            sequence.close()
            if self._is_working:
                return
            self._is_working = True
        with self._working():
            self._regroup()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # An interrupt may come anywhere, so the caches are no longer trusted. The tokens are.
            live = [it for group in self._groups for it in group.live]
            for sequence in live:
                sequence.cached = 0
            self._groups = []
            self._waiting.extendleft(it for it in reversed(live) if it not in list(self._waiting))
            raise
        finally:
            with self._turn:
                self._is_working = False
                self._turn.notify_all()

    def _admit(self) -> None:
        while self._waiting and sum(len(it.sequences) for it in self._groups) < self._max_batch:
            if not (sequence := self._waiting[0]).ending:
                self._groups.append(Group(self._decoder, [sequence], self._spares.rewound_for(sequence)))
            self._waiting.popleft()

    def _regroup(self) -> None:
        """Ended sequences leave, and those that are past their prompts come together."""
        ready = [it for it in self._groups if it.live and it.can_be_joined]
        changing = [
            it
            for it in self._groups
            if it.live != it.sequences or it.is_broken or (it in ready and ready[1:])
        ]
        groups, joining = [it for it in self._groups if it not in changing], []
        for group in changing:
            with _failing_only([group]):
                group.finish()
            if group.is_broken:
                groups += [Group(self._decoder, [it]) for it in group.live]
            else:
                self._spares.keep(group)
                joining += [group] * bool(group.live)
        if joining:
            with _failing_only(joining):
                groups.append(Group.joined(joining))
        self._groups = groups


@contextlib.contextmanager
def _failing_only(groups: list[Group]) -> Iterator[None]:
    """An error goes to the replies that it concerns, and not to the thread that happened to do their work."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        for group in groups:
            group.is_broken = True
            for sequence in group.sequences:
                sequence.fail(error)
