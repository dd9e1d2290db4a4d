"""Reads a model's inputs from files, and draws the rest in shapes that the model accepts."""

import argparse
import operator
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime as ort

from .model import Feed, require_fetched

# Short ones first; then the sizes of attention heads, images, and pieces of sound.
_LENGTHS = (16, 64, 128, 96, 256, 224, 512, 3000)
_MOST_ELEMENTS = 1 << 22
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_KEEP_CHANNELS = {"Cast", "Add", "Sub", "Mul", "Div", "Identity", "QuantizeLinear", "DequantizeLinear"}


def _dtype(declared: Any) -> np.dtype[Any]:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_NUMPY_NAMES.get(name, name))
    except TypeError:
        raise ValueError(f'input "{declared.name}" is {declared.type}, which NumPy cannot hold') from None


def _read(given: str, names: list[str]) -> Feed:
    name, _, path = ("", "", given) if Path(given).exists() else given.rpartition("=")
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} does not exist")
    require_fetched(Path(path))
    try:
        stored = np.load(path)
        if not isinstance(stored, np.ndarray):
            with stored:
                return dict(stored)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} is no .npy or .npz file of numbers or text") from None
    if name := name or (Path(path).stem if Path(path).stem in names else names[0] * (len(names) == 1)):
        return {name: stored}
    raise ValueError(f"{path} could be any of {', '.join(names)}; say which with --inputs NAME={path}")


def _converted(name: str, value: npt.NDArray[Any], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    """A float may be rounded. Nothing else may change."""
    if value.dtype.kind == dtype.kind == "U":
        return value
    if not {value.dtype.kind, dtype.kind} <= set("biuf"):
        raise ValueError(f'input "{name}" is {value.dtype}, expected {dtype}')
    with np.errstate(all="ignore"):
        result = value.astype(dtype)
    is_rounded = value.dtype.kind == dtype.kind == "f"
    if (harmed := np.isinf(result) != np.isinf(value) if is_rounded else result != value).any():
        raise ValueError(f'input "{name}" has the value {value[harmed][0]}, expected what {dtype} can hold')
    return result


def _channels(path: str) -> dict[str, int]:
    """Of the values that lead to a convolution. Exporters often leave that size open."""
    graph, channels = onnx.load(path, "protobuf", load_external_data=False).graph, dict[str, int]()
    shapes = {it.name: it.dims for it in graph.initializer}
    for node in reversed(graph.node):
        if node.op_type == "Conv" and len(filters := shapes.get(node.input[1], ())) > 1:
            groups = next((it.i for it in node.attribute if it.name == "group"), 1)
            channels[node.input[0]] = filters[1] * groups
        elif node.op_type in _KEEP_CHANNELS and node.output[0] in channels:
            channels[node.input[0]] = channels[node.output[0]]
    return channels


class _Guess(NamedTuple):
    length: int
    # Of a dimension without a name that stands before a fixed one, and so may be the batch.
    unnamed: int
    flag: bool

    def shapes(self, declared: list[Any], known: dict[str, int], channels: dict[str, int]) -> list[list[int]]:
        sizes = {
            it.shape[1]: channels[it.name] for it in declared if it.name in channels and it.shape[2:]
        } | known

        def size(it: Any, axis: int) -> int:
            dim = it.shape[axis]
            if _is_fixed(dim):
                return int(dim)
            if not isinstance(dim, str):
                inner = self.unnamed if any(map(_is_fixed, it.shape[axis:])) else self.length
                return 1 if axis == 0 else channels.get(it.name, inner) if axis == 1 else inner
            if dim not in sizes and (parts := re.fullmatch(r"(\w+) ?([-+*/]) ?(\w+)", dim)):
                a, b = (
                    int(n) if n.isdecimal() else sizes.setdefault(n, self.length) for n in parts.group(1, 3)
                )
                return max(0, _ARITHMETIC[parts[2]](a, b))
            return sizes.setdefault(dim, self.length if axis else 1)

        return [[size(it, axis) for axis in range(len(it.shape))] for it in declared]

    def values(self, shape: list[int], dtype: np.dtype[Any], rng: np.random.Generator) -> npt.NDArray[Any]:
        """Floats from 0 to 1 and else ones suit ids, masks, lengths and scales alike."""
        if dtype.kind == "f":
            return np.asarray(rng.random(shape)).astype(dtype)
        return np.full(shape, int(self.flag or dtype.kind != "b" or len(shape) > 1)).astype(dtype)


def _is_fixed(dim: object) -> bool:
    return isinstance(dim, int) and dim >= 0


def _draws(declared: list[Any], known: dict[str, int], channels: dict[str, int]) -> Iterator[Feed]:
    seen, flags = list[object](), [True, False] if any(_dtype(it).kind == "b" for it in declared) else [True]
    for guess in (_Guess(it, unnamed, flag) for it in _LENGTHS for unnamed in (it, 1) for flag in flags):
        shapes, rng = guess.shapes(declared, known, channels), np.random.default_rng(0)
        is_small = max(map(np.prod, shapes), default=0) <= _MOST_ELEMENTS
        if not seen or (is_small and (shapes, guess.flag) not in seen):
            seen.append((shapes, guess.flag))
            yield {it.name: guess.values(shape, _dtype(it), rng) for it, shape in zip(declared, shapes)}


def make_feed(opened: ort.InferenceSession, path: str, args: argparse.Namespace) -> Feed:
    """If any input is drawn, the model is run to try it."""
    declared, given, known = {it.name: it for it in opened.get_inputs()}, Feed(), dict[str, int]()
    for file in args.inputs:
        for name, value in _read(file, list(declared)).items():
            if name not in declared:
                raise ValueError(f'{file} has "{name}", and the inputs are: {", ".join(declared)}')
            given[name] = _converted(name, value, _dtype(declared[name]))
            known |= {
                dim: size for dim, size in zip(declared[name].shape, value.shape) if isinstance(dim, str)
            }
    free = {dim for it in declared.values() for dim in it.shape if isinstance(dim, str)}
    for name, size in args.dim:
        if name not in free or not size.isdecimal():
            wanted = ", ".join(sorted(free)) or "none"
            raise ValueError(f"--dim is {name}={size}, expected a count for one of: {wanted}")
        known[name] = int(size)
    if not (missing := [it for it in declared.values() if it.name not in given]):
        return given

    # Finding the channels reads the whole model.
    are_open = any(it.shape[2:] and not _is_fixed(it.shape[1]) for it in missing)
    failures = []
    for drawn in _draws(missing, known, _channels(path) if are_open and path.endswith(".onnx") else {}):
        try:
            opened.run(None, given | drawn)
            return given | drawn
        except Exception as error:  # noqa: BLE001
            failures.append(({name: list(it.shape) for name, it in drawn.items()}, str(error)))
    (shapes, cause), most_shown = failures[0], 6
    shown = [f"{name} {shape}" for name, shape in shapes.items()][:most_shown] + ["..."] * (
        len(shapes) > most_shown
    )
    advice = f", or sizes with --dim NAME=N for {', '.join(sorted(free))}" * bool(free)
    raise ValueError(
        f"the model refuses drawn inputs such as {', '.join(shown)}; "
        f"give real ones with --inputs FILE{advice}. Its error: {cause}"
    )
