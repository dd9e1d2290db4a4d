"""Packages that may not be installed."""

import importlib
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {error.name or module}: pip install 'ort-mlx[{extra}]'") from error


def when_imported(package: str, change: Callable[[ModuleType], None]) -> None:
    """A program that never uses the package should not pay for loading it."""

    class Finder:
        def find_spec(self, name: str, *_: object) -> Any:
            spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == package else None
            if spec and spec.loader:
                execute = spec.loader.exec_module

                def execute_and_change(module: ModuleType) -> None:
                    execute(module)
                    change(module)

                spec.loader.exec_module = execute_and_change
            return spec

    if package in sys.modules:
        change(sys.modules[package])
    else:
        sys.meta_path.insert(0, Finder())
