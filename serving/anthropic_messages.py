"""Translates Anthropic's Messages API to a chat request and back."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from drafthead.serving.protocol import ApiError, Body, Json, unsupported
from drafthead.serving.replies import BlockReply, malformed, refuse_others
from drafthead.serving.requests import ParsedRequest
from drafthead.targets.chat.image_parts import is_image_part

_SHARED = {*BlockReply.SHARED, "max_tokens"}
_IGNORED = {"service_tier", "cache_control", "context_management", "inference_geo", "speed"}
_PARAMS = {
    "stop": "stop_sequences",
    "response_format": "output_config",
    "reasoning_effort": "thinking",
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# For each kind of block: its type, which is also its text's key, and the same two for a delta.
_KINDS = {
    "reasoning_content": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}


def _paragraphs(content: Any) -> Any:
    """Sets neighbouring text blocks apart. A chat template knows what goes around an image."""
    if not isinstance(content, list):
        return content
    parts = content[:1]
    for before, block in pairwise(content):
        parts += [block] if is_image_part(before) or is_image_part(block) else ["\n\n", block]
    return parts


def _messages(given: Any, place: str) -> Iterator[Json]:
    """Yields the chat's messages for one of Anthropic's, whose tools' results come first."""
    match given:
        case {"content": list(blocks)}:
            message = {key: value for key, value in given.items() if key != "content"}
        case dict():
            yield given
            return
        case _:
            raise malformed(given, place, "messages", "an object")
    parts = []
    has_results = False
    for block in blocks:
        match block:
            case {"type": "tool_use", "id": id, "name": name, "input": dict(arguments), **others}:
                function = {"name": name, "arguments": arguments}
                call = {"id": id, "type": "function", "function": function}
                if not isinstance(message.setdefault("tool_calls", []), list):
                    raise malformed(given, place, "messages", "without tool_calls")
                message["tool_calls"].append(call)
            case {"type": "tool_result", "tool_use_id": id, **others}:
                content = others.pop("content", None) or ""
                if isinstance(content, str):
                    content = [{"type": "text", "text": content}]
                if not isinstance(content, list):
                    raise malformed(content, "a tool's result", "messages", "text or blocks")
                texts = [{"type": "text", "text": "Error:"}] * bool(others.pop("is_error", False))
                parts_of_result = [
                    {"type": "text", "text": one} if isinstance(one, str) else one
                    for one in _paragraphs(texts + content)
                ]
                has_results = True
                yield {"role": "tool", "tool_call_id": id, "content": parts_of_result}
            case {"type": "thinking", "thinking": str(text), **others}:
                message["reasoning_content"] = f"{message.get('reasoning_content', '')}{text}"
            case {"type": "redacted_thinking"}:
                continue
            case _:
                parts.append(block)
                continue
        refuse_others(others, f"a block of {place}", "messages", "signature", "caller")
    if parts or not has_results or message.keys() - {"role"}:
        yield message | {"content": _paragraphs(parts) or ""}


def _tool(tool: Any) -> Json:
    match tool:
        case {"name": name, "input_schema": schema, **others} if (
            tool.get("type") or "custom"
        ) == "custom":
            function = {key: others.pop(key, None) for key in ("description", "strict")}
            refuse_others(others, "a tool", "tools", "defer_loading", "eager_input_streaming")
            return {"type": "function", "function": {"name": name, "parameters": schema} | function}
    raise malformed(tool, "a tool", "tools", "one with a name and an input_schema")


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "tool", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case {"type": str(kind)} if kind in _TOOL_CHOICES:
            return _TOOL_CHOICES[kind]
    raise malformed(choice, "tool_choice", "tool_choice", "of the type auto, any, tool or none")


