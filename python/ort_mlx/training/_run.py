"""One fine-tuning run, from its files to its results."""

import contextlib
import fcntl
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from .._imports import require
from .._model_file import ModelFile
from .._options import OptionValue
from ..generation._folder import kind_of
from ..generation._sampling import checked_number
from . import _results as results
from ._encoders import encoder_task
from ._language import Language
from ._records import Record, naming, read_records
from ._settings import Settings
from ._state import Losses, State, first_state, restore, save
from ._task import Example, Task
from ._trainer import Trainer

CHECKPOINT = "checkpoint.npz"
# More would say little more, and are better used for training.
_MOST_HELD_OUT = 256


def split_records(data: Path, validation: float | Path, seed: int) -> tuple[list[Record], list[Record]]:
    """Those to train on, and those that are held out."""
    records = read_records(data)
    if isinstance(validation, Path):
        return records, read_records(validation)
    share = checked_number("validation", validation, "from 0 to below 1, or a file", lambda it: 0 <= it < 1)
    count = min(int(share * len(records)), _MOST_HELD_OUT)
    held = set(np.random.default_rng([seed, 2]).permutation(len(records))[:count])
    return [it for n, it in enumerate(records) if n not in held], [records[n] for n in sorted(held)]


def examples_of(task: Task, records: list[Record]) -> list[Example]:
    examples = []
    for record in records:
        with naming(record.place):
            examples.append(task.example(record))
    if cut := [
        record.place for record, it in zip(records, examples) if any(text.is_cut for text in it.texts)
    ]:
        warnings.warn(f"examples that are cut to the most tokens: {len(cut)}, as on {cut[0]}", stacklevel=2)
    return examples


@contextlib.contextmanager
def _owning(output: Path) -> Iterator[None]:
    output.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(output, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is writing to {output}, expected a folder of its own"
            ) from None
        names = results.FUSED, results.ADAPTABLE, results.ADAPTER, results.PLOT
        if not (output / CHECKPOINT).exists() and (taken := [it for it in names if (output / it).exists()]):
            raise FileExistsError(
                f"{output} has {taken[0]} and no {CHECKPOINT}, expected a folder for this run"
            )
        yield
    finally:
        os.close(descriptor)


def run(
    folder: Path,
    file: str | None,
    records: tuple[list[Record], list[Record]],
    output: Path,
    settings: Settings,
    options: Mapping[str, OptionValue],
    show: Callable[[Losses], object],
) -> Losses:
    figures = require("matplotlib.figure", "finetune")
    if kind_of(folder) == "embedding":
        task = encoder_task(folder, file, settings.max_length, [*records[0], *records[1]])
    else:
        task = Language(folder, file, settings.max_length)
    training, held_out = (examples_of(task, it) for it in records)
    if task.name == "pairs" and training[0].value is None and min(settings.batch_size, len(training)) < 2:
        raise ValueError(
            "a batch has one pair, expected two or more, since each is told apart from the others"
        )
    model = ModelFile.read(task.path)
    examples = hashlib.sha256(json.dumps([training, held_out, task.settings()]).encode()).hexdigest()
    identity = {"weights": model.digest(), **settings.identity(), "examples": examples}
    trainer, path = Trainer(task, model, settings, options), output / CHECKPOINT
    del model

    def judged(state: State) -> State:
        is_due = state.step % settings.eval_every == 0 or state.step == settings.steps
        if not (held_out and is_due) or state.step in state.losses.validation:
            return state
        known = {**state.losses.validation, state.step: trainer.mean_loss(state, held_out)}
        return state._replace(losses=state.losses._replace(validation=known))

    with _owning(output):
        state = (
            restore(path, identity)
            if path.exists()
            else first_state(trainer.adapter.first_values(settings.seed))
        )
        if state.step > settings.steps:
            raise ValueError(f"steps is {settings.steps}, expected at least the {state.step} that {path} has")
        show((state := judged(state)).losses)
        while state.step < settings.steps:
            try:
                state = judged(trainer.step(state, training))
                if state.step % settings.save_every == 0 or state.step == settings.steps:
                    save(path, state, trainer.partition, identity)
                    results.save_plot(figures, state.losses, output)
                show(state.losses)
            except KeyboardInterrupt:
                save(path, state, trainer.partition, identity)
                raise
        adapter, weights, losses = trainer.adapter, trainer.partition.read(state.vectors[0]), state.losses
        # The model is read again, and should not be held twice.
        trainer.close()
        results.save_plot(figures, losses, output)
        results.save_models(task, adapter, adapter.unpacked(weights), folder, output)
    return losses
