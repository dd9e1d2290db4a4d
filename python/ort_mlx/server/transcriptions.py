"""POST /v1/audio/transcriptions"""

from collections.abc import Generator, Mapping
from typing import Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..generation import Model, Segment, transcribe
from ..generation._audio import RATE, decode_audio
from ..generation._subtitles import FORMATS, summary
from .protocol import Body, choose
from .work import Workers

# A small file can hold days of silence.
_MOST_SECONDS = 4 * 3600


class _Body(Body):
    language: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    granularity: Literal["segment"] = Field("segment", alias="timestamp_granularities[]")
    stream: Literal["false"] = "false"


class Transcriptions:
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models, self._workers = models, Workers(2)

    async def answer(self, request: Request) -> Response:
        async with request.form(max_files=1, max_fields=32) as form:
            body, upload = _Body.model_validate(dict(form)), form.get("file")
            if not isinstance(upload, UploadFile):
                raise ValueError(
                    f"file is {'text' if upload else 'missing'}, expected an uploaded audio file"
                )
            (_, model), file, seconds = choose(self._models, body.model, "Whisper"), upload.file, 0.0

            def work() -> Generator[Segment, None, None]:
                nonlocal seconds
                seconds = len(samples := decode_audio(file, "the file", _MOST_SECONDS)) / RATE
                yield from transcribe(model, samples, language=body.language or None)

            segments = await self._workers.gather(request, work)
        if body.response_format == "json":
            return JSONResponse({"text": summary(segments)["text"]})
        if body.response_format == "verbose_json":
            return JSONResponse({"task": "transcribe", "duration": seconds, **summary(segments)})
        return Response("".join(FORMATS[body.response_format](segments)), media_type="text/plain")
