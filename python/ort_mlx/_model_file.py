"""Reads an ONNX model for editing, without the weights that lie in other files."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import onnxruntime as ort

from ._runtime import StrPath

if TYPE_CHECKING:
    import onnx

_SAMPLE = 4096


class Declared(NamedTuple):
    dtype: np.dtype[Any]
    # `None` for an unknown rank, and for each open dimension.
    shape: list[int | None] | None


def declared(value: "onnx.ValueInfoProto") -> Declared:
    import onnx

    kind = value.type.tensor_type
    if not kind.elem_type:
        raise ValueError(f'"{value.name}" is not declared as a tensor, expected one')
    dims = [it.dim_value if it.HasField("dim_value") else None for it in kind.shape.dim]
    return Declared(
        onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), dims if kind.HasField("shape") else None
    )


def bodies(node: "onnx.NodeProto") -> list["onnx.GraphProto"]:
    return [it.g for it in node.attribute if it.HasField("g")]


def graphs(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    """With the bodies of its nodes."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def reads(node: "onnx.NodeProto") -> set[str]:
    """With all that its bodies read."""
    inner = (it for body in bodies(node) for it in graphs(body))
    names = (
        name
        for it in inner
        for name in [*(o.name for o in it.output), *(i for n in it.node for i in n.input)]
    )
    return {*node.input, *names} - {""}


def keep_only(items: Any, wanted: set[str]) -> None:
    """Of a list of named things in a graph."""
    for index in reversed([n for n, it in enumerate(items) if it.name not in wanted]):
        del items[index]


def cut_down(
    graph: "onnx.GraphProto", outputs: Iterable["onnx.ValueInfoProto"], inputs: Iterable[str] = ()
) -> None:
    """To what those outputs need, and those inputs."""
    kept = copy.deepcopy(list(outputs))
    needed = {*(it.name for it in kept), *inputs}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= reads(graph.node[index])
    for items in graph.input, graph.initializer, graph.value_info:
        keep_only(items, needed)
    del graph.output[:]
    graph.output.extend(kept)


@dataclass
class ModelFile:
    proto: "onnx.ModelProto"
    # Where its external weights really are, if it is a file.
    folder: Path | None

    @classmethod
    def read(cls, model: "StrPath | bytes | onnx.ModelProto", in_place: bool = False) -> Self:
        """With `in_place`, the large weights in the file itself are not read either."""
        import onnx

        from ._in_place import read_in_place

        if isinstance(model, bytes | onnx.ModelProto):
            return cls(
                onnx.load_from_string(model) if isinstance(model, bytes) else copy.deepcopy(model), None
            )
        path = Path(model)
        proto = read_in_place(path) if in_place else onnx.load(path, "protobuf", load_external_data=False)
        file = cls(proto, folder := path.parent.resolve())
        # The Hub's cache links to files with other names, which neither onnx nor ONNX Runtime follows.
        targets = {it.value: (path.parent / it.value).resolve() for it in file._locations()}
        if not all(it.is_relative_to(folder) for it in targets.values()):
            file.folder = folder = path.resolve().parent
        for entry in file._locations():
            if not targets[entry.value].is_relative_to(folder):
                raise ValueError(f"{path} has weights in {entry.value}, expected a file in its own folder")
            entry.value = targets[entry.value].relative_to(folder).as_posix()
        return file

    def _locations(self) -> list["onnx.StringStringEntryProto"]:
        every = list(graphs(self.proto.graph))
        tensors = [it for graph in every for it in graph.initializer]
        tensors += [it.t for graph in every for node in graph.node for it in node.attribute]
        return [it for tensor in tensors for it in tensor.external_data if it.key == "location"]

    def add_folder_to(self, settings: ort.SessionOptions) -> None:
        if self.folder:
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(self.folder))

    def array(self, tensor: "onnx.TensorProto") -> "np.ndarray[Any, Any]":
        import onnx

        return onnx.numpy_helper.to_array(copy.deepcopy(tensor), str(self.folder or ""))

    def digest(self) -> str:
        """Of its graph's ops and of its weights, wherever they lie."""
        digest = hashlib.sha256(" ".join(it.op_type for it in self.proto.graph.node).encode())
        for tensor in (it for graph in graphs(self.proto.graph) for it in graph.initializer):
            digest.update(self.array(tensor).tobytes())
        return digest.hexdigest()

    def sampled_digest(self) -> str:
        """Of its graph, and of the start, the middle and the end of each external weight."""
        digest = hashlib.sha256(b"".join(it.SerializeToString() for it in self.proto.graph.node))
        for tensor in self.proto.graph.initializer:
            place = {it.key: it.value for it in tensor.external_data}
            if not (place and self.folder):
                digest.update(tensor.SerializeToString())
                continue
            with (path := self.folder / place["location"]).open("rb", buffering=0) as file:
                start = int(place.get("offset", 0))
                length = int(place.get("length", path.stat().st_size - start))
                for at in 0, length // 2, max(length - _SAMPLE, 0):
                    digest.update(os.pread(file.fileno(), min(_SAMPLE, length - at), start + at))
        return digest.hexdigest()

    def with_weights(self) -> "onnx.ModelProto":
        """Reads the external ones in."""
        import onnx

        onnx.load_external_data_for_model(self.proto, str(self.folder or ""))
        return self.proto
