"""Turns text into tokens and back, through transformers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._imports import require

Message = Mapping[str, Any]
# Enough for a decoder to see whether a word begins.
_CONTEXT_TOKENS = 8


def transformers() -> Any:
    return require("transformers", "generate")


class Text:
    def __init__(self, folder: Path) -> None:
        self._folder, self._has_tokenizer = folder, (folder / "tokenizer.json").is_file()

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self._has_tokenizer:
            raise FileNotFoundError(
                f"{self._folder} has no tokenizer.json, so a prompt must be token numbers"
            )
        return transformers().AutoTokenizer.from_pretrained(
            self._folder, local_files_only=True, trust_remote_code=False
        )

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, verbose=False))

    def encode_chat(self, messages: Sequence[Message], start: str = "", **settings: Any) -> list[int]:
        """The reply begins with `start`. The settings are the template's."""
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"{self._folder} has no chat template, so a prompt must be text or token numbers"
            )
        text = self.tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False, **settings
        )
        return list(self.tokenizer.encode(text + start, add_special_tokens=False, verbose=False))

    def stream(self, after: list[int]) -> Callable[[int], str]:
        """Gives the text that each token adds to `after`, which is none until a character is complete."""
        if not self._has_tokenizer:
            return lambda _: ""
        backend = self.tokenizer.backend_tokenizer
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(after[-_CONTEXT_TOKENS:], skip_special_tokens=True)
        return lambda token: stream.step(backend, token) or ""
