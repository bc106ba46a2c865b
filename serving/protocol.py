"""Defines OpenAI's requests and errors, and the limits on a request."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

Json = dict[str, Any]

MAX_BODY_BYTES = 4 << 20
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
_IGNORED = {"metadata", "store", "service_tier", "prediction"}
_NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"]}

_Stop = Annotated[str, Field(min_length=1, max_length=_MAX_STOP_LENGTH)]
_TokenIds = Annotated[list[int], Field(fail_fast=True)]
_TopLogprobs = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: Json = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    # Clients send these two, which are ignored.
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(_Strict):
    """Holds what both routes take. The engine checks the ranges of the sampling settings."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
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
    # Requests share cached prefixes only if they agree in all of these.
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Returns the checked body, in which a field that is null counts as absent."""
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from error
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object.")
        fields = {}
        for name, value in given.items():
            if value is None or name in _IGNORED or value == _NEUTRAL.get(name):
                continue
            if name not in cls.model_fields:
                unless = f", unless it is {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
                message = f"{name[:100]} is not supported{unless}."
                raise ApiError(400, message, name[:100], "unsupported_parameter")
            fields[name] = [value] if _stands_alone(name, value) else value
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            place = ".".join(str(part)[:100] for part in problem["loc"])
            raise ApiError(400, f"{place}: {problem['msg']}.", str(problem["loc"][0])) from None

    @property
    def num_choices(self) -> int:
        return self.n

    @property
    def has_schema(self) -> bool:
        return self.response_format not in (None, {"type": "text"})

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
    prompt: list[str | _TokenIds] = Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)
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


class ChatBody(Body):
    messages: list[Json] = Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=_MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send it beside that

    @property
    def has_schema(self) -> bool:
        return super().has_schema or self.tool_choice not in ("none", "auto")
