"""Train a LoRA adapter for a language model or a text encoder."""

import argparse
import dataclasses
import sys
import warnings
from pathlib import Path
from typing import Any

from ..training import Losses, finetune
from ..training._settings import SCHEDULES, Settings
from . import sources
from .result import printable, progress

_FLAGS: dict[str, tuple[type, str]] = {
    "steps": (int, "updates of the weights"),
    "learning_rate": (float, "the highest of the schedule"),
    "batch_size": (int, "examples in a batch"),
    "accumulate": (int, "batches in a step"),
    "warmup": (int, "steps in which the rate rises; by default a twentieth, and at most 100"),
    "weight_decay": (float, "AdamW's"),
    "max_grad_norm": (float, "a longer gradient is cut to this; 0 cuts none"),
    "rank": (int, "of each adapter"),
    "alpha": (float, "an adapter counts alpha / rank times; by default twice the rank"),
    "max_length": (int, "tokens of an example; by default 2,048, or what an encoder takes"),
    "seed": (int, "for the first weights, the split and the order"),
    "eval_every": (int, "steps between validations"),
    "save_every": (int, "steps between checkpoints"),
}


def _share_or_file(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    add = parser.add_argument
    add("--data", type=Path, required=True, metavar="FILE", help="JSON Lines, or CSV with a heading")
    add("--output", type=Path, required=True, metavar="DIR", help="for the results; a run there goes on")
    add("--validation", type=_share_or_file, default=0.1, metavar="SHARE|FILE", help="held out (0.1)")
    add(
        "--targets", nargs="+", default=(), metavar="NAME", help="parts of the names of the products to adapt"
    )
    add("--schedule", choices=SCHEDULES, default=Settings.schedule, help=f"of the rate ({Settings.schedule})")
    for name, (kind, about) in _FLAGS.items():
        default = getattr(Settings, name)
        shown = about if default is None else f"{about} ({default})"
        add(
            f"--{name.replace('_', '-')}", type=kind, default=default, metavar="NX"[kind is float], help=shown
        )


def _show(bar: Any, losses: Losses) -> None:
    step = len(losses.training)
    bar.set_postfix_str(f"loss {losses.training[-1]:.4f}" if step else "", refresh=False)
    bar.update(step - bar.n)
    if step in losses.validation:
        bar.write(f"step {step}: validation loss {losses.validation[step]:.4f}", sys.stderr)


def run(args: argparse.Namespace) -> None:
    settings = {it.name: getattr(args, it.name) for it in dataclasses.fields(Settings)}
    # Before a download.
    Settings(**settings)
    args.data.stat()
    source = sources.locate(args.model)
    with progress("steps", args.steps) as bar, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: bar.write(
            f"ort-mlx: {printable(str(message))}", sys.stderr
        )
        losses = finetune(
            source.folder,
            args.data,
            args.output,
            file=source.file,
            validation=args.validation,
            progress=lambda it: _show(bar, it),
            **(dict(args.option) | settings),
        )
    print(f"training loss: {losses.training[0]:.4f} at first, {losses.training[-1]:.4f} at step {args.steps}")
    if losses.validation:
        print(
            f"validation loss: {losses.validation[0]:.4f} before, {losses.validation[args.steps]:.4f} after"
        )
    print(f"the fine-tuned model is in {args.output / 'fused'}")
