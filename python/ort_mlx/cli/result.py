"""What a subcommand returns, and how it is shown."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

# ONNX Runtime's code, and the source line and signature that it puts before some messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? "
)


@dataclass
class Result:
    data: dict[str, Any]
    text: str
    # None if the command cannot tell.
    ok: bool | None = True


def progress(label: str, total: int | None = None) -> Any:
    """A bar on a terminal's standard error, for work that turns out to be long."""
    from tqdm import tqdm

    return tqdm(desc=label, total=total, disable=None, leave=False, delay=0.5)


def printable(name: str) -> str:
    """A model's names must not steer the terminal."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in name)


def message_of(error: Exception) -> str:
    """In one line."""
    return (
        printable(" ".join(_NOISE.sub("", str(error)).split())).removeprefix("ort-mlx: ")
        or type(error).__name__
    )


def for_terminal(text: str) -> str:
    """Nor must its replies. They go to a file or a pipe as they are."""
    return (
        re.sub(r"[\0-\b\v-\x1f\x7f-\x9f]", lambda it: printable(it[0]), text) if sys.stdout.isatty() else text
    )


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
