"""Reads JSON and JSON Lines, a record at a time and each with its line.

`json` decodes every value. Only the brackets around the rows are walked here, so that memory does
not grow with the file and a broken line of JSON Lines can be skipped.
"""

import json
import re
from collections.abc import Collection
from typing import Any, TextIO

from drafthead.training.data.readers.messages import is_message
from drafthead.training.data.readers.records import (
    FIELDS,
    MAX_CHARACTERS,
    BrokenRow,
    Records,
    column_key,
    too_deep,
    too_large,
)
from drafthead.utils.errors import DraftheadError

_FILLED = re.compile(r"\S")
_NEXT_ROW = re.compile(r'(?<=\n)[{\["]')
_DECODER = json.JSONDecoder()
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances")  # as in {"data": [rows]}


class _Cursor:
    """Moves through a text, and always has more than the longest row in memory ahead of it."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.at = 0  # in `text`
        self.passed = 0  # characters of the file
        self.line = 1
        self.ended = False
        self.move(0)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.passed += to - self.at
        self.at = to
        if not self.ended and len(self.text) - to < MAX_CHARACTERS + 100:
            more = self.file.read(MAX_CHARACTERS + 100)
            self.text = self.text[to:] + more
            self.at = 0
            self.ended = not more

    def seek(self, pattern: re.Pattern[str] = _FILLED, skip: int = 0) -> str:
        """Moves to the next match and gives its first character, or nothing at the end."""
        while not (found := pattern.search(self.text, self.at + skip)) and not self.ended:
            self.move(max(len(self.text) - 1, self.at))
            skip = 0
        self.move(found.start() if found else len(self.text))
        return self.text[self.at : self.at + 1]

    def peek(self) -> tuple[Any, int]:
        """Returns the value that starts here, and where it ends."""
        try:
            value, end = _DECODER.raw_decode(self.text, self.at)
        except RecursionError:
            raise too_deep() from None
        except json.JSONDecodeError as error:
            raise self._fault(error) from None
        except ValueError:
            raise BrokenRow("a number has thousands of digits.", "not valid JSON") from None
        if end - self.at > MAX_CHARACTERS:
            raise too_large()
        return value, end

    def value(self) -> Any:
        value, end = self.peek()
        self.move(end)
        return value

    def _fault(self, error: json.JSONDecodeError) -> BrokenRow:
        reached = len(self.text) if error.msg.startswith("Unterminated") else error.pos
        if reached - self.at > MAX_CHARACTERS:
            return too_large()
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self.text.startswith("\n", error.pos):
            cause = "the line ends inside a string"
        if further := self.text.count("\n", self.at, error.pos):
            cause += f", on line {self.line + further}"
        return BrokenRow(f"not valid JSON ({cause}).", "not valid JSON")


def json_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    """Reads arrays of rows, or one value after another as in JSON Lines."""
    cursor = _Cursor(file)
    is_first = True
    while opening := cursor.seek():
        if opening == "\ufeff":  # files that were joined end to end keep their byte-order marks
            cursor.move(cursor.at + 1)
            continue
        place = f"{name}, line {cursor.line}"
        try:
            if opening == "[":
                yield from _array(cursor, name)
            elif opening == "{":
                yield from _object(cursor, name, columns, is_first)
            else:
                yield place, cursor.value()
        except BrokenRow as error:
            yield place, error
            cursor.seek(_NEXT_ROW, skip=1)
        is_first = False


def _items(cursor: _Cursor, name: str) -> Records:
    opened = cursor.line
    number = 0
    while cursor.seek(skip=1) not in ("]", ""):
        number += 1
        place = f"{name}, line {cursor.line}, item {number}"
        try:
            value = cursor.value()
        except BrokenRow as error:  # there is no telling where the next item begins
            raise DraftheadError(f"{place}: {error}") from error
        yield place, value
        if cursor.seek() != ",":
            break
    if (found := cursor.seek()) != "]":
        cause = (
            "a comma is missing"
            if found
            else f"the file ends inside the array that opens on line {opened}"
        )
        raise DraftheadError(f"{name}, line {cursor.line}: not valid JSON ({cause}).")
    cursor.move(cursor.at + 1)


def _array(cursor: _Cursor, name: str) -> Records:
    """Reads the rows of an array, or else one row if it is a list of messages."""
    place = f"{name}, line {cursor.line}"
    start = cursor.passed
    items = _items(cursor, name)
    first = next(items, None)
    if first is None:
        return
    if not is_message(first[1]):
        yield first
        yield from items
        return
    messages = [first[1]]
    for _, message in items:
        if cursor.passed - start > MAX_CHARACTERS:
            yield place, too_large()
            for _ in items:  # the row is being skipped
                pass
            return
        messages.append(message)
    yield place, {"messages": messages}


def _object(cursor: _Cursor, name: str, columns: Collection[str], is_first: bool) -> Records:
    """Reads an object as a row, as a wrapper around the rows, or as a whole table's columns."""
    place = f"{name}, line {cursor.line}"
    try:
        members, end = cursor.peek()
    except BrokenRow as error:
        if error.reason != too_large().reason:
            raise
        yield from _wrapped_rows(cursor, name, columns)
        return
    is_row = any(column_key(key) in columns for key in members)
    if not is_row and any(
        column_key(key) in _WRAPPERS and isinstance(members[key], list) for key in members
    ):
        yield from _wrapped_rows(cursor, name, columns)
        return
    cursor.move(end)
    if is_first and not cursor.seek() and _holds_columns(members, columns):
        yield from _rows_of_columns(members, name)
    else:
        yield place, members


