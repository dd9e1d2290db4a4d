"""How far a run has come, and its checkpoint."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._native import Handle, Tensor, hold
from ._partition import Partition

_VERSION = 1
_VECTORS = ("weights", "mean", "square")


class Losses(NamedTuple):
    """Means over the tokens or examples that count."""

    # Of each step's batches, before its update.
    training: tuple[float, ...] = ()
    # Of the held-out examples, after that many steps.
    validation: Mapping[int, float] = {}


class State(NamedTuple):
    # The trained values, and AdamW's means of their gradients and of the squares.
    vectors: list[Handle]
    losses: Losses

    @property
    def step(self) -> int:
        return len(self.losses.training)


def first_state(weights: Tensor) -> State:
    return State([hold(it) for it in (weights, weights * 0, weights * 0)], Losses())


def save(path: Path, state: State, partition: Partition, identity: dict[str, Any]) -> None:
    """The old one stays until the new one is whole, and on the disk."""
    about = {"version": _VERSION, "identity": identity, **state.losses._asdict()}
    arrays: dict[str, Any] = dict(zip(_VECTORS, map(partition.read, state.vectors)))
    with (partial := path.with_suffix(".partial")).open("wb") as file:
        np.savez(file, about=np.frombuffer(json.dumps(about).encode(), "u1"), **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def restore(path: Path, identity: dict[str, Any]) -> State:
    try:
        with np.load(path) as file:
            about = json.loads(file["about"].tobytes())
            vectors = [file[it] for it in _VECTORS] if about["version"] == _VERSION else []
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or no checkpoint of ours: {error}") from None
    if not vectors:
        raise ValueError(f"{path} has version {about['version']}, expected {_VERSION}; upgrade ort-mlx")
    for name, was in about["identity"].items():
        if was != identity[name]:
            change = (
                f"other {name}" if name in ("examples", "weights") else f"{name} {was}, not {identity[name]}"
            )
            raise ValueError(
                f"{path} is from a run with {change}; use the same again, or another output folder"
            )
    validation = {int(step): it for step, it in about["validation"].items()}
    return State(list(map(hold, vectors)), Losses(tuple(about["training"]), validation))
