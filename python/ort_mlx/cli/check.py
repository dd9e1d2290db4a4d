"""Show what runs on MLX, and why the rest does not."""

import argparse
import collections
from pathlib import Path

from .._library import get_device
from . import model, picture, ranks, report
from .inputs import make_feed
from .ranks import plan
from .result import Result, printable

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_model_arguments(parser)
    parser.add_argument("--html", metavar="FILE", help="also write a picture of the graph by placement")
    parser.add_argument("--ranks", type=int, metavar="N", help="show how a language model would be split")
    ranks.add_split(parser)


def run(args: argparse.Namespace) -> Result:
    if args.ranks is not None:
        return plan.run(args)
    options = dict(args.option)
    with report.collecting() as events:
        session = model.on_mlx(path := model.find(args.model), options)
    feed = make_feed(session, path, args) if args.inputs or args.dim else None
    with report.collecting() as ran:
        if feed is not None:
            session.run(None, feed)
    placement = report.placement_from(events)
    device = "cpu" if options.get("device", "").lower() == "cpu" else get_device()
    if args.html:
        Path(args.html).write_text(picture.page(args.model, device, placement), encoding="utf-8")

    groups = collections.defaultdict(list)
    for node in placement.declined:
        groups[node.op, node.reason].append(node.label)
    declined = sorted(groups.items(), key=lambda it: -len(it[1]))
    lines = [f"{placement.summary()}; device: {device}", *report.small_calls(ran)]
    if placement.moves_small_calls and not (args.inputs or args.dim):
        lines.append(
            "Calls that are too small for the GPU run on the CPU provider; --inputs or --dim tries one."
        )
    if placement.fusions:
        lines.append("Fused: " + ", ".join(f"{count} {name}" for name, count in placement.fusions.items()))
    for (op, reason), labels in declined:
        lines.append(f"Declined {len(labels)} {op}: {reason}")
        lines += [f"  {it}" for it in labels[:_EXAMPLES]] + ["  ..."] * (len(labels) > _EXAMPLES)
    data = {
        "device": device,
        "nodes_on_mlx": len(placement.on_mlx),
        "nodes_on_cpu": len(placement.declined),
        "partitions": [len(it) for it in placement.partitions],
        "small_calls": len(report.of_kind(ran, "small call")),
        "fusions": placement.fusions,
        "declined": [{"op": op, "reason": reason, "nodes": labels} for (op, reason), labels in declined],
    }
    return Result(data, "\n".join(map(printable, lines)))
