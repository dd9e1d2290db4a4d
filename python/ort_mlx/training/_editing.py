"""Adds nodes to an ONNX graph, under names that it does not have yet."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .._model_file import graphs
from .._native import Tensor


class Editor:
    """Its users keep to ops that are the same in every opset from 11 on."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, every = model.graph, list(graphs(model.graph))
        self._taken = {
            name for it in every for node in it.node for name in (node.name, *node.input, *node.output)
        }
        self._taken |= {value.name for it in every for value in (*it.input, *it.initializer)}
        # Before that, every initializer had to be an input too, and was constant all the same.
        if model.ir_version < 4:
            stored = {it.name for it in self.graph.initializer}
            fed = [it for it in self.graph.input if it.name not in stored]
            del self.graph.input[:]
            self.graph.input.extend(fed)
            model.ir_version = 4

    def fresh(self, name: str) -> str:
        numbered = (f"{name}.{number}" for number in itertools.count(2))
        self._taken.add(
            chosen := next(it for it in itertools.chain([name], numbered) if it not in self._taken)
        )
        return chosen

    def node(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> onnx.NodeProto:
        """It is not placed yet."""
        output = output or self.fresh(f"finetune/{op}/{len(self._taken)}")
        return helper.make_node(op, inputs, [output], self.fresh(f"{output}/{op}"), **attributes)

    def append(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        self.graph.node.append(node := self.node(op, *inputs, output=output, **attributes))
        return str(node.output[0])

    def constant(self, value: object, dtype: str) -> str:
        self.store(name := self.fresh(f"finetune/constant/{len(self._taken)}"), np.asarray(value, dtype))
        return name

    def store(self, name: str, value: Tensor) -> None:
        self.graph.initializer.append(numpy_helper.from_array(value, name))

    def add_input(self, name: str, dtype: int, shape: Sequence[int | str | None]) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name


def take_branch(graph: onnx.GraphProto, condition: str) -> None:
    """Replaces each `If` on that value by what it does when it is false."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "If" and node.input[0] == condition:
            body = helper.get_node_attr_value(node, "else_branch")
            pairs = [(it.name, outer) for it, outer in zip(body.output, node.output) if it.name != outer]
            graph.initializer.extend(body.initializer)
            nodes = [*body.node, *(helper.make_node("Identity", [inner], [outer]) for inner, outer in pairs)]
            for offset, inner in enumerate(nodes, 1):
                graph.node.insert(index + offset, inner)
            del graph.node[index]
