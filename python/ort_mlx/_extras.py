"""Imports what only some of the wheel's extras install."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {error.name or module}: pip install 'ort-mlx[{extra}]'") from error
