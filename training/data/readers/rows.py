"""One shape for the rows of users' files, whichever convention they follow."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from drafthead.training.data.readers.literals import decode
from drafthead.training.data.readers.media import media_keys
from drafthead.utils.errors import DraftheadError

MAX_CHARACTERS, MAX_DEPTH = 4_000_000, 64  # of one row
Message = dict[str, Any]  # as transformers' chat templates take it
# (place, record). A `BrokenRow` stands for a record that could not be parsed, after which reading
# can go on.
Records = Iterator[tuple[str, Any]]

# What a row can hold, and the columns that it is looked for in.
FIELDS = {
    "messages": ("messages", "conversations", "conversation", "turns"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "text": ("text",),
    "input": ("input", "context"),
    "response": ("response", "output", "answer", "completion", "solution"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "task": ("task", "category"),
}
_MAIN = ("messages", "prompt", "text")  # a row needs one of these
COLUMNS = tuple(column for name in _MAIN for column in FIELDS[name])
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
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from|content|value|name)["']\s*:""", re.IGNORECASE
)


class BrokenRow(DraftheadError):
    """A fault that leaves the other rows readable. Skipped rows are counted by `reason`."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message)
        self.reason = reason


def too_large() -> BrokenRow:
    return BrokenRow(f"the row is over the limit of {MAX_CHARACTERS:,} characters.", "too large")


def too_deep() -> BrokenRow:
    return BrokenRow(f"nested too deeply: the limit is {MAX_DEPTH} levels.", "nested too deeply")


@dataclass(frozen=True)
class DataRow:
    """A conversation, or else plain text."""

    place: str  # for error messages
    messages: list[Message] = field(default_factory=list)
    text: str | None = None
    task: str | None = None  # the benchmark groups by it
    tools: list[dict[str, Any]] = field(default_factory=list)
    media: list[str] = field(default_factory=list)  # the keys and parts that are not text

    def content(self) -> dict[str, Any]:
        """What the row says, without a trace of where it came from."""
        values = {
            "messages": self.messages,
            "tools": self.tools,
            "text": self.text,
            "task": self.task,
        }
        return {key: value for key, value in values.items() if value}


def column_key(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, Mapping | list):
        if depth > MAX_DEPTH:
            raise too_deep()
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_depth(item, depth + 1)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def _filled(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Without its own null fields. Those further in stay: in a tool's JSON, a null is a value."""
    return {key: value for key, value in record.items() if not _is_null(value)}


