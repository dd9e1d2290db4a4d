"""Print versions and the device, and test every op family and kernel on it, for a bug report."""

import argparse
import functools
import importlib
import multiprocessing
import os
import platform
import re
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .._aliases import version
from .._library import get_device
from .._memory import process_memory
from ..functions import attach
from . import model, report
from .result import Result, progress, table
from .self_tests import FAMILIES, KERNELS, SIGNATURE

_TOLERANCE = 1e-4
_PASSED, _SKIPPED = "ok", "skipped: "
_NO_REFERENCE = f"{_SKIPPED}this ONNX Runtime has no CPU kernel to compare with"
_RUNTIME_IS_TOO_OLD = "needs ONNX Runtime"
_LONGEST_CAUSE = 700
# The build copies these from the repository's tests.
_SHIPPED = Path(__file__).parent.parent / "tests"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full",
        action="store_true",
        help="also seeded nodes, reported faults and Metal's; takes a few minutes",
    )
    model.add_provider_options(parser)


def _build(body: str) -> bytes:
    import onnx.parser

    constants: list[str] = []

    def name_constant(found: re.Match[str]) -> str:
        kind = "int64" if found[1] == "i" else "float"
        constants.append(f"{kind}[{found[2].count(',') + 1}] c{len(constants)} = {{{found[2]}}}")
        return f"c{len(constants) - 1}"

    body = re.sub(r"\b([if])\[(.*?)\]", name_constant, body)
    # The CPU provider lacks some ops of the newer opset, so only the ops that need it get it.
    opset = 23 if re.search(r"(?<![.\w])(Attention|RMSNormalization|RotaryEmbedding)\b", body) else 21
    stored = f"<{', '.join(constants)}>" * bool(constants)
    text = f"""<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>
        g ({SIGNATURE}) => (y) {stored} {{ {body} }}"""
    return bytes(attach(onnx.parser.parse_model(text)).SerializeToString())


def _failure(error: Exception) -> str:
    return f"FAILED: {textwrap.shorten(str(error), _LONGEST_CAUSE) or type(error).__name__}"


def _test(body: str, options: dict[str, str]) -> str:
    """Built directly, compiled and replayed."""
    ort.set_default_logger_severity(4)
    built, rng = _build(body), np.random.default_rng(0)
    try:
        reference = model.on_cpu(built, optimize_fully=False)
    except Exception:  # noqa: BLE001
        return _NO_REFERENCE
    feed = {it.name: rng.uniform(-1, 1, it.shape).astype("f4") for it in reference.get_inputs()}
    want = reference.run(None, feed)
    try:
        with report.collecting() as events:
            session = model.on_mlx(built, model.without_small_calls(options), optimize_fully=False)
            share = max(model.difference(session.run(None, feed), want) for _ in range(3))
    except Exception as error:  # noqa: BLE001
        return _failure(error)
    declined = report.placement_from(events).declined
    skipped = [_SKIPPED + it.reason for it in declined if _RUNTIME_IS_TOO_OLD in it.reason]
    problems = [] if skipped else [f"{it.label} is declined: {it.reason}" for it in declined]
    problems += [it["text"] for it in report.of_kind(events, "warning") if "found no GPU" not in it["text"]]
    problems += [f"it differs from the CPU provider by {share:.1e}"] * (share > _TOLERANCE)
    return f"FAILED: {'; '.join(problems)}" if problems else [*skipped, _PASSED][0]


def _shipped_tests() -> Any:
    if not _SHIPPED.is_dir():
        raise FileNotFoundError(f"--full needs an installed wheel, and {_SHIPPED} does not exist")
    sys.path[:0] = [it for it in (str(_SHIPPED), str(_SHIPPED / "cases")) if it not in sys.path]
    return importlib.import_module("shipped")


def _test_shipped(name: str, options: dict[str, str]) -> str:
    ort.set_default_logger_severity(4)
    tests = _shipped_tests()
    try:
        tests.CHECKS[name](**options)
    except tests.NoReference:
        return _NO_REFERENCE
    except Exception as error:  # noqa: BLE001
        return _failure(error)
    return _PASSED


def _test_all(options: dict[str, str], full: bool) -> dict[str, str]:
    """In a child process, so that a crash is one more result."""
    bodies = FAMILIES | {f"kernel {name}": body for name, body in KERNELS.items()}
    tests = {name: functools.partial(_test, body) for name, body in bodies.items()}
    if full:
        tests |= {name: functools.partial(_test_shipped, name) for name in _shipped_tests().CHECKS}
    results: dict[str, str] = {}
    with progress("self-tests", len(tests)) as bar:
        while left := [name for name in tests if name not in results]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                for name in left:
                    bar.update()
                    try:
                        results[name] = child.submit(tests[name], options).result()
                    except BrokenProcessPool:
                        results[name] = "FAILED: the process died"
                        break
    return results


def run(args: argparse.Namespace) -> Result:
    device = get_device()
    facts = {
        "ort-mlx": version(),
        "onnxruntime": ort.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "device": device + " (composed forms run in place of the kernels)" * (device == "cpu"),
        "memory budget": f"{process_memory()['budget'] / 2**30:.1f} GiB",
        **{key: value for key, value in os.environ.items() if key.startswith("MLX_")},
    }
    results = _test_all(dict(args.option), args.full)
    others = [(name, it) for name, it in results.items() if it != _PASSED]
    passed = f"{len(results) - len(others)} of {len(results)} passed"
    text = f"```\n{table([*facts.items(), ('self-tests', passed), *others])}\n```"
    healthy = all(it.startswith((_PASSED, _SKIPPED)) for it in results.values())
    return Result({**facts, "tests": results}, text, healthy)
