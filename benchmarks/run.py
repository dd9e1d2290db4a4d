"""Time MiniLM on this provider, in hand-written MLX and on the CPU provider, interleaved in one run.

All three take and return NumPy arrays and use the same weights, and their outputs are compared first.
Both MLX sides have TF32 off, unless MLX_ENABLE_TF32 says otherwise.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import native_minilm
import numpy as np
import onnxruntime as ort
import ort_mlx

Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], list[np.ndarray]]

OURS, NATIVE, CPU = "ort-mlx", "hand-written MLX", "CPU provider"
WARM_UP_RUNS = 3
# Lets the CPU provider's threads stop spinning before the next engine is timed.
PAUSE_SECONDS = 0.05


def engines_for(model: str) -> dict[str, Engine]:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    ours, cpu = (
        ort_mlx.session(model, options),
        ort.InferenceSession(model, providers=["CPUExecutionProvider"]),
    )
    return {
        OURS: functools.partial(ours.run, None),
        NATIVE: native_minilm.load(model),
        CPU: functools.partial(cpu.run, None),
    }


def draw_feed(size: str) -> Feed:
    ids = np.random.default_rng(0).integers(0, 30000, [int(n) for n in size.split("x")])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def check_outputs(engines: dict[str, Engine], feed: Feed) -> None:
    want = engines[CPU](feed)[0]
    limit = 1e-3 if os.environ["MLX_ENABLE_TF32"] == "0" else 2e-2
    for name in (OURS, NATIVE):
        for _ in range(WARM_UP_RUNS):
            difference = np.abs(engines[name](feed)[0] - want).max() / np.abs(want).max()
            if not difference <= limit:
                sys.exit(f"{name} differs from the CPU provider by {difference:.1e}")


def time_in_turns(engines: dict[str, Engine], feed: Feed, rounds: int, runs: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(rounds):
        # The GPU slows down while it idles, so the two that use it take turns at coming first.
        for name in (OURS, NATIVE, CPU) if turn % 2 else (NATIVE, OURS, CPU):
            engine = engines[name]
            time.sleep(PAUSE_SECONDS)
            for _ in range(1 if name == CPU else WARM_UP_RUNS):
                engine(feed)
            for _ in range(max(runs // 10, 1) if name == CPU else runs):
                start = time.perf_counter()
                engine(feed)
                times[name].append((time.perf_counter() - start) * 1e3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["1x128", "32x128", "32x512"], metavar="BATCHxLENGTH")
    parser.add_argument("--model", help="the ONNX file of Xenova/all-MiniLM-L6-v2; fetched if not given")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--runs", type=int, default=25, help="timed runs in a round; a tenth on the CPU")
    args = parser.parse_args()
    if args.model is None:
        from huggingface_hub import hf_hub_download

        args.model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    engines = engines_for(args.model)
    print(f"{ort_mlx.get_device()}, {os.cpu_count()} cores, MLX_ENABLE_TF32={os.environ['MLX_ENABLE_TF32']}")
    print("Milliseconds a run: median (10th to 90th percentile)\n")
    print(f"| MiniLM | {' | '.join(engines)} | {OURS} / {NATIVE} |\n|---|---|---|---|---|")
    for size in args.sizes:
        feed = draw_feed(size)
        check_outputs(engines, feed)
        times = time_in_turns(engines, feed, args.rounds, args.runs)
        cells = [
            "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(it, [50, 10, 90])) for it in times.values()
        ]
        ratio = np.median(times[OURS]) / np.median(times[NATIVE])
        print(f"| {size} | {' | '.join(cells)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
