"""Selects the provider in onnxruntime-genai, which can be a second copy of ONNX Runtime in the process."""

import contextlib
import json
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ._library import EP_NAME, get_library_path
from ._options import OptionValue, passing
from ._runtime import StrPath

if TYPE_CHECKING:
    import onnxruntime_genai as og

_CONFIGURATION = "genai_config.json"
_registering = threading.Lock()


def genai_model(model: "StrPath | og.Config", **options: OptionValue) -> "og.Model":
    """An onnxruntime-genai `Model` that runs on MLX, whatever providers its configuration names.

    `model` is its folder or a `Config`. The keywords are provider options; `kv_cache` defaults to "device".
    """
    import onnxruntime_genai as og

    with selecting_mlx(model, options) as (config, keep_for):
        loaded = og.Model(config)
    keep_for(loaded)
    return loaded


@contextlib.contextmanager
def selecting_mlx(
    model: "StrPath | og.Config", options: Mapping[str, OptionValue]
) -> Iterator[tuple["og.Config", Callable[["og.Model"], object]]]:
    """The configuration to load meanwhile, and a function that keeps its files for as long as the model."""
    import onnxruntime_genai as og

    with _registering:
        try:
            og.register_execution_provider_library(EP_NAME, get_library_path())
        except RuntimeError as error:
            # There is no call that lists what is registered.
            if "already registered" not in str(error):
                raise
    config = model if isinstance(model, og.Config) else og.Config(os.fspath(model))
    if stand_in := None if isinstance(model, og.Config) else _with_every_part_on_mlx(Path(model)):
        config = og.Config(stand_in.name)
    config.clear_providers()
    config.append_provider(EP_NAME)
    with passing({"kv_cache": "device", **options}):
        # Its tokenizer is read later, from the same folder.
        yield config, lambda loaded: stand_in and weakref.finalize(loaded, stand_in.cleanup)


def _with_every_part_on_mlx(folder: Path) -> "tempfile.TemporaryDirectory[str] | None":
    """Links to the folder's files beside a changed configuration, if a part such as an encoder needs that.

    A `Config` can change only the decoder's providers.
    """
    content = json.loads((folder / _CONFIGURATION).read_bytes())
    parts = [
        it for name, it in content.get("model", {}).items() if name != "decoder" and isinstance(it, dict)
    ]
    own_options = [it["session_options"] for it in parts if "session_options" in it]
    if not own_options:
        return None
    for it in own_options:
        it["provider_options"] = [{EP_NAME: {}}]
    stand_in = tempfile.TemporaryDirectory(prefix="ort-mlx-")
    for file in folder.resolve().iterdir():
        if file.name != _CONFIGURATION:
            Path(stand_in.name, file.name).symlink_to(file)
    Path(stand_in.name, _CONFIGURATION).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return stand_in
