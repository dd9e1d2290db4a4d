"""Transcribe an audio file (WAV, FLAC, Ogg or MP3) with Whisper on MLX, in pieces of 30 seconds."""

import argparse
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import ort_mlx
import soundfile
import soxr
from huggingface_hub import snapshot_download

DEFAULT_MODEL = "Xenova/whisper-tiny"
FILES = ["*.json", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"]
RATE, PIECE_SECONDS = 16000, 30


def transcribe(model: ort_mlx.generation.Model, path: str) -> str:
    audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
    audio, length = soxr.resample(audio.mean(axis=1), rate, RATE), RATE * PIECE_SECONDS
    pieces = (audio[start : start + length] for start in range(0, len(audio), length))
    return " ".join(ort_mlx.generate(model, piece, max_tokens=224).text().strip() for piece in pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face model or a folder, laid out as the default"
    )
    parser.add_argument("--precision", default="model", choices=["model", "fp16", "bf16"])
    args = parser.parse_args()
    try:
        soundfile.info(args.audio)
    except soundfile.SoundFileError as error:
        sys.exit(str(error))
    folder = args.model if os.path.isdir(args.model) else snapshot_download(args.model, allow_patterns=FILES)
    print(transcribe(ort_mlx.load_model(folder, precision=args.precision), args.audio))


if __name__ == "__main__":
    main()
