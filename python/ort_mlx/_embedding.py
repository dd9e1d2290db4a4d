"""Turns texts into vectors with a sentence encoder, pooled as its folder says."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from ._options import OptionValue
from ._session import session
from .generation._folder import first_file, optional_settings
from .generation._graph import type_of
from .generation._text import Text

_TOKENS_IN_A_RUN = 8192
POOLED = "sentence_embedding"
_POOLINGS = {"cls_token": "cls", "lasttoken": "last", "mean_tokens": "mean"}


def pooling(folder: Path) -> str:
    settings = optional_settings(path := folder / "1_Pooling/config.json")
    switched_on = (key.removeprefix("pooling_mode_") for key, it in settings.items() if it is True)
    modes = [_POOLINGS.get(it, it) for it in (settings.get("pooling_mode"), *switched_on) if it]
    modes = [it for it in modes if it != "include_prompt"] or ["mean"]
    if len(modes) > 1 or modes[0] not in _POOLINGS.values():
        raise ValueError(f"{path} asks for the pooling {' and '.join(modes)}, expected mean, cls or last")
    return modes[0]


def encoder_file(folder: Path, file: str | None) -> Path:
    return first_file(folder, [file] if file else ["model.onnx", "onnx/model.onnx"])


def most_tokens(folder: Path, tokenizer: Any) -> int:
    stated = optional_settings(folder / "sentence_bert_config.json").get("max_seq_length")
    positions = optional_settings(folder / "config.json").get("max_position_embeddings")
    return int(stated or min(tokenizer.model_max_length, positions or _TOKENS_IN_A_RUN))


class Embedder:
    def __init__(
        self, folder: Path, file: str | None, sess_options: ort.SessionOptions | None, **options: OptionValue
    ) -> None:
        path = encoder_file(folder, file)
        self._session, self._tokenizer = session(path, sess_options, **options), Text(folder).tokenizer
        self._inputs = {it.name: type_of(it) for it in self._session.get_inputs()}
        if others := self._inputs.keys() - {"input_ids", "attention_mask", "token_type_ids", "position_ids"}:
            raise ValueError(f'{path} has the input "{min(others)}", expected a text encoder')
        outputs = [it.name for it in self._session.get_outputs()]
        self._output, self._pooling = POOLED if POOLED in outputs else outputs[0], pooling(folder)
        if self._output != POOLED and (self._output == "logits" or any(folder.glob("*_Dense"))):
            raise ValueError(f"{path} ends in no embedding, expected an encoder's last hidden state")
        config = optional_settings(folder / "config.json")
        self._vocabulary: int = config.get("vocab_size") or len(self._tokenizer)
        self.most_tokens = most_tokens(folder, self._tokenizer)

    def tokens(self, text: str | list[int], what: str, truncate: bool = False) -> list[int]:
        """`what` names the text in an error."""
        if isinstance(text, str):
            limit = self.most_tokens if truncate else None
            text = list(self._tokenizer.encode(text, truncation=truncate, max_length=limit, verbose=False))
        if not 0 < len(text) <= self.most_tokens:
            raise ValueError(f"{what} has {len(text)} tokens, expected 1 to {self.most_tokens}")
        if stray := [it for it in text if not 0 <= it < self._vocabulary]:
            raise ValueError(f"{what} has the token {stray[0]}, expected 0 to {self._vocabulary - 1}")
        return text

    def embed(self, texts: Sequence[list[int]]) -> list[npt.NDArray[np.float32]]:
        """Vectors of length 1. Texts of like lengths share a run, which keeps the padding short."""
        waiting = sorted(range(len(texts)), key=lambda it: -len(texts[it]))
        vectors: dict[int, npt.NDArray[np.float32]] = {}
        while len(vectors) < len(texts):
            count = _TOKENS_IN_A_RUN // len(texts[waiting[len(vectors)]]) if self._can_pad else 1
            chosen = waiting[len(vectors) : len(vectors) + max(count, 1)]
            vectors.update(zip(chosen, self._run([texts[it] for it in chosen])))
        return [vectors[it] for it in range(len(texts))]

    @property
    def _can_pad(self) -> bool:
        return "attention_mask" in self._inputs

    def _run(self, texts: list[list[int]]) -> npt.NDArray[np.float32]:
        lengths = np.array([len(it) for it in texts])
        positions = np.tile(np.arange(lengths.max()), (len(texts), 1))
        mask, ids = positions < lengths[:, None], np.full_like(positions, self._tokenizer.pad_token_id or 0)
        ids[mask] = np.concatenate(texts)
        known = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": ids * 0,
            "position_ids": positions,
        }
        feed = {name: known[name].astype(dtype) for name, dtype in self._inputs.items()}
        states = self._session.run([self._output], feed)[0].astype(np.float32)
        if states.ndim == 3 and self._pooling == "mean":
            states = states.sum(axis=1, where=mask[..., None])
        elif states.ndim == 3:
            states = states[range(len(texts)), lengths - 1 if self._pooling == "last" else 0]
        return np.asarray(states / np.linalg.norm(states, axis=1, keepdims=True).clip(1e-12), np.float32)
