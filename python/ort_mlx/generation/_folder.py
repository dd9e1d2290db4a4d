"""Reads a model's folder, as onnxruntime-genai's builder or optimum wrote it."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["text", "speech", "embedding"]

MERGED, _STATES = "decoder_model_merged", "encoder_hidden_states"
# Where optimum puts a decoder, in order of preference.
USUAL_FILES = [f"{place}{name}.onnx" for place in ("", "onnx/") for name in (MERGED, "model")]
_STATE_KINDS = ("conv", "recurrent")
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Names:
    """Of the inputs and outputs. The defaults are optimum's."""

    tokens: str = "input_ids"
    mask: str = "attention_mask"
    positions: str = "position_ids"
    logits: str = "logits"
    # How the name of a past begins, and how that of its present does.
    caches: dict[str, str] = field(default_factory=lambda: {"past_key_values": "present"})
    # For a recurrent state, the whole names, with %d for the layer.
    states: dict[str, str] = field(default_factory=dict)
    features: str = "input_features"
    # The same for the encoder's outputs, its main one first, and the decoder's inputs that they become.
    encoded: dict[str, str] = field(default_factory=lambda: {"last_hidden_state": _STATES})

    def next_state(self, name: str) -> str:
        """The output in which that input goes on. Empty if it is no recurrent state."""
        for past, present in self.states.items():
            if layer := re.fullmatch(re.escape(past).replace("%d", r"(\d+)"), name):
                return present.replace("%d", "".join(layer.groups()[:1]))
        return ""

    @property
    def presents(self) -> list[str]:
        """How the names of the outputs that are fed back begin."""
        return [*self.caches.values(), *(it.partition("%d")[0] for it in self.states.values())]


def renamed(name: str, beginnings: dict[str, str]) -> str:
    """Empty if it has none of those."""
    return next((new + name.removeprefix(old) for old, new in beginnings.items() if name.startswith(old)), "")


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


def kind_of(folder: Path) -> Kind:
    path = first_file(folder, ["genai_config.json", "config.json"])
    settings, is_genai = read_settings(path), path.name != "config.json"
    if (settings.get("model", {}).get("type") if is_genai else settings.get("model_type")) == "whisper":
        return "speech"
    if (folder / "modules.json").is_file():
        return "embedding"
    writes = any(re.search("CausalLM|LMHead|Generation", it) for it in settings.get("architectures") or [])
    return "text" if writes or is_genai or settings.get("is_encoder_decoder") else "embedding"


def read_folder(path: Path, file: str | None) -> Folder:
    if (path / "genai_config.json").is_file():
        return _from_genai(path, file)
    if (path / "config.json").is_file():
        return _from_optimum(path, file)
    found = "has neither" if path.is_dir() else "is no folder"
    raise FileNotFoundError(f"expected a folder with genai_config.json or config.json, and {path} {found}")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content


def optional_settings(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}


def first_file(folder: Path, names: list[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise FileNotFoundError(f"{folder} has no {' or '.join(names)}")


def _from_genai(path: Path, file: str | None) -> Folder:
    model = read_settings(path / "genai_config.json").get("model", {})
    is_whisper = model.get("type") == "whisper"
    if parts := [it for it in ("encoder", "embedding", "vision", "speech") if it in model and not is_whisper]:
        raise ValueError(
            f'the model in {path} has the part "{parts[0]}", expected Whisper or a decoder alone'
        )
    decoder, encoder, usual = model.get("decoder", {}), model.get("encoder", {}), Names()
    # The keys of the four tables of names differ.
    given = {
        key: it
        for part in (encoder, decoder)
        for side in ("inputs", "outputs")
        for key, it in part.get(side, {}).items()
    }

    def beginnings(old: str, new: str) -> dict[str, str]:
        pairs = (
            (given.get(f"{old}_{side}_names"), given.get(f"{new}_{side}_names")) for side in ("key", "value")
        )
        return {a.partition("%d")[0]: b.partition("%d")[0] for a, b in pairs if a and b}

    states = ([given.get(f"{when}_{kind}_names") for when in ("past", "present")] for kind in _STATE_KINDS)
    names = Names(
        given.get(usual.tokens, usual.tokens),
        given.get(usual.mask, usual.mask),
        given.get(usual.positions, usual.positions),
        given.get(usual.logits, usual.logits),
        beginnings("past", "present") or usual.caches,
        {past: present for past, present in states if past and present},
        given.get("audio_features", "audio_features"),
        {given.get(_STATES, _STATES): _STATES} | beginnings("cross_present", "cross_past"),
    )
    return Folder(
        path,
        first_file(path, [file or decoder.get("filename", "model.onnx")]),
        first_file(path, [encoder.get("filename", "encoder.onnx")]) if is_whisper else None,
        names,
        model | _whisper_tokens(path, model) if is_whisper else model,
        model.get("context_length"),
        decoder.get("head_size"),
        has_square_mask=True,
    )


def _whisper_tokens(path: Path, model: dict[str, Any]) -> dict[str, Any]:
    """The builder drops these settings, but the tokenizer has most of them."""
    english_vocabulary = 51864
    added = read_settings(first_file(path, ["tokenizer.json"])).get("added_tokens", [])
    ids = {it["content"]: it["id"] for it in added}
    original = optional_settings(path / "generation_config.json")
    return {
        **{key: original.get(key) for key in ("suppress_tokens", "begin_suppress_tokens")},
        "decoder_start_token_id": ids.get("<|startoftranscript|>"),
        "no_timestamps_token_id": ids.get("<|notimestamps|>"),
        "task_to_id": {"transcribe": ids.get("<|transcribe|>")},
        "lang_to_id": {name: it for name, it in ids.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", name)},
        "is_multilingual": model.get("vocab_size", 0) > english_vocabulary,
    }


def _from_optimum(path: Path, file: str | None) -> Folder:
    settings = read_settings(path / "config.json")
    extra = optional_settings(path / "generation_config.json")
    settings |= {key: value for key, value in extra.items() if value is not None}
    decoder, encoder = first_file(path, [file] if file else USUAL_FILES), None
    if settings.get("is_encoder_decoder"):
        if MERGED not in decoder.name:
            raise ValueError(
                f"the decoder is {decoder}, expected a file named {MERGED}, as optimum writes it"
            )
        encoder = first_file(decoder.parent, [decoder.name.replace(MERGED, "encoder_model")])
    context = next((settings[key] for key in _CONTEXT_KEYS if settings.get(key)), None)
    return Folder(path, decoder, encoder, Names(), settings, context, settings.get("head_dim"))
