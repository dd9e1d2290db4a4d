"""The `ort-mlx` command."""

import argparse
import json
import os
import re
import sys

import onnxruntime as ort

from . import bench, bundle, chat, check, diff, doctor, embed, execute, finetune, generate, serve, transcribe
from .result import printable

_ERRORS_ONLY_BY_EXCEPTION = 4
# ONNX Runtime's code, and the source line and signature that it puts before some messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? "
)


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


def main() -> int:
    args = _parser().parse_args()
    try:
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
        message = printable(" ".join(_NOISE.sub("", str(error)).split())) or type(error).__name__
        print(message if message.startswith("ort-mlx: ") else f"ort-mlx: {message}", file=sys.stderr)
        return 2
    execute.run(args)
    return 0


def _run(args: argparse.Namespace) -> int:
    ort.set_default_logger_severity(_ERRORS_ONLY_BY_EXCEPTION)
    # Else transformers says that PyTorch is missing, which we do not need.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if (result := args.run(args)) is None:
        return 0
    print(json.dumps(result.data, indent=1) if args.json else result.text)
    return {True: 0, False: 1, None: 3}[result.ok]
