"""One shape for the rows of users' files, whichever convention they follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from drafthead._errors import DraftheadError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function"),
}
_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_ANSWERS = ("response", "output", "answer", "completion")
COLUMNS = (*_CONVERSATIONS, "turns", *_PROMPTS, "text")


@dataclass(frozen=True)
class DataRow:
    """A conversation, or else plain text."""

    place: str  # for error messages
    messages: list[dict[str, str]] = field(default_factory=list)
    text: str | None = None
    task: str | None = None  # the benchmark groups by it


def _present(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Without regard to the case of keys, and without null or blank fields."""
    filled = {key: value for key, value in record.items() if value is not None and value != []}
    return {str(key).strip().lower(): v for key, v in filled.items() if not isinstance(v, str) or v.strip()}


def _first(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _text(value: Any) -> str:
    if isinstance(value, list):  # content parts
        parts = [_present(part) if isinstance(part, Mapping) else {"text": part} for part in value]
        texts = [part for part in parts if part.get("type", "text") == "text"]
        return "".join(_text(_first(part, ("text", "value")) or "") for part in texts)
    if not isinstance(value, str | int | float):
        raise DraftheadError(f"expected text, not {type(value).__name__}.")
    return str(value)


def _message(entry: Any) -> dict[str, str]:
    fields = _present(entry) if isinstance(entry, Mapping) else {}
    speaker = str(_first(fields, ("role", "from"))).strip().lower()
    role = next((role for role, spellings in _ROLES.items() if speaker in spellings), None)
    if role is None:
        raise DraftheadError(f"a message needs a role ({', '.join(_ROLES)}), but this is {str(entry)[:60]}.")
    content = _first(fields, ("content", "value", "text"))
    return {"role": role, "content": "" if content is None else _text(content)}


def _messages(fields: Mapping[str, Any]) -> list[dict[str, str]]:
    prompt, listed = _first(fields, _PROMPTS), _first(fields, (*_CONVERSATIONS, "turns"))
    if listed is None and isinstance(prompt, list):
        listed = prompt
    if listed is not None:
        if not isinstance(listed, list):
            raise DraftheadError(f"a conversation must be a list, not {type(listed).__name__}.")
        return [{"role": "user", "content": entry} if isinstance(entry, str) else _message(entry) for entry in listed]
    if prompt is None:
        raise DraftheadError(f"it has only {', '.join(fields)}, but needs one of: {', '.join(COLUMNS)}.")
    asked = "\n\n".join(_text(part) for part in (prompt, fields.get("input")) if part is not None)
    answer = _first(fields, _ANSWERS)
    answered = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else []
    return [{"role": "user", "content": asked}, *answered]


def normalise(record: Any, place: str) -> DataRow | None:
    """None for an empty row. A bare string is a prompt."""
    try:
        if not isinstance(record, Mapping | str):
            raise DraftheadError(f"a row must be an object or a string, not {type(record).__name__}.")
        fields = _present({"prompt": record} if isinstance(record, str) else record)
        if not fields:
            return None
        label = _first(fields, ("task", "category"))
        task = None if label is None else str(label)
        if [name for name in COLUMNS if name in fields] == ["text"]:
            return DataRow(place, text=_text(fields["text"]), task=task)
        messages = _messages(fields)
        if not any(message["role"] == "user" and message["content"] for message in messages):
            raise DraftheadError("the conversation has no text from the user.")
        if "system" in fields and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(fields["system"])})
        return DataRow(place, messages, task=task)
    except DraftheadError as error:
        raise DraftheadError(f"{place}: {error}") from error
