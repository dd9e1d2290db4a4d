"""Runs requests' work on threads, in order of arrival, and stops it when the client hangs up."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from .protocol import Refusal

T = TypeVar("T")
# It yields `None` where it has nothing to give but may be stopped.
Work = Callable[[], Generator[T | None, None, None]]

_MOST_WAITING = 256


class Workers:
    def __init__(self, count: int) -> None:
        self._threads, self._turns, self._room = (
            ThreadPoolExecutor(count),
            asyncio.Semaphore(count),
            count + _MOST_WAITING,
        )

    async def stream(self, request: Request, work: Work[T]) -> AsyncGenerator[T, None]:
        """The work goes on at its own pace, however slowly its results are taken."""
        if not self._room:
            raise Refusal(429, f"{_MOST_WAITING} requests are waiting already; try again later")
        results, self._room = asyncio.Queue[Any](), self._room - 1

        async def notice_hanging_up() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            working.cancel()
            results.put_nowait(ClientDisconnect())

        def make_room(_: object) -> None:
            self._room += 1
            watching.cancel()

        working = asyncio.create_task(self._work(work, results))
        watching = asyncio.create_task(notice_hanging_up())
        working.add_done_callback(make_room)
        try:
            while not isinstance(result := await results.get(), StopIteration):
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            working.cancel()

    async def _work(self, work: Work[T], results: asyncio.Queue[Any]) -> None:
        loop, is_unwanted = asyncio.get_running_loop(), threading.Event()

        def run() -> None:
            with contextlib.closing(work()) as steps:
                for result in steps:
                    if is_unwanted.is_set():
                        return
                    if result is not None:
                        loop.call_soon_threadsafe(results.put_nowait, result)

        # The threads' own queue would hold a cancelled request until its turn.
        async with self._turns:
            try:
                await loop.run_in_executor(self._threads, run)
                results.put_nowait(StopIteration())
            except Exception as error:  # noqa: BLE001
                results.put_nowait(error)
            finally:
                is_unwanted.set()

    async def gather(self, request: Request, work: Work[T]) -> list[T]:
        return [it async for it in self.stream(request, work)]
