"""Translates OpenAI's Responses API to a chat request and back. Nothing is stored."""

import secrets
from typing import Any

from drafthead.serving.protocol import ApiError, Body, ChatBody, Json, Tool, unsupported
from drafthead.serving.replies import BlockReply, malformed, refuse_others
from drafthead.serving.requests import ParsedRequest

_SHARED = {
    *BlockReply.SHARED,
    *("parallel_tool_calls", "user", "safety_identifier", "prompt_cache_key"),
}
# A prompt that is too long is refused whatever `truncation` says.
_IGNORED = {
    *("store", "metadata", "client_metadata", "service_tier", "stream_options", "truncation"),
    *("prompt_cache_retention", "prompt_cache_options", "max_tool_calls"),
}
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_STATELESS = "This server stores nothing, so send the whole conversation as input."
_PARAMS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}
_ITEMS = "a message, a function_call, a function_call_output or reasoning"
# For each kind of block: its item's type and the prefix of its id, and the name of its text.
_KINDS = {
    "reasoning_content": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


def _content(content: Any) -> Any:
    """Returns content in a chat's form. Its parts are checked with the other messages."""
    if not isinstance(content, list):
        return content
    return [
        part.get("refusal") if isinstance(part, dict) and part.get("type") == "refusal" else part
        for part in content
    ]


def _messages(items: Any) -> list[Json]:
    if not isinstance(items, list):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []

    def answer(field: str) -> Json:
        """Returns the assistant's message that takes a field, as several items make one."""
        last = messages[-1] if messages else {}
        is_open = field == "tool_calls" or not (last.get("content") or last.get("tool_calls"))
        if last.get("role") != "assistant" or not is_open:
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        place = f"item {index} of input"
        match item:
            case {
                "type": "function_call",
                "call_id": id,
                "name": name,
                "arguments": text,
                **others,
            }:
                function = {"name": name, "arguments": text}
                call = {"id": id, "type": "function", "function": function}
                answer("tool_calls").setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output, **others}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
            case {"type": "reasoning"}:
                others = {}
                parts = item.get("content") or item.get("summary")
                for part in parts if isinstance(parts, list) else ():
                    if isinstance(part, dict) and isinstance(text := part.get("text"), str):
                        message = answer("reasoning_content")
                        message["reasoning_content"] = message.get("reasoning_content", "") + text
            case {"role": "assistant", "content": content, **others}:
                answer("content")["content"] = _content(content)
            case {"role": role, "content": content, **others}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise malformed(item, place, "input", _ITEMS)
        refuse_others(others, place, "input", "phase", "name", "parsed_arguments")
    return messages


def _tool(tool: Any, param: str = "tools") -> Json:
    match tool:
        case {"type": "function", "function": dict()}:
            shape = '{"type": "function", "name": ..., "parameters": ...}'
            raise ApiError(400, f"in this API a tool is {shape}, with no key function.", param)
        case {"type": "function", **function}:
            return {"type": "function", "function": {k: v for k, v in function.items() if v}}
        case {"type": str(kind)}:
            problem = f"the tool {kind:.100} is not supported. Give only functions, which you run."
            raise ApiError(400, problem, param)
    raise malformed(tool, "a tool", param, "a function")


def _tool_choice(choice: Any) -> Any:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_tool(tool, "tool_choice") for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _tool(choice, "tool_choice")


