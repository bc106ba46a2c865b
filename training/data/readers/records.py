"""The raw records that every parser yields: their limits, their faults and their fields."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from drafthead.training.data.readers.literals import decode
from drafthead.utils.errors import DraftheadError

MAX_CHARACTERS, MAX_DEPTH = 4_000_000, 64  # of one row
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
    "image": (),  # `images.py` knows its usual columns
    "task": ("task", "category"),
}


class BrokenRow(DraftheadError):
    """A fault that leaves the other rows readable. Skipped rows are counted by `reason`."""

    def __init__(self, message: str, reason: str = "malformed") -> None:
        super().__init__(message)
        self.reason = reason


def too_large() -> BrokenRow:
    return BrokenRow(f"the row is over the limit of {MAX_CHARACTERS:,} characters.", "too large")


def too_deep() -> BrokenRow:
    return BrokenRow(f"nested too deeply: the limit is {MAX_DEPTH} levels.", "nested too deeply")


def column_key(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, Mapping | list):
        if depth > MAX_DEPTH:
            raise too_deep()
        for item in value.values() if isinstance(value, Mapping) else value:
            check_depth(item, depth + 1)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def without_nulls(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Removes a record's own null fields. Those further in stay, as in a tool's JSON."""
    return {key: value for key, value in record.items() if not is_null(value)}


def present_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the fields that are neither null nor blank, under normalised keys."""
    fields = without_nulls(record).items()
    return {
        column_key(key): v for key, v in fields if (v.strip() if isinstance(v, str) else v != [])
    }


def without_keys(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names}


def first_of(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def parse_nested(value: Any, what: str) -> Any:
    """Decodes a nested value that is held as JSON text, as tables and some data sets do."""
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
    check_depth(decoded)
    return decoded


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
