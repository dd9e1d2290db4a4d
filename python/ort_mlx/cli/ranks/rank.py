"""One rank's process. The first runs the user's command, and the others do as it says.

Its arguments are the descriptors for its orders and for its reports.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ..._native import request
from ...generation import Model
from ...generation._batches import SplitBatch, Step
from ...generation._followers import Followers
from ...generation._ranks import gather
from .. import main, quieten, sources
from ..result import message_of


def _join(orders: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("MLX_JACCL_COORDINATOR", None)
        os.environ.update(orders["variables"])
        for variable, content in orders["files"].items():
            (path := Path(scratch, variable)).write_text(json.dumps(content))
            os.environ[variable] = str(path)
        gather(None)


def _lead(orders: dict[str, Any], report: Callable[[str], object]) -> int:
    followers = Followers(os.fdopen(it, "w") for it in orders["followers"])

    def load_split(name: str, source: sources.Source, args: argparse.Namespace, max_batch: int) -> Model:
        place = source.folder / source.file if source.file else source.folder
        followers.tell(name, str(place), args.option, args.split)
        model = source.for_generating(args, max_batch, args.split)
        model._decoder.followers = followers
        return model

    return main(orders["arguments"], report, load_split)


def _follow(lines: Iterator[str]) -> None:
    if not (line := next(lines, None)):
        return
    _, name, place, options, way = json.loads(line)
    # Another machine may keep the Hub's files elsewhere.
    source = sources.locate(place if Path(place).exists() else name, "text")
    model, batches = (
        source.for_generating(argparse.Namespace(option=options), 1, way),
        dict[int, SplitBatch](),
    )
    for released, number, kind, details in map(json.loads, lines):
        for it in released:
            batches.pop(it, None)
        if kind == "advance":
            batches[number].advance(Step(*details))
        else:
            # The first rank gets the same error, and answers it.
            with contextlib.suppress(RuntimeError):
                batches[number] = SplitBatch(model._decoder, [(batches[it], rows) for it, rows in details])


def run(given: IO[str], reports: int) -> int:
    def report(error: str | None) -> None:
        os.write(reports, json.dumps({"ort-mlx": error}).encode() + b"\n")

    try:
        request("pulse", descriptor=os.dup(reports))
        _join(orders := json.loads(given.readline()))
        report(None)
        if "arguments" in orders:
            return _lead(orders, report)
        quieten()
        _follow(given)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # noqa: BLE001
        report(message_of(error))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(run(os.fdopen(int(sys.argv[1])), int(sys.argv[2])))
