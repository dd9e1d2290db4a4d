"""Compare with the CPU provider, and find the first node that diverges."""

import argparse
import bisect
import shlex
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime as ort

from . import model, reference, report
from .inputs import make_feed
from .report import Node
from .result import Result, printable, progress

# Built directly, and then compiled.
_RUNS = 2
_MOST_CULPRITS = 8
# Within a wider tolerance, a wrong result would pass too.
_WIDEST_TOLERANCE = 0.1
# What another order of operations can change in one value.
_ROUNDING = {"float32": 1e-5, "float16": 2e-3}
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
        self.options, self.bar = dict(args.option), bar
        path = model.find(args.model)
        self.feed = make_feed(model.on_cpu(path, optimize_fully=False), path, args)
        self.model = reference.Model(path)
        ort.set_seed(0)
        self.expected = self.results(self.model.on_cpu(optimize_fully=False))
        self.nodes: list[Node] = []
        self.spread = 0.0
        self.tolerance: float = args.tolerance
        if args.tolerance is None:
            # Some models magnify rounding, which shows in how far the CPU provider agrees with itself.
            self.spread = model.difference(self.results(self.model.on_cpu()), self.expected)
            rounds = any(it.dtype == np.float16 for it in self.floats())
            self.tolerance = max(1e-2 if rounds else 1e-3, 4 * self.spread)

    def floats(self) -> list[Any]:
        return [it for it in self.expected[0] if isinstance(it, np.ndarray) and it.dtype.kind == "f"]

    def results(self, session: ort.InferenceSession) -> list[Any]:
        return [session.run(None, self.feed) for _ in range(_RUNS)]

    def leaving(self, names: Iterable[str]) -> dict[str, str]:
        return {**self.options, "cpu_nodes": ",".join([self.options.get("cpu_nodes", ""), *_RANDOM, *names])}

    def difference(self, left_on_cpu: Iterable[str]) -> float:
        with report.collecting() as events:
            session = self.model.on_mlx(self.leaving(left_on_cpu))
        self.nodes = self.nodes or report.placement_from(events).on_mlx
        self.bar.update()
        return model.difference(self.results(session), self.expected)

    def doubt(self) -> str | None:
        """Why a difference within the tolerance shows nothing, if so."""
        floats = [it for it in self.floats() if it.size]
        if not self.nodes:
            return "no node runs on MLX. `ort-mlx check` says why."
        if floats and not any(np.isfinite(it).any() for it in floats):
            return "the CPU provider gives only NaN or inf for these inputs. Pass real ones with --inputs."
        if self.spread and self.tolerance > _WIDEST_TOLERANCE:
            return (
                f"the CPU provider differs from itself between optimization levels, by {_size(self.spread)}."
                " Pass real inputs with --inputs, or set --tolerance."
            )
        return None

    def magnifies(self, culprit: Node) -> str | None:
        """A quantizer or a threshold turns the last bit into a whole step, and no node is then at fault."""
        cut = reference.Model(self.model.path, shown=list(filter(None, culprit.outputs)))
        if not cut.shows:
            return None
        later = (it.key for it in self.nodes[self.nodes.index(culprit) + 1 :])
        got, want = self.results(cut.on_mlx(self.leaving(later))), self.results(cut.on_cpu(False))
        share = model.difference(got, want)
        # Without any difference here, the fault is one that cutting the model has hidden.
        if not 0 < share <= max(_ROUNDING.get(str(getattr(it, "dtype", "")), 0) for it in want[0]):
            return None
        return (
            f"{culprit.label} differs by only {_size(share)}, as rounding does, and later nodes magnify that."
        )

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


def _size(share: float) -> str:
    if np.isfinite(share):
        return f"{share:.1e} of the largest magnitude"
    return "a shape, an integer, or a NaN or inf"


def run(args: argparse.Namespace) -> Result:
    with progress("sessions compared") as bar:
        comparison, failure = Comparison(args, bar), None
        try:
            share = comparison.difference([])
        except ort.capi.onnxruntime_pybind11_state.Fail as error:
            if not comparison.nodes:
                raise
            share, failure = np.inf, " ".join(str(error).split())
        differs, count = bool(failure) or share > comparison.tolerance, len(comparison.nodes)
        culprits, names = comparison.workaround() if differs and count else ([], None)
    if not differs:
        doubt = comparison.doubt()
    else:
        doubt = (
            comparison.magnifies(culprits[0]) if culprits and not failure and args.tolerance is None else None
        )
    setting = names and ",".join(filter(None, [comparison.options.get("cpu_nodes"), *names]))

    measured = f"{count} nodes on MLX; the difference is {_size(share)}"
    if failure:
        lines = [f"The run fails on MLX: {failure}"]
    else:
        lines = [f"{measured}." if doubt else f"{measured}, and the tolerance {comparison.tolerance:.1e}."]
    if doubt:
        lines.append(f"It cannot tell whether they agree: {doubt}")
    elif culprits:
        lines.append(f"First to diverge: {culprits[0].label}")
    else:
        lines.append("They differ." if differs else "They agree.")
    if setting:
        lines.append(f"This restores the result: {shlex.quote(f'cpu_nodes={setting}')}")
    elif culprits:
        lines.append(
            f"Leaving {len(culprits)} nodes to the CPU provider did not restore it. Rounding may add up."
        )
    if cleared := comparison.model.cleared:
        lines.append(
            f"The accuracy_level of {cleared} MatMulNBits nodes was cleared for this comparison."
            " It lets the CPU provider round their inputs, which MLX does not do."
        )
    agrees = None if doubt else not differs
    data = {
        "agrees": agrees,
        "doubt": doubt,
        "difference": model.json_number(share),
        "tolerance": model.json_number(comparison.tolerance),
        "nodes_on_mlx": count,
        "failure": failure,
        "diverging": [it.label for it in culprits],
        "cpu_nodes": setting,
        "accuracy_levels_cleared": cleared,
    }
    return Result(data, "\n".join(map(printable, lines)), agrees)
