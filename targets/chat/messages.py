"""Checks messages, and reads their parts."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from drafthead.targets.chat.image_parts import image_part, is_image_part
from drafthead.targets.vision.pictures import MAX_IMAGES, Picture
from drafthead.utils.errors import DraftheadError

Message = Mapping[str, Any]  # its values are JSON
Messages = Sequence[Message]

_MAX_VALUES = 200_000  # of JSON, in a conversation with its tools and template variables
_MAX_PARTS = 16_384  # text parts and tool calls of a conversation
_TEXT_PARTS = ("text", "input_text", "output_text")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_MEDIA = ("image", "audio", "video", "file", "attachment")  # how such keys begin
_ARGUMENTS = ("arguments", "parameters", "args", "input")
# Keys that say something about a message, a part or a call, and nothing to the model.
_LABELS = {
    *("type", "id", "index", "name", "tool_name", "tool_call_id", "status", "timestamp", "weight"),
    *("metadata", "cache_control", "provider_specific_fields", "annotations", "citations"),
    *("logprobs", "parsed", "parsed_arguments"),
}
# Templates leave out earlier reasoning on purpose.
_REASONING = {"reasoning_content", "reasoning", "reasoning_details", "thinking", "thinking_blocks"}


def check_size(value: object) -> None:
    """Refuses JSON that has too many values to render quickly."""
    values = [value]
    for item in values:
        if isinstance(item, Mapping | list | tuple):
            values += item.values() if isinstance(item, Mapping) else item
            if len(values) > _MAX_VALUES:
                raise DraftheadError(
                    f"the messages and tools hold more than {_MAX_VALUES:,} JSON values."
                )


def checked(messages: Sequence[object]) -> list[Message]:
    """Returns the messages in OpenAI's current form, without null fields.

    Each image becomes a `Picture`. What is neither text nor an image is refused.
    """
    result: list[Message] = []
    num_parts = 0
    has_legacy_call = False
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise DraftheadError(f"each message needs a role, as in {_EXAMPLE}.")
        message = {key: value for key, value in given.items() if value is not None}
        for key in other_keys(message):
            if str(key).startswith(_MEDIA):
                raise DraftheadError(
                    f"message {index} has {key:.100}. Only its content is read, whose parts may be "
                    "text and images."
                )
        if not message.get("content") and isinstance(message.get("refusal"), str):
            message["content"] = message.pop("refusal")
        if message.get("function_call") and not message.get("tool_calls"):
            message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
            has_legacy_call = True
        if has_legacy_call and message["role"] == "function":
            message["role"] = "tool"
        if _has_parts(message):
            message["content"] = _parts(message, index)
            num_parts += len(message["content"])
        if "tool_calls" in message:
            calls = message["tool_calls"]
            if not isinstance(calls, list | tuple):
                raise DraftheadError(f"the tool_calls of message {index} must be a list.")
            message["tool_calls"] = [checked_call(call, f"message {index}") for call in calls]
            num_parts += len(calls)
        if num_parts > _MAX_PARTS:
            raise DraftheadError(
                f"the messages have more than {_MAX_PARTS:,} text parts and tool calls."
            )
        # Some templates take tools and their results in fields of their own.
        has_fields = any(isinstance(value, list | Mapping) for value in message.values())
        if "content" not in given and message["role"] != "assistant" and not has_fields:
            raise DraftheadError(f"message {index} has no content. A message is like {_EXAMPLE}.")
        result.append(message)
    if (total := len(pictures_of(result))) > MAX_IMAGES:
        raise DraftheadError(f"the messages have {total:,} images, and the limit is {MAX_IMAGES}.")
    return result


def _filled_keys(fields: Message, *known: str) -> list[str]:
    return [
        key
        for key, value in fields.items()
        if key not in _LABELS
        and key not in known
        and not (isinstance(value, str | int | list | tuple | Mapping | None) and not value)
    ]


def other_keys(message: Message) -> list[str]:
    """Returns the keys that carry content beside a message's text, calls and reasoning."""
    reasoning = _REASONING if message["role"] == "assistant" else ()
    return _filled_keys(message, "role", "content", "tool_calls", *reasoning)


def has_data(message: Message) -> bool:
    """Returns whether the content is other JSON than text, as a tool's result may be."""
    return not isinstance(message.get("content", ""), str) and not _has_parts(message)


def _has_parts(message: Message) -> bool:
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return False
    # A tool's result may be a list of any data.
    typed = bool(content) and all(isinstance(part, Mapping) and "type" in part for part in content)
    return typed or message["role"] != "tool" or any(map(is_image_part, content))


