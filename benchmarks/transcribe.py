"""Time whisper-tiny, as it was exported, in `ort_mlx.generate` and in hand-written MLX, taking turns."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import engines
import numpy as np
import ort_mlx
import timing
from workloads import CORPUS, WHISPER_START, WORKLOADS, clip

WORKLOAD, VOCABULARY, COMPARED_STEPS = WORKLOADS["whisper"], 51865, 6


def as_exported(corpus: Path, folder: Path, second_token: int) -> Path:
    """With settings under which no token is suppressed, as in the hand-written loop."""
    for file, source in zip(("encoder_model", "decoder_model_merged"), WORKLOAD.sources):
        (folder / f"{file}.onnx").symlink_to((corpus / source / "model.onnx").resolve())
    settings = {"is_encoder_decoder": True, "vocab_size": VOCABULARY, "eos_token_id": VOCABULARY - 1}
    settings |= {"decoder_start_token_id": WHISPER_START, "no_timestamps_token_id": second_token}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def measure(scratch: Path, args: argparse.Namespace) -> dict[str, timing.Time]:
    native = engines.load(engines.NATIVE, WORKLOAD, engines.prepare(WORKLOAD, args.corpus, scratch), scratch)
    feed = clip(args.tokens)
    model = engines.generating_model(as_exported(args.corpus, scratch, int(native(clip(1))[0].argmax())))

    def ours(tokens: int, logits: bool = False) -> list[ort_mlx.generation.Token]:
        return list(
            ort_mlx.generate(model, feed["input_features"], max_tokens=tokens, end_tokens=[], logits=logits)
        )

    # Our prompt has the other side's first token, so each of our steps is its next one.
    for steps, token in enumerate(ours(COMPARED_STEPS, logits=True), 2):
        difference = timing.difference([token.logits], [np.ravel(native(clip(steps))[0])])
        if not difference <= WORKLOAD.tolerance:
            sys.exit(f"the logits of step {steps} differ by {difference:.1e} of the largest")
    works = {engines.OURS: lambda: ours(args.tokens), engines.NATIVE: lambda: native(feed)}
    for work in [*works.values()] * timing.WARM_UP_RUNS:
        work()
    return timing.in_turns(works, args.rounds, args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="what scripts/fetch-corpus filled")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each side in a round")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours, native = measure(Path(scratch), args).values()
    print(f"{ort_mlx.get_device()}\nMilliseconds: median (10th to 90th percentile)\n")
    print("| Work | ort-mlx | hand-written MLX | ort-mlx / hand-written |\n|---|---|---|---|")
    print(f"| 30 s, {args.tokens} tokens | {ours} | {native} | {ours.median / native.median:.2f} |")


if __name__ == "__main__":
    main()
