"""Time real models on this provider, in hand-written MLX, and on the WebGPU and CPU providers.

All take and return NumPy arrays and use the same weights, and their outputs are compared first. Both MLX
sides have TF32 off, unless MLX_ENABLE_TF32 says otherwise.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import onnxruntime as ort
import ort_mlx
import report
import startup
import timing
from drivers import Feed, Run
from engines import CPU, OURS, WEBGPU
from workloads import CORPUS, WORKLOADS

PAGE = Path(__file__).parent.parent / "docs/performance.md"
TF32_TOLERANCE = 2e-2
# A longer run of the CPU provider is made only once, as the reference.
LONGEST_REPEATED_SECONDS = 3


def check(run: Run, feed: Feed, want: list, tolerance: float) -> None:
    limit = tolerance if os.environ["MLX_ENABLE_TF32"] == "0" else max(tolerance, TF32_TOLERANCE)
    for _ in range(timing.WARM_UP_RUNS):
        if not (difference := timing.difference(run(feed), want)) <= limit:
            raise ValueError(f"it differs from the CPU provider by {difference:.1e}")


def measure(name: str, scratch: Path, args: argparse.Namespace, results: report.Results) -> None:
    workload = WORKLOADS[name]
    models = engines.prepare(workload, args.corpus, scratch)
    load = functools.cache(lambda engine: engines.load(engine, workload, models, scratch))
    for case, make_feed in list(workload.cases.items())[: args.cases]:
        feed = make_feed()
        reference, started = load(CPU), time.perf_counter()
        want, works, seconds = reference(feed), {}, time.perf_counter() - started
        for engine in engines.available(workload):
            try:
                if engine != CPU:
                    check(load(engine), feed, want, workload.tolerance)
                works[engine] = functools.partial(load(engine), feed)
            except Exception as error:
                if engine != WEBGPU:
                    raise SystemExit(f"{engine} on {name}, {case}: {error}") from error
                results.notes.append(
                    f"The {engine} failed on {name}, {case}: {' '.join(str(error).split())[:200]}"
                )
        if engines.makes_small_calls(works[OURS]):
            results.notes.append(f"The calls of {name} are small, so ort-mlx gives them to the CPU provider.")
        once = {CPU: timing.Time.of([seconds])} if seconds > LONGEST_REPEATED_SECONDS else {}
        works = {engine: it for engine, it in works.items() if engine not in once}
        times = results.times[name, case] = timing.in_turns(works, args.rounds, args.seconds) | once
        print(f"{name}, {case}:", "; ".join(f"{key} {it}" for key, it in times.items()), file=sys.stderr)
    if args.startup and workload.times_loading:
        results.starts[name] = startup.measure(list(works), name, models, scratch, args.processes)
        print(f"{name}:", results.starts[name], file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="what scripts/fetch-corpus filled")
    parser.add_argument("--cases", type=int, help="only this many of each model's, from the smallest")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each engine in a round")
    parser.add_argument(
        "--startup", action=argparse.BooleanOptionalAction, default=True, help="time loading too"
    )
    parser.add_argument("--processes", type=int, default=3, help="that time each engine's loading")
    parser.add_argument(
        "--write", nargs="?", type=Path, const=PAGE, metavar="PAGE", help="into docs/performance.md"
    )
    args = parser.parse_args()

    cores = f"{os.cpu_count()} cores, {engines.CPU_THREADS} of them for the CPU provider"
    machine = f"Device: {ort_mlx.get_device()}, with {cores}"
    results = report.Results(
        f"{machine}; ONNX Runtime {ort.__version__}; `MLX_ENABLE_TF32={os.environ['MLX_ENABLE_TF32']}`."
    )
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch), args, results)
    print(report.markdown(results))
    if args.write:
        report.write_into(args.write, results)


if __name__ == "__main__":
    main()
