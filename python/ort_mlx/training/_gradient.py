"""The gradient of one of a model's outputs by chosen initializers and inputs."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from .._model_file import Declared, ModelFile, cut_down, declared, keep_only
from .._native import Handle, Tensor, hold
from .._options import OptionValue
from .._runtime import StrPath
from ._partition import Partition, Source

if TYPE_CHECKING:
    import onnx


def _checked(name: str, value: npt.ArrayLike, wanted: Declared) -> Tensor:
    array, dims = np.asarray(value), wanted.shape
    fits = dims is None or (
        array.ndim == len(dims) and all(b in (a, None) for a, b in zip(array.shape, dims))
    )
    if not (fits and np.can_cast(array.dtype, wanted.dtype, "same_kind")):
        shown = "" if dims is None else f" [{', '.join('any' if it is None else str(it) for it in dims)}]"
        raise ValueError(f'"{name}" is {array.dtype} {list(array.shape)}, expected {wanted.dtype}{shown}')
    return array.astype(wanted.dtype, copy=False)


class Gradient:
    """Made by `gradient`."""

    def __init__(
        self, model: ModelFile, loss: str, wrt: list[str], options: Mapping[str, OptionValue]
    ) -> None:
        import onnx

        graph = model.proto.graph
        self._loss, self._wrt, self._known = loss, wrt, {it.name for it in graph.input}
        if not (found := [it for it in graph.output if it.name == loss]):
            raise ValueError(
                f'the loss is "{loss}", expected one of: {", ".join(it.name for it in graph.output)}'
            )
        stored = {it.name: it for it in graph.initializer}
        if unknown := [it for it in wrt if it not in stored and it not in self._known]:
            raise ValueError(
                f'"{unknown[0]}" is unknown, expected an input or an initializer of the main graph'
            )
        # As inputs, they cannot be folded or merged with equal ones.
        self._stored: dict[str, tuple[Handle, tuple[int, ...]]] = {}
        for tensor in (stored[it] for it in wrt if it in stored):
            self._stored[tensor.name] = hold(model.array(tensor)), tuple(tensor.dims)
            if tensor.name not in self._known:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
        cut_down(graph, found, wrt)
        defaults = (
            stored.keys() & {it.name for it in graph.input} - set(wrt) if model.proto.ir_version > 3 else ()
        )
        self._defaults = {it.name: model.array(it) for it in graph.initializer if it.name in defaults}
        keep_only(graph.initializer, stored.keys() - {*wrt, *defaults})
        constants = {it.name for it in graph.initializer}
        self._inputs = {it.name: declared(it) for it in graph.input if it.name not in constants}
        if integers := [it for it in wrt if "float" not in self._inputs[it].dtype.name]:
            raise ValueError(
                f'"{integers[0]}" is {self._inputs[integers[0]].dtype}, expected floats for a gradient'
            )
        self._partition = Partition(model, loss, wrt, None, options)

    def __call__(
        self, feed: Mapping[str, npt.ArrayLike], slope: npt.ArrayLike | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the output and its gradients by name. The feed may replace a chosen initializer.

        An output that is no scalar needs a `slope` of its shape: your own loss's gradient by it.
        """
        if unknown := feed.keys() - self._known - self._inputs.keys():
            raise ValueError(f'"{min(unknown)}" is fed, expected an input or a chosen initializer')
        given = {it: _checked(it, feed[it], wanted) for it, wanted in self._inputs.items() if it in feed}
        given = self._defaults | given
        if missing := self._inputs.keys() - given.keys() - self._stored.keys():
            raise ValueError(f'the input "{min(missing)}" is not fed')
        held = self._stored | {it: (hold(given[it]), given.pop(it).shape) for it in self._wrt if it in given}
        sources = [Source(held[it][0], [(it, held[it][1])]) for it in self._wrt]
        loss = {
            "weighted": None
            if slope is None
            else np.asarray(slope, np.float64 if self._is_wide else np.float32)
        }
        value, gradients = self._partition.differentiate(given, sources, loss, wants_gradients=True)
        return value, {
            name: self._partition.read(it).reshape(held[name][1]) for name, it in zip(self._wrt, gradients)
        }

    @property
    def _is_wide(self) -> bool:
        return any(self._inputs[it].dtype == np.float64 for it in self._wrt)


def gradient(
    model: "StrPath | bytes | onnx.ModelProto", loss: str, wrt: str | Iterable[str], **options: OptionValue
) -> Gradient:
    """A function from a feed to the output `loss`, and its gradients by the weights and inputs in `wrt`.

    The keywords are provider options.
    """
    if not (names := list(dict.fromkeys([wrt] if isinstance(wrt, str) else wrt))):
        raise ValueError("wrt is empty, expected the name of an initializer or an input")
    return Gradient(ModelFile.read(model), loss, names, options)
