"""Finds the folder of a model that is named by a path, a Hub name or a Hub URL, and fetches what it lacks."""

import argparse
import glob
from pathlib import Path
from typing import NamedTuple

from .._embedding import Embedder
from ..generation import Model, load_model
from ..generation._folder import MERGED, USUAL_FILES, Kind, kind_of
from . import model
from .conversion import converted
from .hub import Snapshot, on_hub

_SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model"]
_GENAI = "genai_config.json"
_DESCRIBED = {"text": "a language model", "speech": "Whisper", "embedding": "a text encoder"}


class Source(NamedTuple):
    folder: Path
    # An ONNX file within it, if one was named.
    file: str | None
    kind: Kind

    def for_generating(self, args: argparse.Namespace, max_batch: int = 1, split: str | None = None) -> Model:
        options = dict(args.option)
        return load_model(
            self.folder, model.settings(), file=self.file, max_batch=max_batch, split=split, **options
        )

    def for_embedding(self, args: argparse.Namespace) -> Embedder:
        return Embedder(self.folder, self.file, model.settings(), **dict(args.option))


def language_model(name: str, source: Source, args: argparse.Namespace, max_batch: int = 1) -> Model:
    """Among the ranks, if there are any."""
    loaded: Model = (
        args.load_split(name, source, args, max_batch)
        if args.load_split
        else source.for_generating(args, max_batch)
    )
    return loaded


def add_arguments(parser: argparse.ArgumentParser, count: str | None = None) -> None:
    parser.add_argument("model", nargs=count, help="a folder, or a name or URL on the Hugging Face Hub")
    model.add_provider_options(parser)


def _configured(path: Path, name: str) -> tuple[Path, str | None]:
    """An ONNX file's configuration lies beside it, or one folder up."""
    is_file = path.suffix == ".onnx"
    for folder in list(path.parents)[:2] if is_file else [path, *[path.parent] * (path.name == "onnx")]:
        if (folder / _GENAI).is_file() or (folder / "config.json").is_file():
            return folder, path.relative_to(folder).as_posix() if is_file else None
    if inner := sorted(it.parent.relative_to(path).as_posix() for it in path.glob(f"**/{_GENAI}")):
        raise FileNotFoundError(
            f"{name} holds several models, expected one of its folders: {', '.join(inner)}"
        )
    raise FileNotFoundError(f"{name} has no {_GENAI} or config.json, expected a model's folder")


def _usual_files(folder: Path, file: str | None) -> list[str]:
    """In order of preference."""
    if file or (folder / _GENAI).is_file():
        return [glob.escape(file) if file else "*.onnx"]
    return USUAL_FILES


def locate(name: str, wanted: Kind | None = None) -> Source:
    path, snapshot = Path(name).expanduser().absolute(), None
    if not path.exists():
        if not (hub := on_hub(name)):
            raise FileNotFoundError(f"{name} does not exist; expected a folder, or a name or URL on the Hub")
        (snapshot := Snapshot(hub)).fetch(snapshot.top, _SETTINGS)
        path = snapshot.top / hub.path
    folder, file = _configured(path, name)
    model.require_fetched(folder / (_GENAI if (folder / _GENAI).is_file() else "config.json"))
    kind = kind_of(folder)
    # A bare encoder's configuration and a decoder's that names no architecture look alike.
    if wanted and kind != wanted and "speech" in (kind, wanted):
        raise ValueError(f"{name} is {_DESCRIBED[kind]}, expected {_DESCRIBED[wanted]}")

    def has(pattern: str) -> bool:
        if snapshot:
            snapshot.fetch(folder, [f"{it}*" for it in (pattern, pattern.replace(MERGED, "encoder_model"))])
        return any(folder.glob(pattern))

    if found := next(filter(has, _usual_files(folder, file)), None):
        for path in folder.glob(found):
            model.require_fetched(path)
        return Source(folder, file, wanted or kind)
    if not file and "embedding" not in (kind, wanted) and has("model*.safetensors"):
        return Source(converted(folder, name, is_whisper=kind == "speech"), None, kind)
    raise FileNotFoundError(
        f"{name} has no {file or 'ONNX file'}; only language models and Whisper are converted"
    )
