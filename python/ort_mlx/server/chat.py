"""POST /v1/chat/completions"""

import contextlib
import functools
import json
import time
import uuid
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from ..generation import Model, generate
from .chat_request import ChatRequest
from .marks import Until
from .protocol import choose, status_and_body
from .work import Workers


class _Ending(NamedTuple):
    tool_calls: list[dict[str, Any]]
    reason: str
    usage: dict[str, Any]


def _write(model: Model, body: ChatRequest) -> Generator[str | _Ending | None, None, None]:
    """First "", once the request is known to be good. Then the text in pieces, and how it ended."""
    dialect = body.dialect(model)
    stop, before_calls, count = Until(body.stops), Until([dialect.mark] if dialect else []), 0
    before_calls.add(start := body.start(dialect))
    with generate(model, body.prompt(model, start), **body.settings()) as reply:
        yield ""
        while not stop.is_reached:
            if not reply.work_a_step():
                yield None
            elif token := next(reply, None):
                count += 1
                yield before_calls.add(stop.add(token.text)) or None
            else:
                yield before_calls.add(stop.held) or None
                break
        is_cut_off = reply.finish_reason == "length" and not stop.is_reached
    schemas = {
        it["name"]: it.get("parameters", {}).get("properties", {})
        for it in (it["function"] for it in body.offered)
    }
    calls, rest = dialect.read(before_calls.held, schemas) if dialect else ([], "")
    yield rest or None
    tool_calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(given)},
        }
        for name, given in calls[: 1 if body.parallel_tool_calls is False else None]
    ]
    usage = {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": count,
        "total_tokens": reply.prompt_tokens + count,
        "prompt_tokens_details": {"cached_tokens": reply.reused_tokens},
    }
    yield _Ending(tool_calls, "length" if is_cut_off else "tool_calls" if calls else "stop", usage)


async def _events(
    parts: AsyncGenerator[Any, None], heading: dict[str, Any], with_usage: bool
) -> AsyncGenerator[str, None]:
    def event(**fields: Any) -> str:
        return f"data: {json.dumps(heading | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    def change(reason: str | None = None, **delta: Any) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    async with contextlib.aclosing(parts):
        yield change(role="assistant", content="")
        try:
            async for part in parts:
                if isinstance(part, str):
                    yield change(content=part)
                    continue
                for index, call in enumerate(part.tool_calls):
                    yield change(tool_calls=[{"index": index, **call}])
                yield change(part.reason) + event(choices=[], usage=part.usage) * with_usage
        except Exception as error:  # noqa: BLE001
            # The status is sent already.
            yield f"data: {json.dumps(status_and_body(error)[1])}\n\n"
        yield "data: [DONE]\n\n"


class Chat:
    def __init__(self, models: Mapping[str, Model], max_batch: int) -> None:
        for name, model in models.items():
            if not model.tokenizer.chat_template:
                raise ValueError(f"{name} has no chat template, expected a model that was tuned to chat")
        self._models = {name: (it, Workers(max_batch)) for name, it in models.items()}

    async def answer(self, request: Request) -> Response:
        body = ChatRequest.model_validate_json(await request.body())
        name, (model, workers) = choose(self._models, body.model, "a language model")
        heading = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        parts: AsyncGenerator[Any, None] = workers.stream(request, functools.partial(_write, model, body))
        await anext(parts)
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return StreamingResponse(_events(parts, heading, with_usage), media_type="text/event-stream")
        *pieces, (calls, reason, usage) = [it async for it in parts]
        message: dict[str, Any] = {"role": "assistant", "content": "".join(pieces)}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        return JSONResponse(heading | {"object": "chat.completion", "choices": [choice], "usage": usage})
