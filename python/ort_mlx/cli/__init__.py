"""The `ort-mlx` command."""

import argparse
import json
import re
import sys

import onnxruntime as ort

from . import bench, bundle, check, diff, doctor, execute

_ERRORS_ONLY_BY_EXCEPTION = 4
# ONNX Runtime's code, and the source line and signature that it puts before some messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? "
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ort-mlx", description="See what runs on MLX, whether it is right, and how fast."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    named = {
        "check": check,
        "diff": diff,
        "bench": bench,
        "doctor": doctor,
        "exec": execute,
        "bundle": bundle,
    }
    for name, module in named.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main() -> int:
    args = _parser().parse_args()
    try:
        if args.run is execute.run:
            execute.prepare(args)
            result = None
        else:
            ort.set_default_logger_severity(_ERRORS_ONLY_BY_EXCEPTION)
            result = args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # noqa: BLE001
        message = " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__
        print(message if message.startswith("ort-mlx: ") else f"ort-mlx: {message}", file=sys.stderr)
        return 2
    if result is None:
        execute.run(args)
        return 0
    print(json.dumps(result.data, indent=1) if args.json else result.text)
    return {True: 0, False: 1, None: 3}[result.ok]
