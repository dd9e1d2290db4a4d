"""Time a 4-bit Llama with drawn weights on this provider and in mlx-lm, taking turns.

The provider is timed in `ort_mlx.generate`, in onnxruntime-genai if that is installed, and through `run` with
one host buffer for past and present. All sides compute the last token's logits only. Those of several steps
are compared first.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import genai_loop
import llama_graph
import numpy as np
import ort_mlx
import timing
from drivers import SharedCache
from genai_loop import GenaiLoop
from llama_graph import ARCHITECTURES, POSITIONS, VOCABULARY
from native import llama
from own_loop import OwnLoop

SHORT_BUFFER, COMPARED_STEPS, TOLERANCE = 256, 6, 0.05
ACCEPTED_SHARES = (0.7, 0)
# Does some work, and returns the seconds of each part.
Side = Callable[[], list[float]]


def seconds_of(work: Callable[[], object], runs: int) -> list[float]:
    times = [time.perf_counter()]
    for _ in range(runs):
        work()
        times.append(time.perf_counter())
    return list(np.diff(times))


def report_all(works: dict[str, Side], baseline: Side, rounds: int) -> None:
    sides = [*works.values(), baseline]
    times: dict[Side, list[float]] = {side: [] for side in sides}
    for turn in range(-1, rounds):
        for side in sides[:: 1 if turn % 2 else -1]:
            seconds = side()
            times[side] += seconds if turn >= 0 else []
    for work, ours in works.items():
        both = [np.percentile(times[it], [50, 10, 90]) * 1e3 for it in (ours, baseline)]
        cells = " | ".join("{:.2f} ({:.2f} to {:.2f})".format(*it) for it in both)
        print(f"| {work} | {cells} | {both[1][0] / both[0][0]:.2f} |", flush=True)


def report(work: str, ours: Side, baseline: Side, rounds: int) -> None:
    report_all({work: ours}, baseline, rounds)


def require_same_logits(
    prompt: np.ndarray, loop: OwnLoop, shared: SharedCache, genai: GenaiLoop | None, native: llama.Generator
) -> None:
    """Our loop chooses the tokens, and the others are fed them."""
    tokens = list(loop.reply(prompt, COMPARED_STEPS, logits=True))
    others, want = [it.prefill(prompt) for it in (shared, genai) if it], native.prefill(prompt)
    for length, token in enumerate(tokens, len(prompt) + 1):
        for got in token.logits, *others:
            if not (difference := timing.difference([got], [want.astype("f4")])) <= TOLERANCE:
                sys.exit(f"the logits for token {length} differ by {difference:.1e} of the largest")
        fed, want = np.array([token.id]), native.step(token.id)
        others = [shared.run(fed, length), *([genai.feed(fed)] if genai else [])]


def compare(name: str, scratch: Path, args: argparse.Namespace) -> None:
    size, bind = ARCHITECTURES[name], functools.partial
    matrices = llama_graph.draw_matrices(size)
    loop = OwnLoop(engines.generating_model(llama_graph.save(size, matrices, scratch)))
    session = engines.session(engines.OURS, str(scratch / "model.onnx"), kv_cache=args.kv_cache)
    shared, short = SharedCache(session, POSITIONS), SharedCache(session, SHORT_BUFFER)
    genai = GenaiLoop(scratch, args.kv_cache) if genai_loop.IS_INSTALLED else None
    native = llama.Generator.of(size, matrices)
    text = np.random.default_rng(0).integers(0, VOCABULARY, POSITIONS)

    def rows(work: str, ours: dict[str, Side], baseline: Side) -> None:
        report_all({f"{name}, {work}, {way}": it for way, it in ours.items()}, baseline, args.rounds)

    for context in args.contexts:
        require_same_logits(prompt := text[:context], loop, shared, genai, native)
        ways = {"generate": bind(loop.step_seconds, prompt, args.tokens)}
        for way, driver in {"run": shared, "onnxruntime-genai": genai}.items():
            ways |= {way: bind(driver.step_seconds, context, args.tokens)} if driver else {}
        if context + args.tokens + 2 <= SHORT_BUFFER:
            short.prefill(prompt)
            ways[f"run with max_length {SHORT_BUFFER}"] = bind(short.step_seconds, context, args.tokens)
        rows(f"a token at context {context}", ways, bind(native.step_seconds, context, args.tokens))

    def prefills(driver: OwnLoop | SharedCache | llama.Generator, *options: bool) -> Side:
        return bind(seconds_of, bind(driver.prefill, text[: args.prefill], *options), 3)

    work = f"prefill of {args.prefill}"
    rows(work, {"generate": prefills(loop), "run": prefills(shared)}, prefills(native))
    rows(work, {"run, both copying": prefills(shared)}, prefills(native, True))

    if args.reply:
        reply = bind(loop.mean_seconds, text[: args.contexts[0]], args.reply)
        shares = {f"{share:.0%} right": bind(reply, share) for share in ACCEPTED_SHARES}
        rows("a token with guesses, against none made", shares, bind(reply, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"], choices=ARCHITECTURES)
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=48, help="timed tokens in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--reply", type=int, default=0, help="also time speculation, over this many tokens")
    parser.add_argument("--kv-cache", default="device", choices=["device", "host"])
    args = parser.parse_args()
    print(f"{ort_mlx.get_device()}, kv_cache={args.kv_cache}, max_length {POSITIONS}")
    print("Milliseconds: median (10th to 90th percentile)\n")
    print(
        "| Work | ort-mlx | mlx-lm, unless the work says otherwise | Speed of ort-mlx |\n|---|---|---|---|",
        flush=True,
    )
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), args)


if __name__ == "__main__":
    main()
