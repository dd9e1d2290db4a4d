"""The function that users call. What needs `onnx` is imported only then."""

import dataclasses
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

from .._runtime import StrPath
from ._settings import Settings
from ._state import Losses


def finetune(
    model: StrPath,
    data: StrPath,
    output: StrPath,
    *,
    file: str | None = None,
    validation: float | StrPath = 0.1,
    progress: Callable[[Losses], object] = lambda _: None,
    **keywords: Any,
) -> Losses:
    """Trains a LoRA adapter for the model in a folder, or goes on from the checkpoint in `output`.

    `validation` is the share of the examples to hold out, or a file of its own. `progress` is called after
    each step. The other keywords are the flags of `ort-mlx finetune`, such as `steps` and `learning_rate`,
    and provider options.
    """
    from ._run import run, split_records

    names = keywords.keys() & {it.name for it in dataclasses.fields(Settings)}
    settings = Settings(**{it: keywords.pop(it) for it in names})
    held_out = float(validation) if isinstance(validation, Real | float) else Path(validation)
    records = split_records(Path(data), held_out, settings.seed)
    return run(Path(model), file, records, Path(output), settings, keywords, progress)
