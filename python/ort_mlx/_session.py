"""Creates sessions."""

import onnxruntime as ort

from ._library import EP_NAME, get_library_path
from ._options import OptionValue, passing
from ._runtime import StrPath, append_execution_provider_library


def session(
    model: StrPath | bytes, sess_options: ort.SessionOptions | None = None, **options: OptionValue
) -> ort.InferenceSession:
    """A plain `InferenceSession` that runs on MLX. Nodes that MLX cannot take run on the CPU provider.

    `model` is a path or a serialized model. The keywords are provider options, such as `device="gpu"`, for
    this session alone.
    """
    settings = sess_options or ort.SessionOptions()
    append_execution_provider_library(settings, EP_NAME, get_library_path())
    with passing(options):
        # With its fallback on, Python would answer some errors by quietly moving the session to the CPU.
        return ort.InferenceSession(model, settings, enable_fallback=False)
