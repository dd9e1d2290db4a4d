"""Selects the provider in onnxruntime-genai, which can be a second copy of ONNX Runtime in the process."""

import os
import threading
from typing import TYPE_CHECKING

from ._library import EP_NAME, get_library_path
from ._options import OptionValue, passing
from ._runtime import StrPath

if TYPE_CHECKING:
    import onnxruntime_genai as og

_registering = threading.Lock()


def genai_model(model: "StrPath | og.Config", **options: OptionValue) -> "og.Model":
    """An onnxruntime-genai `Model` that runs on MLX, whatever providers its configuration names.

    `model` is its folder or a `Config`. The keywords are provider options; `kv_cache` defaults to "device".
    """
    import onnxruntime_genai as og

    with _registering:
        try:
            og.register_execution_provider_library(EP_NAME, get_library_path())
        except RuntimeError as error:
            # There is no call that lists what is registered.
            if "already registered" not in str(error):
                raise
    config = model if isinstance(model, og.Config) else og.Config(os.fspath(model))
    config.clear_providers()
    config.append_provider(EP_NAME)
    with passing({"kv_cache": "device", **options}):
        return og.Model(config)
