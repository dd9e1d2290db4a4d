"""One ONNX file of a model: called lazily if it is one partition on MLX, and through `Run` otherwise."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from ._native import Handle, Tensor, request

Feed = Mapping[str, Tensor | Handle]


class Declared(NamedTuple):
    # As NumPy calls it.
    dtype: str
    shape: list[int | str | None]


def _type_of(argument: ort.NodeArg) -> str:
    kind = str(argument.type).removeprefix("tensor(").removesuffix(")")
    return "float32" if kind == "float" else kind


class Graph:
    def __init__(
        self,
        path: Path,
        open_session: Callable[[Path], ort.InferenceSession],
        result: str,
        presents: Iterable[str] = (),
    ) -> None:
        """`presents` says how the names of a decoder's caches begin."""
        self.path, self.result, prefixes = path, result, list(presents)
        request("begin_loading", result=result, is_logits=bool(prefixes), prefixes=prefixes)
        try:
            self.session = open_session(path)
        finally:
            loaded = request("end_loading")
            handles = [Handle(it["id"]) for it in loaded["models"]]
        self.inputs = {it.name: Declared(_type_of(it), it.shape) for it in self.session.get_inputs()}
        self.outputs = [it.name for it in self.session.get_outputs()]
        if result not in self.outputs:
            raise ValueError(f'{path} has no output "{result}"; its first is "{self.outputs[0]}"')
        self.branches: bool = loaded["traits"]["branches"]
        self.counts_rows: bool = loaded["traits"]["counts_rows"]

        wanted = {result, *(it for it in self.outputs if it.startswith(tuple(prefixes)))}
        interfaces = [(set(it["inputs"]), set(it["outputs"])) for it in loaded["models"]]
        self.partition = handles[0] if interfaces == [(set(self.inputs), wanted)] else None
        if handles and not self.partition:
            self.use_run(open_session)

    def typed(self, feed: Feed) -> dict[str, Tensor | Handle]:
        """Those that the graph takes, in its types."""
        return {
            name: it if isinstance(it, Handle) else np.asarray(it, self.inputs[name].dtype)
            for name, it in feed.items()
            if name in self.inputs
        }

    def require_only(self, known: Iterable[str]) -> None:
        if unknown := self.inputs.keys() - set(known):
            raise ValueError(f'{self.path} has the input "{min(unknown)}", which generate cannot fill')

    def use_run(self, open_session: Callable[[Path], ort.InferenceSession]) -> None:
        """Replaces a session whose partition was cut down. It goes first, to make room."""
        del self.session
        self.partition, self.session = None, open_session(self.path)

    def encode(self, feed: Feed) -> Tensor | Handle:
        self.require_only(feed)
        if self.partition:
            return Handle(request("encode", model=self.partition, inputs=sent(self.typed(feed))))
        result: Tensor = self.session.run([self.result], self.typed(feed))[0]
        return result


def sent(feed: Feed) -> dict[str, Any]:
    return {name: {"held" if isinstance(it, Handle) else "tensor": it} for name, it in feed.items()}
