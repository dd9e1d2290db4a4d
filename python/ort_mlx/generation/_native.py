"""Requests to the library, as `src/generate/mod.rs` lists them."""

import contextlib
import ctypes
import functools
import json
import weakref
from typing import Any

from numpy.typing import NDArray

from .._library import get_library_path

Tensor = NDArray[Any]
# The numbers are ONNX's.
TYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "bfloat16": 16,
}


@functools.cache
def _entry() -> Any:
    entry = ctypes.CDLL(get_library_path()).ort_mlx_private_generate
    entry.argtypes, entry.restype = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t], ctypes.c_char_p
    return entry


def request(kind: str, **fields: object) -> Any:
    """Arrays and handles may stand anywhere in the fields."""
    parts: list[bytes] = []

    def describe(value: "Handle | Tensor") -> object:
        if isinstance(value, Handle):
            return value.id
        start = sum(map(len, parts))
        parts.append(value.tobytes())
        end = start + value.nbytes
        return {"dtype": TYPE_CODES[value.dtype.name], "shape": value.shape, "start": start, "end": end}

    text = json.dumps({kind: fields}, default=describe).encode()
    data = b"".join(parts)
    answer = json.loads(_entry()(text, data, len(data)))
    if "error" in answer:
        raise RuntimeError(f"ort-mlx: {answer['error']}")
    return answer["result"]


class Handle:
    """An object of the library's, which goes when this does."""

    def __init__(self, id: int) -> None:
        self.id = id
        weakref.finalize(self, _release, id)


def _release(id: int) -> None:
    # A forked child owns nothing.
    with contextlib.suppress(RuntimeError):
        request("release", id=id)


def hold(tensor: Tensor) -> Handle:
    """Keeps it on the device."""
    return Handle(request("hold", tensor=tensor))
