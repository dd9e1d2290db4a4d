"""Reads the calls of tools in a reply. A model's chat template shows how it writes them."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Call = tuple[str, dict[str, Any]]
# The properties of each tool's parameters, by its name.
Schemas = dict[str, Any]

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Dialect(NamedTuple):
    # From here on, a reply may be calls and is held back.
    mark: str
    # What stands before and after the name of the tool.
    around_name: tuple[str, str]
    read_one: Callable[[str, Schemas], Call]

    def beginning(self, name: str | None) -> str:
        return self.around_name[0] + (name + self.around_name[1] if name else "")

    def read(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """The calls of tools that were offered, and all the rest of the text."""
        calls = []

        def taken(found: re.Match[str]) -> str:
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
                name, arguments = self.read_one(found[1].strip(), schemas)
                if name in schemas and isinstance(arguments, dict):
                    calls.append((name, arguments))
                    return ""
            return found[0]

        pattern = f"{_OPEN}(.*?){_CLOSE}" if self.mark == _OPEN else "(.+)"
        rest = re.sub(pattern, taken, text, flags=re.DOTALL)
        return calls, rest.strip() if calls else rest


def _from_json(text: str, _: Schemas) -> Call:
    call = json.loads(text)
    return call["name"], call.get("arguments", call.get("parameters", {}))


def _from_tags(text: str, schemas: Schemas) -> Call:
    """A string stands bare, so only the schema tells 1 from "1"."""
    [(name, inner)], arguments = re.findall(r"^<function=(.*?)>(.*)</function>$", text, re.DOTALL), {}
    for key, value in re.findall(r"<parameter=(.*?)>\n?(.*?)\n?</parameter>", inner, re.DOTALL):
        arguments[key] = value
        if schemas[name].get(key, {}).get("type") != "string":
            with contextlib.suppress(ValueError):
                arguments[key] = json.loads(value.lower() if value in ("True", "False") else value)
    return name, arguments


def dialect_of(template: str) -> Dialect:
    if "<function=" in template and _OPEN in template:
        return Dialect(_OPEN, (f"{_OPEN}\n<function=", ">\n"), _from_tags)
    if _OPEN in template and "<arg_key>" not in template:
        return Dialect(_OPEN, (f'{_OPEN}\n{{"name": "', '", "arguments":'), _from_json)
    if "tools" in template and '"parameters": ' in template:
        return Dialect("{", ('{"name": "', '", "parameters":'), _from_json)
    raise ValueError(
        "tools are given, expected a model whose chat template calls them as Qwen's or Llama 3's does"
    )
