"""A request for a chat completion, and the prompt that it stands for."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from ..generation import Model
from .protocol import Body
from .tool_calls import Dialect, dialect_of

# No tokenizer packs a real text this tightly, so a longer one is refused without being read.
_CHARACTERS_IN_A_TOKEN = 32
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Called(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        content = (
            "\n".join(it.text for it in self.content) if isinstance(self.content, list) else self.content
        )
        message = self.model_dump(exclude_none=True)
        message.update(content=content or "", role=self.role.replace("developer", "system"))
        for called in (it["function"] for it in message.get("tool_calls", ())):
            # Templates write the arguments as JSON themselves.
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                called["arguments"] = json.loads(called["arguments"])
        return message


class _Function(BaseModel):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(Body):
    messages: list[_Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    # Ignoring these would give another answer than was asked for.
    n: Literal[1] | None = None
    logprobs: Any = None
    logit_bias: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    functions: Any = None
    response_format: Any = None

    @field_validator(
        "logprobs", "logit_bias", "frequency_penalty", "presence_penalty", "functions", "response_format"
    )
    @classmethod
    def _is_off(cls, value: Any) -> None:
        if value and value != {"type": "text"}:
            raise ValueError("it is not supported, so leave it out")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def offered(self) -> list[dict[str, Any]]:
        return [it.model_dump(exclude_none=True) for it in self.tools or () if self.tool_choice != "none"]

    def settings(self) -> dict[str, Any]:
        """For `generate`."""
        given = self.model_dump(
            include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}, exclude_none=True
        )
        seed = None if self.seed is None else self.seed % 2**64
        return given | {"seed": seed, "max_tokens": self.max_completion_tokens or self.max_tokens}

    def dialect(self, model: Model) -> Dialect | None:
        """`None` if the reply is plain text."""
        names = [it["function"]["name"] for it in self.offered]
        if isinstance(self.tool_choice, _Tool) and self.tool_choice.function.name not in names:
            raise ValueError(
                f"tool_choice names {self.tool_choice.function.name!r}, expected one of the tools"
            )
        if self.tool_choice == "required" and not names:
            raise ValueError('tool_choice is "required", expected tools to choose from')
        return dialect_of(model.tokenizer.get_chat_template(tools=self.offered)) if names else None

    def start(self, dialect: Dialect | None) -> str:
        """A call is forced by writing its beginning for the model."""
        if not dialect or self.tool_choice in (None, "auto"):
            return ""
        return dialect.beginning(
            self.tool_choice.function.name if isinstance(self.tool_choice, _Tool) else None
        )

    def prompt(self, model: Model, start: str) -> list[int]:
        messages, context = [it.for_template() for it in self.messages], model._folder.context
        length = len(json.dumps([messages, self.offered], ensure_ascii=False))
        if context and length > _CHARACTERS_IN_A_TOKEN * context:
            raise ValueError(
                f"the messages have {length} characters, expected fewer than the model's {context} tokens"
            )
        try:
            return model._text.encode_chat(messages, start, tools=self.offered or None)
        except Exception as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error
