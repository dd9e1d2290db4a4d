"""A tokenizer for the Llama of `llama_graph`, with a word for each token, and texts of a given length."""

import itertools
import string
from pathlib import Path

import numpy as np
from llama_graph import END_TOKEN, VOCABULARY
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = [
    "".join(it) for it in itertools.islice(itertools.product(string.ascii_lowercase, repeat=4), END_TOKEN)
]
TEMPLATE = "{% for it in messages %} aaaa{{ it.content }}{% endfor %}{{ ' aaaa' if add_generation_prompt }}"
_rng = np.random.default_rng(0)


def save_tokenizer(folder: Path) -> None:
    """It spells a space as real ones do, for which mlx-lm has its quick decoder."""
    pieces = [f"Ġ{it}" for it in WORDS] + ["<end>"]
    backend = Tokenizer(models.WordLevel(dict(zip(pieces, range(VOCABULARY))), unk_token=pieces[0]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, eos_token="<end>")
    tokenizer.save_pretrained(folder)


def text(tokens: int) -> str:
    return "".join(f" {WORDS[it]}" for it in _rng.integers(0, END_TOKEN, tokens))
