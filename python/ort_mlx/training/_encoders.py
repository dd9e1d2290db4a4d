"""Teaches a text encoder to classify texts, or to give texts that belong together like vectors."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from .._embedding import POOLED, encoder_file, most_tokens, pooling
from .._model_file import Declared, declared
from .._native import Tensor
from ..generation._folder import optional_settings
from ..generation._text import Text as Tokenizing
from ._adapter import Parameter
from ._editing import Editor
from ._records import Record, naming
from ._task import Batch, Example, Objective, Task, Text, filled, padded

_FIRST = ("text", "text1", "sentence", "sentence1", "anchor", "query", "question", "premise")
_SECOND = ("text2", "sentence2", "positive", "passage", "answer", "hypothesis")
_LOGITS = "logits"
# Multiplies cosines before the softmax, as in sentence-transformers.
_SHARPNESS = 20


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


class _Encoder(Task):
    def __init__(self, folder: Path, file: str | None, max_length: int | None) -> None:
        self.path, self._folder = encoder_file(folder, file), folder
        self._tokenizer, self._config = (
            Tokenizing(folder).tokenizer,
            optional_settings(folder / "config.json"),
        )
        most = most_tokens(folder, self._tokenizer)
        self._most = min(max_length or most, most)

    def _encoded(self, *texts: str) -> Text:
        cut = self._tokenizer(*texts, truncation=True, max_length=self._most, return_token_type_ids=True)
        whole = self._tokenizer(*texts, verbose=False)["input_ids"]
        return Text(cut["input_ids"], cut["token_type_ids"], len(whole) > self._most)

    def _feed(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        tokens = padded([it.tokens for it in texts], self._most, self._tokenizer.pad_token_id or 0)
        positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        return {
            "input_ids": tokens,
            "attention_mask": positions < np.array([[len(it.tokens)] for it in texts]),
            "token_type_ids": padded([it.marks for it in texts], self._most),
            "position_ids": positions,
        }

    def _pooled(self, editor: Editor) -> tuple[str, int | None]:
        """A float32 vector for each text, and its length."""
        outputs, add = {it.name: it for it in editor.graph.output}, editor.append
        output, mode = outputs.get(POOLED, editor.graph.output[0]), pooling(self._folder)
        if output.name == _LOGITS or "attention_mask" not in (it.name for it in editor.graph.input):
            raise ValueError(
                f"{self.path} is no encoder with an attention_mask and hidden states, expected one"
            )
        shape, states = declared(output).shape or [None] * 3, add("Cast", output.name, to=TensorProto.FLOAT)
        width = shape[-1] or self._config.get("hidden_size")
        if len(shape) == 2:
            return states, width
        if mode == "last":
            raise ValueError(f"{self._folder} pools by the last token, expected the mean or the first")
        if mode == "cls":
            return add("Gather", states, editor.constant(0, "i8"), axis=1), width
        shares = add("LpNormalization", add("Cast", "attention_mask", to=TensorProto.FLOAT), p=1, axis=1)
        return add(
            "Flatten", add("MatMul", add("Reshape", shares, editor.constant([0, 1, -1], "i8")), states)
        ), width


class Classes(_Encoder):
    name = "classes"

    def __init__(
        self,
        folder: Path,
        file: str | None,
        max_length: int | None,
        records: Sequence[Record],
        has_head: bool,
    ) -> None:
        super().__init__(folder, file, max_length)
        self._has_head, found = has_head, set()
        for record in records:
            with naming(record.place):
                found.add(self._label(record))
        own = self._config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        by_number = sorted(found, key=lambda it: (int(it) if it.isdecimal() else math.inf, it))
        self._labels: list[str] = [own[str(it)] for it in range(len(own))] if has_head else by_number
        if len(self._labels) < 2:
            raise ValueError(f'the only class is "{self._labels[0]}", expected two or more')

    @staticmethod
    def _label(record: Record) -> str:
        value = record.fields.get("label")
        return str(value).lower() if isinstance(value, int) else record.text("label").strip()

    def example(self, record: Record) -> Example:
        numbers = {str(n): n for n in range(len(self._labels))} | {it: n for n, it in enumerate(self._labels)}
        if (label := self._label(record)) not in numbers:
            raise ValueError(
                f'the label is "{label}", expected one of the model\'s: {", ".join(self._labels)}'
            )
        texts = [record.text(*_FIRST), *([record.text(*_SECOND)] if record.first(_SECOND) else [])]
        return Example([self._encoded(*texts)], numbers[label])

    def add_outputs(self, editor: Editor) -> list[Parameter]:
        if self._has_head:
            return []
        (pooled, width), count = self._pooled(editor), len(self._labels)
        if not width:
            raise ValueError(f'{self.path} leaves its width open, expected a "hidden_size" in config.json')
        weight = Parameter(editor.fresh("classifier.weight"), (width, count), TensorProto.FLOAT)
        bias = Parameter(editor.fresh("classifier.bias"), (count,), TensorProto.FLOAT)
        editor.append("Gemm", pooled, weight.name, bias.name, output=_LOGITS)
        editor.graph.output.append(helper.make_tensor_value_info(_LOGITS, TensorProto.FLOAT, [None, count]))
        return [weight, bias]

    def settings(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self._labels)),
            "label2id": {it: n for n, it in enumerate(self._labels)},
        }

    def add_objective(self, editor: Editor) -> Objective:
        logits = editor.append("Cast", _LOGITS, to=TensorProto.FLOAT)
        return Objective([_floats(editor.append("LogSoftmax", logits, axis=1))])

    def batch(self, examples: Sequence[Example], inputs: Mapping[str, Declared]) -> Batch:
        is_right = np.array([[it.value] for it in examples]) == np.arange(len(self._labels))
        feed = filled(self._feed([it.texts[0] for it in examples]), inputs)
        return Batch(feed, {"weighted": -is_right.astype("f4")}, len(examples))


class Pairs(_Encoder):
    """A pair's cosine is fitted to its score. Without scores, each first text must pick its second one."""

    name = "pairs"

    def __init__(self, folder: Path, file: str | None, max_length: int | None, has_scores: bool) -> None:
        super().__init__(folder, file, max_length)
        self._has_scores, self._offsets = has_scores, ""

    def example(self, record: Record) -> Example:
        if not record.first(_SECOND):
            has = ", ".join(f'"{it}"' for it in record.fields)
            raise ValueError(f'its fields are {has}, expected "text" and "label", or "text1" and "text2"')
        texts = [self._encoded(record.text(*it)) for it in (_FIRST, _SECOND)]
        if not self._has_scores:
            return Example(texts)
        try:
            # In this range a comma can only be a decimal one.
            score = float(str(given := record.fields.get("score", "")).replace(",", "."))
        except ValueError:
            score = math.nan
        if not -1 <= score <= 1:
            raise ValueError(f"the score is {given!r}, expected a number from -1 to 1 such as 0.5")
        return Example(texts, score)

    def add_objective(self, editor: Editor) -> Objective:
        add = editor.append
        vectors = add("LpNormalization", self._pooled(editor)[0], axis=1)
        cosines = add("MatMul", vectors, add("Transpose", vectors))
        self._offsets = editor.add_input(editor.fresh("offsets"), TensorProto.FLOAT, [None, None])
        if self._has_scores:
            miss = add("Sub", cosines, self._offsets)
            return Objective([_floats(add("Mul", miss, miss))])
        scores = add("Add", add("Mul", cosines, editor.constant(_SHARPNESS, "f4")), self._offsets)
        return Objective([_floats(add("LogSoftmax", scores, axis=1))])

    def batch(self, examples: Sequence[Example], inputs: Mapping[str, Declared]) -> Batch:
        count, texts = len(examples), [it.texts[side] for side in (0, 1) for it in examples]
        is_own = np.eye(2 * count, k=count, dtype="f4")
        if self._has_scores:
            offsets = is_own * np.array([it.value for it in examples] * 2)[:, None]
        else:
            offsets = np.full_like(is_own, -1e4)
            for row, one in enumerate(examples):
                # A pair that shares a text with this one is no counter-example.
                is_rival = [
                    it is one or not any(a == b for a, b in zip(it.texts, one.texts)) for it in examples
                ]
                offsets[row, count:] *= np.logical_not(is_rival)
        feed = filled(self._feed(texts) | {self._offsets: offsets}, inputs)
        return Batch(feed, {"weighted": is_own if self._has_scores else -is_own}, count)


def encoder_task(folder: Path, file: str | None, max_length: int | None, records: Sequence[Record]) -> Task:
    if not any("label" in it.fields for it in records):
        return Pairs(folder, file, max_length, any("score" in it.fields for it in records))
    outputs = onnx.load(encoder_file(folder, file), "protobuf", load_external_data=False).graph.output
    logits = next((declared(it).shape for it in outputs if it.name == _LOGITS), None)
    if logits and len(logits) != 2:
        raise ValueError(
            f"the model in {folder} has logits for each token, expected those for a text, or none"
        )
    return Classes(folder, file, max_length, records, has_head=bool(logits))
