"""Defines OpenAI's requests and errors, and the limits on a request."""

import difflib
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from drafthead.targets.chat.image_parts import is_image_part

Json = dict[str, Any]

MAX_BODY_BYTES = 4 << 20
MAX_BODY_BYTES_WITH_IMAGES = 33 << 20  # for a model that reads them: the largest one, in base64
MAX_CHOICES = 64  # of one request: n for each of its prompts
# Of one request's prompts, and again of its answers. Those of the likeliest tokens count too.
MAX_LOGPROBS = 500_000
MAX_QUEUE = 256  # choices in flight, of all the requests with one API key
_MAX_MESSAGES = 2048
_MAX_TOOLS = 128
_MAX_TOP_LOGPROBS = 20
_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256

# Fields that cannot change an answer, and those that do not at one value.
_IGNORED = {
    *("metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options"),
    *("verbosity", "keep_alive", "cache_prompt", "id_slot", "timings_per_token", "request_id"),
}
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"], "options": {}, "min_tokens": 0}
# Other servers' names for our fields.
_OTHER_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "functions": "tools",
    "function_call": "tool_choice",
    "stop_sequences": "stop",
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("format", "json_schema", "guided_json"), "response_format"),
    **dict.fromkeys(("think", "thinking", "reasoning", "enable_thinking"), "reasoning_effort"),
}
# What the fields of several shapes take. pydantic would name only the first, in its own terms.
_SHAPES = {
    "tool_choice": '"none", "auto", "required", one of the tools, or an object of allowed_tools',
    "prediction": '{"type": "content", "content": ...}, with a string or a list of text parts',
    "prompt": f"a string, a list of token ids, or a list of 1 to {MAX_CHOICES} of those",
}
_CODES = {
    400: "invalid_value",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    413: "request_too_large",
    503: "unavailable",
}

_Stop = Annotated[str, Field(min_length=1, max_length=_MAX_STOP_LENGTH)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
_TopLogprobs = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]


class ApiError(Exception):
    """A refusal or a failure. `param` is the field that is at fault, if one is."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code or _CODES.get(status, "server_error")


def unsupported(
    name: str, known: Collection[str] = (), other_names: Mapping[str, str] = {}, hint: str = ""
) -> ApiError:
    """Returns the refusal of a field, with the name that was most likely meant."""
    name = name[:100]
    if name in known:
        return ApiError(400, f"{name} is not supported with that value.", name)
    meant = other_names.get(name) or _OTHER_NAMES.get(name)
    close = [meant] if meant in known else difflib.get_close_matches(name, known, 1, 0.75)
    hint = hint or (f"Did you mean {close[0]}?" if close else "")
    return ApiError(400, f"{name} is not supported. {hint}".strip(), name, "unsupported_parameter")


def _invalid(error: ValidationError) -> ApiError:
    problem = error.errors(include_input=False)[0]
    field = str(problem["loc"][0])
    place = ".".join(str(part)[:100] for part in problem["loc"] if part != "[key]")
    if field in _SHAPES:
        return ApiError(400, f"{field} must be {_SHAPES[field]}.", field)
    if problem["type"] in ("model_type", "dict_type"):
        return ApiError(400, f"{place} must be an object.", field)
    return ApiError(400, f"{place}: {problem['msg'].removeprefix('Value error, ')}.", field)


def read_object(data: bytes) -> Json:
    """Returns a body's fields. One that is null counts as absent."""
    try:
        given = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}", code="invalid_json") from error
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object.", code="invalid_json")
    return {name: value for name, value in given.items() if value is not None}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_drafts: bool | None = None  # a chat's chunks then list their `tokens`
    # Clients send these two, which are ignored.
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class Prediction(_Strict):
    """Text that much of the answer is expected to repeat."""

    type: Literal["content"]
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class Fields(_Strict):
    """Holds the fields of any route's body."""

    model: str | None = None

    @classmethod
    def parse(cls, given: Json) -> Self:
        fields = {}
        for name, value in given.items():
            if value is None or name in _IGNORED or value == _NEUTRAL.get(name):
                continue
            if name not in cls.model_fields:
                hint = f"It may only be {json.dumps(_NEUTRAL[name])}." if name in _NEUTRAL else ""
                if name == "options":
                    hint = "Give its settings as fields of the request itself."
                raise unsupported(name, cls.model_fields, hint=hint)
            is_listed = issubclass(cls, Body) and _stands_alone(name, value)
            fields[name] = [value] if is_listed else value
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _invalid(error) from None

    @property
    def num_choices(self) -> int:
        """The places that it takes in the queue."""
        return 1

    @property
    def has_schema(self) -> bool:
        return False

    @property
    def has_images(self) -> bool:
        return False


class Body(Fields):
    """Holds what chats and completions both take. The engine checks the sampling settings' ranges."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=-1)  # -1 is llama-server's word for no limit
    max_completion_tokens: int | None = Field(None, ge=-1)
    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # -1 is vLLM's word for none
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = Field(
        None, fail_fast=True
    )
    stop: list[_Stop] | None = Field(None, max_length=_MAX_STOPS, fail_fast=True)
    ignore_eos: bool = False
    response_format: Json | None = None
    prediction: Prediction | None = None
    # Requests share cached prefixes only if they agree in all of these.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: str | None = None

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def has_response_schema(self) -> bool:
        return self.response_format not in (None, {"type": "text"})

    @property
    def has_schema(self) -> bool:
        return self.has_response_schema

    @property
    def has_named_scope(self) -> bool:
        return any((self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt))

    def cache_scope(self, key: int) -> str:
        """Returns the engine's `cache_salt` for this request, sent with the API key of that index."""
        names = [key, self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def _stands_alone(name: str, value: object) -> bool:
    """Returns whether it is one value in a field that takes one or a list."""
    if name == "prompt" and isinstance(value, list):
        return bool(value) and isinstance(value[0], int)
    return name in ("prompt", "stop") and isinstance(value, str)


class CompletionBody(Body):
    prompt: list[str | TokenIds] = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    echo: bool = False
    logprobs: _TopLogprobs | None = None

    @property
    def num_choices(self) -> int:
        return self.n * len(self.prompt)


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function
    cache_control: Any = None  # ignored

    def for_template(self) -> Json:
        """Returns the tool with all the fields that a chat template may ask for."""
        fields = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": {"type": "object", "properties": {}} | (self.function.parameters or {}),
        }
        return {"type": "function", "function": fields}


_Tools = Annotated[list[Tool], Field(max_length=_MAX_TOOLS, fail_fast=True)]


class _Allowed(_Strict):
    mode: Literal["auto", "required"]
    tools: _Tools


class AllowedTools(_Strict):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatBody(Body):
    """Holds a chat request. Those of the other APIs are translated to it."""

    messages: list[Json] = Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: Json | None = None
    # Without either, a final message of the assistant is continued.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @field_validator("tools")
    @classmethod
    def _check_names(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two of the tools have the same name")
        return tools

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return mode not in ("none", "auto")

    @property
    def has_schema(self) -> bool:
        return self.has_response_schema or bool(self.tools)

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        return any(any(map(is_image_part, one)) for one in contents if isinstance(one, list))
