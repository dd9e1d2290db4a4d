"""A model that is loaded as one partition on MLX, to be differentiated."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnxruntime as ort

from .._model_file import ModelFile
from .._native import Handle, Tensor, read, request
from .._options import OptionValue
from .._session import session

# A forward pass with more bytes of results is done a second time, in parts.
_KEPT_BYTES = 2 << 30


class Source(NamedTuple):
    """A vector with the elements of some inputs, one after another."""

    array: Handle
    # Each input's name and shape.
    parts: Sequence[tuple[str, Sequence[int]]]
    # The inputs are the vector times these.
    factors: Handle | None = None


class Partition:
    def __init__(
        self,
        model: ModelFile,
        result: str,
        sources: Sequence[str],
        head: tuple[str, str] | None,
        options: Mapping[str, OptionValue],
    ) -> None:
        """`head` names the input and the output of a language model's output layer, if that stands apart."""
        settings = ort.SessionOptions()
        settings.log_severity_level = 4
        model.add_folder_to(settings)
        wanted = {"result": result, "is_logits": False, "prefixes": [], "sources": sources, "head": head}
        request("begin_loading", **wanted)
        try:
            self._session = session(model.proto.SerializeToString(), settings, **options)
        except Exception as error:
            if not (cause := str(error).partition("ort-mlx: ")[2]):
                raise
            raise ValueError(cause) from None
        finally:
            loaded = request("end_loading")
            handles = [Handle(it["id"]) for it in loaded["models"]]
        if declined := [line for it in loaded["traits"]["declined"].values() for line in it]:
            cause = min(declined, key=lambda it: "too few supported nodes" in it)
            raise ValueError(f"a gradient needs every node on MLX, which declines {cause}")
        if not handles:
            raise ValueError(f'the loss does not depend on "{sources[0]}", so it has no gradient')
        [self.handle] = handles
        # For benchmarks/finetune.py.
        self.composes_attention = False

    def differentiate(
        self,
        feed: Mapping[str, Tensor],
        sources: Sequence[Source],
        loss: dict[str, Any],
        wants_gradients: bool,
    ) -> tuple[Tensor, list[Handle]]:
        """The loss is a `Loss` of `src/gradient/mod.rs`. Returns its value, and each source's gradient."""
        held = request(
            "differentiate",
            model=self.handle,
            inputs=feed,
            sources=[it._asdict() for it in sources],
            loss=loss,
            wants_gradients=wants_gradients,
            settings={"kept_bytes": _KEPT_BYTES, "composes_attention": self.composes_attention},
        )
        value, *gradients = map(Handle, held)
        return self.read(value), gradients

    def read(self, array: Handle) -> Tensor:
        return read(self.handle, array)
