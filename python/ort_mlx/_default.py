"""Makes sessions that other libraries create try MLX first."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime as ort

from ._library import EP_NAME, get_library_path
from ._runtime import (
    OptionValue,
    append_execution_provider_library,
    option_text,
    register,
    runtime_version,
)
from ._session import session

_CPU = "CPUExecutionProvider"
_SELECTS_BY_NAME = (1, 25)
_options: dict[str, str] | None = None


def make_default(**options: OptionValue) -> None:
    """Every later `InferenceSession` in the process tries MLX first. The keywords are provider options."""
    global _options
    _require_valid(options)
    register()
    if _options is None:
        ort.InferenceSession.__init__ = _trying_mlx_first(ort.InferenceSession.__init__)
    _options = {key: option_text(value) for key, value in options.items()}


def _require_valid(options: dict[str, OptionValue]) -> None:
    """Later, Python would answer a bad option by quietly moving each session to the CPU."""
    if options:
        import onnx.parser

        text = '<ir_version: 8, opset_import: ["" : 15]> g (float x) => (float y) { y = Neg(x) }'
        session(onnx.parser.parse_model(text).SerializeToString(), None, **options)


def _as_pairs(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> list[tuple[str, Any]]:
    if options:
        return list(zip(providers or [], options, strict=True))
    return [it if isinstance(it, tuple) else (it, {}) for it in providers or [_CPU]]


def _trying_mlx_first(initialize: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def wrapper(*positional: Any, **named: Any) -> None:
        call = signature.bind(*positional, **named)
        _prefer_mlx(call.arguments)
        initialize(*call.args, **call.kwargs)

    return wrapper


def _prefer_mlx(arguments: dict[str, Any]) -> None:
    settings, providers = arguments.get("sess_options"), arguments.get("providers")
    # ONNX Runtime cannot save a model once we have taken a node. Providers already added keep their order.
    if settings and (settings.optimized_model_filepath or (settings.has_providers() and not providers)):
        return
    theirs = _as_pairs(providers, arguments.get("provider_options"))
    options = {**(_options or {}), **dict(theirs).get(EP_NAME, {})}
    arguments["provider_options"] = None
    if runtime_version() >= _SELECTS_BY_NAME:
        arguments["providers"] = [(EP_NAME, options), *(it for it in theirs if it[0] != EP_NAME)]
    else:
        arguments["sess_options"], arguments["providers"] = settings or ort.SessionOptions(), None
        append_execution_provider_library(arguments["sess_options"], EP_NAME, get_library_path(), options)
