"""Lets one rank decide what all do. It sends each operation on a batch to the others, as a line of JSON."""

import collections
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeVar

T = TypeVar("T")


class Followers:
    def __init__(self, pipes: Iterable[IO[str]]) -> None:
        self._pipes, self._thread = list(pipes), ThreadPoolExecutor(1)
        # The numbers of batches that are gone. They go along with the next message.
        self.released = collections.deque[int]()

    def tell(self, *message: object) -> None:
        released = [self.released.popleft() for _ in range(len(self.released))]
        line = json.dumps([released, *message])
        for pipe in self._pipes:
            print(line, file=pipe, flush=True)

    def do(self, message: tuple[object, ...], work: Callable[[], T]) -> T:
        """On a thread that Ctrl-C cannot stop between the two, which would leave the others waiting."""
        return self._thread.submit(self._do, message, work).result()

    def _do(self, message: tuple[object, ...], work: Callable[[], T]) -> T:
        self.tell(*message)
        return work()
