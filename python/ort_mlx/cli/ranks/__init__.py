"""Runs `chat`, `generate` and `serve` on several ranks."""

import argparse
from pathlib import Path

from ...generation._ranks import WAYS


def add_split(parser: argparse.ArgumentParser) -> None:
    about = "among ranks: by layers, or within each; by default tensor, where the layers divide"
    parser.add_argument("--split", choices=WAYS, default="auto", help=about)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="split the model among these machines")
    where.add_argument("--ranks", type=int, metavar="N", help="split it among processes on this one")
    add_split(parser)
    # The first rank replaces this.
    parser.set_defaults(load_split=None)
