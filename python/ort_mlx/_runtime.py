"""Registers the provider with ONNX Runtime and selects it for sessions."""

import os
import re
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from ._library import EP_NAME, get_library_path
from ._options import OptionValue, as_texts

StrPath = str | os.PathLike[str]

_OLDEST_RUNTIME = (1, 24, 4)
_registering, _adding = threading.Lock(), threading.Lock()
# ONNX Runtime refuses a provider that is added to the same options twice.
_providers_added: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:3]))


def _require_plugin_support() -> None:
    if runtime_version() < _OLDEST_RUNTIME:
        oldest = ".".join(map(str, _OLDEST_RUNTIME))
        raise RuntimeError(f"ort-mlx needs ONNX Runtime {oldest} or later, and this is {ort.__version__}")


def _devices_of(library: str) -> list[Any]:
    paths = ((device, device.ep_metadata.get("library_path")) for device in ort.get_ep_devices())
    return [device for device, path in paths if path and os.path.realpath(path) == library]


def register_library(name: str, path: StrPath) -> list[Any]:
    """Registers a library unless it already is, under any name, and returns its devices."""
    _require_plugin_support()
    library = os.path.realpath(path)
    with _registering:
        if not _devices_of(library):
            ort.register_execution_provider_library(name, library)
            if not _devices_of(library):
                # Nothing would show that it is registered, and the next try would fail on its name.
                ort.unregister_execution_provider_library(name)
        return _devices_of(library)


def register() -> None:
    """Makes "MLXExecutionProvider" usable in `providers=` (ONNX Runtime 1.25 on). Safe to call twice."""
    register_library(EP_NAME, get_library_path())


def append_execution_provider_library(
    self: ort.SessionOptions, name: str, path: StrPath, options: Mapping[str, OptionValue] | None = None
) -> None:
    """Registers a plugin provider's library if need be, and selects that provider for these options."""
    devices = register_library(name, path)
    devices = [device for device in devices if device.ep_name == name] or devices
    if not devices:
        raise RuntimeError(f"the library {path} offers no device on this machine")
    provider, texts = devices[0].ep_name, as_texts(options or {})
    with _adding:
        added = _providers_added.setdefault(self, set())
        if provider in added:
            for key, text in texts.items():
                self.add_session_config_entry(f"ep.{provider.lower()}.{key}", text)
        else:
            self.add_provider_for_devices(devices[:1], texts)
            added.add(provider)
