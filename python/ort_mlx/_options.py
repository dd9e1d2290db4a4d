"""Hands provider options straight to the library.

ONNX Runtime and onnxruntime-genai would store them in the caller's objects, where they cannot be removed and
would apply to the next session too.
"""

import contextlib
import contextvars
import ctypes
import json
from collections.abc import Iterable, Iterator, Mapping

from ._library import get_library_path

OptionValue = str | Iterable[str]

_passed = contextvars.ContextVar[Mapping[str, str] | None]("passed", default=None)


def as_texts(options: Mapping[str, OptionValue]) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, Iterable) and not isinstance(value, str):
            return ",".join(map(str, value))
        return str(value)

    return {key: text(value) for key, value in options.items()}


def are_being_passed() -> bool:
    return _passed.get() is not None


def _tell_library() -> None:
    text = json.dumps(_passed.get() or {}, ensure_ascii=False)
    ctypes.CDLL(get_library_path()).ort_mlx_private_pass_options(text.encode())


@contextlib.contextmanager
def passing(options: Mapping[str, OptionValue]) -> Iterator[None]:
    """Sessions that this thread creates meanwhile get these on top of their session options'."""
    before = _passed.set(as_texts(options))
    try:
        _tell_library()
        yield
    finally:
        _passed.reset(before)
        _tell_library()
