"""Loads a model's folder, and turns a prompt into a sequence for its scheduler."""

import dataclasses
import sys
from collections import abc
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._native import Tensor
from .._options import OptionValue
from .._runtime import StrPath
from .._session import session
from ._decoder import Decoder
from ._encoder import Encoder
from ._folder import Folder, read_folder
from ._graph import Feed, Graph
from ._guessers import Draft, Lookup
from ._ranks import load_share
from ._reply import Reply, Token
from ._sampling import Sampling, checked_count
from ._scheduler import Scheduler
from ._sequence import Sequence, Speculation
from ._speech import Speech
from ._text import Message, Text

Prompt = str | abc.Sequence[Message] | abc.Sequence[int] | Tensor


class Model:
    """Made by `load_model`. Any number of threads may generate with it at once."""

    def __init__(self, folder: Folder, decoder: Decoder, encoder: Encoder | None, max_batch: int) -> None:
        self._folder, self._decoder, self._encoder = folder, decoder, encoder
        self._scheduler, self._text = Scheduler(decoder, max_batch), Text(folder.path)
        self._speech = Speech(folder, encoder.bands) if encoder and encoder.takes_audio else None

    @property
    def tokenizer(self) -> Any:
        """The folder's, from transformers."""
        return self._text.tokenizer

    @property
    def keeps_cache_on_device(self) -> bool:
        """False if the decoder is not one partition on MLX, and so goes through `Run`."""
        return self._decoder.handle is not None

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            tokens = self._text.encode(prompt)
        elif isinstance(prompt, bytes | abc.Mapping) or not isinstance(prompt, abc.Iterable):
            raise TypeError(
                f"the prompt is a {type(prompt).__name__}, expected text, messages or token numbers"
            )
        else:
            items: list[Any] = list(prompt)
            is_chat = bool(items) and all(isinstance(it, abc.Mapping) for it in items)
            tokens = self._text.encode_chat(items) if is_chat else self._checked_tokens("a token", items)
        if not tokens:
            raise ValueError("the prompt is empty, expected at least one token")
        return tokens

    def _checked_tokens(self, what: str, tokens: abc.Iterable[object]) -> list[int]:
        vocabulary = self._folder.settings.get("vocab_size") or 2**31
        return [checked_count(what, it, 0, vocabulary - 1) for it in tokens]

    def _sequence(self, prompt: Prompt, sampling: Sampling, language: str | None) -> Sequence:
        """Without its limit and end tokens."""
        if self._encoder and self._speech:
            token = self._speech.language_token(language) if language else None
            fixed = self._encoder.hear(self._speech.features(prompt))
            if self._speech.is_multilingual and not language:
                token = self._first_heard(self._speech, fixed, shows_logits=False).id
            sampling = dataclasses.replace(sampling, biases=self._speech.biases)
            return Sequence(
                [*self._speech.prompt(token), self._speech.no_timestamps], 0, sampling, fixed=fixed
            )
        if language:
            raise ValueError(f"language is {language!r}, expected none for a model that takes no audio")
        if not self._encoder:
            return Sequence(self._tokens(prompt), 0, sampling)
        fixed = self._encoder.read(self._tokens(prompt))
        return Sequence([self._folder.setting("decoder_start_token_id")], 0, sampling, fixed=fixed)

    def _first_heard(self, speech: Speech, fixed: Feed, shows_logits: bool) -> Token:
        """The language, if the model knows several."""
        bias = speech.only_languages if speech.is_multilingual else None
        sequence = Sequence(
            [speech.start], 2, Sampling(shows_logits=shows_logits, biases=(bias, None)), fixed=fixed
        )
        return next(Reply(self._scheduler, sequence, lambda _: ""))

    def _speculation(self, sequence: Sequence, draft: "Model | None") -> Speculation | None:
        if draft is None:
            return Speculation(Lookup()) if self._decoder.can_rewind and not self._encoder else None
        for model in self, draft:
            if model._encoder or not model._decoder.can_rewind:
                cause = "has a recurrent state" if model._decoder.states else "takes one token at a time"
                raise ValueError(f"{model._decoder.graph.path} {cause}, so it cannot speculate")
        sizes = [it._folder.settings.get("vocab_size") for it in (draft, self)]
        if sizes[0] != sizes[1]:
            raise ValueError("the draft has a vocabulary of {}, expected the model's {}".format(*sizes))
        return Speculation(Draft(draft._decoder, draft._folder.context, sequence), Draft.MOST)


