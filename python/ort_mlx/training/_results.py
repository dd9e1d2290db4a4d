"""Writes what a run has learned, in forms that need only ONNX Runtime."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from .._model_file import ModelFile
from .._native import Tensor
from ..generation._folder import optional_settings
from ._adapter import Adapter, typed
from ._editing import Editor
from ._state import Losses
from ._task import Task

FUSED, ADAPTABLE, ADAPTER, PLOT = "fused", "adaptable", "adapter.onnx_adapter", "loss.svg"
_SETTINGS = ("*.json", "*.txt", "*.jinja", "*.model", "*_Pooling/config.json")


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write it, so that it never shows half written."""
    shutil.rmtree(scratch := path.with_name(".partial"), ignore_errors=True)
    scratch.mkdir()
    yield scratch / path.name
    if path.is_dir():
        path.rename(scratch / "old")
    (scratch / path.name).replace(path)
    shutil.rmtree(scratch)


def _save(model: onnx.ModelProto, task: Task, source: Path, target: Path) -> None:
    """As a folder like the source, which the other commands take."""
    with _replacing(target) as folder:
        file = folder / (task.path.name if (source / "genai_config.json").is_file() else "model.onnx")
        for path in (it for pattern in _SETTINGS for it in source.glob(pattern)):
            (copied := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copied)
        if settings := task.settings():
            content = optional_settings(folder / "config.json") | settings
            (folder / "config.json").write_text(json.dumps(content, indent=2))
        onnx.save(model, file, "protobuf", save_as_external_data=True, location=f"{file.name}.data")
        # onnx makes it private.
        for data in folder.glob("*.data"):
            shutil.copymode(file, data)


def save_models(
    task: Task, adapter: Adapter, values: Mapping[str, Tensor], source: Path, output: Path
) -> None:
    for name in FUSED, ADAPTABLE:
        editor = Editor(model := ModelFile.read(task.path).with_weights())
        task.add_outputs(editor)
        if name == FUSED:
            adapter.fuse(editor, values)
        else:
            adapter.add_as_inputs(editor, has_defaults=True)
        _save(model, task, source, output / name)
    arrays = {it: typed(values[it.name], it) for it in adapter.parameters}
    wrap = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
    stored = ort.AdapterFormat()
    stored.set_parameters({it.name: wrap(array, it.dtype) for it, array in arrays.items()})
    with _replacing(output / ADAPTER) as path:
        stored.export_adapter(str(path))


def save_plot(figures: Any, losses: Losses, output: Path) -> None:
    """`figures` is `matplotlib.figure`."""
    axes = (figure := figures.Figure((7, 4), layout="constrained")).subplots()
    axes.plot(range(1, len(losses.training) + 1), losses.training, linewidth=1, label="training")
    if losses.validation:
        axes.plot(*zip(*losses.validation.items()), "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    with _replacing(output / PLOT) as path:
        figure.savefig(path, metadata={"Date": None})
