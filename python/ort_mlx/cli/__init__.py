"""The `ort-mlx` command."""

import argparse
import json
import os
import sys
from collections.abc import Callable

import onnxruntime as ort

from . import bench, bundle, chat, check, diff, doctor, embed, execute, finetune, generate, serve, transcribe
from .ranks import hosts, supervisor
from .result import message_of

_ERRORS_ONLY_BY_EXCEPTION = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ort-mlx", description="Run models on MLX, and see whether they are right and how fast."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    tasks = {
        "chat": chat,
        "generate": generate,
        "embed": embed,
        "transcribe": transcribe,
        "serve": serve,
        "finetune": finetune,
    }
    tools = {
        "check": check,
        "diff": diff,
        "bench": bench,
        "doctor": doctor,
        "exec": execute,
        "bundle": bundle,
    }
    for name, module in (tasks | tools).items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        if name in tools:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _complain(message: str) -> None:
    print(f"ort-mlx: {message}", file=sys.stderr)


def main(
    arguments: list[str] | None = None,
    complain: Callable[[str], object] = _complain,
    load_split: object = None,
) -> int:
    """The first of several ranks passes all three."""
    args = _parser().parse_args(arguments)
    try:
        if load_split:
            args.load_split = load_split
        elif "load_split" in args and (args.hostfile or args.ranks is not None):
            job = hosts.from_hostfile(args.hostfile) if args.hostfile else hosts.on_this_machine(args.ranks)
            if job.hosts[1:]:
                return supervisor.supervise(job, sys.argv[1:])
        if args.run is not execute.run:
            return _run(args)
        execute.prepare(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has enough. Python would complain again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # noqa: BLE001
        complain(message_of(error))
        return 2
    execute.run(args)
    return 0


def quieten() -> None:
    ort.set_default_logger_severity(_ERRORS_ONLY_BY_EXCEPTION)
    # Else transformers says that PyTorch is missing, which we do not need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _run(args: argparse.Namespace) -> int:
    quieten()
    if (result := args.run(args)) is None:
        return 0
    print(json.dumps(result.data, indent=1) if args.json else result.text)
    return {True: 0, False: 1, None: 3}[result.ok]
