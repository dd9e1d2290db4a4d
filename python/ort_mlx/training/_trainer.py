"""Takes steps of AdamW on a task's batches. Everything that is trained stays on the device."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from .._model_file import ModelFile, cut_down, declared
from .._native import Handle, hold, request
from .._options import OptionValue
from ._adapter import Adapter
from ._editing import Editor
from ._partition import Partition, Source
from ._products import chosen_matrices
from ._settings import Settings
from ._state import State
from ._task import Example, Task


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return list(np.random.default_rng([seed, 1, epoch]).permutation(count))


class Trainer:
    def __init__(
        self, task: Task, model: ModelFile, settings: Settings, options: Mapping[str, OptionValue]
    ) -> None:
        """It changes the model."""
        self._task, self._settings, editor = task, settings, Editor(model.proto)
        matrices = chosen_matrices(editor.graph, settings.targets)
        self.adapter = Adapter(editor, matrices, settings.rank, settings.alpha or settings.rank)
        self.adapter.others = task.add_outputs(editor)
        objective = task.add_objective(editor)
        self.adapter.add_as_inputs(editor, has_defaults=False)
        cut_down(editor.graph, objective.outputs)
        inputs = {it.name: it for it in editor.graph.input}
        # Such as a pooler that the loss does not use.
        if not settings.targets:
            self.adapter.pairs = {key: it for key, it in self.adapter.pairs.items() if it[0].name in inputs}
        self._parts = [(it.name, it.shape) for it in self.adapter.parameters]
        names = [it[0] for it in self._parts]
        given = {*names, *(objective.head or ()), *(it.name for it in editor.graph.initializer)}
        self._inputs = {name: declared(it) for name, it in inputs.items() if name not in given}
        self._defaults = {it.name: model.array(it) for it in editor.graph.initializer if it.name in inputs}
        self.partition = Partition(model, objective.outputs[0].name, names, objective.head, options)
        self._factors = hold(self.adapter.factors())

    def close(self) -> None:
        del self.partition, self._factors

    def _sums(
        self, state: State, examples: Sequence[Example], learns: bool
    ) -> tuple[float, int, list[Handle]]:
        """Of the losses, their count and their gradients. A mean's gradients would vanish in float16."""
        batch, source = (
            self._task.batch(examples, self._inputs),
            Source(state.vectors[0], self._parts, self._factors),
        )
        value, gradients = self.partition.differentiate(
            self._defaults | batch.feed, [source], batch.loss, learns
        )
        return batch.total(value), batch.terms, gradients

    def mean_loss(self, state: State, examples: Sequence[Example]) -> float:
        size = self._settings.batch_size
        sums = [self._sums(state, examples[at : at + size], False) for at in range(0, len(examples), size)]
        return sum(it[0] for it in sums) / sum(it[1] for it in sums)

    def batches(self, step: int, examples: Sequence[Example]) -> list[list[Example]]:
        """They follow from the seed and the step alone, so a run can go on from any."""
        settings, count = self._settings, len(examples)
        size = min(settings.batch_size, count)
        places = range(step * settings.accumulate * size, (step + 1) * settings.accumulate * size)
        drawn = [examples[_order(settings.seed, it // count, count)[it % count]] for it in places]
        return [drawn[at : at + size] for at in range(0, len(drawn), size)]

    def step(self, state: State, examples: Sequence[Example]) -> State:
        settings, model, total, terms, gradient = self._settings, self.partition.handle, 0.0, 0, None
        for batch in self.batches(state.step, examples):
            more, count, [part] = self._sums(state, batch, True)
            total, terms = total + more, terms + count
            gradient = Handle(request("add", model=model, arrays=[gradient, part])) if gradient else part
        new = request(
            "adamw",
            model=model,
            state=state.vectors,
            gradient=gradient,
            scale=1 / terms,
            longest=settings.max_grad_norm,
            rate=settings.rate(state.step),
            weight_decay=settings.weight_decay,
            step=state.step + 1,
        )
        vectors = list(map(Handle, new["state"]))
        # JSON has no NaN.
        if not math.isfinite(total) or new["length"] is None:
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {state.step + 1}; try a lower learning rate"
            )
        return State(vectors, state.losses._replace(training=(*state.losses.training, total / terms)))
