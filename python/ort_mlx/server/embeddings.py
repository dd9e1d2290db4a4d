"""POST /v1/embeddings"""

import base64
from collections.abc import Generator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._embedding import Embedder
from .protocol import Body, choose
from .work import Workers

_MOST_TEXTS, _TEXTS_AT_ONCE = 2048, 64
_Tokens = Annotated[list[StrictInt], Field(min_length=1)]


class _Body(Body):
    input: str | _Tokens | Annotated[list[str] | list[_Tokens], Field(min_length=1, max_length=_MOST_TEXTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class Embeddings:
    def __init__(self, models: Mapping[str, Embedder]) -> None:
        # With two, a short request need not wait for the end of a long one.
        self._models, self._workers = models, Workers(2)

    async def answer(self, request: Request) -> Response:
        body = _Body.model_validate_json(await request.body())
        name, embedder = choose(self._models, body.model, "a text encoder")
        texts: Any = (
            [body.input] if isinstance(body.input, str) or isinstance(body.input[0], int) else body.input
        )

        def work() -> Generator[Response | None, None, None]:
            tokens, vectors = [embedder.tokens(it, f"input {n}") for n, it in enumerate(texts)], list[Any]()
            while len(vectors) < len(tokens):
                vectors += embedder.embed(tokens[len(vectors) :][:_TEXTS_AT_ONCE])
                if body.dimensions not in (None, len(vectors[0])):
                    raise ValueError(
                        f"dimensions is {body.dimensions}, expected the model's {len(vectors[0])}"
                    )
                yield None
            is_packed, count = body.encoding_format == "base64", sum(map(len, tokens))
            shown = (base64.b64encode(it.tobytes()).decode() if is_packed else it.tolist() for it in vectors)
            data = [{"object": "embedding", "index": n, "embedding": it} for n, it in enumerate(shown)]
            usage = {"prompt_tokens": count, "total_tokens": count}
            yield JSONResponse({"object": "list", "data": data, "model": name, "usage": usage})

        return (await self._workers.gather(request, work))[0]
