"""Opens a model for comparing, without the shortcuts that make the CPU provider the inexact one."""

import os
from collections.abc import Collection, Iterable, Iterator

import onnx
import onnxruntime as ort

from .._session import session
from . import model


def _nodes_within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes_within(attribute.g.node)


def _clear_accuracy_levels(loaded: onnx.ModelProto) -> int:
    """Level 0 computes in the input's type, and 4 rounds the input to 8 bits."""
    nodes = [*loaded.graph.node, *(node for function in loaded.functions for node in function.node)]
    levels = [
        attribute
        for node in _nodes_within(nodes)
        if node.op_type == "MatMulNBits"
        for attribute in node.attribute
        if attribute.name == "accuracy_level" and attribute.i > 1
    ]
    for level in levels:
        level.i = 0
    return len(levels)


class Model:
    """Both sides get the same one, since MLX's side leaves nodes to the CPU provider too."""

    def __init__(self, path: str, shown: Collection[str] = ()) -> None:
        """The values in `shown` become its outputs, if its main graph computes them all."""
        self.path = path
        self.source: str | bytes = path
        self.cleared, self.shows = 0, False
        if path.endswith(".ort"):
            return
        loaded = onnx.load(path, "protobuf", load_external_data=False)
        self.cleared = _clear_accuracy_levels(loaded)
        self.shows = bool(shown) and {it for node in loaded.graph.node for it in node.output} >= set(shown)
        if self.shows:
            del loaded.graph.output[:]
            loaded.graph.output.extend(onnx.ValueInfoProto(name=name) for name in shown)
        if self.cleared or self.shows:
            self.source = loaded.SerializeToString()

    def _settings(self, optimize_fully: bool) -> ort.SessionOptions:
        settings = model.settings(optimize_fully, as_reference=True)
        # Its optimizer makes such nodes of DequantizeLinear and MatMul.
        settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
        if isinstance(self.source, bytes):
            folder = os.path.dirname(os.path.abspath(self.path))
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return settings

    def on_cpu(self, optimize_fully: bool = True) -> ort.InferenceSession:
        return ort.InferenceSession(self.source, self._settings(optimize_fully), ["CPUExecutionProvider"])

    def on_mlx(self, options: dict[str, str]) -> ort.InferenceSession:
        return session(
            self.source, self._settings(optimize_fully=False), **model.without_small_calls(options)
        )
