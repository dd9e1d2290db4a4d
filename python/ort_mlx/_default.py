"""Makes sessions that other libraries create try MLX first."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime as ort

from ._library import EP_NAME, get_library_path
from ._options import OptionValue, are_being_passed, as_texts, passing
from ._runtime import append_execution_provider_library, register, runtime_version
from ._session import session

_CPU = "CPUExecutionProvider"
_SELECTS_BY_NAME = (1, 25)
_options: dict[str, str] | None = None


def make_default(**options: OptionValue) -> None:
    """Every later `InferenceSession` in the process tries MLX first. The keywords are provider options."""
    global _options
    texts = as_texts(options)
    _require_valid(texts)
    register()
    if _options is None:
        ort.InferenceSession.__init__ = _trying_mlx_first(ort.InferenceSession.__init__)
    _options = texts


def _require_valid(options: dict[str, str]) -> None:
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
        if are_being_passed() or _is_left_alone(call.arguments):
            return initialize(*positional, **named)
        with passing({**(_options or {}), **_put_mlx_first(call.arguments)}):
            initialize(*call.args, **call.kwargs)

    return wrapper


def _is_left_alone(arguments: dict[str, Any]) -> bool:
    """ONNX Runtime cannot save a model once we have taken a node, and added providers keep their order."""
    settings = arguments.get("sess_options")
    return bool(
        settings
        and (
            settings.optimized_model_filepath or (settings.has_providers() and not arguments.get("providers"))
        )
    )


def _put_mlx_first(arguments: dict[str, Any]) -> dict[str, str]:
    """Returns the options that the caller gave to MLX."""
    theirs = dict(_as_pairs(arguments.get("providers"), arguments.get("provider_options")))
    options: dict[str, str] = theirs.pop(EP_NAME, {})
    arguments["provider_options"] = None
    if runtime_version() >= _SELECTS_BY_NAME:
        arguments["providers"] = [EP_NAME, *theirs.items()]
    else:
        arguments["sess_options"] = arguments.get("sess_options") or ort.SessionOptions()
        arguments["providers"] = None
        append_execution_provider_library(arguments["sess_options"], EP_NAME, get_library_path())
    return options
