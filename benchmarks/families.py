"""Time a hybrid, a mixture of experts and Gemma in `ort_mlx.generate` and in mlx-lm, taking turns.

They have their real sizes and drawn 4-bit weights. The logits of several steps are compared first.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import numpy as np
import ort_mlx
import timing
from decode import COMPARED_STEPS, TOLERANCE, report, seconds_of
from family_graphs import FAMILIES, decoder_of
from native.families import Generator
from own_loop import OwnLoop


def require_same_logits(prompt: np.ndarray, loop: OwnLoop, native: Generator) -> None:
    want = native.prefill(prompt)
    for token in list(loop.reply(prompt, COMPARED_STEPS, logits=True)):
        if not (difference := timing.difference([token.logits], [want.astype("f4")])) <= TOLERANCE:
            sys.exit(f"the logits differ by {difference:.1e} of the largest")
        want = native.step(token.id)


def load(name: str, scratch: Path, layers: int | None = None) -> tuple[OwnLoop, Generator]:
    decoder = decoder_of(FAMILIES[name] | ({"num_hidden_layers": layers} if layers else {}))
    return OwnLoop(engines.generating_model(decoder.save(scratch))), Generator(decoder)


def compare(name: str, loop: OwnLoop, native: Generator, args: argparse.Namespace) -> None:
    text = np.random.default_rng(0).integers(0, FAMILIES[name]["vocab_size"], max(args.context, args.prefill))
    require_same_logits(prompt := text[: args.context], loop, native)
    sides = (partial(it.step_seconds, prompt, args.tokens) for it in (loop, native))
    report(f"{name}, a token at context {args.context}", *sides, args.rounds)
    require_same_logits(prompt := text[: args.prefill], loop, native)
    sides = (partial(seconds_of, partial(it.prefill, prompt), 2) for it in (loop, native))
    report(f"{name}, a prefill of {args.prefill}", *sides, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32, help="timed tokens in a round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, help="fewer than the model has, and at least 6")
    args = parser.parse_args()
    print(f"{ort_mlx.get_device()}\nMilliseconds: median (10th to 90th percentile)\n")
    print("| Work | ort-mlx | mlx-lm | Speed of ort-mlx |\n|---|---|---|---|", flush=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, *load(name, Path(scratch), args.layers), args)


if __name__ == "__main__":
    main()
