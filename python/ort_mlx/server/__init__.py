"""OpenAI's API for models that are already loaded. A request can name no other model, and no file."""

import hmac
import time
from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .._embedding import Embedder
from ..generation import Model
from .chat import Chat
from .embeddings import Embeddings
from .protocol import HANDLERS, Refusal, error_response
from .transcriptions import Transcriptions

_MOST_JSON_BYTES, _MOST_AUDIO_BYTES = 8 << 20, 100 << 20


def _guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    """Answers before any of the body is read."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope) if scope["type"] == "http" else None, app
        if headers is not None and key:
            given = headers.get("authorization", "").partition(" ")[2].strip()
            if not hmac.compare_digest(given.encode("latin-1"), key.encode()):
                answer = error_response(Refusal(401, 'expected the API key, as "Authorization: Bearer KEY"'))
        elif headers is not None and headers.get("origin", "").startswith(("http", "null")):
            # Any page that the user visits could otherwise post to this port.
            answer = error_response(Refusal(403, "the request comes from a web page, expected a program"))
        await answer(scope, receive, send)

    return guard


def application(
    models: Mapping[str, Model | Embedder], key: str | None, hosts: list[str] | None, max_batch: int
) -> Starlette:
    """`hosts` are the names by which it may be reached, or `None` for any."""
    generating = {name: it for name, it in models.items() if isinstance(it, Model)}
    speech = {name: it for name, it in generating.items() if it._speech}
    chat = Chat({name: it for name, it in generating.items() if name not in speech}, max_batch)
    embeddings = Embeddings({name: it for name, it in models.items() if isinstance(it, Embedder)})
    listed = {
        it: {"id": it, "object": "model", "created": int(time.time()), "owned_by": "ort-mlx"} for it in models
    }

    async def all_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(listed.values())})

    async def one_model(request: Request) -> Response:
        if (name := request.path_params["name"]) not in listed:
            raise Refusal(404, f"the model is {name!r}, expected one of: {', '.join(listed)}")
        return JSONResponse(listed[name])

    routes = [
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/v1/chat/completions", chat.answer, methods=["POST"], max_body_size=_MOST_JSON_BYTES),
        Route("/v1/embeddings", embeddings.answer, methods=["POST"], max_body_size=_MOST_JSON_BYTES),
        Route(
            "/v1/audio/transcriptions",
            Transcriptions(speech).answer,
            methods=["POST"],
            max_body_size=_MOST_AUDIO_BYTES,
        ),
    ]
    # A key keeps out a page that has pointed its own name at this machine, and a proxy may use any name.
    middleware = [Middleware(TrustedHostMiddleware, None if key else hosts), Middleware(_guarded, key)]
    return Starlette(routes=routes, middleware=middleware, exception_handlers=HANDLERS)
