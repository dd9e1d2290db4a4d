"""Finds the products of a computed value with a stored matrix."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import onnx

from .._model_file import bodies, reads

_PACKED = ("MatMulNBits", "MatMulBnb4")


class Matrix(NamedTuple):
    """As a product uses it. Products that share one also share their adapter."""

    weight: str
    inputs: int
    outputs: int
    dtype: int
    is_turned: bool
    # The product reads the initializer itself, with no factor.
    is_plain: bool


class Product(NamedTuple):
    graph: onnx.GraphProto
    node: onnx.NodeProto
    matrix: Matrix
    # A norm comes after it, as it does not after an output layer.
    is_in_a_layer: bool


def _attribute(node: onnx.NodeProto, name: str, default: object = 0) -> object:
    return next((onnx.helper.get_attribute_value(it) for it in node.attribute if it.name == name), default)


def _stored_matrix(
    node: onnx.NodeProto, known: Mapping[str, Matrix], types: Mapping[str, int]
) -> Matrix | None:
    """What a node makes of a stored matrix, if that is still one."""
    if not (matrix := known.get(node.input[0]) if node.input else None):
        return None
    matrix = matrix._replace(is_plain=False)
    match node.op_type:
        case "Identity":
            return matrix
        case "Transpose" if _attribute(node, "perm", [1, 0]) == [1, 0]:
            return _turned(matrix)
        case "Cast":
            return matrix._replace(dtype=node.attribute[[it.name for it in node.attribute].index("to")].i)
        case "DequantizeLinear" if node.input[1] in types:
            return matrix._replace(dtype=types[node.input[1]])
    return None


def _turned(matrix: Matrix) -> Matrix:
    return matrix._replace(inputs=matrix.outputs, outputs=matrix.inputs, is_turned=not matrix.is_turned)


def _factor(node: onnx.NodeProto, known: Mapping[str, Matrix], types: Mapping[str, int]) -> Matrix | None:
    if node.op_type in _PACKED and node.input[2] in types:
        sizes = {it.name: it.i for it in node.attribute}
        return Matrix(node.input[1], sizes["K"], sizes["N"], types[node.input[2]], False, False)
    if node.op_type not in ("MatMul", "Gemm") or node.input[0] in known or _attribute(node, "transA"):
        return None
    if not (matrix := known.get(node.input[1])):
        return None
    matrix = matrix._replace(is_plain=matrix.is_plain and _attribute(node, "alpha", 1) == 1)
    return _turned(matrix) if _attribute(node, "transB") else matrix


def _before_a_norm(graph: onnx.GraphProto) -> set[str]:
    values = set[str]()
    for node in reversed(graph.node):
        if "Norm" in node.op_type or node.op_type == "ReduceMean" or not values.isdisjoint(node.output):
            values |= reads(node)
    return values


def products(
    graph: onnx.GraphProto, outer: Mapping[str, Matrix] = {}, outer_types: Mapping[str, int] = {}
) -> Iterator[Product]:
    fed = {it.name for it in graph.input}
    stored = [it for it in graph.initializer if it.name not in fed]
    types = {**outer_types, **{it.name: it.data_type for it in stored}}
    known, inner = dict(outer), _before_a_norm(graph)
    for it in (it for it in stored if len(it.dims) == 2):
        known[it.name] = Matrix(it.name, it.dims[0], it.dims[1], it.data_type, False, True)
    for node in graph.node:
        if made := _stored_matrix(node, known, types):
            known[node.output[0]] = made
        elif matrix := _factor(node, known, types):
            yield Product(graph, node, matrix, node.output[0] in inner)
        for body in bodies(node):
            yield from products(body, known, types)


def chosen_matrices(graph: onnx.GraphProto, patterns: Sequence[str]) -> list[Matrix]:
    """Those whose node's or weight's name holds one of the patterns. Without any, those in the layers."""
    found = list(products(graph))

    def matches(product: Product, pattern: str) -> bool:
        return any(fnmatchcase(it, f"*{pattern}*") for it in (product.node.name, product.matrix.weight))

    if not found:
        kinds = collections.Counter(it.op_type for it in graph.node if "MatMul" in it.op_type)
        has = f", only {kinds.most_common(1)[0][0]}" if kinds else ""
        raise ValueError(f"the model has no product with a float or 4-bit weight{has}; use its float export")
    for pattern in patterns:
        if not any(matches(it, pattern) for it in found):
            names = ", ".join(it.node.name or it.matrix.weight for it in found[:4])
            raise ValueError(
                f'the target "{pattern}" matches no matrix product, expected part of a name like {names}'
            )
    picked = [it for it in found if (any(matches(it, p) for p in patterns) if patterns else it.is_in_a_layer)]
    return list(dict.fromkeys(it.matrix for it in picked or found))
