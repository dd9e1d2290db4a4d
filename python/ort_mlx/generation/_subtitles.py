"""Writes a transcript in the usual formats, piece by piece as its segments come."""

import html
import json
from collections.abc import Callable, Iterable, Iterator

from ._transcript import Segment


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


def _span(segment: Segment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _line(segment: Segment) -> str:
    """An empty line would end a cue."""
    return " ".join(segment.text.split())


def _text(segments: Iterable[Segment]) -> Iterator[str]:
    return (f"{_line(it)}\n" for it in segments)


def _srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, it in enumerate(segments, 1):
        yield f"{number}\n{_span(it, ',')}\n{_line(it).replace('-->', '->')}\n\n"


def _vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for it in segments:
        yield f"{_span(it, '.')}\n{html.escape(_line(it), quote=False)}\n\n"


def summary(segments: Iterable[Segment]) -> dict[str, object]:
    whole = list(segments)
    return {
        "text": "".join(it.text for it in whole).strip(),
        "language": whole[0].language if whole else None,
        "segments": [
            {"id": n, "start": it.start, "end": it.end, "text": it.text} for n, it in enumerate(whole)
        ],
    }


def _json(segments: Iterable[Segment]) -> Iterator[str]:
    yield json.dumps(summary(segments), ensure_ascii=False, indent=1) + "\n"


FORMATS: dict[str, Callable[[Iterable[Segment]], Iterator[str]]] = {
    "text": _text,
    "srt": _srt,
    "vtt": _vtt,
    "json": _json,
}
