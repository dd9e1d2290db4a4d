"""The functions of the `ort_mlx` domain: `attach(model)` adds those that a model calls."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ._bodies import ADDITIVE_MASK, BOOLEAN_MASK, DOMAIN, LEAST_OPSET, NAMES, VERSION, definition

if TYPE_CHECKING:
    import onnx

__all__ = ["DOMAIN", "attach"]

_MASK = 5
_IR_WITH_OVERLOADS = 10


def attach(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """Adds the definitions that `model` uses, at its own opset, and returns it. Any provider can run them."""
    import onnx

    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    nodes = [model.graph.node, *(function.node for function in model.functions)]
    calls_by_owner = [[node for node in _walk(it) if node.domain == DOMAIN] for it in nodes]
    calls = [call for group in calls_by_owner for call in group]
    if not calls:
        return model
    opset = next((it.version for it in model.opset_import if it.domain in ("", "ai.onnx")), 0)
    if opset < LEAST_OPSET:
        raise ValueError(f"the model has opset {opset}, and {DOMAIN}'s functions need {LEAST_OPSET} or later")
    for call in calls:
        if call.op_type not in NAMES:
            raise ValueError(
                f'node "{call.name}" calls {DOMAIN}.{call.op_type}, valid functions: {", ".join(NAMES)}'
            )

    model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)
    for owner, own_calls in zip(owners, calls_by_owner):
        if own_calls and all(it.domain != DOMAIN for it in owner.opset_import):
            owner.opset_import.append(onnx.helper.make_opsetid(DOMAIN, VERSION))
    for call in calls:
        # ONNX Runtime refuses a call with an omitted input.
        while call.input and not call.input[-1]:
            call.input.pop()
    masked = [
        it for it in calls if it.op_type == "AttentionGrad" and len(it.input) > _MASK and not it.overload
    ]
    # Either overload gives the same output types, which inferring a later mask's type may need.
    for call in masked:
        call.overload = ADDITIVE_MASK
    _define(model, calls, opset)
    for call, is_boolean in zip(masked, _have_boolean_masks(model, masked)):
        call.overload = BOOLEAN_MASK if is_boolean else ADDITIVE_MASK
    _define(model, calls, opset)
    return model


def _walk(nodes: Iterable["onnx.NodeProto"]) -> Iterator["onnx.NodeProto"]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


def _define(model: "onnx.ModelProto", calls: list["onnx.NodeProto"], opset: int) -> None:
    import onnx.parser

    for index in reversed(range(len(model.functions))):
        if model.functions[index].domain == DOMAIN:
            del model.functions[index]
    for name, overload in sorted({(call.op_type, call.overload) for call in calls}):
        function = onnx.parser.parse_function(definition(name, overload, opset))
        function.overload = overload
        model.functions.append(function)


def _element_types(model: "onnx.ModelProto") -> dict[str, set[int]]:
    """Sibling bodies may give one name different types."""
    bodies = [attribute.g for node in _walk(model.graph.node) for attribute in node.attribute]
    types: dict[str, set[int]] = {}
    for graph in (model.graph, *bodies):
        declared = [
            (it.name, it.type.tensor_type.elem_type)
            for it in (*graph.input, *graph.value_info, *graph.output)
        ]
        for name, element in [*declared, *((it.name, it.data_type) for it in graph.initializer)]:
            if element:
                types.setdefault(name, set()).add(element)
    return types


def _have_boolean_masks(model: "onnx.ModelProto", calls: list["onnx.NodeProto"]) -> list[bool]:
    import onnx

    types = _element_types(model)
    if any(call.input[_MASK] not in types for call in calls):
        types = _element_types(onnx.shape_inference.infer_shapes(model))
    inside_functions = [node for function in model.functions for node in _walk(function.node)]
    for call in calls:
        if len(types.get(call.input[_MASK], ())) != 1 or call in inside_functions:
            for guessed in calls:
                guessed.overload = ""
            raise ValueError(
                f'the type of the mask "{call.input[_MASK]}" is unknown; declare it, or set the '
                f'overload of node "{call.name}" to "{BOOLEAN_MASK}" or "{ADDITIVE_MASK}"'
            )
    return [types[call.input[_MASK]] == {onnx.TensorProto.BOOL} for call in calls]
