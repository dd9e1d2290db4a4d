"""Write down the speech in an audio or video file, with Whisper."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..generation import Segment, transcribe
from ..generation._audio import RATE, read_audio
from ..generation._subtitles import FORMATS
from . import sources
from .result import for_terminal, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser)
    parser.add_argument("audio", type=Path, help="WAV, MP3, M4A, FLAC, Ogg and the like")
    parser.add_argument("--language", metavar="CODE", help="such as en; by default it is detected")
    parser.add_argument("-f", "--format", choices=FORMATS, help="by default the output's ending, or text")
    parser.add_argument("--output", type=Path, metavar="FILE", help="in place of standard output")


def _with_progress(segments: Iterable[Segment], seconds: int) -> Iterator[Segment]:
    with progress("seconds", seconds) as bar:
        for segment in segments:
            bar.update(int(segment.end) - bar.n)
            bar.clear()
            yield segment


def run(args: argparse.Namespace) -> None:
    samples, output = read_audio(args.audio), args.output
    if output and (
        output.is_dir() or not output.parent.is_dir() or (output.exists() and output.samefile(args.audio))
    ):
        raise ValueError(f"--output is {output}, expected a file besides the audio, in a folder that exists")
    model = sources.locate(args.model, "speech").for_generating(args)
    segments = _with_progress(transcribe(model, samples, language=args.language), len(samples) // RATE + 1)
    pieces = FORMATS.get(args.format or (output and output.suffix[1:].lower()), FORMATS["text"])(segments)
    if output:
        output.write_text("".join(pieces), encoding="utf-8")
    else:
        for piece in pieces:
            print(for_terminal(piece), end="", flush=True)
