"""Transcribes audio of any length, by moving Whisper's window on to where its last whole segment ended."""

import itertools
import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._native import Tensor
from .._runtime import StrPath
from ._audio import RATE, read_audio
from ._graph import Feed
from ._model import Model, load_model
from ._reply import Reply
from ._sampling import Sampling
from ._sequence import Sequence
from ._speech import Speech, checked_audio

# Lengths are in ticks, which are the steps of Whisper's timestamps.
_TICKS_A_SECOND = 50
_TICK = RATE // _TICKS_A_SECOND
_WINDOW = 30 * _TICKS_A_SECOND
# Silence is 70 dB below a full signal, 50 dB below the loudest moment, or within 3.5 dB of the noise. That is
# the quietest fifth of a second in the two seconds on either side.
_QUIET, _QUIET_SHARE, _ABOVE_NOISE, _PAUSE, _NEARBY = 3e-4, 3e-3, 1.5, 10, 100
# Where Whisper thinks it this likely that nobody speaks, so few tokens are a phrase that it made up.
_NO_SPEECH, _MADE_UP_TOKENS = 0.6, 12
# Text that compresses better has fallen into a loop, from which a little chance frees it.
_MOST_COMPRESSION, _TEMPERATURES = 2.4, (0.2, 0.4, 0.6)


class Segment(NamedTuple):
    # In seconds.
    start: float
    end: float
    text: str
    language: str


class _Said(NamedTuple):
    # In ticks from the window's start.
    start: int
    end: int
    words: list[int]


def transcribe(
    model: Model | StrPath, audio: StrPath | Tensor, *, language: str | None = None
) -> Iterator[Segment]:
    """`audio` is a file, or mono samples at 16 kHz. The work is done as the segments are taken."""
    samples = read_audio(audio) if isinstance(audio, str | os.PathLike) else checked_audio(audio)
    return _Transcriber(model if isinstance(model, Model) else load_model(model), language).segments(samples)


def _sounding(samples: Tensor) -> Tensor:
    """Whether each tick is louder than silence."""
    loudness = np.pad(samples, (0, -len(samples) % _TICK), "edge").reshape(-1, _TICK).std(axis=1)
    pauses = sliding_window_view(np.pad(loudness, (0, _PAUSE - 1), "edge"), _PAUSE).mean(axis=1)
    noise = sliding_window_view(np.pad(pauses, _NEARBY, "edge"), 2 * _NEARBY + 1).min(axis=1)
    return np.asarray(
        (loudness > max(_QUIET, _QUIET_SHARE * loudness.max())) & (loudness > _ABOVE_NOISE * noise)
    )


def _split(tokens: list[int], timestamps: range, length: int) -> tuple[list[_Said], int]:
    """The whole segments, and where the next window begins. One that was cut off is heard again."""
    said, start, words = list[_Said](), 0, list[int]()
    for token in tokens:
        if token not in timestamps:
            words.append(token)
            continue
        time = min(token - timestamps.start, length)
        said += [_Said(start, time, words)] * bool(words)
        start, words = time, []
    is_cut_off = bool(words) or sum(it in timestamps for it in tokens[-2:]) == 2
    if is_cut_off and said and said[-1].end:
        return said, said[-1].end
    return said + [_Said(start, length, words)] * bool(words), length


def _loops(text: str) -> bool:
    return len(encoded := text.encode()) > _MOST_COMPRESSION * len(zlib.compress(encoded))


class _Transcriber:
    def __init__(self, model: Model, language: str | None) -> None:
        if not (model._speech and model._encoder):
            raise ValueError(f"the model in {model._folder.path} takes no audio, expected Whisper")
        self._model, self._encoder = model, model._encoder
        self._speech: Speech = model._speech
        self._language = self._speech.language_token(language) if language else None

    def segments(self, samples: Tensor) -> Iterator[Segment]:
        sounding, at = _sounding(samples) if len(samples) else samples, 0
        while (ahead := sounding[at:]).any():
            # Whisper starts its first segment within a second, whether or not anyone speaks yet.
            at += max(0, int(ahead.argmax()) - _TICKS_A_SECOND)
            length = min(_WINDOW, len(sounding) - at)
            tokens = self._hear(samples[at * _TICK :][: _WINDOW * _TICK])
            said, heard = _split(tokens, self._speech.timestamps, length)
            for start, end, words in said:
                if sounding[at + start : at + end].any() and (text := self._text(words)).strip():
                    times = ((at + it) / _TICKS_A_SECOND for it in (start, end))
                    yield Segment(next(times), next(times), text, self._speech.language_name(self._language))
            at += heard

    def _text(self, tokens: list[int]) -> str:
        words = [it for it in tokens if it not in self._speech.timestamps]
        return str(self._model.tokenizer.backend_tokenizer.decode(words))

    def _hear(self, window: Tensor) -> list[int]:
        speech, fixed = self._speech, self._encoder.hear(self._speech.features(window))
        first = self._model._first_heard(speech, fixed, shows_logits=True)
        odds = np.exp(np.asarray(first.logits) - np.max(np.asarray(first.logits)))
        is_doubtful = odds[speech.no_timestamps - 1] > _NO_SPEECH * odds.sum()
        language = self._language or (first.id if speech.is_multilingual else None)
        best = self._decode(fixed, language, 0)
        if is_doubtful and (len(best) <= _MADE_UP_TOKENS or _loops(self._text(best))):
            return []
        self._language = language
        tries = itertools.chain([best], (self._decode(fixed, language, it) for it in _TEMPERATURES))
        return next((it for it in tries if not _loops(self._text(it))), best)

    def _decode(self, fixed: Feed, language: int | None, temperature: float) -> list[int]:
        speech, folder = self._speech, self._model._folder
        sampling = Sampling(temperature, seed=0, biases=(speech.with_timestamps,) * 2, timing=speech.timing)
        sequence = Sequence(
            speech.prompt(language), folder.context or 448, sampling, folder.end_tokens, fixed
        )
        with Reply(self._model._scheduler, sequence, lambda _: "") as reply:
            return reply.tokens()
