"""What all endpoints share: reading a request, choosing its model, and errors in OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

T = TypeVar("T")
Refusal = HTTPException

_LONGEST_QUOTE = 60


class Body(BaseModel):
    """Fields that are not declared, such as `user`, have no bearing on the answer."""

    model_config = ConfigDict(allow_inf_nan=False)
    model: str = ""


def choose(models: Mapping[str, T], name: str, kind: str) -> tuple[str, T]:
    """Many clients have a model's name built in, so the only one of its kind answers to any."""
    if len(models) == 1:
        return next(iter(models.items()))
    if name not in models:
        wanted = f"one of: {', '.join(models)}" if models else f"{kind} among those given to `ort-mlx serve`"
        raise Refusal(404, f"the model is {name[:_LONGEST_QUOTE]!r}, expected {wanted}")
    return name, models[name]


def _described(error: ValidationError) -> str:
    # Of the forms that a field may take, the one that came furthest is the one that was meant.
    worst = max(error.errors(), key=lambda it: len(it["loc"]))
    place = ".".join(str(it) for it in worst["loc"] if "[" not in str(it)) or "the body"
    found = (
        "" if worst["type"] in ("missing", "json_invalid") else f" is {worst['input']!r:.{_LONGEST_QUOTE}}"
    )
    return f"{place}{found}: {worst['msg'].removeprefix('Value error, ')}"


def status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, Refusal):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValidationError):
        status, message = 400, _described(error)
    else:
        status, message = 400 if isinstance(error, ValueError | ClientDisconnect) else 500, str(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> Response:
    status, body = status_and_body(error)
    return Response(json.dumps(body), status, media_type="application/json")


async def _handle(_: Request, error: Exception) -> Response:
    return error_response(error)


# Only the last is logged, as a fault of ours.
HANDLERS: Mapping[Any, Any] = dict.fromkeys([Refusal, ValueError, ClientDisconnect, Exception], _handle)
