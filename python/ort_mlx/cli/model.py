"""Finds the model that the command line names, opens sessions on it, and makes its inputs."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from .._library import get_device
from .._session import session

Feed = dict[str, npt.NDArray[Any]]

_DEFAULT_LENGTH = 16
_SCALE_OF_ZEROS = 1e-3
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f'"{text}" has no "="')
    return key, value


def add_provider_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--option",
        type=_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a provider option",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file, a folder, or REPO:PATH on the Hugging Face Hub")
    parser.add_argument("--inputs", metavar="FILE.npz", help="inputs by name; the others are drawn")
    parser.add_argument(
        "--dim",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a free dimension of drawn inputs",
    )
    add_provider_options(parser)


def find(source: str) -> str:
    path, (repo, colon, file) = Path(source), source.partition(":")
    if path.is_file():
        return source
    if path.is_dir():
        found = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        found = [it for it in found if it.name == "model.onnx"] or found
        if len(found) != 1:
            raise ValueError(
                f"{source} holds {', '.join(it.name for it in found) or 'no .onnx file'}, expected one model"
            )
        return str(found[0])
    if not (colon and file):
        raise FileNotFoundError(
            f"{source} does not exist; expected a file, a folder, or REPO:PATH on the Hub"
        )
    try:
        return _download(repo, file)
    except Exception as error:
        raise FileNotFoundError(f"{source} could not be fetched from the Hub: {error}") from error


def _download(repo: str, file: str) -> str:
    import onnx
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(repo, file)
    stored = onnx.load(path, load_external_data=False).graph.initializer
    for location in {it.value for tensor in stored for it in tensor.external_data if it.key == "location"}:
        hf_hub_download(repo, str(Path(file).parent / location))
    return path


def settings(optimize_fully: bool = True, as_reference: bool = False) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if as_reference:
        # The CPU provider's kernels for the M4's matrix unit have given wrong convolutions.
        options.add_session_config_entry("mlas.disable_kleidiai", "1")
    if not optimize_fully:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return options


def on_mlx(model: str | bytes, options: dict[str, str], optimize_fully: bool = True) -> ort.InferenceSession:
    return session(model, settings(optimize_fully), **options)


def without_small_calls(options: dict[str, str]) -> dict[str, str]:
    """For looking at what MLX computes. By default the CPU provider runs calls that are too small."""
    is_chosen = options.get("device", "auto").strip().lower() != "auto"
    return options if is_chosen or get_device() == "cpu" else options | {"device": "gpu"}


def on_cpu(model: str | bytes, optimize_fully: bool = True) -> ort.InferenceSession:
    return ort.InferenceSession(model, settings(optimize_fully, as_reference=True), ["CPUExecutionProvider"])


def _dtype(declared: Any) -> np.dtype[Any]:
    name = declared.type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_NUMPY_NAMES.get(name, name))
    except TypeError:
        raise ValueError(f'input "{declared.name}" is {declared.type}, which NumPy cannot hold') from None


def _read(path: str) -> Feed:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} {'is no .npz file' if Path(path).exists() else 'does not exist'}")
    with np.load(path) as stored:
        return dict(stored)


def make_feed(opened: ort.InferenceSession, path: str | None, dims: list[tuple[str, str]]) -> Feed:
    """Drawn floats lie from 0 to 1 and the rest is ones, which suits ids, masks, lengths and scales alike."""
    declared, feed, rng = (
        {it.name: it for it in opened.get_inputs()},
        _read(path) if path else {},
        np.random.default_rng(0),
    )
    free = {dim for it in declared.values() for dim in it.shape or [] if isinstance(dim, str)}
    for name, size in dims:
        if name not in free or not size.isdecimal():
            raise ValueError(
                f"--dim is {name}={size}, expected a count for one of: {', '.join(sorted(free)) or 'none'}"
            )
    sizes: dict[str | None, int] = {}
    for name, value in feed.items():
        if name not in declared:
            raise ValueError(f'{path} has "{name}", and the inputs are: {", ".join(declared)}')
        if value.dtype.kind != "U" and value.dtype != _dtype(declared[name]):
            raise ValueError(f'input "{name}" is {value.dtype}, expected {_dtype(declared[name])}')
        sizes |= {dim: size for dim, size in zip(declared[name].shape, value.shape) if isinstance(dim, str)}
    sizes |= {name: int(size) for name, size in dims}

    def length(axis: int, dim: int | str | None) -> int:
        default = _DEFAULT_LENGTH if axis else 1
        return dim if isinstance(dim, int) else default if dim is None else sizes.setdefault(dim, default)

    for it in (it for it in declared.values() if it.name not in feed):
        shape, dtype = [length(*axis) for axis in enumerate(it.shape)], _dtype(it)
        feed[it.name] = np.asarray(
            rng.random(shape) if dtype.kind == "f" else np.ones(shape, np.int64)
        ).astype(dtype)
    return feed


def difference(got: Any, want: Any) -> float:
    """The largest difference as a share of the largest expected magnitude, and inf for a mismatch."""
    if isinstance(want, dict):
        return difference(list(got.values()), list(want.values())) if got.keys() == want.keys() else np.inf
    if isinstance(want, list):
        return max(map(difference, got, want), default=0.0) if len(got) == len(want) else np.inf
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or want.dtype.kind != "f":
        return 0.0 if np.array_equal(got, want) else np.inf
    finite = np.isfinite(want)
    if not (np.array_equal(got[~finite], want[~finite], equal_nan=True) and np.isfinite(got[finite]).all()):
        return np.inf
    ours, theirs = got[finite].astype(np.float64), want[finite].astype(np.float64)
    return float(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or _SCALE_OF_ZEROS))


def json_number(share: float) -> float | None:
    """JSON has no infinity."""
    return share if np.isfinite(share) else None
