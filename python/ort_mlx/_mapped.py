"""Rewrites a model so that its large weights are external data in its own file, which ONNX Runtime then maps.

Protobuf libraries copy what they parse and tell no offsets, so this walks the wire format.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_LEAST_WEIGHT = 64 << 10
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Field numbers of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_INPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE, _ATTRIBUTE_GRAPH, _VALUE_NAME = 1, 4, 5, 6, 1
_TENSOR_NAME, _TENSOR_RAW_DATA, _TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION = 8, 9, 13, 14
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_EXTERNAL = 1


@dataclass
class Outline:
    model: bytes
    # In bytes, of those that stayed in the file.
    weight_sizes: list[int]
    # Of those among them that a Transpose reads.
    transposed_sizes: list[int]


class _Field(NamedTuple):
    number: int
    start: int
    # Where the content begins. A number counts as having none.
    content: int
    end: int


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _sized(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(len(content)) + content


class _Rewriter:
    def __init__(self, data: mmap.mmap, file_name: bytes) -> None:
        self.data, self.file_name = data, file_name
        self.weights: list[tuple[set[bytes], int]] = []
        self.transposed: set[bytes] = set()

    def read_varint(self, at: int, end: int) -> tuple[int, int]:
        value = 0
        for index in range(at, min(at + 10, end)):
            byte = self.data[index]
            value |= (byte & 0x7F) << 7 * (index - at)
            if byte < 0x80:
                return value, index + 1
        raise ValueError(f"the number at byte {at} does not end")

    def fields(self, message: _Field) -> Iterator[_Field]:
        at = message.content
        while at < message.end:
            tag, content = self.read_varint(at, message.end)
            if tag & 7 == _SIZED:
                size, content = self.read_varint(content, message.end)
                end = content + size
            elif tag & 7 == _VARINT:
                content = end = self.read_varint(content, message.end)[1]
            elif tag & 7 in _FIXED_SIZES:
                content = end = content + _FIXED_SIZES[tag & 7]
            else:
                raise ValueError(f"the field at byte {at} has an unknown type")
            if end > message.end:
                raise ValueError(f"the field at byte {at} is longer than its message")
            yield _Field(tag >> 3, at, content, end)
            at = end

    def texts(self, message: _Field, number: int) -> set[bytes]:
        return {self.data[it.content : it.end] for it in self.fields(message) if it.number == number}

    def rewrite(self, fields: list[_Field], inner: dict[int, Callable[[_Field], bytes]]) -> bytes:
        return b"".join(
            _sized(it.number, inner[it.number](it))
            if it.number in inner and it.end - it.content >= _LEAST_WEIGHT
            else self.data[it.start : it.end]
            for it in fields
        )

    def model(self) -> bytes:
        fields = list(self.fields(_Field(0, 0, 0, len(self.data))))
        return self.rewrite(fields, {_MODEL_GRAPH: self.graph})

    def graph(self, graph: _Field) -> bytes:
        fields = list(self.fields(graph))
        transpose = _sized(_NODE_OP_TYPE, b"Transpose")
        for it in fields:
            is_small_node = it.number == _GRAPH_NODE and it.end - it.content < _LEAST_WEIGHT
            if is_small_node and transpose in self.data[it.content : it.end]:
                self.transposed |= self.texts(it, _NODE_INPUT)
        # ONNX Runtime would read these from the file on every run.
        edges = (it for it in fields if it.number in (_GRAPH_INPUT, _GRAPH_OUTPUT))
        kept = {name for edge in edges for name in self.texts(edge, _VALUE_NAME)}
        return self.rewrite(
            fields, {_GRAPH_NODE: self.node, _GRAPH_INITIALIZER: lambda it: self.weight(it, kept)}
        )

    def node(self, node: _Field) -> bytes:
        return self.rewrite(list(self.fields(node)), {_NODE_ATTRIBUTE: self.attribute})

    def attribute(self, attribute: _Field) -> bytes:
        return self.rewrite(list(self.fields(attribute)), {_ATTRIBUTE_GRAPH: self.graph})

    def weight(self, tensor: _Field, kept: set[bytes]) -> bytes:
        raws = [it for it in self.fields(tensor) if it.number == _TENSOR_RAW_DATA]
        if len(raws) != 1 or (names := self.texts(tensor, _TENSOR_NAME)) & kept:
            return self.data[tensor.content : tensor.end]
        [raw] = raws
        self.weights.append((names, size := raw.end - raw.content))
        entries = {b"location": self.file_name, b"offset": b"%d" % raw.content, b"length": b"%d" % size}
        return b"".join(
            [
                self.data[tensor.content : raw.start],
                self.data[raw.end : tensor.end],
                *(
                    _sized(_TENSOR_EXTERNAL_DATA, _sized(_ENTRY_KEY, key) + _sized(_ENTRY_VALUE, value))
                    for key, value in entries.items()
                ),
                _varint(_TENSOR_DATA_LOCATION << 3 | _VARINT) + _varint(_EXTERNAL),
            ]
        )


def outline(path: str) -> Outline:
    """Raises `ValueError` if the file is no protobuf message, or has external data of its own."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        rewriter = _Rewriter(data, os.fsencode(os.path.basename(path)))
        model = rewriter.model()
    if model.count(_sized(_ENTRY_KEY, b"location")) != len(rewriter.weights):
        raise ValueError("the model has external data")
    transposed = [size for names, size in rewriter.weights if names & rewriter.transposed]
    return Outline(model, [size for _, size in rewriter.weights], transposed)