def load_model(
    folder: StrPath,
    sess_options: ort.SessionOptions | None = None,
    *,
    file: str | None = None,
    max_batch: int = 16,
    prefill_piece: int = 512,
    split: str | None = None,
    **options: OptionValue,
) -> Model:
    """Loads an onnxruntime-genai folder or an optimum export for `generate`.

    `file` is the decoder's ONNX file within the folder. At most `max_batch` replies are worked on at once,
    and a prompt is read `prefill_piece` tokens at a time. In a program that `mlx.launch` started, `split`
    shares the model among the ranks: "pipeline", "tensor" or "auto". The other keywords are provider options.
    """
    max_batch = checked_count("max_batch", max_batch, 1)
    prefill_piece = checked_count("prefill_piece", prefill_piece, 1)
    device = str(options.get("device", "auto"))
    if split is not None:
        found, graph = load_share(lambda: read_folder(Path(folder), file), split, sess_options, options)
        return Model(found, Decoder(graph, found, device, prefill_piece), None, max_batch)
    found = read_folder(Path(folder), file)

    def open_session(path: Path) -> ort.InferenceSession:
        return session(path, sess_options, **options)

    names, encoder = found.names, None
    graph = Graph(found.decoder, open_session, names.logits, names.presents, is_decoder=True)
    decoder = Decoder(graph, found, device, prefill_piece)
    if found.encoder:
        main, *others = names.encoded
        graph = Graph(found.encoder, open_session, main, others, is_decoder=False)
        if graph.partition and not decoder.handle:
            # `Run` cannot take a value that stays on the device.
            graph.use_run(open_session)
        encoder = Encoder(graph, found, decoder)
    return Model(found, decoder, encoder, max_batch)


def generate(
    model: Model | StrPath,
    prompt: Prompt,
    *,
    max_tokens: int | None = 256,
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    repetition_penalty: float = 1,
    seed: int | None = None,
    end_tokens: abc.Iterable[int] | None = None,
    speculate: bool = True,
    draft: Model | None = None,
    language: str | None = None,
    logits: bool = False,
) -> Reply:
    """Continues a text, answers a list of chat messages, or transcribes audio.

    `model` comes from `load_model`, or is a folder to load. Replies of one model that are open together are
    decoded as a batch.
    """
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, logits)
    most = sys.maxsize if max_tokens is None else checked_count("max_tokens", max_tokens, 1)
    if draft is not None and not isinstance(draft, Model):
        raise TypeError(f"draft is a {type(draft).__name__}, expected a model from load_model")
    model = model if isinstance(model, Model) else load_model(model)
    ends = (
        model._folder.end_tokens if end_tokens is None else model._checked_tokens("an end token", end_tokens)
    )

    sequence, context = model._sequence(prompt, sampling, language), model._folder.context or sys.maxsize
    if sequence.prompt_length >= context:
        raise ValueError(
            f"the prompt has {sequence.prompt_length} tokens, expected fewer than the model's {context}"
        )
    sequence.limit, sequence.end_tokens = min(sequence.prompt_length + most, context), set(ends)
    sequence.speculation = model._speculation(sequence, draft) if speculate else None
    continues_a_text = isinstance(prompt, str) and not sequence.fixed
    return Reply(model._scheduler, sequence, model._text.stream(sequence.tokens if continues_a_text else []))