class ResponsesReply(BlockReply):
    PARAMS = _PARAMS

    def __init__(self, body: Body, parsed: ParsedRequest, model: str) -> None:
        super().__init__(body, parsed, model)
        self._items: list[Json] = []
        self._num_events = 0

    @classmethod
    def translate(cls, given: Json) -> Json:
        chat: Json = {"add_generation_prompt": True}
        for name, value in given.items():
            match name, value:
                case "input", _:
                    chat["messages"] = _messages(value)
                case "max_output_tokens", _:
                    chat["max_tokens"] = value
                case "tools", list():
                    chat["tools"] = list(map(_tool, value))
                case "tool_choice", _:
                    chat["tool_choice"] = _tool_choice(value)
                case "reasoning", {**fields}:
                    chat["reasoning_effort"] = fields.pop("effort", None)
                    refuse_others(fields, name, name, "summary", "generate_summary", "context")
                case "text", {**fields}:
                    form = chat["response_format"] = fields.pop("format", None)
                    if isinstance(form, dict) and form.get("type") == "json_schema":
                        chat["response_format"] = {"type": "json_schema", "json_schema": form}
                    refuse_others(fields, name, name, "verbosity")
                case "include", list() if "message.output_text.logprobs" not in value:
                    pass
                case ("instructions", str()) | ("background", False) | ("top_logprobs", 0):
                    pass
                case _ if name in _SHARED:
                    chat[name] = value
                case _ if name in _STATEFUL:
                    raise unsupported(name, hint=_STATELESS)
                case _ if name not in _IGNORED:
                    known = ["input", "instructions", "tools", "include", *_PARAMS.values()]
                    raise unsupported(name, [*known, *_SHARED], _PARAMS)
        if instructions := given.get("instructions"):
            system = {"role": "system", "content": instructions}
            chat["messages"] = [system, *chat.get("messages", ())]
        if not chat.get("messages"):
            raise ApiError(400, "input is missing or empty.", "input")
        return chat

    def event(self, data: Json) -> str:
        self._num_events += 1
        return super().event(data | {"sequence_number": self._num_events - 1})

    def start(self) -> list[Json]:
        response: Json = self._response("in_progress") | {"output": []}
        return [{"type": f"response.{k}", "response": response} for k in ("created", "in_progress")]

    def end(self) -> list[Json]:
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def fail(self, error: ApiError) -> list[Json]:
        cause = {"error": {"code": "server_error", "message": str(error)}}
        return [{"type": "response.failed", "response": self._response("failed") | cause}]

    def whole(self) -> Json:
        parsed = self.parsed
        is_cut = self._finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": parsed.prompt_length,
                "input_tokens_details": {
                    "cached_tokens": parsed.num_cached,
                    "cache_write_tokens": 0,
                },
                "output_tokens": parsed.num_generated,
                "output_tokens_details": {"reasoning_tokens": parsed.num_reasoning},
                "total_tokens": parsed.prompt_length + parsed.num_generated,
            },
        }

    def _response(self, status: str) -> Json:
        body = self.body
        assert isinstance(body, ChatBody)
        choice: object = body.tool_choice
        if not isinstance(choice, str):
            mode = "required" if body.must_call else "auto"
            choice = _flat(choice) if isinstance(choice, Tool) else mode
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "output": self._items,
            "tools": list(map(_flat, body.tools)),
            "tool_choice": choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
        }

    def _about_item(self, event: str, kind: str, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        place |= {} if kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if event.startswith("output_text") else {}
        return {"type": f"response.{event}", **place, **fields}

    def _item_event(self, stage: str) -> Json:
        place = {"output_index": len(self._items) - 1, "item": self._items[-1]}
        return {"type": f"response.output_item.{stage}", **place}

    def _open(self, kind: str, call: Json | None) -> list[Json]:
        item_type, prefix, _ = _KINDS[kind]
        item: Json = {"type": item_type, "id": f"{prefix}_{secrets.token_hex(12)}"}
        if call:
            item |= {"call_id": call["id"], "name": call["function"]["name"], "arguments": ""}
        elif kind == "content":
            item |= {"role": "assistant", "content": []}
        else:
            item |= {"summary": [], "content": []}
        self._items.append(item | {"status": "in_progress"})
        events = [self._item_event("added")]
        if not call:
            events.append(self._about_item("content_part.added", kind, part=_part(kind, "")))
        return events

    def _delta(self, kind: str, text: str) -> Json:
        return self._about_item(f"{_KINDS[kind][2]}.delta", kind, delta=text)

    def _close(self, kind: str, text: str, is_cut: bool) -> list[Json]:
        done = f"{_KINDS[kind][2]}.done"
        item = self._items[-1] = self._items[-1] | {
            "status": "incomplete" if is_cut else "completed"
        }
        if kind == "call":
            item["arguments"] = text
            events = [self._about_item(done, kind, name=item["name"], arguments=text)]
        else:
            item["content"] = [_part(kind, text)]
            events = [
                self._about_item(done, kind, text=text),
                self._about_item("content_part.done", kind, part=_part(kind, text)),
            ]
        return [*events, self._item_event("done")]


def _part(kind: str, text: str) -> Json:
    part: Json = {"type": _KINDS[kind][2], "text": text}
    return part | {"annotations": []} if kind == "content" else part


def _flat(tool: Tool) -> Json:
    return {"type": "function", **tool.function.model_dump()}
