"""`ort-mlx check --ranks`: how a model would be split, without loading it."""

import argparse
import math
from typing import Any

from ..._model_file import declared
from ...generation._folder import read_folder, renamed
from ...generation._ranks import Splitter
from .. import sources
from ..result import Result, printable, table


def _cache_bytes(splitter: Splitter, share: dict[str, Any]) -> int:
    """For each token. A recurrent state does not grow."""
    folder, inputs, total = splitter.folder, {it.name: it for it in splitter.file.proto.graph.input}, 0
    for name, divisor in share["caches"]:
        dtype, shape = declared(inputs[name])
        if shape and renamed(name, folder.names.caches) and not folder.names.next_state(name):
            total += (shape[1] or 0) // divisor * (shape[-1] or folder.head_size or 0) * dtype.itemsize
    return total


def _sent_bytes(splitter: Splitter, share: dict[str, Any], ranks: int) -> int:
    """For each token. In a ring's sum, each rank sends all but one part of the vector twice."""
    # What crosses is as wide as the model, where it does not say.
    width = next(
        (splitter.folder.settings[it] for it in ("hidden_size", "n_embd") if it in splitter.folder.settings),
        0,
    )
    sent, summed = (sum(4 * width if it is None else it for it in share[key]) for key in ("sent", "sums"))
    return int(sent + math.ceil(summed * 2 * (ranks - 1) / ranks))


def run(args: argparse.Namespace) -> Result:
    if args.ranks < 2:
        raise ValueError(f"--ranks is {args.ranks}, expected 2 or more")
    source = sources.locate(args.model, "text")
    splitter = Splitter(read_folder(source.folder, source.file), args.split)
    shares = splitter.plans(args.ranks)
    ranks = [
        {
            "weight_bytes": it["weight_bytes"],
            "cache_bytes_for_a_token": _cache_bytes(splitter, it),
            "sent_bytes_for_a_token": _sent_bytes(splitter, it, args.ranks),
            "sums": len(it["sums"]),
            "products": it["products"],
        }
        for it in shares
    ]
    way, obstacle = shares[0]["way"], shares[0]["obstacle"]
    rows = [["rank", "weights, MiB", "cache for a token, KiB", "sent for a token, KiB", "sums", "products"]]
    for number, it in enumerate(ranks):
        kibibytes = (f"{it[f'{key}_bytes_for_a_token'] / 2**10:,.1f}" for key in ("cache", "sent"))
        products = " to ".join(it["products"])
        rows.append(
            [str(number), f"{it['weight_bytes'] / 2**20:,.1f}", *kibibytes, str(it["sums"]), products]
        )
    lines = [
        f"{args.ranks} ranks, {'as a pipeline' if way == 'pipeline' else 'tensor parallel'}",
        table(rows),
    ]
    if obstacle and args.split != "pipeline":
        lines.append(printable(f"Not every layer divides among them: {obstacle}"))
    return Result({"split": way, "ranks": ranks, "obstacle": obstacle}, "\n".join(lines))