def _wrapped_rows(cursor: _Cursor, name: str, columns: Collection[str]) -> Records:
    """Reads the rows of an object such as {"version": 1, "data": [rows]}.

    Any other object that gets here is too large.
    """
    has_rows = False
    try:
        while cursor.seek(skip=1) == '"':
            key = column_key(cursor.value())
            if key in columns or cursor.seek() != ":":
                break
            if cursor.seek(skip=1) == "[" and key in _WRAPPERS:
                has_rows = True
                yield from _array(cursor, name)
            else:
                cursor.value()
            if cursor.seek() != ",":
                break
    except BrokenRow:
        if not has_rows:
            raise
    if not has_rows:
        raise too_large()
    if cursor.seek() != "}":
        raise DraftheadError(
            f"{name}, line {cursor.line}: the object around the rows should end here."
        )
    cursor.move(cursor.at + 1)


def _holds_columns(members: dict[str, Any], columns: Collection[str]) -> bool:
    """Recognises a table such as {"prompt": ["a", "b"]}, or pandas' {"prompt": {"0": "a"}}."""
    for key, cells in members.items():
        if column_key(key) not in columns or not cells:
            continue
        if isinstance(cells, dict) and all(label.isdigit() for label in cells):
            return True
        if isinstance(cells, list):
            # In a conversation, strings are the user's turns and objects are messages.
            kinds = (list,) if column_key(key) in FIELDS["messages"] else (list, str)
            if all(cell is None or isinstance(cell, kinds) for cell in cells):
                return True
    return False


def _rows_of_columns(members: dict[str, Any], name: str) -> Records:
    table: dict[str, dict[str, Any]] = {}
    for key, cells in members.items():
        if isinstance(cells, list):
            table[key] = {str(number): cell for number, cell in enumerate(cells, 1)}
        elif isinstance(cells, dict):
            table[key] = cells
        else:
            raise DraftheadError(
                f"{name} may hold columns or one conversation: {key} is not a list, but others are. "
                "Write an object for each row, with the turns of a conversation under turns."
            )
    first = next(iter(table))
    for key, column in table.items():
        if column.keys() != table[first].keys():
            sizes = f"{first} has {len(table[first])}, and {key} has {len(column)}"
            raise DraftheadError(f"{name} holds columns whose rows do not match: {sizes}.")
    for label in table[first]:
        yield f"{name}, row {label}", {key: column[label] for key, column in table.items()}
