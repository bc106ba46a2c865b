"""Shapes a request's chunks as OpenAI's completions, and as blocks for the APIs that have those."""

import json
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from drafthead.serving.protocol import ApiError, Body, ChatBody, Json
from drafthead.serving.requests import ParsedRequest


class Reply:
    """Speaks OpenAI's API for completions. A subclass translates another API to and from it.

    `start`, `add`, `end` and `fail` return the events that a stream sends.
    """

    END_OF_STREAM = "data: [DONE]\n\n"

    def __init__(self, body: Body, parsed: ParsedRequest, model: str) -> None:
        self.body = body
        self.parsed = parsed
        self._model = model
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._chunks: list[list[Json]] = [[] for _ in parsed.choices]

    @classmethod
    def translate(cls, given: Json) -> Json:
        """Returns the fields of OpenAI's request, from those of this API that are not null."""
        return given

    @classmethod
    def error(cls, error: ApiError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        return {"error": fields}

    def event(self, data: Json) -> str:
        """Returns a server-sent event in ASCII, since some clients split at Unicode's line ends."""
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    def start(self) -> list[Json]:
        return []

    def add(self, chunk: Json) -> list[Json]:
        if self.body.stream:
            return [self._completion([chunk])]
        self._chunks[chunk["index"]].append(chunk)
        return []

    def end(self) -> list[Json]:
        wanted = self.body.stream_options.include_usage
        return [self._completion([]) | {"usage": self._usage()}] if wanted else []

    def fail(self, error: ApiError) -> list[Json]:
        return [self.error(error)]

    def whole(self) -> Json:
        pairs = zip(self.parsed.choices, self._chunks, strict=True)
        choices = [choice.whole(chunks) for choice, chunks in pairs]
        return self._completion(choices) | {"usage": self._usage()}

    def _completion(self, choices: list[Json]) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if isinstance(self.body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * self.body.stream
        header = {"id": f"{prefix}-{self._id}", "object": kind, "created": self._created}
        return header | {"model": self._model, "choices": choices}

    def _usage(self) -> Json:
        parsed = self.parsed
        accepted = sum(choice.num_predicted for choice in parsed.choices)
        rejected = sum(len(request.prediction) for request in parsed.requests) - accepted
        return {
            "prompt_tokens": parsed.prompt_length,
            "completion_tokens": parsed.num_generated,
            "total_tokens": parsed.prompt_length + parsed.num_generated,
            "prompt_tokens_details": {"cached_tokens": parsed.num_cached},
            "completion_tokens_details": {
                "reasoning_tokens": parsed.num_reasoning,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


class BlockReply(Reply):
    """Cuts a chat's one choice into blocks, each of "reasoning_content", "content" or a "call"."""

    END_OF_STREAM = ""
    # Fields of a chat request that the API takes under the same name, or as additions.
    SHARED: ClassVar = {
        *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos"),
        *("chat_template_kwargs", "cache_salt"),
    }
    PARAMS: ClassVar[dict[str, str]]  # the API's own names for other fields of a chat request

    def __init__(self, body: Body, parsed: ParsedRequest, model: str) -> None:
        super().__init__(body, parsed, model)
        self._finish_reason: str | None = None
        self._kind: str | None = None  # of the open block
        self._pieces: list[str] = []  # its text

    @classmethod
    def error(cls, error: ApiError) -> Json:
        body = super().error(error)
        if error.code != "unsupported_parameter" and (own := cls.PARAMS.get(error.param or "")):
            body["error"] |= {
                "param": own,
                "message": re.sub(rf"^{error.param}\b", own, str(error)),
            }
        return body

    def event(self, data: Json) -> str:
        return f"event: {data['type']}\n{super().event(data)}"

    def add(self, chunk: Json) -> list[Json]:
        events = []
        for kind, text, call in self._parts(chunk["delta"]):
            if call or kind != self._kind:
                events += self._end_block(is_last=False)
                self._kind = kind
                events += self._open(kind, call)
            if text:
                self._pieces.append(text)
                events.append(self._delta(kind, text))
        self._finish_reason = chunk["finish_reason"]
        return events + (self._end_block(is_last=True) if self._finish_reason else [])

    def _parts(self, delta: Json) -> Iterator[tuple[str, str, Json | None]]:
        """Yields each piece of text with its kind of block, and with the call that it begins."""
        for kind in "reasoning_content", "content":
            if delta.get(kind):
                yield kind, delta[kind], None
        for call in delta.get("tool_calls", ()):
            yield "call", call["function"]["arguments"], call if "id" in call else None

    def _end_block(self, is_last: bool) -> list[Json]:
        kind, text = self._kind, "".join(self._pieces)
        self._kind, self._pieces = None, []
        return self._close(kind, text, is_last and self._finish_reason == "length") if kind else []

    def _open(self, kind: str, call: Json | None) -> list[Json]:
        raise NotImplementedError

    def _delta(self, kind: str, text: str) -> Json:
        raise NotImplementedError

    def _close(self, kind: str, text: str, is_cut: bool) -> list[Json]:
        raise NotImplementedError


def refuse_others(others: Mapping[Any, object], place: str, param: str, *ignored: str) -> None:
    """Refuses the keys of an object that were not read, unless they are empty or only label it."""
    for key, value in others.items():
        if value and key not in ("type", "id", "status", "cache_control", *ignored):
            raise ApiError(400, f"{place} has {key:.100}, which is not supported.", param)


def malformed(value: object, place: str, param: str, allowed: str) -> ApiError:
    kind = value.get("type") if isinstance(value, dict) else None
    found = f", and this is not a whole one: its type is {kind!s:.100}" if kind else ""
    return ApiError(400, f"{place} must be {allowed}{found}.", param)
