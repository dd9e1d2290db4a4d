"""Collects what the provider does on this thread, and works out where each node runs."""

import collections
import contextlib
import ctypes
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._library import get_library_path

Event = dict[str, Any]


@dataclass
class Node:
    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    reason: str = ""

    @property
    def label(self) -> str:
        return f'{self.op} "{self.name}"' if self.name else f'{self.op} (output "{self.key}")'

    @property
    def key(self) -> str:
        """What selects it in `cpu_nodes`, where a comma cannot be part of a name."""
        name = self.name or next(iter(self.outputs), "")
        return name if name and "," not in name else self.op


@dataclass
class Placement:
    partitions: list[list[Node]] = field(default_factory=list)
    declined: list[Node] = field(default_factory=list)
    fusions: collections.Counter[str] = field(default_factory=collections.Counter)
    # Whether some partition gives its small calls to the CPU provider.
    moves_small_calls: bool = False

    @property
    def on_mlx(self) -> list[Node]:
        return [node for partition in self.partitions for node in partition]

    def summary(self) -> str:
        ours, count = len(self.on_mlx), len(self.partitions)
        return f"{ours} of {ours + len(self.declined)} nodes on MLX, in {count} partition{'s' * (count != 1)}"


@contextlib.contextmanager
def collecting(profile: bool = False, count: bool = False) -> Iterator[list[Event]]:
    """The list is filled on leaving."""
    library, events = ctypes.CDLL(get_library_path()), list[Event]()
    library.ort_mlx_private_close_report.restype = ctypes.c_char_p
    library.ort_mlx_private_open_report(ctypes.c_bool(profile), ctypes.c_bool(count))
    try:
        yield events
    finally:
        events += json.loads(library.ort_mlx_private_close_report())


def of_kind(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def small_calls(events: list[Event]) -> list[str]:
    """A line for each call that ran on the CPU provider."""
    return [
        "With these inputs a partition runs on the CPU provider: about {cpu:,.0f} microseconds of work "
        "there, against {gpu:,.0f} on the GPU. device=gpu keeps it on MLX.".format(**it["estimate"])
        for it in of_kind(events, "small call")
    ]


def placement_from(events: list[Event]) -> Placement:
    placement = Placement([[Node(**node) for node in it["nodes"]] for it in of_kind(events, "partition")])
    # A graph is offered again after its declined functions were expanded, and the last answer counts.
    for declined in {tuple(it["scope"]): it["declined"] for it in of_kind(events, "claim")}.values():
        placement.declined += (Node(**node, reason=reason) for node, reason in declined)
    for event in of_kind(events, "fusions"):
        placement.fusions.update(event["counts"])
    placement.moves_small_calls = any(it["small_calls"] for it in of_kind(events, "loaded"))
    return placement
