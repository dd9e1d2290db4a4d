"""One ONNX file of a model: called lazily if it is one partition on MLX, and through `Run` otherwise."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from .._native import Handle, Tensor, generating, request

Feed = Mapping[str, Tensor | Handle]


class Declared(NamedTuple):
    # As NumPy calls it.
    dtype: str
    shape: list[int | str | None]


def type_of(argument: ort.NodeArg) -> str:
    kind = str(argument.type).removeprefix("tensor(").removesuffix(")")
    return "float32" if kind == "float" else kind


class Graph:
    def __init__(
        self,
        path: Path,
        open_session: Callable[[Path], ort.InferenceSession],
        result: str,
        others: Iterable[str],
        is_decoder: bool,
        split: Mapping[str, Any] | None = None,
    ) -> None:
        """`others` has the prefixes of other wanted outputs. With `split`, only a rank's share is loaded."""
        self.path, prefixes = path, list(others)
        request("begin_loading", result=result, is_logits=is_decoder, prefixes=prefixes, split=split)
        try:
            self.session = open_session(path)
        finally:
            loaded = request("end_loading")
            handles = [Handle(it["id"]) for it in loaded["models"]]
        self.inputs = {it.name: Declared(type_of(it), it.shape) for it in self.session.get_inputs()}
        self.outputs = [it.name for it in self.session.get_outputs()]
        if result not in self.outputs:
            raise ValueError(f'{path} has no output "{result}"; its first is "{self.outputs[0]}"')
        self.branches: bool = loaded["traits"]["branches"]
        self.counts_rows: bool = loaded["traits"]["counts_rows"]

        self._wanted = [
            result,
            *(it for it in self.outputs if it.startswith(tuple(prefixes)) and it != result),
        ]
        self.partition = None
        # For a rank: its pasts, each with the number that divides its heads.
        self.own_caches: dict[str, int] | None = None
        if split:
            [self.partition], [share] = handles, loaded["traits"]["shares"]
            self.own_caches = dict(share["caches"])
            return
        for it, handle in zip(loaded["models"], handles):
            if (len(handles), set(it["inputs"]), set(it["outputs"])) == (
                1,
                set(self.inputs),
                set(self._wanted),
            ):
                self.partition, self._wanted = handle, it["outputs"]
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

    def call(self, feed: Feed) -> Feed:
        """For a graph without caches. What comes from a partition stays on the device."""
        if self.partition:
            results = map(Handle, generating("call", model=self.partition, inputs=sent(self.typed(feed))))
        else:
            results = self.session.run(self._wanted, self.typed(feed))
        return dict(zip(self._wanted, results))


def sent(feed: Feed) -> dict[str, Any]:
    return {name: {"held" if isinstance(it, Handle) else "tensor": it} for name, it in feed.items()}
