"""Teaches a language model to go on with texts, and to answer as in conversations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._model_file import Declared
from .._native import Tensor
from ..generation._decoder import CACHE_POSITIONS, HAS_PAST
from ..generation._folder import read_folder, renamed
from ..generation._sequence import common_length
from ..generation._text import Text as Tokenizing
from ._editing import Editor, take_branch
from ._products import products
from ._records import Record
from ._task import Batch, Example, Objective, Task, Text, filled, padded

_LOGITS_AT_ONCE, _FEWEST_ROWS = 1 << 25, 64
_USUAL_LENGTH = 2048
_ROLES = ("system", "user", "assistant", "tool")
# Between an output layer and the logits. Their other operands are stored.
_ROW_WISE = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")


class Language(Task):
    name = "language"

    def __init__(self, folder: Path, file: str | None, max_length: int | None) -> None:
        self._folder = read_folder(folder, file)
        if self._folder.encoder:
            raise ValueError(f"{folder} has an encoder and a decoder, expected only one of the two")
        self.path, self._tokenizer = self._folder.decoder, Tokenizing(folder).tokenizer
        self._most = min(max_length or _USUAL_LENGTH, self._folder.context or max_length or _USUAL_LENGTH)
        self._vocabulary: int = self._folder.settings.get("vocab_size") or len(self._tokenizer)

    def example(self, record: Record) -> Example:
        if "messages" in record.fields:
            return self._conversation(record.fields["messages"], record.fields.get("tools"))
        if not record.first(["prompt", "completion", "text"]):
            has = ", ".join(f'"{it}"' for it in record.fields) or "none"
            raise ValueError(
                f'its fields are {has}, expected "messages", "text", or "prompt" and "completion"'
            )
        if not record.first(["prompt", "completion"]):
            return self._scored(text := record.text("text"), [(0, len(text))], is_plain=True)
        prompt, completion = record.text("prompt"), record.text("completion")
        if not self._tokenizer.chat_template:
            return self._scored(text := prompt + completion, [(len(prompt), len(text))], is_plain=True)
        turns = {"user": prompt, "assistant": completion}
        return self._conversation([{"role": role, "content": it} for role, it in turns.items()], None)

    def _conversation(self, messages: Any, tools: Any) -> Example:
        if not self._tokenizer.chat_template:
            raise ValueError('the model has no chat template, expected "text", or "prompt" and "completion"')
        if not isinstance(messages, list) or not all(isinstance(it, dict) for it in messages):
            raise ValueError('"messages" is no list of objects, expected each with a "role" and a "content"')
        for number, it in enumerate(messages, 1):
            if it.get("role") not in _ROLES:
                raise ValueError(
                    f"message {number} has the role {it.get('role')!r}, expected {', '.join(_ROLES)}"
                )
            if not isinstance(it.get("content"), str) and not it.get("tool_calls"):
                raise ValueError(f"message {number} has the content {it.get('content')!r}, expected text")
        if not (answers := [n for n, it in enumerate(messages) if n and it["role"] == "assistant"]):
            raise ValueError("no message of the assistant follows another, expected an answer to learn")

        def upto(count: int, asks: bool = False) -> str:
            template = self._tokenizer.apply_chat_template
            return str(template(messages[:count], tools=tools, add_generation_prompt=asks, tokenize=False))

        whole = upto(answers[-1] + 1)

        def shared(start: str) -> int:
            """A template may spell a turn differently once it is not the last."""
            return common_length(map(ord, start), map(ord, whole))

        return self._scored(
            whole, [(shared(upto(n, True)), shared(upto(n + 1))) for n in answers], is_plain=False
        )

    def _scored(self, text: str, spans: list[tuple[int, int]], is_plain: bool) -> Example:
        """The spans are the characters to learn."""
        encoded = self._tokenizer(
            text, add_special_tokens=is_plain, return_offsets_mapping=True, verbose=False
        )
        tokens = list(encoded["input_ids"])
        marks = [
            int(any(a < end and start < b for start, end in spans)) for a, b in encoded["offset_mapping"]
        ]
        if is_plain and (end := self._tokenizer.eos_token_id) is not None:
            tokens, marks = (
                ([*tokens, end], [*marks, 1]) if tokens[-1:] != [end] else (tokens, [*marks[:-1], 1])
            )
        if not any(marks[1 : self._most + 1]):
            cause = (
                f"its prompt fills the {self._most} tokens of max_length"
                if any(marks[1:])
                else "it is too short"
            )
            raise ValueError(f"{cause}, so it has no token to learn")
        if max(tokens) >= self._vocabulary:
            raise ValueError(f"it has the token {max(tokens)}, expected one below {self._vocabulary}")
        return Example(
            [Text(tokens[: self._most + 1], marks[: self._most + 1], len(tokens) > self._most + 1)]
        )

    def add_objective(self, editor: Editor) -> Objective:
        graph, name = editor.graph, self._folder.names.logits
        take_branch(graph, HAS_PAST)
        if not (logits := next((it for it in graph.output if it.name == name), None)):
            raise ValueError(f'{self.path} has no output "{name}", expected a language model')
        makers = {it: node for node in graph.node for it in node.output}
        stored = {it.name for it in graph.initializer} | {
            it for it in makers if makers[it].op_type == "Constant"
        }
        while (node := makers[name]).op_type in _ROW_WISE and (
            fed := [it for it in node.input if it not in stored]
        ):
            if fed[1:]:
                break
            [name] = fed
        if not (layer := next((it for it in products(graph) if it.node.output[0] == name), None)):
            return Objective([logits])
        states = _every_position(layer.node.input[0], makers)
        rows = editor.add_input(editor.fresh("rows"), layer.matrix.dtype, [1, None, layer.matrix.inputs])
        layer.node.input[0] = rows
        # These shapes no longer hold.
        logits.type.tensor_type.ClearField("shape")
        del graph.value_info[:]
        output = onnx.helper.make_tensor_value_info(states, layer.matrix.dtype, None)
        return Objective([output, logits], (rows, logits.name))

    def batch(self, examples: Sequence[Example], inputs: Mapping[str, Declared]) -> Batch:
        texts, names = [it.texts[0] for it in examples], self._folder.names
        tokens = padded([it.tokens[:-1] for it in texts], self._most)
        positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        has_axes = names.positions in inputs and len(inputs[names.positions].shape or ()) == 3
        known = {
            names.tokens: tokens,
            # No token sees the padding after it.
            names.mask: np.ones_like(tokens),
            names.positions: np.stack([positions] * 3) if has_axes else positions,
            CACHE_POSITIONS: positions[0],
            HAS_PAST: np.array([False]),
        }
        for name, it in inputs.items():
            if it.shape and (names.next_state(name) or renamed(name, names.caches)):
                known[name] = self._empty_past(name, it.shape, len(texts))
        loss = {
            "targets": padded([it.tokens[1:] for it in texts], self._most).astype("i4"),
            "weights": (weights := padded([it.marks[1:] for it in texts], self._most).astype("f4")),
            "rows_at_once": max(_LOGITS_AT_ONCE // self._vocabulary // _FEWEST_ROWS, 1) * _FEWEST_ROWS,
        }
        return Batch(filled(known, inputs), {"tokens": loss}, int(weights.sum()))

    def _empty_past(self, name: str, shape: list[int | None], count: int) -> Tensor:
        if self._folder.names.next_state(name):
            return np.zeros([count, *(it or 0 for it in shape[1:])])
        return np.zeros([count, shape[1] or 0, 0, shape[-1] or self._folder.head_size or 0])


def _every_position(value: str, makers: Mapping[str, onnx.NodeProto]) -> str:
    """An export for generating may give its output layer only the last position."""
    node = makers[value]
    picker = makers.get(node.input[0], node) if node.op_type == "Unsqueeze" else node
    is_along_tokens = picker.op_type == "Gather" and [it.i for it in picker.attribute] == [1]
    return picker.input[0] if is_along_tokens else value
