"""Brings one message, in any data set's spelling, into the form that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from drafthead.targets.chat.image_parts import IMAGE_PARTS, source_of
from drafthead.training.data.readers.media import media_keys
from drafthead.training.data.readers.records import (
    FIELDS,
    BrokenRow,
    as_list,
    column_key,
    first_of,
    parse_nested,
    present_fields,
    without_keys,
    without_nulls,
)
from drafthead.utils.errors import DraftheadError

Message = dict[str, Any]  # as transformers' chat templates take it
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "model",
        "bot",
        "bing",
        "bard",
        "function_call",
        "tool_call",
    ),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_BODY = {"content", "value", "text", "tool_calls", "function_call", *FIELDS["reasoning"]}
_PART_TEXT = ("text", "value", "content", "thinking")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(as_text(part) for kind, part in _parts(value) if kind == "text")
    if not isinstance(value, str | int | float):
        raise BrokenRow(f"expected text, not {type(value).__name__}.")
    return str(value)


def _parts(content: Any) -> list[tuple[str, Any]]:
    """Returns the kind (text, reasoning, call, image or media) and value of each part of a content."""
    parts: list[tuple[str, Any]] = []
    for part in (
        content if isinstance(content, list) else [] if content is None else [as_text(content)]
    ):
        given = without_nulls(part if isinstance(part, Mapping) else {"text": part})
        fields = {column_key(key): value for key, value in given.items()}
        kind = column_key(fields.get("type", "text"))
        value = first_of(fields, *_PART_TEXT)
        if kind in IMAGE_PARTS or ("type" not in fields and value is None and "image" in fields):
            parts.append(("image", fields))
        elif kind in ("tool_call", "tool_use", "function_call"):
            parts.append(("call", value or fields.get(kind) or fields))
        elif kind in ("text", "input_text", "output_text", "tool_result", "reasoning", "thinking"):
            is_reasoning = kind in FIELDS["reasoning"]
            parts.append(("reasoning" if is_reasoning else "text", "" if value is None else value))
            parts += [("media", key) for key in media_keys(without_keys(fields, _PART_TEXT))]
            if isinstance(value, list):
                parts += [inner for inner in _parts(value) if inner[0] in ("media", "image")]
        else:
            parts.append(("media", kind))
    return parts


def function_of(entry: Any, what: str) -> dict[str, Any]:
    function = without_nulls(entry).get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BrokenRow(f"{what} needs a name, but this is {str(entry)[:60]}.")
    return {key: value for key, value in without_nulls(function).items() if key != "type"}


def _call(entry: Any) -> dict[str, Any]:
    function = function_of(entry, "a tool call")
    arguments = parse_nested(
        first_of(function, "arguments", "parameters", "input") or {}, "a tool call's arguments"
    )
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": str(entry["id"])} if "id" in without_nulls(entry) else {})


def _content(parts: list[tuple[str, Any]]) -> list[Message]:
    try:
        return [
            {"type": "image", "image": source_of(value, "an image part")}
            if kind == "image"
            else {"type": "text", "text": as_text(value)}
            for kind, value in parts
            if kind == "image" or (kind == "text" and value != "")
        ]
    except DraftheadError as error:
        raise BrokenRow(str(error)) from None


def normalise_message(entry: Any, media: list[str], keeps_images: bool = False) -> Message:
    """Returns a message, and adds to `media` the names of whatever of those it leaves out."""
    fields = present_fields(entry) if isinstance(entry, Mapping) else {}
    speaker = column_key(first_of(fields, "role", "from"))
    role = next((role for role, spellings in _ROLES.items() if speaker in spellings), None)
    if role is None:
        raise BrokenRow(
            f"a message needs a role ({', '.join(_ROLES)}), but this is {str(entry)[:60]}.",
            "unknown role",
        )
    content = first_of(fields, "content", "value", "text")
    if not set(map(column_key, without_nulls(entry))) & _BODY and fields.keys() - {
        "role",
        "from",
        "name",
        "tool_call_id",
    }:
        raise BrokenRow(
            f"a message needs its text under content or value, but has only {', '.join(fields)}."
        )
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = [("call", content)] if speaker.endswith("_call") else _parts(content)
    if keeps_images and role == "user" and isinstance(fields.get("images"), list):  # Ollama's
        parts = [*(("image", {"image": one}) for one in fields.pop("images")), *parts]
    images = [column_key(value.get("type", "image")) for kind, value in parts if kind == "image"]
    shows_images = bool(images) and keeps_images and role in ("user", "tool")
    media += [value for kind, value in parts if kind == "media"] + images * (not shows_images)
    media += media_keys(without_keys(fields, {*_BODY, "name"}))
    text, thought = (
        "".join(as_text(v) for kind, v in parts if kind == wanted)
        for wanted in ("text", "reasoning")
    )
    if role != "assistant":
        labels = ("name", "tool_call_id") if role == "tool" else ()
        return {"role": role, "content": _content(parts) if shows_images else text} | {
            key: as_text(fields[key]) for key in labels if key in fields
        }
    thought = thought or as_text(first_of(fields, *FIELDS["reasoning"]) or "")
    if not thought and (inline := _THOUGHT.match(text)):
        thought = inline[1].strip("\n")
        text = text[inline.end() :]
    groups = [
        first_of(fields, "tool_calls", "function_call"),
        *(value for kind, value in parts if kind == "call"),
    ]
    calls = [
        _call(call) for group in groups for call in as_list(parse_nested(group, "a tool call"))
    ]
    extras = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": role, "content": text} | {key: value for key, value in extras.items() if value}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(is_message(item) for item in value)


def is_message(value: Any) -> bool:
    keys = set(map(column_key, without_nulls(value))) if isinstance(value, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})
