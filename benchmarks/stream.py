"""Time MiniLM on a stream of requests of drawn lengths, on this provider and in hand-written MLX."""

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import mlx.core as mx
import numpy as np
import ort_mlx
import psutil
import timing
from engines import NATIVE, OURS
from report import table
from workloads import CORPUS, WORKLOADS, sentences

# The sides take turns of this many requests.
TURN = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="what scripts/fetch-corpus filled")
    parser.add_argument("--requests", type=int, default=500, help="in each of four parts of the stream")
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument(
        "--same-memory",
        action="store_true",
        help="hold hand-written MLX to the most spare memory that the provider has kept",
    )
    args = parser.parse_args()
    workload, rng = WORKLOADS["minilm"], np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        models = engines.prepare(workload, args.corpus, Path(scratch))
        runs = {it: engines.load(it, workload, models, Path(scratch)) for it in (OURS, NATIVE)}
    for feed in [sentences(1, 7), sentences(1, args.longest)] * timing.WARM_UP_RUNS:
        if not (difference := timing.difference(*(run(feed) for run in runs.values()))) <= workload.tolerance:
            sys.exit(f"the two differ by {difference:.1e}")

    rows, totals, most_spare = [], dict.fromkeys(runs, 0.0), 0
    for part in range(4):
        seconds, growth = dict.fromkeys(runs, 0.0), dict.fromkeys(runs, 0)
        for turn, lengths in enumerate(
            np.array_split(rng.integers(8, args.longest + 1, args.requests), args.requests // TURN or 1)
        ):
            feeds = [sentences(1, length) for length in lengths]
            for engine in list(runs)[:: -1 if turn % 2 else 1]:
                before = psutil.Process().memory_info().rss
                seconds[engine] += sum(timing.seconds_of(functools.partial(runs[engine], it)) for it in feeds)
                growth[engine] += psutil.Process().memory_info().rss - before
                most_spare = max(most_spare, ort_mlx.process_memory()["spare"])
                if args.same_memory:
                    mx.set_cache_limit(most_spare)
        totals = {engine: totals[engine] + seconds[engine] for engine in runs}
        ours = ort_mlx.process_memory()
        held = [ours["active"] + ours["spare"], mx.get_active_memory() + mx.get_cache_memory()]
        rows.append(
            [
                f"to {(part + 1) * args.requests}",
                *(f"{it / args.requests * 1e3:.2f}" for it in seconds.values()),
                f"{seconds[OURS] / seconds[NATIVE]:.2f}",
                *(f"{it / 2**20:.0f}" for it in (*held, *growth.values())),
            ]
        )
    print(f"{ort_mlx.get_device()}; milliseconds a request, and MiB\n")
    sizes = [f"{what}, {engine}" for what in ("Held in MLX", "Process growth") for engine in runs]
    print(table(["Requests", *runs, "Ratio", *sizes], rows))
    print(f"\nOver the whole stream the ratio is {totals[OURS] / totals[NATIVE]:.2f}.")


if __name__ == "__main__":
    main()
