"""What is trained: two thin matrices beside each chosen one, and perhaps a new output layer."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .._model_file import graphs
from .._native import Tensor
from ._editing import Editor
from ._products import Matrix, products


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: int
    # The model gets the trained values times this.
    factor: float = 1
    # They start evenly spread this far from 0.
    spread: float = 0
    # The axis whose length is the rank.
    rank_axis: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Adapter:
    def __init__(self, editor: Editor, matrices: Sequence[Matrix], rank: int, alpha: float) -> None:
        self.pairs = {
            it: (
                Parameter(
                    editor.fresh(f"{it.weight}.lora_A"), (it.inputs, rank), it.dtype, 1, it.inputs**-0.5, 1
                ),
                Parameter(
                    editor.fresh(f"{it.weight}.lora_B"), (rank, it.outputs), it.dtype, alpha / rank, 0, 0
                ),
            )
            for it in matrices
        }
        self.others: list[Parameter] = []

    @property
    def parameters(self) -> list[Parameter]:
        return [*(it for pair in self.pairs.values() for it in pair), *self.others]

    def first_values(self, seed: int) -> Tensor:
        rng = np.random.default_rng([seed, 0])
        return np.concatenate(
            [rng.uniform(-it.spread, it.spread, it.size) for it in self.parameters], dtype="f4"
        )

    def factors(self) -> Tensor:
        return np.concatenate([np.full(it.size, it.factor, "f4") for it in self.parameters])

    def unpacked(self, values: Tensor) -> dict[str, Tensor]:
        """By name, with their factors, in float32."""
        parts = np.split(values * self.factors(), np.cumsum([it.size for it in self.parameters]))
        return {it.name: part.reshape(it.shape) for it, part in zip(self.parameters, parts)}

    def add_as_inputs(self, editor: Editor, has_defaults: bool) -> None:
        """A default has rank 0, which leaves the model as it was."""
        _add_branches(editor, self.pairs)
        for it in self.parameters:
            dims = [
                "lora_rank" if has_defaults and axis == it.rank_axis else n for axis, n in enumerate(it.shape)
            ]
            editor.add_input(it.name, it.dtype, dims)
            if has_defaults:
                editor.store(it.name, typed(np.zeros([n if isinstance(n, int) else 0 for n in dims]), it))

    def fuse(self, editor: Editor, values: Mapping[str, Tensor]) -> None:
        """Rounding to a few bits would wipe out a small change, so such a matrix keeps its pair apart."""
        every = list(graphs(editor.graph))
        uses = collections.Counter(name for graph in every for node in graph.node for name in node.input)
        adapted = collections.Counter(it.matrix for it in products(editor.graph))
        stored, beside = {it.name: it for graph in every for it in graph.initializer}, {}
        for matrix, (a, b) in self.pairs.items():
            is_fine = matrix.is_plain and matrix.dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
            if is_fine and uses[matrix.weight] == adapted[matrix]:
                old, change = numpy_helper.to_array(stored[matrix.weight]), values[a.name] @ values[b.name]
                new = (old + (change.T if matrix.is_turned else change)).astype(old.dtype)
                stored[matrix.weight].CopyFrom(numpy_helper.from_array(new, matrix.weight))
            else:
                beside[matrix] = a, b
        _add_branches(editor, beside)
        for it in [*(it for pair in beside.values() for it in pair), *self.others]:
            editor.store(it.name, typed(values[it.name], it))


def typed(value: Tensor, parameter: Parameter) -> Tensor:
    return value.astype(helper.tensor_dtype_to_np_dtype(parameter.dtype))


def _add_branches(editor: Editor, pairs: Mapping[Matrix, tuple[Parameter, Parameter]]) -> None:
    found = [it for it in products(editor.graph) if it.matrix in pairs]
    for graph in list(graphs(editor.graph)):
        own = {it.node.output[0]: pairs[it.matrix] for it in found if it.graph is graph}
        for index in reversed([n for n, it in enumerate(graph.node) if it.output and it.output[0] in own]):
            product: onnx.NodeProto = graph.node[index]
            (a, b), result = own[product.output[0]], product.output[0]
            product.output[0] = editor.fresh(f"{result}.base")
            thin = editor.node("MatMul", product.input[0], a.name)
            change = editor.node("MatMul", thin.output[0], b.name)
            total = editor.node("Add", product.output[0], change.output[0], output=result)
            for offset, node in enumerate([thin, change, total], 1):
                graph.node.insert(index + offset, node)
