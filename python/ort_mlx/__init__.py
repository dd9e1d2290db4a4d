"""Run ONNX models on Apple Silicon's GPU through MLX: `ort_mlx.session("model.onnx")`."""

import onnxruntime as _ort

from . import functions
from ._aliases import (
    append_to_session_options,
    ep_name,
    library_path,
    register_execution_provider_library,
    vendor,
    version,
)
from ._default import make_default
from ._genai import genai_model
from ._library import get_device, get_ep_name, get_ep_names, get_library_path
from ._memory import memory, process_memory, release_memory, set_memory_budget
from ._runtime import append_execution_provider_library as _append
from ._runtime import register
from ._session import session
from .generation import generate, load_model, transcribe
from .training import finetune, gradient

__all__ = [
    "append_to_session_options",
    "ep_name",
    "finetune",
    "functions",
    "genai_model",
    "generate",
    "get_device",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "gradient",
    "library_path",
    "load_model",
    "make_default",
    "memory",
    "process_memory",
    "register",
    "register_execution_provider_library",
    "release_memory",
    "session",
    "set_memory_budget",
    "transcribe",
    "vendor",
    "version",
]

if not hasattr(_ort.SessionOptions, "append_execution_provider_library"):
    _ort.SessionOptions.append_execution_provider_library = _append
