"""Brings the rows of users' files into one shape, whichever convention they follow."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drafthead.training.data.readers.images import (
    beside_images,
    column_images,
    image_columns,
    image_parts,
    with_images,
)
from drafthead.training.data.readers.media import media_keys
from drafthead.training.data.readers.messages import (
    Message,
    as_text,
    function_of,
    is_conversation,
    normalise_message,
)
from drafthead.training.data.readers.records import (
    FIELDS,
    BrokenRow,
    as_list,
    check_depth,
    column_key,
    first_of,
    is_null,
    parse_nested,
    present_fields,
)

_MAIN = ("messages", "prompt", "text")  # a row needs one of these
COLUMNS = tuple(column for name in _MAIN for column in FIELDS[name])
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from|content|value|name)["']\s*:""", re.IGNORECASE
)


@dataclass(frozen=True)
class DataRow:
    """A conversation, or else plain text."""

    place: str  # for error messages
    messages: list[Message] = field(default_factory=list)
    text: str | None = None
    task: str | None = None  # the benchmark groups by it
    tools: list[dict[str, Any]] = field(default_factory=list)
    media: list[str] = field(default_factory=list)  # the keys and parts that are left out

    @property
    def has_images(self) -> bool:
        return any(image_parts(self.messages))

    def content(self) -> dict[str, Any]:
        """Returns what the row says, without a trace of where it came from."""
        values = {
            "messages": self.messages,
            "tools": self.tools,
            "text": self.text,
            "task": self.task,
        }
        return {key: value for key, value in values.items() if value}


def _text_or_messages(value: Any) -> Any:
    """Decodes a prompt or a response that is a list of messages, held as text."""
    if not isinstance(value, str) or not _MESSAGES_AS_TEXT.match(value):
        return value
    try:
        decoded = parse_nested(value, "a list of messages")
    except BrokenRow:
        is_closed = re.search(r"\}\s*\]", value)
        if not is_closed and re.search(r"""["'](user|human|system|assistant)["']""", value):
            raise  # cut short, as by a spreadsheet's limit on a cell
        return value
    return decoded if is_conversation(decoded) else value


def _are_strings(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
    )


def _with_pairs_as_messages(fields: dict[str, Any]) -> dict[str, Any]:
    """Reads the `texts` of The Cauldron and FineVision, each a user's and the assistant's."""
    match fields:
        case {"texts": [{"user": _}, *_] as pairs, **others} if not others.keys() & COLUMNS:
            messages = [
                {"role": role, "content": pair[role]} if isinstance(pair, Mapping) else pair
                for pair in pairs
                for role in ("user", "assistant")
                if not isinstance(pair, Mapping) or role in pair
            ]
            return others | {"messages": messages}
    return fields


def _entries(found: Mapping[str, Any]) -> list[Any]:
    """Returns the row's messages, each still in its own spelling."""
    if "messages" in found:
        listed = parse_nested(found["messages"], "a conversation")
        if not isinstance(listed, list):
            raise BrokenRow(f"a conversation must be a list, not {type(listed).__name__}.")
        return [
            {"role": "user", "content": entry} if isinstance(entry, str) else entry
            for entry in listed
        ]
    prompt = _text_or_messages(found.get("prompt"))
    response = _text_or_messages(found.get("response"))
    if isinstance(prompt, list) and _are_strings(response):
        raise BrokenRow(
            "the prompt and the response are both lists. Write a row for each pair, or use messages."
        )
    entries: list[Any] = []
    for pair in as_list(parse_nested(found.get("history"), "history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BrokenRow("history must be a list of [question, answer] pairs.")
        entries += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if isinstance(prompt, list):
        entries += _entries({"messages": prompt})
    else:
        asked = "\n\n".join(
            as_text(part)
            for part in (prompt, found.get("input"))
            if isinstance(part, str | int | float)
        )
        entries.append({"role": "user", "content": asked})
    if is_conversation(response):
        entries += as_list(response)
    elif isinstance(response, str | int | float):
        entries.append(
            {"role": "assistant", "content": response, "reasoning": found.get("reasoning", "")}
        )
    return entries


def _find(fields: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row's values under the names of `FIELDS`.

    A column that is named by hand serves for nothing else, and has no rival.
    """
    named = {name: column_key(column) for name, column in columns.items()}
    rivals = _MAIN if named.keys() & _MAIN else ()
    free = {key: value for key, value in fields.items() if key not in named.values()}
    found = {name: first_of(free, *usual) for name, usual in FIELDS.items() if name not in rivals}
    found |= {name: fields.get(column) for name, column in named.items()}
    found = {name: value for name, value in found.items() if value is not None}
    if not found.keys() & _MAIN and not ("input" in free and "response" in found):
        wanted = [named[name] for name in rivals if name in named] or COLUMNS
        raise BrokenRow(
            f"it has only {', '.join(fields)[:200]}, but needs one of: {', '.join(wanted)}. "
            "Name another column with data.columns.prompt=NAME.",
            "no prompt",
        )
    return found


def normalise(
    record: Any,
    place: str,
    columns: Mapping[str, Any] | None = None,
    image_folders: Sequence[Path] | None = None,
) -> DataRow | None:
    """Returns a record in normal form, or None if it is empty.

    A bare string is a prompt, and a bare list a conversation. Images are kept if there is a list of
    `image_folders`, in which their paths are looked for.
    """
    check_depth(record)
    if is_null(record):
        return None
    if isinstance(record, str) or is_conversation(record):
        record = {"prompt": record}
        columns = None
    if not isinstance(record, Mapping) and record != []:
        raise BrokenRow(f"a row must be an object or a string, not {type(record).__name__}.")
    if not (fields := present_fields(record or {})):
        return None
    fields = _with_pairs_as_messages(fields)
    found = _find(fields, columns or {})
    is_text = found.keys() & _MAIN == {"text"}
    images = []
    if image_folders is not None:
        keys = image_columns(
            fields, column_key((columns or {})["image"]) if "image" in found else None
        )
        images = column_images(fields, keys)
        fields = beside_images(fields, keys)
        if images and is_text:
            raise BrokenRow(
                "it has an image and text, but no prompt. If the text is one, set data.columns.prompt=text.",
                "no prompt",
            )
    found.pop("image", None)
    task = str(found["task"]) if "task" in found else None
    # Messages are searched as they are read, and tools are JSON that the prompt shows.
    read = [
        value
        for name, value in found.items()
        if isinstance(value, str) or name in ("messages", "tools") or is_conversation(value)
    ]
    media = media_keys({k: v for k, v in fields.items() if not any(v is value for value in read)})
    if is_text:
        if _are_strings(found["text"]):
            raise BrokenRow("text is a list. Write a row for each text.")
        return DataRow(place, text=as_text(found["text"]), task=task, media=media)
    keeps_images = image_folders is not None
    messages = [normalise_message(entry, media, keeps_images) for entry in _entries(found)]
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise BrokenRow("the conversation has no text from the user.", "no prompt")
    if image_folders is not None:
        messages = with_images(messages, images, image_folders)
    if "system" in found and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(found["system"])})
    offered = [
        parse_nested(tool, "a tool") for tool in as_list(parse_nested(found.get("tools"), "tools"))
    ]
    tools = [{"type": "function", "function": function_of(tool, "a tool")} for tool in offered]
    return DataRow(place, messages, task=task, tools=tools, media=media)