def _present(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Without regard to the case of keys, and without null or blank fields."""
    fields = _filled(record).items()
    return {
        column_key(key): v for key, v in fields if (v.strip() if isinstance(v, str) else v != [])
    }


def _without(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names}


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _parsed(value: Any, what: str) -> Any:
    """Tables, and data sets that avoid ragged columns, hold nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        decoded = decode(value)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        cause = str(error).partition(";")[0]  # what follows is advice for programmers
        raise BrokenRow(
            f"{what} must be a list or JSON text, but is {value[:40]!r} ({cause})."
        ) from error
    _check_depth(decoded)
    return decoded


def _text_or_messages(value: Any) -> Any:
    """A prompt or a response may be a list of messages, which a table holds as text."""
    if not isinstance(value, str) or not _MESSAGES_AS_TEXT.match(value):
        return value
    try:
        decoded = _parsed(value, "a list of messages")
    except BrokenRow:
        is_closed = re.search(r"\}\s*\]", value)
        if not is_closed and re.search(r"""["'](user|human|system|assistant)["']""", value):
            raise  # cut short, as by a spreadsheet's limit on a cell
        return value
    return decoded if _is_conversation(decoded) else value


def _are_strings(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_text(part) for kind, part in _parts(value) if kind == "text")
    if not isinstance(value, str | int | float):
        raise BrokenRow(f"expected text, not {type(value).__name__}.")
    return str(value)


def _parts(content: Any) -> list[tuple[str, Any]]:
    """(text, reasoning, call or media; its value) for each part of a message's content."""
    parts = []
    for part in (
        content if isinstance(content, list) else [] if content is None else [_text(content)]
    ):
        given = _filled(part if isinstance(part, Mapping) else {"text": part})
        fields = {column_key(key): value for key, value in given.items()}
        kind = column_key(fields.get("type", "text"))
        value = _first(fields, *_PART_TEXT)
        if kind in ("tool_call", "tool_use", "function_call"):
            parts.append(("call", value or fields.get(kind) or fields))
        elif kind in ("text", "input_text", "output_text", "tool_result", "reasoning", "thinking"):
            is_reasoning = kind in FIELDS["reasoning"]
            parts.append(("reasoning" if is_reasoning else "text", "" if value is None else value))
            parts += [("media", key) for key in media_keys(_without(fields, _PART_TEXT))]
            if isinstance(value, list):
                parts += [inner for inner in _parts(value) if inner[0] == "media"]
        else:
            parts.append(("media", kind))
    return parts


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = _filled(entry).get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BrokenRow(f"{what} needs a name, but this is {str(entry)[:60]}.")
    return {key: value for key, value in _filled(function).items() if key != "type"}


def _call(entry: Any) -> dict[str, Any]:
    function = _function(entry, "a tool call")
    arguments = _parsed(
        _first(function, "arguments", "parameters", "input") or {}, "a tool call's arguments"
    )
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": str(entry["id"])} if "id" in _filled(entry) else {})


def _message(entry: Any, media: list[str]) -> Message:
    fields = _present(entry) if isinstance(entry, Mapping) else {}
    speaker = column_key(_first(fields, "role", "from"))
    role = next((role for role, spellings in _ROLES.items() if speaker in spellings), None)
    if role is None:
        raise BrokenRow(
            f"a message needs a role ({', '.join(_ROLES)}), but this is {str(entry)[:60]}.",
            "unknown role",
        )
    content = _first(fields, "content", "value", "text")
    if not set(map(column_key, _filled(entry))) & _BODY and fields.keys() - {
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
    media += [value for kind, value in parts if kind == "media"]
    media += media_keys(_without(fields, {*_BODY, "name"}))
    text, thought = (
        "".join(_text(v) for kind, v in parts if kind == wanted) for wanted in ("text", "reasoning")
    )
    if role != "assistant":
        labels = ("name", "tool_call_id") if role == "tool" else ()
        return {"role": role, "content": text} | {
            key: _text(fields[key]) for key in labels if key in fields
        }
    thought = thought or _text(_first(fields, *FIELDS["reasoning"]) or "")
    if not thought and (inline := _THOUGHT.match(text)):
        thought = inline[1].strip("\n")
        text = text[inline.end() :]
    groups = [
        _first(fields, "tool_calls", "function_call"),
        *(value for kind, value in parts if kind == "call"),
    ]
    calls = [_call(call) for group in groups for call in _listed(_parsed(group, "a tool call"))]
    extras = {"reasoning_content": thought, "tool_calls": calls}
    return {"role": role, "content": text} | {key: value for key, value in extras.items() if value}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(is_message(item) for item in value)


def is_message(value: Any) -> bool:
    keys = set(map(column_key, _filled(value))) if isinstance(value, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


def _entries(found: Mapping[str, Any]) -> list[Any]:
    """The row's messages, each still in its own spelling."""
    if "messages" in found:
        listed = _parsed(found["messages"], "a conversation")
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
    for pair in _listed(_parsed(found.get("history"), "history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BrokenRow("history must be a list of [question, answer] pairs.")
        entries += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if isinstance(prompt, list):
        entries += _entries({"messages": prompt})
    else:
        asked = "\n\n".join(
            _text(part)
            for part in (prompt, found.get("input"))
            if isinstance(part, str | int | float)
        )
        entries.append({"role": "user", "content": asked})
    if _is_conversation(response):
        entries += _listed(response)
    elif isinstance(response, str | int | float):
        entries.append(
            {"role": "assistant", "content": response, "reasoning": found.get("reasoning", "")}
        )
    return entries


def _find(fields: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of `FIELDS`.

    A column that is named by hand serves for nothing else, and has no rival.
    """
    named = {name: column_key(column) for name, column in columns.items()}
    rivals = _MAIN if named.keys() & _MAIN else ()
    free = {key: value for key, value in fields.items() if key not in named.values()}
    found = {name: _first(free, *usual) for name, usual in FIELDS.items() if name not in rivals}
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


def normalise(record: Any, place: str, columns: Mapping[str, Any] | None = None) -> DataRow | None:
    """None for an empty row. A bare string is a prompt, and a bare list a conversation."""
    _check_depth(record)
    if _is_null(record):
        return None
    if isinstance(record, str) or _is_conversation(record):
        record = {"prompt": record}
        columns = None
    if not isinstance(record, Mapping) and record != []:
        raise BrokenRow(f"a row must be an object or a string, not {type(record).__name__}.")
    if not (fields := _present(record or {})):
        return None
    found = _find(fields, columns or {})
    task = str(found["task"]) if "task" in found else None
    # Messages are searched as they are read, and tools are JSON that the prompt shows.
    read = [
        value
        for name, value in found.items()
        if isinstance(value, str) or name in ("messages", "tools") or _is_conversation(value)
    ]
    media = media_keys({k: v for k, v in fields.items() if not any(v is value for value in read)})
    if found.keys() & _MAIN == {"text"}:
        if _are_strings(found["text"]):
            raise BrokenRow("text is a list. Write a row for each text.")
        return DataRow(place, text=_text(found["text"]), task=task, media=media)
    messages = [_message(entry, media) for entry in _entries(found)]
    if not any(message["role"] == "user" and message["content"] for message in messages):
        raise BrokenRow("the conversation has no text from the user.", "no prompt")
    if "system" in found and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(found["system"])})
    offered = [_parsed(tool, "a tool") for tool in _listed(_parsed(found.get("tools"), "tools"))]
    tools = [{"type": "function", "function": _function(tool, "a tool")} for tool in offered]
    return DataRow(place, messages, task=task, tools=tools, media=media)
