"""Run an unchanged Python program with MLX as its first provider, and say at exit what ran there."""

import argparse
import atexit
import functools
import importlib.metadata
import importlib.util
import json
import os
import runpy
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from .._default import make_default
from .._library import EP_NAME, get_device
from . import model, report
from .result import printable

_RUN_METHODS = ("run", "run_async", "run_with_iobinding", "run_with_ort_values", "run_with_ortvaluevector")


@dataclass
class Seen:
    model: str
    placement: report.Placement
    runs: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_provider_options(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument(
        "program", metavar="PROGRAM", help="a script, or a command that a Python package installed"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def _watch_sessions() -> list[Seen]:
    """`set_providers` loads the model anew, so it begins another entry."""
    sessions, latest = list[Seen](), weakref.WeakKeyDictionary[Any, Seen]()
    initialize, set_providers = ort.InferenceSession.__init__, ort.InferenceSession.set_providers

    def load(session: Any, name: str, work: Callable[[], None]) -> None:
        with report.collecting() as events:
            work()
        # After a failure, Python starts again on the CPU provider alone.
        stayed = EP_NAME in session.get_providers()
        latest[session] = Seen(name, report.placement_from(events if stayed else []))
        sessions.append(latest[session])

    @functools.wraps(initialize)
    def creating(self: Any, path_or_bytes: Any, *positional: Any, **named: Any) -> None:
        name = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else "a model in memory"
        )
        load(self, name, lambda: initialize(self, path_or_bytes, *positional, **named))

    @functools.wraps(set_providers)
    def moving(self: Any, *positional: Any, **named: Any) -> None:
        load(self, latest[self].model, lambda: set_providers(self, *positional, **named))

    def counting(method: Any) -> Any:
        @functools.wraps(method)
        def counted(self: Any, *positional: Any, **named: Any) -> Any:
            result = method(self, *positional, **named)
            # Only now, since Python can move the session to the CPU provider within a run.
            latest[self].runs += 1
            return result

        return counted

    ort.InferenceSession.__init__, ort.InferenceSession.set_providers = creating, moving
    for name in _RUN_METHODS:
        setattr(ort.InferenceSession, name, counting(getattr(ort.InferenceSession, name)))
    return sessions


def _summarize(sessions: list[Seen], as_json: bool, process: int) -> None:
    if os.getpid() != process:
        return
    counts = [
        {
            "model": it.model,
            "nodes_on_mlx": len(it.placement.on_mlx),
            "nodes_on_cpu": len(it.placement.declined),
            "runs": it.runs,
        }
        for it in sessions
    ]
    lines = [
        f"{it.model}: {it.placement.summary() if it.placement.on_mlx else 'not on MLX'}; runs: {it.runs}"
        + ", the small ones on the CPU provider" * it.placement.moves_small_calls
        for it in sessions
    ]
    lines = [f"device: {get_device()}", *lines] if lines else ["this process created no InferenceSession"]
    text = "\n".join(f"ort-mlx: {printable(it)}" for it in lines)
    print(json.dumps({"device": get_device(), "sessions": counts}) if as_json else text, file=sys.stderr)


def _commands(name: str) -> list[importlib.metadata.EntryPoint]:
    """A folder of the same name, such as the package's source, does not hide the command."""
    return (
        []
        if os.path.isfile(name)
        else list(importlib.metadata.entry_points(group="console_scripts", name=name))
    )


def prepare(args: argparse.Namespace) -> None:
    """What can fail before the program starts."""
    if args.is_module:
        sys.path.insert(0, os.getcwd())
        if not importlib.util.find_spec(args.program):
            raise FileNotFoundError(f"the module {args.program} does not exist")
    elif not _commands(args.program):
        if not os.path.exists(args.program):
            raise FileNotFoundError(
                f"{args.program} does not exist, as a script or as a command of this Python"
            )
        sys.path.insert(0, os.path.dirname(os.path.abspath(args.program)))
    make_default(**dict(args.option))
    atexit.register(_summarize, _watch_sessions(), args.json, os.getpid())


def run(args: argparse.Namespace) -> None:
    """The program's own errors and exit status pass through."""
    sys.argv = [args.program, *args.arguments]
    if args.is_module:
        runpy.run_module(args.program, run_name="__main__", alter_sys=True)
    elif commands := _commands(args.program):
        sys.exit(commands[0].load()())
    else:
        runpy.run_path(args.program, run_name="__main__")
