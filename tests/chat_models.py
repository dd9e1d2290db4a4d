"""Small language models with a tokenizer and a chat template: one that babbles, and one that recites."""

import itertools
import string

import numpy as np
from small_decoders import VOCABULARY, Reference, build, save
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END = "<end>"
CHARACTERS = [*string.ascii_lowercase, *" .:\n", *"0123456789"]
TEMPLATE = "{% for it in messages %}{{ it.role[0] }}:{{ it.content }}\n{% endfor %}a:"


def with_tokenizer(folder, pieces, template):
    backend = Tokenizer(models.WordLevel({it: n for n, it in enumerate(pieces)}, unk_token=pieces[0]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"),
        decoders.Fuse(),
    )
    ends = {"eos_token": END} if END in pieces else {}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **ends)
    tokenizer.save_pretrained(folder)
    return tokenizer


class Babbler:
    """It has a token for each character, and never ends a reply."""

    def __init__(self, folder, template=TEMPLATE):
        self.folder = save(folder, model := build("grouped"))
        self.tokenizer, self.reference = with_tokenizer(folder, CHARACTERS, template), Reference(model)

    def after(self, text, count):
        """What the CPU provider goes on with."""
        return "".join(CHARACTERS[it] for it in self.reference.greedy(self.tokenizer.encode(text), count))


def reciter(folder, template, pieces):
    """Whatever the prompt, it says the pieces in turn and ends. After a `:` it says all but the first."""
    known, table = ["?", ":", *pieces, END], np.zeros((VOCABULARY, VOCABULARY))
    for token, following in [(0, 2), (1, 3), *itertools.pairwise(range(2, len(known)))]:
        table[token, following] = 1
    nodes = "n = Mul(words_by_rows, nothing) r = Gather(recital, input_ids) logits = Add(n, r)"
    save(folder, build("grouped", extra=nodes, recital=table), eos_token_id=len(known) - 1)
    with_tokenizer(folder, known, template)
    return folder
