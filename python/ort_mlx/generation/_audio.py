"""Reads an audio file as Whisper wants it."""

import itertools
import math
import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._imports import require
from .._native import Tensor
from .._runtime import StrPath

RATE = 16000
# FFmpeg also knows playlists, with which a file could make it read others.
_FORMATS = "aac,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"


def read_audio(path: StrPath) -> Tensor:
    if not Path(path).exists() or Path(path).is_dir():
        found = "is a folder" if Path(path).is_dir() else "does not exist"
        raise FileNotFoundError(f"{os.fspath(path)} {found}, expected an audio file")
    with open(path, "rb") as file:
        return decode_audio(file, os.fspath(path))


def decode_audio(file: BinaryIO, name: str, most_seconds: float = math.inf) -> Tensor:
    """The first audio track, as the mean of its channels."""
    av, pieces, length = require("av", "generate"), [np.zeros(0, np.float32)], 0
    try:
        with av.open(
            file, "r", container_options={"format_whitelist": _FORMATS}, metadata_errors="ignore"
        ) as opened:
            if not opened.streams.audio:
                raise ValueError(f"{name} has no audio track")
            resampler = av.AudioResampler("fltp", rate=RATE)
            for frame in itertools.chain(opened.decode(opened.streams.audio[0]), [None]):
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray().mean(axis=0))
                    length += resampled.samples
                if length > most_seconds * RATE:
                    raise ValueError(f"{name} is too long, expected at most {most_seconds:,.0f} seconds")
    except av.FFmpegError as error:
        raise ValueError(
            f"{name} is not audio that can be read, such as WAV, MP3 or M4A: {error.strerror}"
        ) from None
    return np.concatenate(pieces)
