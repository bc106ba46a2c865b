"""The forms that a prompt comes in, and the spellings of messages that chat templates differ on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from drafthead.utils.errors import DraftheadError

Message = Mapping[str, Any]  # its values are JSON
Messages = Sequence[Message]

_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def prompt_items(prompt: object) -> Sequence[Any]:
    """Messages or token ids."""
    if isinstance(prompt, Mapping):
        if "role" in prompt:
            return [prompt]
        if "input_ids" in prompt:
            return _encoded_ids(prompt)
        keys = ", ".join(map(str, prompt))[:200] or "no keys"
        raise DraftheadError(
            f"a dict as a prompt needs a role or input_ids, and this one has {keys}."
        )
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(items, Sequence) or isinstance(items, bytes | bytearray):
        raise DraftheadError(
            f"a prompt is a string, messages or a list of token ids, not {type(prompt).__name__}."
        )
    return items


def _encoded_ids(encoding: Mapping[str, Any]) -> list[int]:
    """Of a tokenizer's output for one text, without its padding."""
    ids = _one_row(encoding["input_ids"], "input_ids")
    if encoding.get("attention_mask") is None:
        return ids
    mask = _one_row(encoding["attention_mask"], "attention_mask")
    if len(mask) != len(ids):
        raise DraftheadError(
            f"the encoding has {len(ids)} input_ids, but an attention_mask of {len(mask)}."
        )
    return [token for token, attended in zip(ids, mask, strict=True) if attended]


def _one_row(values: Any, name: str) -> list[int]:
    row = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(row, list | tuple) and row and not isinstance(row[0], Integral):
        if len(row) > 1:
            raise DraftheadError(
                f"the encoding holds {len(row)} texts. Tokenize each alone, without padding."
            )
        row = row[0]
    if not isinstance(row, list | tuple) or not all(isinstance(item, Integral) for item in row):
        raise DraftheadError(f"the encoding's {name} must be whole numbers.")
    return list(row)


def checked(messages: Sequence[object]) -> list[Message]:
    """Without null fields. What a text model cannot read is refused."""
    result: list[Message] = []
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise DraftheadError(f"each message needs a role, as in {_EXAMPLE}.")
        message = {key: value for key, value in given.items() if value is not None}
        if _has_parts(message):
            message["content"] = [_text_part(part, index) for part in message["content"]]
        calls = message.get("tool_calls", [])
        if not isinstance(calls, list | tuple) or not all(_is_call(call) for call in calls):
            raise DraftheadError(
                f"the tool_calls of message {index} must be a list of functions with names."
            )
        if "content" not in given and message["role"] != "assistant" and not _extras(message):
            raise DraftheadError(f"message {index} has no content. A message is like {_EXAMPLE}.")
        result.append(message)
    return result


def _extras(message: Message) -> bool:
    """Some templates take tools and their results in fields of their own."""
    return any(isinstance(value, list | Mapping) for value in message.values())


def _has_parts(message: Message) -> bool:
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return False
    # A tool's result may be a list of any data.
    typed = bool(content) and all(isinstance(part, Mapping) and "type" in part for part in content)
    return typed or message["role"] != "tool"


def _text_part(part: object, index: int) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise DraftheadError(
            f"message {index} has a content part that is a {type(part).__name__}, not text."
        )
    kind = part.get("type", "text")
    if kind not in _TEXT_PARTS:
        raise DraftheadError(
            f"message {index} has a content part of type {kind}, and only text is supported."
        )
    if not isinstance(part.get("text"), str):
        raise DraftheadError(f'message {index} has a text part without a string under "text".')
    return {**part, "type": "text"}


def _is_call(call: object) -> bool:
    if not isinstance(call, Mapping):
        return False
    function = call.get("function", call)
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def function_of(call: Message) -> Message:
    """The name and the arguments, which stand under "function" or in the call itself."""
    function: Message = call.get("function", call)
    return function


def with_function(call: Message, **changes: object) -> Message:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def text_of(message: Message) -> str:
    content = message.get("content", "")
    if _has_parts(message):
        return "".join(part["text"] for part in content)
    return (
        content
        if isinstance(content, str)
        else json.dumps(content, ensure_ascii=False, default=str)
    )


def texts_of(message: Message) -> list[str]:
    """Of each part. Content that is data, as a tool's may be, has none."""
    content = message.get("content")
    if _has_parts(message):
        return [part["text"] for part in message["content"]]
    return [content] if isinstance(content, str) else []


def with_texts(message: Message, texts: list[str]) -> Message:
    """The inverse of `texts_of`."""
    if _has_parts(message):
        parts = [
            {**part, "text": text} for part, text in zip(message["content"], texts, strict=True)
        ]
        return {**message, "content": parts}
    return {**message, "content": texts[0]} if texts else message


def arguments_object(call: Message) -> object:
    function = function_of(call)
    arguments = function.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise DraftheadError(
            f"the arguments of the call to {function['name']} are not JSON: {error}"
        ) from error


def arguments_text(call: Message) -> str:
    arguments = function_of(call).get("arguments") or {}
    return (
        arguments
        if isinstance(arguments, str)
        else json.dumps(arguments, ensure_ascii=False, default=str)
    )


def calls_as_content(message: Message) -> Message:
    """For a template that knows no tool calls."""
    if not message.get("tool_calls"):
        return message
    lines = [text_of(message)] if text_of(message) else []
    for call in message["tool_calls"]:
        function = {"name": function_of(call)["name"], "arguments": arguments_object(call)}
        lines.append(json.dumps(function, ensure_ascii=False, default=str))
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": "\n".join(lines)}


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Ways to say the same conversation. The first is the caller's own."""
    yield messages
    tried = [messages]
    for calls in messages, _with_call_ids(messages):
        for spell in _as_given, _as_text, _as_parts, _as_text_or_nothing, _as_system:
            spelled = [spell(message) for message in calls]
            if spelled not in tried:
                tried.append(spelled)
                yield spelled


def _as_given(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls" or value}


def _as_text(message: Message) -> Message:
    return {**_as_given(message), "content": text_of(message)}


def _as_parts(message: Message) -> Message:
    return {**_as_given(message), "content": [{"type": "text", "text": text_of(message)}]}


def _as_text_or_nothing(message: Message) -> Message:
    spelled = dict(_as_text(message))
    if message.get("tool_calls") and not spelled["content"]:
        del spelled["content"]
    return spelled


def _as_system(message: Message) -> Message:
    role = "system" if message["role"] == "developer" else message["role"]
    return {**_as_text(message), "role": role}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Each call gets an id of nine letters and digits, the strictest form, and its result
    the same.
    """
    result: list[Message] = []
    # Calls without a result yet, with the ids that they came with.
    waiting: list[tuple[object, Message]] = []
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            waiting = []
            for call in message["tool_calls"]:
                count += 1
                function = {key: function_of(call).get(key) for key in ("name", "arguments")}
                waiting.append(
                    (
                        call.get("id"),
                        {"id": f"call{count:05d}", "type": "function", "function": function},
                    )
                )
            message = {**message, "tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            old_ids = [old_id for old_id, _ in waiting]
            wanted = message.get("tool_call_id")
            _, call = waiting.pop(old_ids.index(wanted) if wanted in old_ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result
