"""What all kinds of fine-tuning have in common: examples, batches of them, and the model's inputs."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from .._model_file import Declared
from .._native import Tensor
from ._adapter import Parameter
from ._editing import Editor
from ._records import Record


class Text(NamedTuple):
    tokens: list[int]
    # For each token: whether it counts in a language model's loss, or its segment for an encoder.
    marks: list[int]
    is_cut: bool


class Example(NamedTuple):
    texts: list[Text]
    # A class's number, or a pair's score.
    value: float | None = None


class Batch(NamedTuple):
    feed: dict[str, Tensor]
    loss: dict[str, Any]
    # Of the tokens or examples whose losses it sums.
    terms: int

    def total(self, value: Tensor) -> float:
        return float((value * self.loss.get("weighted", 1)).sum())


class Objective(NamedTuple):
    outputs: list[onnx.ValueInfoProto]
    # The input and the output of a language model's output layer, if that stands apart.
    head: tuple[str, str] | None = None


class Task(abc.ABC):
    name: str
    # The model's ONNX file.
    path: Path

    @abc.abstractmethod
    def example(self, record: Record) -> Example: ...

    def add_outputs(self, editor: Editor) -> list[Parameter]:
        """Those that the saved models get too. Returns their parameters."""
        return []

    def settings(self) -> dict[str, Any]:
        """What the saved models' config.json gets."""
        return {}

    @abc.abstractmethod
    def add_objective(self, editor: Editor) -> Objective: ...

    @abc.abstractmethod
    def batch(self, examples: Sequence[Example], inputs: Mapping[str, Declared]) -> Batch: ...


def padded(rows: Sequence[Sequence[int]], most: int, filler: int = 0) -> Tensor:
    """To one of four lengths in each octave, since each length is compiled once."""
    longest = max(map(len, rows))
    unit = max(8, 1 << max(longest.bit_length() - 3, 0))
    table = np.full((len(rows), min(-(-longest // unit) * unit, most)), filler)
    for row, own in zip(table, rows):
        row[: len(own)] = own
    return table


def filled(known: Mapping[str, Tensor], inputs: Mapping[str, Declared]) -> dict[str, Tensor]:
    if unknown := inputs.keys() - known.keys():
        raise ValueError(f'the model has the input "{min(unknown)}", which finetune cannot fill')
    return {name: known[name].astype(it.dtype) for name, it in inputs.items()}