def _response_format(form: Any) -> Json | None:
    match form:
        case None:
            return None
        case {"type": "json_schema", "schema": schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise malformed(form, "a format", "output_config", "a json_schema with its schema")


class MessagesReply(BlockReply):
    PARAMS = _PARAMS

    def __init__(self, body: Body, parsed: ParsedRequest, model: str) -> None:
        super().__init__(body, parsed, model)
        self._blocks: list[Json] = []

    @classmethod
    def translate(cls, given: Json) -> Json:
        chat: Json = {}
        thinks = False
        effort: object = "medium"
        for name, value in given.items():
            match name, value:
                case "messages", [_, *_]:
                    chat["messages"] = [
                        message
                        for index, one in enumerate(value)
                        for message in _messages(one, f"message {index}")
                    ]
                case "messages", _:
                    raise ApiError(400, "messages must be a list of at least one message.", name)
                case "system", str() | list():
                    pass
                case "stop_sequences", _:
                    chat["stop"] = value
                case "tools", list():
                    chat["tools"] = list(map(_tool, value))
                case "tool_choice", _:
                    chat["tool_choice"] = _tool_choice(value)
                    chat["parallel_tool_calls"] = not value.get("disable_parallel_tool_use")
                case "thinking", {"type": "enabled" | "adaptive" | "disabled" as kind}:
                    thinks = kind != "disabled"
                case "output_config", {**fields}:
                    effort = fields.pop("effort", None) or effort
                    if form := _response_format(fields.pop("format", None)):
                        chat["response_format"] = form
                    refuse_others(fields, name, name)
                case "output_format", _:
                    chat["response_format"] = _response_format(value)
                case "metadata", dict():
                    chat["user"] = value.get("user_id")
                case _ if name in _SHARED:
                    chat[name] = value
                case _ if name not in _IGNORED:
                    known = ["messages", "system", "tools", "metadata", *_PARAMS.values()]
                    raise unsupported(name, [*known, *_SHARED], _PARAMS)
        if given.get("system") and "messages" in chat:
            chat["messages"].insert(0, {"role": "system", "content": _paragraphs(given["system"])})
        return chat | {"reasoning_effort": effort if thinks else "none"}

    @classmethod
    def error(cls, error: ApiError) -> Json:
        fields = super().error(error)["error"]
        kind = "api_error" if error.status >= 500 else "invalid_request_error"
        fields["type"] = _ERROR_TYPES.get(error.status, kind)
        return {"type": "error", "error": fields}

    def start(self) -> list[Json]:
        return [{"type": "message_start", "message": self.whole() | {"content": []}}]

    def end(self) -> list[Json]:
        message = self.whole()
        delta = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        change = {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        return [change, {"type": "message_stop"}]

    def whole(self) -> Json:
        parsed = self.parsed
        stop = parsed.choices[0].stop_string
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        reason = self._finish_reason and reasons[self._finish_reason]
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks,
            "stop_reason": "stop_sequence" if stop and reason == "end_turn" else reason,
            "stop_sequence": stop,
            "usage": {
                "input_tokens": parsed.prompt_length - parsed.num_cached,
                "cache_read_input_tokens": parsed.num_cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": parsed.num_generated,
            },
        }

    def _about_block(self, stage: str, **fields: object) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _open(self, kind: str, call: Json | None) -> list[Json]:
        block: Json = {"type": _KINDS[kind][0]}
        if call:
            block |= {"id": call["id"], "name": call["function"]["name"], "input": {}}
        else:
            block |= {block["type"]: ""} | ({} if kind == "content" else {"signature": ""})
        self._blocks.append(dict(block))
        return [self._about_block("start", content_block=block)]

    def _delta(self, kind: str, text: str) -> Json:
        _, delta_type, key = _KINDS[kind]
        return self._about_block("delta", delta={"type": delta_type, key: text})

    def _close(self, kind: str, text: str, is_cut: bool) -> list[Json]:
        block = self._blocks[-1]
        if kind != "call":
            block[block["type"]] = text
        else:
            with suppress(ValueError, RecursionError):  # a call that was cut short has no input
                block["input"] = json.loads(text)
        return [self._about_block("stop")]
