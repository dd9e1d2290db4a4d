"""Times loading and the first run, each in a new process, with the kernel caches warm."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import engines
import numpy as np
import timing
from ort_mlx.cli.bench import peak_bytes
from workloads import WORKLOADS


@dataclass
class Start:
    # The other providers open their device while loading.
    open_ms: float
    load_ms: float
    first_run_ms: float
    # The growth of the process's peak. A discrete GPU's memory is not part of it.
    peak_mib: float


def _measure_once(engine: str, name: str, models: list[str], scratch: Path) -> list[float]:
    workload = WORKLOADS[name]
    opening = timing.seconds_of(lambda: engines.open_device(engine))
    engines.preload(engine, workload)
    feed = next(iter(workload.cases.values()))()
    before, start = peak_bytes(), time.perf_counter()
    run = engines.load(engine, workload, models, scratch, settled=False)
    loaded = time.perf_counter()
    run(feed)
    seconds = [opening, loaded - start, time.perf_counter() - loaded]
    return [*(it * 1e3 for it in seconds), (peak_bytes() - before) / 2**20]


def measure(
    timed: list[str], name: str, models: list[str], scratch: Path, processes: int
) -> dict[str, Start]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as child:
        rounds = [
            [child.submit(_measure_once, engine, name, models, scratch).result() for engine in timed]
            for _ in range(processes)
        ]
    return {engine: Start(*map(float, it)) for engine, it in zip(timed, np.median(rounds, axis=0))}
