"""Time single layers on this provider, by default and all on MLX, and on the WebGPU and CPU providers.

The sides take turns, and their outputs are compared first.
"""

import argparse
import functools
import os
from collections.abc import Callable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import onnxruntime as ort
import ort_mlx
import timing
from engines import ALL_ON_MLX, CPU, OURS, WEBGPU
from layer_graphs import WORKS

SIDES = [OURS, ALL_ON_MLX, *engines.other_providers()]
TOLERANCE = 1e-3
Works = dict[str, Callable[[], list]]


def sides_of(name: str) -> Works:
    """Without the WebGPU provider if that fails."""
    (model, feed), works = WORKS[name](), Works()
    want = engines.session(CPU, model.SerializeToString()).run(None, feed)
    for engine in SIDES:
        try:
            work = functools.partial(engines.session(engine, model.SerializeToString()).run, None, feed)
            for _ in range(timing.WARM_UP_RUNS):
                if not (difference := timing.difference(work(), want)) <= TOLERANCE:
                    raise ValueError(f"it differs from the CPU provider by {difference:.1e}")
            works[engine] = work
        except Exception as error:
            if engine != WEBGPU:
                raise SystemExit(f"{engine} on {name}: {error}") from error
    return works


def row(name: str, works: Works, times: dict[str, timing.Time]) -> str:
    cells = [str(times.get(it, "failed")) for it in SIDES]
    cells[0] += ", small" * engines.makes_small_calls(works[OURS])
    best = min(times[it].median for it in (WEBGPU, CPU) if it in times)
    against_webgpu = f"{times[ALL_ON_MLX].median / times[WEBGPU].median:.2f}" if WEBGPU in times else ""
    return f"| {name} | {' | '.join(cells)} | {times[OURS].median / best:.2f} | {against_webgpu} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=list(WORKS), choices=WORKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each side in a round")
    args = parser.parse_args()
    print(f"{ort_mlx.get_device()}; ONNX Runtime {ort.__version__}, with {engines.CPU_THREADS} threads")
    print("Milliseconds: median (10th to 90th percentile)\n")
    heading = ["Layer", *SIDES, f"{OURS} / the quicker provider", "all on MLX / WebGPU"]
    print(f"| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for name in args.layers:
        works = sides_of(name)
        print(row(name, works, timing.in_turns(works, args.rounds, args.seconds)), flush=True)


if __name__ == "__main__":
    main()
