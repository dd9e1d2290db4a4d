"""Reads an ONNX file while its large tensors stay in it. Protobuf's own parser would copy them all."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx

# ONNX Runtime reads smaller ones for their shapes.
_LEAST_BYTES = 8192
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int
    content: int
    end: int


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    length = next(n for n in range(10) if data[at + n] < 0x80) + 1
    return sum((data[at + n] & 0x7F) << 7 * n for n in range(length)), at + length


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[_Field]:
    while at < end:
        key, content = _varint(data, at)
        if key & 7 == _SIZED:
            length, content = _varint(data, content)
        else:
            length = _varint(data, content)[1] - content if key & 7 == _VARINT else _FIXED_BYTES[key & 7]
        if content + length > end:
            raise IndexError
        yield _Field(key >> 3, at, content, at := content + length)


def _read_graph(data: mmap.mmap, place: _Field, graph: onnx.GraphProto, name: str) -> None:
    for field in _fields(data, place.content, place.end):
        if field.number != _INITIALIZER:
            graph.MergeFromString(data[field.start : field.end])
            continue
        tensor = graph.initializer.add()
        for part in _fields(data, field.content, field.end):
            if part.number == _RAW_DATA and part.end - part.content > _LEAST_BYTES:
                for key, it in {
                    "location": name,
                    "offset": part.content,
                    "length": part.end - part.content,
                }.items():
                    tensor.external_data.add(key=key, value=str(it))
            else:
                tensor.MergeFromString(data[part.start : part.end])
        if tensor.external_data:
            tensor.data_location = tensor.EXTERNAL


def read_in_place(path: Path) -> onnx.ModelProto:
    """Those tensors become external data, whose file is the model's own."""
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for field in _fields(data, 0, len(data)):
                if field.number == _GRAPH:
                    _read_graph(data, field, model.graph, path.name)
                else:
                    model.MergeFromString(data[field.start : field.end])
    except (IndexError, KeyError, RuntimeError, ValueError):
        raise ValueError(f"{path} is cut short or damaged, expected an ONNX model") from None
    return model
