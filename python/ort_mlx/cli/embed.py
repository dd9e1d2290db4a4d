"""Print a vector for each text, as a line of JSON."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from .._texts import decoded
from . import sources
from .result import progress

_TEXTS_AT_ONCE = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    about = "without any, each line of the input is one"
    # With "*", Python 3.11 would take no text that follows a flag.
    parser.add_argument("texts", nargs="+", metavar="TEXT", help=about).required = False
    parser.add_argument("--input", type=Path, metavar="FILE", help="in place of standard input")
    parser.add_argument(
        "--output", type=Path, metavar="FILE.npy", help="save a matrix with a row for each text"
    )
    parser.add_argument("--truncate", action="store_true", help="cut a text that is too long for the model")


def _named_texts(args: argparse.Namespace) -> dict[str, str]:
    """An empty line counts too, so that rows and lines have the same numbers."""
    if args.texts and args.input:
        raise ValueError("there are texts and --input, expected one of the two")
    if args.texts:
        return {f"text {number}": it for number, it in enumerate(args.texts, 1)}
    name = str(args.input or "standard input")
    if not (text := decoded(args.input.read_bytes() if args.input else sys.stdin.buffer.read(), name)):
        raise ValueError(f"{name} is empty, expected a text on each line")
    return {f"line {number} of {name}": it for number, it in enumerate(text.rstrip("\n").split("\n"), 1)}


def run(args: argparse.Namespace) -> None:
    if args.output and (args.output.suffix != ".npy" or not args.output.parent.is_dir()):
        raise ValueError(f"--output is {args.output}, expected a .npy file in a folder that exists")
    texts, embedder = _named_texts(args), sources.locate(args.model, "embedding").for_embedding(args)
    try:
        tokens = [embedder.tokens(text, name, args.truncate) for name, text in texts.items()]
    except ValueError as error:
        raise ValueError(f"{error}; --truncate cuts a long text") from None
    vectors = []
    with progress("texts", len(tokens)) as bar:
        for start in range(0, len(tokens), _TEXTS_AT_ONCE):
            vectors += embedder.embed(tokens[start : start + _TEXTS_AT_ONCE])
            bar.update(len(vectors) - start)
    if args.output:
        np.save(args.output, np.stack(vectors))
    else:
        sys.stdout.writelines(f"{json.dumps(it.tolist())}\n" for it in vectors)
