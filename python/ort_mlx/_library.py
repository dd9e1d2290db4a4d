"""Where the provider's library is, and what it can be asked directly."""

import ctypes
import os
import sys
from pathlib import Path

EP_NAME = "MLXExecutionProvider"
_FILE = "libort_mlx.dylib" if sys.platform == "darwin" else "libort_mlx.so"


def get_library_path() -> str:
    """The provider's shared library. The variable ORT_MLX_LIBRARY names another build to use."""
    path = Path(os.environ.get("ORT_MLX_LIBRARY") or Path(__file__).with_name(_FILE))
    if not path.is_file():
        raise FileNotFoundError(f"ort-mlx's library is not at {path}")
    return str(path.resolve())


def get_ep_name() -> str:
    """The provider's name in ONNX Runtime."""
    return EP_NAME


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [EP_NAME]


def get_device() -> str:
    """What `device="auto"` runs on here: "cpu", or a GPU such as "gpu (Metal, Apple M3)"."""
    text = ctypes.create_string_buffer(1024)
    describe = ctypes.CDLL(get_library_path()).ort_mlx_describe_device
    if describe(text, ctypes.c_size_t(len(text))) != 0:
        raise RuntimeError(f"ort-mlx: {text.value.decode(errors='replace')}")
    return text.value.decode(errors="replace")
