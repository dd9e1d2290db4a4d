"""The process's memory budget, and what each session holds of it. Sizes are in bytes."""

import ctypes
import operator
from typing import TypedDict

from ._library import get_library_path

_DEFAULT = ctypes.c_size_t(-1).value


class SessionMemory(TypedDict):
    id: int
    model: str
    weights: int
    cache: int
    working_peak: int
    spilled: int


class ProcessMemory(TypedDict):
    budget: int
    reserve: int
    active: int
    spare: int


class _Process(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("budget", "reserve", "active", "spare", "sessions")]


class _Session(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        *((name, ctypes.c_size_t) for name in ("weights", "cache", "working_peak", "spilled")),
        ("model", ctypes.c_char * 1024),
    )


def _call(function: str, *arguments: object) -> None:
    library = ctypes.CDLL(get_library_path())
    if library[function](*arguments) != 0:
        library.ort_mlx_error_message.restype = ctypes.c_char_p
        raise RuntimeError(f"ort-mlx: {library.ort_mlx_error_message().decode(errors='replace')}")


def memory() -> list[SessionMemory]:
    """Each live session's memory, oldest first. `model` is its path, or else its graph's name."""
    process = _Process()
    while True:
        sessions = (_Session * process.sessions)()
        _call("ort_mlx_memory", ctypes.byref(process), sessions, ctypes.c_size_t(len(sessions)))
        if process.sessions <= len(sessions):
            return [
                SessionMemory(
                    id=it.id,
                    model=it.model.decode(errors="replace"),
                    weights=it.weights,
                    cache=it.cache,
                    working_peak=it.working_peak,
                    spilled=it.spilled,
                )
                for it in sessions[: process.sessions]
            ]


def process_memory() -> ProcessMemory:
    """The budget, and MLX's own counts of what arrays hold and of the freed buffers that it keeps."""
    it = _Process()
    _call("ort_mlx_memory", ctypes.byref(it), None, ctypes.c_size_t(0))
    return ProcessMemory(budget=it.budget, reserve=it.reserve, active=it.active, spare=it.spare)


def _size(name: str, value: float | None) -> ctypes.c_size_t:
    if value is None:
        return ctypes.c_size_t(_DEFAULT)
    whole = int(value) if isinstance(value, float) else operator.index(value)
    if not 0 <= whole < _DEFAULT:
        raise ValueError(f"{name} is {value}, expected a number of bytes, or None for the default")
    return ctypes.c_size_t(whole)


def set_memory_budget(budget: float | None = None, reserve: float | None = None) -> None:
    """Sets the budget of all sessions together, and the part of it that is left to the application.

    The defaults are the device's recommended working set, and a tenth of the budget.
    """
    _call("ort_mlx_set_memory_budget", _size("budget", budget), _size("reserve", reserve))


def release_memory() -> None:
    """Gives back all that idle sessions hold. Their weights return on their next run."""
    _call("ort_mlx_release_memory")
