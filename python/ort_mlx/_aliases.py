"""The module functions of onnxruntime-ep-mlx, so that its users need only change their import."""

from collections.abc import Mapping

import onnxruntime as ort

from ._library import EP_NAME, get_ep_name, get_library_path
from ._options import OptionValue
from ._runtime import append_execution_provider_library, register_library

library_path = get_library_path
ep_name = get_ep_name


def register_execution_provider_library(name: str = EP_NAME) -> str:
    """Registers the library unless it already is, and returns its path."""
    register_library(name, get_library_path())
    return get_library_path()


def append_to_session_options(
    session_options: ort.SessionOptions,
    name: str = EP_NAME,
    provider_options: Mapping[str, OptionValue] | None = None,
) -> None:
    """Registers the library if need be, and selects the provider for these options."""
    append_execution_provider_library(session_options, name, get_library_path(), provider_options)


def version() -> str:
    """The release of ort-mlx that the library was built from."""
    return str(register_library(EP_NAME, get_library_path())[0].ep_metadata["version"])


def vendor() -> str:
    """The provider's vendor, as ONNX Runtime lists it."""
    return str(register_library(EP_NAME, get_library_path())[0].ep_vendor)
