"""Reads a model's folder, as onnxruntime-genai's builder or optimum wrote it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MERGED = "decoder_model_merged"
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Names:
    """Of the decoder's inputs and outputs. The defaults are optimum's."""

    tokens: str = "input_ids"
    mask: str = "attention_mask"
    positions: str = "position_ids"
    logits: str = "logits"
    # How the name of a past begins, and how that of its present does.
    caches: dict[str, str] = field(default_factory=lambda: {"past_key_values": "present"})

    def present_of(self, name: str) -> str | None:
        found = (now + name.removeprefix(past) for past, now in self.caches.items() if name.startswith(past))
        return next(found, None)


@dataclass(frozen=True)
class Folder:
    path: Path
    decoder: Path
    encoder: Path | None
    names: Names
    # The model's configuration, with its settings for generating on top.
    settings: dict[str, Any]
    # How many tokens the model can hold, if it says.
    context: int | None
    # For a cache whose width the model leaves open.
    head_size: int | None
    # The causal mask that onnxruntime-genai's builder spells out fits only a whole text or one token.
    has_square_mask: bool = False

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.settings.get("eos_token_id")
        return [] if tokens is None else tokens if isinstance(tokens, list) else [tokens]

    def setting(self, key: str) -> Any:
        if self.settings.get(key) is None:
            raise ValueError(f'the configuration in {self.path} has no "{key}"')
        return self.settings[key]


def read_folder(path: Path, file: str | None) -> Folder:
    if (path / "genai_config.json").is_file():
        return _from_genai(path, file)
    if (path / "config.json").is_file():
        return _from_optimum(path, file)
    found = "has neither" if path.is_dir() else "is no folder"
    raise FileNotFoundError(f"expected a folder with genai_config.json or config.json, and {path} {found}")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def _first_file(folder: Path, names: list[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder} has no {' or '.join(names)}")


def _from_genai(path: Path, file: str | None) -> Folder:
    model = _read(path / "genai_config.json").get("model", {})
    if parts := [it for it in ("encoder", "embedding", "vision", "speech") if it in model]:
        raise ValueError(f'the model in {path} has the part "{parts[0]}", expected a decoder alone')
    decoder, usual = model.get("decoder", {}), Names()
    inputs, outputs = decoder.get("inputs", {}), decoder.get("outputs", {})
    patterns = (
        (
            inputs.get(f"past_{side}_names", "past_key_values.%d"),
            outputs.get(f"present_{side}_names", "present.%d"),
        )
        for side in ("key", "value")
    )
    names = Names(
        inputs.get(usual.tokens, usual.tokens),
        inputs.get(usual.mask, usual.mask),
        inputs.get(usual.positions, usual.positions),
        outputs.get(usual.logits, usual.logits),
        {past.partition("%d")[0]: present.partition("%d")[0] for past, present in patterns},
    )
    graph = _first_file(path, [file or decoder.get("filename", "model.onnx")])
    sizes = model.get("context_length"), decoder.get("head_size")
    return Folder(path, graph, None, names, model, *sizes, has_square_mask=True)


def _from_optimum(path: Path, file: str | None) -> Folder:
    settings = _read(path / "config.json")
    if (extra := path / "generation_config.json").is_file():
        settings |= {key: value for key, value in _read(extra).items() if value is not None}
    usual = [f"{place}{name}.onnx" for place in ("", "onnx/") for name in (_MERGED, "model")]
    decoder, encoder = _first_file(path, [file] if file else usual), None
    if settings.get("is_encoder_decoder"):
        if _MERGED not in decoder.name:
            raise ValueError(
                f"the decoder is {decoder}, expected a file named {_MERGED}, as optimum writes it"
            )
        encoder = _first_file(decoder.parent, [decoder.name.replace(_MERGED, "encoder_model")])
    context = next((settings[key] for key in _CONTEXT_KEYS if settings.get(key)), None)
    return Folder(path, decoder, encoder, Names(), settings, context, settings.get("head_dim"))
