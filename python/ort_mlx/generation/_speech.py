"""Whisper's conventions: its spectrogram, how a transcript begins, and what it must not say."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from .._native import Handle, Tensor, hold
from ._folder import Folder
from ._text import transformers

# In timestamps, which is one second.
_LATEST_START = 50


def checked_audio(audio: object, ranks: Collection[int] = (1,)) -> Tensor:
    if not (isinstance(audio, np.ndarray) and audio.dtype.kind == "f" and audio.ndim in ranks):
        found = (
            f"{audio.dtype} {list(audio.shape)}" if isinstance(audio, np.ndarray) else type(audio).__name__
        )
        raise ValueError(f"the prompt is {found}, expected a vector of mono samples from -1 to 1")
    if not np.isfinite(audio).all():
        raise ValueError("the audio has NaN or infinity, expected samples from -1 to 1")
    return audio


class Speech:
    def __init__(self, folder: Folder, bands: int | None) -> None:
        self._bands = bands
        self._folder, self.start = folder, int(folder.setting("decoder_start_token_id"))
        self._languages: dict[str, int] = folder.settings.get("lang_to_id") or {}
        self.is_multilingual = bool(folder.settings.get("is_multilingual") and self._languages)
        # The tokens after the end token are the special ones and the timestamps.
        spoken = set(range(min(folder.end_tokens) + 1)) - set(folder.settings.get("suppress_tokens") or ())
        first = spoken - set(folder.settings.get("begin_suppress_tokens") or ())
        self.biases = self._allowing(first), self._allowing(spoken)
        self.only_languages = self._allowing(self._languages.values())
        self.no_timestamps = int(folder.setting("no_timestamps_token_id"))
        self.timestamps = range(self.no_timestamps + 1, folder.setting("vocab_size"))
        self.with_timestamps = self._allowing([*spoken, *self.timestamps])

    def _allowing(self, tokens: Collection[int]) -> Handle:
        bias = np.full(self._folder.setting("vocab_size"), -np.inf, np.float32)
        bias[list(tokens)] = 0
        return hold(bias)

    @functools.cached_property
    def _extractor(self) -> Any:
        return transformers().WhisperFeatureExtractor(self._bands or self._folder.setting("num_mel_bins"))

    def features(self, audio: object) -> Tensor:
        """From mono samples, or from a spectrogram `[1, bands, frames]` as it is."""
        audio = checked_audio(audio, (1, 3))
        if audio.ndim == 3:
            return audio
        most, rate = self._extractor.n_samples, self._extractor.sampling_rate
        if len(audio) > most:
            raise ValueError(
                f"the audio has {len(audio)} samples, expected at most {most}, at {rate} a second"
            )
        features: Tensor = self._extractor(audio, sampling_rate=rate, return_tensors="np")["input_features"]
        return features

    def language_token(self, language: str) -> int | None:
        """`None` for a model that knows English alone."""
        known = [it.strip("<|>") for it in self._languages] if self.is_multilingual else ["en"]
        if language not in known:
            raise ValueError(f"language is {language!r}, expected one of: {', '.join(sorted(known))}")
        return self._languages[f"<|{language}|>"] if self.is_multilingual else None

    def language_name(self, token: int | None) -> str:
        return next((name.strip("<|>") for name, it in self._languages.items() if it == token), "en")

    def prompt(self, language_token: int | None) -> list[int]:
        if language_token is None:
            return [self.start]
        return [self.start, language_token, self._folder.setting("task_to_id")["transcribe"]]

    def timing(self, said: list[int]) -> dict[str, list[int]]:
        """A segment is its start, its words and its end. Time never runs backward, and begins early."""
        first, stop, end = self.timestamps.start, self.timestamps.stop, min(self._folder.end_tokens)
        if not said:
            return {"words": [0, 0], "times": [first, first + _LATEST_START + 1]}
        latest = max(said)
        if said[-1] < first:
            return {"words": [0, first], "times": [latest + 1, stop]}
        if len(said) == 1 or said[-2] >= first:
            return {"words": [0, first], "times": [0, 0]}
        return {"words": [end, first], "times": [latest, stop]}
