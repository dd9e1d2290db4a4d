"""Creates sessions, from a mapping of the model's file where that is safe."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import onnxruntime as ort

from ._library import EP_NAME, get_library_path
from ._mapped import outline
from ._runtime import OptionValue, StrPath, append_execution_provider_library

# Below this, reading the weights is quick anyway.
_LEAST_MAPPED = 4 << 20
_LEAST_UNFOLDED = 16 << 20
# These rewrite weights, and find only those that ONNX Runtime has folded.
_NEED_FOLDING = {"precision", "weights"}


def session(
    model: StrPath | bytes, sess_options: ort.SessionOptions | None = None, **options: OptionValue
) -> ort.InferenceSession:
    """A plain `InferenceSession` that runs on MLX. Nodes that MLX cannot take run on the CPU provider.

    `model` is a path or a serialized model. The keywords are provider options, such as `device="gpu"`.
    """
    # The caller's options could not be changed back, nor copied.
    if sess_options is None and isinstance(model, str | os.PathLike):
        # The plain way then reports what is wrong with the model, if anything is.
        with contextlib.suppress(Exception):
            if mapped := _from_mapping(os.fspath(model), options):
                return mapped
    return _create(model, _selecting_mlx(sess_options or ort.SessionOptions(), options))


def _selecting_mlx(settings: ort.SessionOptions, options: Mapping[str, OptionValue]) -> ort.SessionOptions:
    append_execution_provider_library(settings, EP_NAME, get_library_path(), options)
    return settings


def _create(
    model: StrPath | bytes, settings: ort.SessionOptions, skipped: Sequence[str] = ()
) -> ort.InferenceSession:
    # With its fallback on, Python would answer some errors by quietly moving the session to the CPU.
    return ort.InferenceSession(model, settings, enable_fallback=False, disabled_optimizers=skipped)


def _version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _from_mapping(path: str, options: Mapping[str, OptionValue]) -> ort.InferenceSession | None:
    """Fails if a node is left to the CPU provider, which would go on reading the file for each run."""
    file, version = os.path.realpath(path), _version(path)
    if os.path.getsize(file) < _LEAST_MAPPED or sum((light := outline(file)).weight_sizes) < _LEAST_MAPPED:
        return None
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.path.dirname(file)
    )
    # Folding would copy a tied embedding table to transpose it, where we take a view. But it stays on if
    # other weights are transposed, since sibling products are merged only once those are folded.
    is_tied = len(light.transposed_sizes) == 1 and light.transposed_sizes[0] >= _LEAST_UNFOLDED
    skipped = ["ConstantFolding"] if is_tied and _NEED_FOLDING.isdisjoint(options) else []
    made = _create(light.model, _selecting_mlx(settings, {**options, "mapped_from": path}), skipped)
    # `set_providers` loads the model anew from these, and other libraries read the path.
    made._model_path, made._model_bytes = path, None
    made._sess_options = made._sess_options_initial = _selecting_mlx(ort.SessionOptions(), options)
    return made if _version(file) == version else None
