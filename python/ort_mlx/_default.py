"""Makes sessions that other libraries create try MLX first."""

import contextlib
import functools
import inspect
import multiprocessing.spawn
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnxruntime as ort

from ._genai import selecting_mlx
from ._imports import when_imported
from ._library import EP_NAME, get_library_path
from ._options import OptionValue, are_being_passed, as_texts, passing
from ._runtime import append_execution_provider_library, register, runtime_version
from ._session import session

_CPU = "CPUExecutionProvider"
_SELECTS_BY_NAME = (1, 25)
_options: dict[str, str] | None = None
# Those that we gave MLX, with their session options.
_sessions = weakref.WeakKeyDictionary[Any, Any]()


def make_default(**options: OptionValue) -> None:
    """Every later `InferenceSession` and onnxruntime-genai `Model` tries MLX first, in worker processes too.

    The keywords are provider options.
    """
    _require_valid(texts := as_texts(options))
    _install(texts)


def _install(options: dict[str, str]) -> None:
    global _options
    register()
    if _options is None:
        ort.InferenceSession.__init__ = _trying_mlx_first(ort.InferenceSession.__init__)
        ort.InferenceSession.set_providers = _keeping_mlx_first(ort.InferenceSession.set_providers)
        prepare = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), "ort_mlx": _Inherited()}
        when_imported("onnxruntime_genai", _put_models_on_mlx)
    _options = options


class _Inherited:
    """A worker process unpickles this before it imports the program."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (_options,)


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
        if (settings := call.arguments.get("sess_options")) and settings.optimized_model_filepath:
            # ONNX Runtime cannot save a model once we have taken a node, so a session without us does.
            initialize(*positional, **named)
        with _not_saving(settings), passing({**(_options or {}), **_put_mlx_first(call.arguments)}):
            initialize(*call.args, **call.kwargs)
        _sessions[call.args[0]] = settings

    return wrapper


def _keeping_mlx_first(set_providers: Callable[..., None]) -> Callable[..., None]:
    """optimum answers a move to PyTorch's `mps` device by asking for the CPU provider."""

    @functools.wraps(set_providers)
    def wrapper(self: Any, providers: Any = None, provider_options: Any = None) -> None:
        # After a failed run, ONNX Runtime calls this itself to get away from us.
        if self not in _sessions or providers is self._fallback_providers:
            return set_providers(self, providers, provider_options)
        arguments = {"providers": providers, "provider_options": provider_options}
        with _not_saving(_sessions[self]), passing({**(_options or {}), **_put_mlx_first(arguments)}):
            set_providers(self, arguments["providers"])

    return wrapper


def _put_models_on_mlx(genai: Any) -> None:
    initialize = genai.Model.__init__

    def wrapper(self: Any, model: Any) -> None:
        if are_being_passed():
            initialize(self, model)
            return
        with selecting_mlx(model, _options or {}) as (config, keep_for):
            initialize(self, config)
        keep_for(self)

    genai.Model.__init__ = wrapper


@contextlib.contextmanager
def _not_saving(settings: ort.SessionOptions | None) -> Iterator[None]:
    settings = settings or ort.SessionOptions()
    path, settings.optimized_model_filepath = settings.optimized_model_filepath, ""
    try:
        yield
    finally:
        settings.optimized_model_filepath = path


def _is_left_alone(arguments: dict[str, Any]) -> bool:
    """Providers that were added to the session options keep their order."""
    settings = arguments.get("sess_options")
    return bool(settings and settings.has_providers() and not arguments.get("providers"))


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
