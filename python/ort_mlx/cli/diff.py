"""Compare with the CPU provider, and find the first node that diverges."""

import argparse
import bisect
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime as ort

from . import model, report
from .report import Node
from .result import Result, printable, progress

# Built directly, and then compiled.
_RUNS = 2
_MOST_CULPRITS = 8
_RANDOM = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
    "Dropout",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_model_arguments(parser)
    parser.add_argument("--tolerance", type=float, help="as a share of an output's largest magnitude")


class Comparison:
    """Random ops stay on the CPU provider and start from one seed, so all sessions draw the same numbers."""

    def __init__(self, args: argparse.Namespace, bar: Any) -> None:
        self.path, self.options, self.bar = model.find(args.model), dict(args.option), bar
        ort.set_seed(0)
        reference = model.on_cpu(self.path, optimize_fully=False)
        self.feed = model.make_feed(reference, args.inputs, args.dim)
        self.expected = self.results(reference)
        self.tolerance = self.natural_tolerance() if args.tolerance is None else args.tolerance
        self.nodes: list[Node] = []

    def results(self, session: ort.InferenceSession) -> list[Any]:
        return [session.run(None, self.feed) for _ in range(_RUNS)]

    def natural_tolerance(self) -> float:
        """Some models magnify rounding, which shows in how far the CPU provider agrees with itself."""
        own = model.difference(self.results(model.on_cpu(self.path)), self.expected)
        if not np.isfinite(own):
            raise ValueError(
                "the CPU provider disagrees with itself between optimization levels; set --tolerance"
            )
        rounds = any(getattr(it, "dtype", None) == np.float16 for it in self.expected[0])
        return max(1e-2 if rounds else 1e-3, 4 * own)

    def difference(self, left_on_cpu: Iterable[str]) -> float:
        with report.collecting(cpu_nodes=[*_RANDOM, *left_on_cpu]) as events:
            session = model.on_mlx(self.path, self.options, optimize_fully=False)
        self.nodes = self.nodes or report.placement_from(events).on_mlx
        self.bar.update()
        return model.difference(self.results(session), self.expected)

    def diverges(self, left_on_cpu: Iterable[str]) -> bool:
        try:
            return self.difference(left_on_cpu) > self.tolerance
        except ort.capi.onnxruntime_pybind11_state.Fail:
            # The CPU provider ran these inputs, so the failure is ours.
            return True

    def first_culprit(self, known: list[str]) -> Node:
        """Gives MLX ever more of the first nodes. Extra outputs would change the fusions."""

        def diverges_up_to(index: int) -> bool:
            return self.diverges([*known, *(it.key for it in self.nodes[index + 1 :])])

        return self.nodes[bisect.bisect_left(range(len(self.nodes) - 1), True, key=diverges_up_to)]

    def workaround(self) -> tuple[list[Node], list[str] | None]:
        culprits: list[Node] = []
        while len(culprits) < _MOST_CULPRITS:
            ops = [it.op for it in culprits]
            # A second node of an op points to the op.
            names = list(dict.fromkeys(it.op if ops.count(it.op) > 1 else it.key for it in culprits))
            if culprits and not self.diverges(names):
                return culprits, names
            culprits.append(self.first_culprit(names))
        return culprits, None


def run(args: argparse.Namespace) -> Result:
    with progress("sessions compared") as bar:
        comparison, failure = Comparison(args, bar), None
        try:
            share = comparison.difference([])
        except ort.capi.onnxruntime_pybind11_state.Fail as error:
            if not comparison.nodes:
                raise
            share, failure = np.inf, " ".join(str(error).split())
        agrees, count = share <= comparison.tolerance, len(comparison.nodes)
        culprits, names = ([], None) if agrees or not count else comparison.workaround()
    setting = names and ",".join(filter(None, [comparison.options.get("cpu_nodes"), *names]))

    size = (
        f"{share:.1e} of the largest magnitude"
        if np.isfinite(share)
        else "a shape, an integer, or a NaN or inf"
    )
    lines = [f"{count} nodes on MLX; the difference is {size}, and the tolerance {comparison.tolerance:.1e}."]
    lines = [f"The run fails on MLX: {failure}"] if failure else lines
    lines.append(
        "They agree." if agrees else f"First to diverge: {culprits[0].label}" if culprits else "They differ."
    )
    if setting:
        lines.append(f"This restores the result: {shlex.quote(f'cpu_nodes={setting}')}")
    elif culprits:
        lines.append(
            f"Leaving {len(culprits)} nodes to the CPU provider did not restore it. Rounding may add up."
        )
    data = {
        "agrees": agrees,
        "difference": model.json_number(share),
        "tolerance": comparison.tolerance,
        "nodes_on_mlx": count,
        "failure": failure,
        "diverging": [it.label for it in culprits],
        "cpu_nodes": setting,
    }
    return Result(data, "\n".join(map(printable, lines)), agrees)
