"""Requests to the library, as `src/requests/mod.rs` lists them."""

import contextlib
import ctypes
import functools
import json
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import get_library_path

Tensor = NDArray[Any]
# The numbers are ONNX's.
TYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


@functools.cache
def _entry() -> Any:
    entry = ctypes.CDLL(get_library_path()).ort_mlx_private_request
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


def generating(kind: str, **fields: object) -> Any:
    """One of those in `src/generate/mod.rs`."""
    return request("generate", **{kind: fields})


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


def read(model: Handle, array: Handle) -> Tensor:
    """A copy, from that model's device."""
    shown = request("show", model=model, array=array)
    packed = Handle(shown["id"])
    result = np.empty(shown["shape"], next(name for name, it in TYPE_CODES.items() if it == shown["dtype"]))
    ctypes.memmove(result.ctypes.data, shown["address"], result.nbytes)
    del packed
    return result
