"""Time a step of LoRA on a 4-bit Llama with drawn weights, in `ort_mlx.finetune` and in mlx-lm's trainer.

Both adapt every product of every layer at rank 8, with AdamW. Their first losses are compared before timing.
"""

import argparse
import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import drawn_text
import llama_graph
import mlx.core as mx
import mlx.optimizers
import numpy as np
import ort_mlx
from mlx_lm.tuner import trainer, utils
from native import llama
from ort_mlx._model_file import ModelFile
from ort_mlx.cli import report
from ort_mlx.training._language import Language
from ort_mlx.training._settings import Settings
from ort_mlx.training._state import first_state
from ort_mlx.training._task import Example, Text
from ort_mlx.training._trainer import Trainer

RATE, TOLERANCE, WARM_UP_STEPS = 1e-5, 1e-2, 2
# For each step: its loss and its seconds. Then the most bytes that one held beyond the weights.
Steps = tuple[list[tuple[float, float]], int]


class Ours:
    def __init__(self, folder: Path, composes_attention: bool) -> None:
        self.task = Language(folder, None, llama_graph.POSITIONS)
        settings = Settings(learning_rate=RATE, schedule="constant", warmup=0, batch_size=1024)
        self.trainer = Trainer(self.task, ModelFile.read(self.task.path), settings, {})
        self.trainer.partition.composes_attention = composes_attention

    def train(self, tokens: np.ndarray, steps: int) -> Steps:
        examples = [Example([Text(it, [1] * len(it), False)]) for it in tokens.tolist()]
        state, seconds = first_state(self.trainer.adapter.first_values(0)), []
        with report.collecting() as events:
            for _ in range(steps):
                start, state = time.perf_counter(), self.trainer.step(state, examples)
                seconds.append(time.perf_counter() - start)
        peak = max(it["peak"] for it in report.of_kind(events, "whole"))
        return list(zip(state.losses.training, seconds)), peak


class Theirs(trainer.TrainingCallback):
    def __init__(self, generator: llama.Generator, scratch: Path) -> None:
        self.model, self.file = generator.model, str(scratch / "adapters.safetensors")
        self.model.freeze()
        utils.linear_to_lora_layers(self.model, len(self.model.layers), {"rank": 8, "scale": 2, "dropout": 0})
        mx.eval(self.model.parameters())
        self.first, self.steps = self.model.trainable_parameters(), []

    def on_train_loss_report(self, told: dict) -> None:
        self.steps.append((told["train_loss"], 1 / told["iterations_per_second"]))

    def train(self, tokens: np.ndarray, steps: int) -> Steps:
        batch, self.steps = (mx.array(tokens), mx.array([[0, tokens.shape[1]]] * len(tokens))), []
        self.model.update(self.first)
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        settings = trainer.TrainingArgs(len(tokens), steps, steps_per_report=1, adapter_file=self.file)
        with contextlib.redirect_stdout(io.StringIO()):
            optimizer, batches = mlx.optimizers.AdamW(RATE), lambda **_: [batch] * steps
            trainer.train(
                self.model, optimizer, [], None, settings, iterate_batches=batches, training_callback=self
            )
        mx.clear_cache()
        return self.steps, mx.get_peak_memory() - before


def load(name: str, scratch: Path) -> dict[str, Ours | Theirs]:
    matrices = llama_graph.draw_matrices(size := llama_graph.ARCHITECTURES[name])
    drawn_text.save_tokenizer(llama_graph.save(size, matrices, scratch))
    return {
        "mlx-lm": Theirs(llama.Generator.of(size, matrices), scratch),
        "ort-mlx": Ours(scratch, False),
        "ort-mlx, attention's gradient composed": Ours(scratch, True),
    }


def compare(sides: dict[str, Ours | Theirs], work: str, rounds: int, steps: int) -> None:
    batch, length = map(int, work.split("x"))
    tokens = np.random.default_rng(0).integers(0, llama_graph.VOCABULARY, (batch, length + 1))
    speeds, peaks, losses = {it: [] for it in sides}, {}, []
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            made, peaks[name] = sides[name].train(tokens, WARM_UP_STEPS + steps)
            losses.append(made[0][0])
            if not (abs(losses[-1] - losses[0]) <= TOLERANCE * losses[0] and made[-1][0] < made[0][0]):
                sys.exit(f"{name} has the losses {[it[0] for it in made]}, expected a fall from {losses[0]}")
            speeds[name] += [batch * length / it[1] for it in made[WARM_UP_STEPS:]]
    for name, it in speeds.items():
        median, (low, high) = statistics.median(it), np.percentile(it, [10, 90])
        ratio, cell = (
            median / statistics.median(speeds["mlx-lm"]),
            f"{median:,.0f} ({low:,.0f} to {high:,.0f})",
        )
        print(
            f"| {batch} x {length:,} | {name} | {cell} | {ratio:.2f} | {peaks[name] / 2**20:,.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="135M", choices=llama_graph.ARCHITECTURES)
    parser.add_argument("--batches", nargs="+", default=["4x512", "1x2048", "1x8192"], metavar="TEXTSxTOKENS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed ones in a round")
    args = parser.parse_args()
    print(f"{ort_mlx.get_device()}\nMedian (10th to 90th percentile)\n")
    print(
        "| Batch | Trainer | Tokens a second | Speed | Peak MiB beyond the weights |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        sides = load(args.model, Path(scratch))
        for work in args.batches:
            compare(sides, work, args.rounds, args.steps)


if __name__ == "__main__":
    main()
