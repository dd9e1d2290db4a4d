"""Time a 4-bit SmolLM2 architecture with drawn weights on this provider and in mlx-lm, taking turns.

The provider's cache is one host buffer for past and present, bound as onnxruntime-genai binds it. Both sides
compute the last token's logits only, and those are compared first.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import llama_graph
import mlx.core as mx
import numpy as np
import ort_mlx
from drivers import SharedCache
from llama_graph import ARCHITECTURES, POSITIONS, VOCABULARY
from native import llama
from native.layers import Layer

SHORT_BUFFER = 256


def seconds_of(work: Callable[[], object], runs: int) -> list[float]:
    times = [time.perf_counter()]
    for _ in range(runs):
        work()
        times.append(time.perf_counter())
    return list(np.diff(times))


def report(
    work: str, ours: Callable[[], list[float]], baseline: Callable[[], list[float]], rounds: int
) -> None:
    times: dict[object, list[float]] = {ours: [], baseline: []}
    for turn in range(-1, rounds):
        for side in (ours, baseline) if turn % 2 else (baseline, ours):
            seconds = side()
            times[side] += seconds if turn >= 0 else []
    cells = [
        "{:.2f} ({:.2f} to {:.2f})".format(*np.percentile(it, [50, 10, 90]) * 1e3) for it in times.values()
    ]
    print(
        f"| {work} | {' | '.join(cells)} | {np.median(times[baseline]) / np.median(times[ours]):.2f} |",
        flush=True,
    )


def compare(name: str, args: argparse.Namespace) -> None:
    size, bind = ARCHITECTURES[name], functools.partial
    matrices = llama_graph.draw_matrices(size)
    session = engines.session(engines.OURS, llama_graph.build(size, matrices), kv_cache=args.kv_cache)
    ours, short = SharedCache(session, POSITIONS), SharedCache(session, SHORT_BUFFER)
    native = llama.Generator(
        size, Layer({key: mx.array(it) for key, it in llama.lay_out(matrices).items()}).settled()
    )
    text = np.random.default_rng(0).integers(0, VOCABULARY, POSITIONS)

    for context in args.contexts:
        got, want = (it.prefill(text[:context]).astype("f4") for it in (ours, native))
        if not np.abs(got - want).max() <= 0.05 * np.abs(want).max():
            sys.exit(f"the logits differ by {np.abs(got - want).max():.1e} of {np.abs(want).max():.1e}")
        steps = [bind(it.step_seconds, context, args.tokens) for it in (ours, native, short)]
        report(f"{name}, a token at context {context}", *steps[:2], args.rounds)
        if context + args.tokens + 2 <= SHORT_BUFFER:
            short.prefill(text[:context])
            report(
                f"{name}, the same against ort-mlx with max_length {SHORT_BUFFER}", *steps[::2], args.rounds
            )

    prompt = text[: args.prefill]
    for note, to_host in (("", False), (", mlx-lm's cache also copied to the host", True)):
        sides = (bind(ours.prefill, prompt), bind(native.prefill, prompt, to_host))
        report(
            f"{name}, prefill of {len(prompt)}{note}", *(bind(seconds_of, it, 3) for it in sides), args.rounds
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(ARCHITECTURES), choices=ARCHITECTURES)
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=48, help="timed tokens in a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--kv-cache", default="device", choices=["device", "host"])
    args = parser.parse_args()
    print(f"{ort_mlx.get_device()}, kv_cache={args.kv_cache}, max_length {POSITIONS}")
    print("Milliseconds: median (10th to 90th percentile)\n")
    print("| Work | ort-mlx | mlx-lm | Speed, ort-mlx / mlx-lm |\n|---|---|---|---|", flush=True)
    for name in args.models:
        compare(name, args)


if __name__ == "__main__":
    main()
