"""Finds the model that the command line names, opens sessions on it, and compares results."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from .._library import get_device
from .._session import session

Feed = dict[str, npt.NDArray[Any]]

_LFS_POINTER = b"version https://git-lfs"
_SCALE_OF_ZEROS = 1e-3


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
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="a .npz of inputs by name, or [NAME=]FILE.npy; the others are drawn",
    )
    parser.add_argument(
        "--dim",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a free dimension of drawn inputs",
    )
    add_provider_options(parser)


def require_fetched(path: Path) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer and not the file itself; run `git lfs pull` there")


def find(source: str) -> str:
    path, (repo, colon, file) = Path(source), source.partition(":")
    if path.is_file():
        require_fetched(path)
        return source
    if path.is_dir():
        found = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        found = [it for it in found if it.name == "model.onnx"] or found
        if len(found) != 1:
            raise ValueError(
                f"{source} holds {', '.join(it.name for it in found) or 'no .onnx file'}, expected one model"
            )
        return find(str(found[0]))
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
