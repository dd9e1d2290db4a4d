"""Reads a file of examples: JSON Lines, or a table with a heading."""

import contextlib
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._texts import decoded

_SEPARATORS = ",;\t"


class Record(NamedTuple):
    # Such as "line 3 of data.jsonl".
    place: str
    fields: dict[str, Any]

    def first(self, names: Sequence[str]) -> str | None:
        return next((it for it in names if self.fields.get(it) is not None), None)

    def text(self, *names: str) -> str:
        """The first of those fields that it has."""
        if not (name := self.first(names)):
            has = ", ".join(f'"{it}"' for it in self.fields) or "none"
            raise ValueError(f'its fields are {has}, expected "{names[0]}"')
        if not isinstance(value := self.fields[name], str) or not value.strip():
            raise ValueError(f'"{name}" is {json.dumps(value)[:40]}, expected text')
        return value


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """A tokenizer or a chat template may raise anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{place}: {error}") from error


def _objects(text: str, name: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with naming(place := f"line {number} of {name}"):
                try:
                    fields = json.loads(line)
                except json.JSONDecodeError as error:
                    raise ValueError(
                        f"{error.msg} at column {error.colno}, expected a whole JSON object"
                    ) from None
                if not isinstance(fields, dict):
                    raise ValueError(f"it holds a {type(fields).__name__}, expected a JSON object")
            yield Record(place, fields)


def _rows(text: str, name: str) -> Iterator[Record]:
    heading, names = text.lstrip().partition("\n")[0], None
    separator = max(_SEPARATORS, key=heading.count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    while True:
        with naming(place := f"line {reader.line_num + 1} of {name}"):
            if (cells := next(reader, None)) is None:
                return
            if not (cells := [it.strip() for it in cells]) or not any(cells):
                continue
            if names is None:
                names = [it.lower() for it in cells]
                if twice := [it for it in names if it and names.count(it) > 1]:
                    raise ValueError(f'the heading has "{twice[0]}" twice, expected a name for each column')
                continue
            if any(cells[len(names) :]):
                raise ValueError(
                    f"it has {len(cells)} cells, expected {len(names)} as in the heading, which must be "
                    f"the first line; a text with {separator!r} needs quotes"
                )
        yield Record(place, {key: it for key, it in zip(names, cells + [""] * len(names)) if key})


def read_records(path: Path) -> list[Record]:
    text = decoded(path.read_bytes(), str(path))
    read = _rows if path.suffix.lower() in (".csv", ".tsv") else _objects
    if not (records := list(read(text, str(path)))):
        raise ValueError(f"{path} has no examples, expected one on each line")
    return records