def _parts(message: Message, index: int) -> list[Message]:
    parts: list[Message] = []
    numbers = count(1)
    for part in message["content"]:
        if not is_image_part(part):
            parts.append(_text_part(part, index))
        elif message["role"] in ("user", "tool"):
            parts.append(image_part(part, f"image {next(numbers)} of message {index}"))
        else:
            raise DraftheadError(
                f"message {index} has an image, which only the user or a tool can show."
            )
    return parts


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
            f"message {index} has a content part of type {kind}. Only text and images are read."
        )
    if not isinstance(part.get("text"), str):
        raise DraftheadError(f'message {index} has a text part without a string under "text".')
    for key in _filled_keys(part, "text"):
        raise DraftheadError(
            f"message {index} has a text part with {key!s:.100}, which would not be read."
        )
    return {**part, "type": "text"}


def checked_call(call: Any, place: str) -> Message:
    """Returns a tool call with its arguments under that name, however it spelt them."""
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise DraftheadError(f"the tool_calls of {place} must be functions with names.")
    keys = _filled_keys(function)
    if not keys or keys == ["arguments"]:
        return dict(call)
    if len(keys) > 1 or keys[0] not in _ARGUMENTS:
        raise DraftheadError(
            f"a call in {place} has {', '.join(map(str, keys)):.100}, and not just arguments."
        )
    renamed = {key: value for key, value in function.items() if key != keys[0]}
    renamed["arguments"] = function[keys[0]]
    return {**call, "function": renamed} if "function" in call else renamed


def function_of(call: Message) -> Message:
    """Returns a call's name and arguments, which stand under "function" or in the call itself."""
    function: Message = call.get("function", call)
    return function


def with_function(call: Message, **changes: object) -> Message:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def pictures_of(messages: Messages) -> list[Picture]:
    """Lists the images of messages that are `checked`."""
    parts = (part for message in messages if _has_parts(message) for part in message["content"])
    return [part["image"] for part in parts if is_image_part(part)]


def joined_content(*pieces: str | Message) -> str | list[Message]:
    """Joins texts and the contents of messages, into a string unless they have images."""
    parts: list[Message] = []
    for piece in pieces:
        if not isinstance(piece, str) and pictures_of([piece]):
            parts += piece["content"]
        elif text := piece if isinstance(piece, str) else text_of(piece):
            parts.append({"type": "text", "text": text})
    joined: list[Message] = []  # since templates trim each part, neighbouring texts become one
    for is_image, run in groupby(parts, is_image_part):
        own = list(run)
        joined += own if is_image else [{"type": "text", "text": "".join(p["text"] for p in own)}]
    return joined if any(map(is_image_part, joined)) else "".join(p["text"] for p in joined)


def text_of(message: Message) -> str:
    """Returns the content as text, without any images."""
    content = message.get("content", "")
    if _has_parts(message):
        return "".join(texts_of(message))
    return (
        content
        if isinstance(content, str)
        else json.dumps(content, ensure_ascii=False, default=str)
    )


def texts_of(message: Message) -> list[str]:
    """Returns the text of each part. Content that is data, as a tool's may be, has none."""
    content = message.get("content")
    if _has_parts(message):
        return [part["text"] for part in message["content"] if not is_image_part(part)]
    return [content] if isinstance(content, str) else []


def with_texts(message: Message, texts: list[str]) -> Message:
    """Returns the message with other texts in the places of those that `texts_of` gives."""
    if _has_parts(message):
        new = iter(texts)
        parts = [
            part if is_image_part(part) else {**part, "text": next(new)}
            for part in message["content"]
        ]
        return {**message, "content": parts}
    return {**message, "content": texts[0]} if texts else message


def arguments_object(call: Message) -> object:
    """Returns a call's arguments as a dict. Text that is no JSON object goes under a key."""
    arguments = function_of(call).get("arguments") or {}
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments), dict):
            return parsed
    return {"raw_arguments": arguments}


def arguments_text(call: Message) -> str:
    arguments = function_of(call).get("arguments") or {}
    return (
        arguments
        if isinstance(arguments, str)
        else json.dumps(arguments, ensure_ascii=False, default=str)
    )


def calls_as_content(message: Message, escape: Callable[[str], str]) -> Message:
    """Returns the message with its calls as lines of JSON, for a template that knows no calls."""
    if not message.get("tool_calls"):
        return message
    lines = [text_of(message)] if text_of(message) else []
    for call in message["tool_calls"]:
        function = {"name": function_of(call)["name"], "arguments": arguments_object(call)}
        lines.append(escape(json.dumps(function, ensure_ascii=False, default=str)))
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": "\n".join(lines)}
