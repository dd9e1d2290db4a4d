"""Checks that engines agree, and times them in turns."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# Ours compiles on the second run.
WARM_UP_RUNS = 3
# Lets the CPU provider's threads stop spinning before the next engine is timed.
PAUSE_SECONDS = 0.05
# A side that takes this long, and ten times as long as the quickest, sits out the later rounds.
SLOW_SECONDS = 1


@dataclass
class Time:
    """In milliseconds."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(seconds: list[float]) -> "Time":
        return Time(*map(float, np.percentile(seconds, [50, 10, 90]) * 1e3))

    def __str__(self) -> str:
        digits = 2 if self.median < 10 else 1 if self.median < 100 else 0
        return "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(self.median, self.low, self.high, n=digits)


def difference(got: list[np.ndarray], want: list[np.ndarray]) -> float:
    """As a share of the largest wanted value."""
    if [it.shape for it in got] != [it.shape for it in want]:
        return np.inf
    return float(np.max([np.abs(a.astype("f4") - b).max() / np.abs(b).max() for a, b in zip(got, want)]))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(works: dict[str, Callable[[], object]], rounds: int, seconds: float) -> dict[str, Time]:
    """Each work runs for `seconds` in each round, and at least once."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for turn in range(rounds):
        quickest = min((min(it) for it in times.values() if it), default=0)
        for name in list(works)[:: -1 if turn % 2 else 1]:
            if min(times[name], default=0) > max(SLOW_SECONDS, 10 * quickest):
                continue
            time.sleep(PAUSE_SECONDS)
            # A GPU slows down while it idles, so a turn's first runs are not counted, unless they are long.
            spent = []
            while sum(spent) < seconds:
                spent.append(seconds_of(works[name]))
            times[name] += spent[len(spent) // 5 :]
    return {name: Time.of(it) for name, it in times.items()}
