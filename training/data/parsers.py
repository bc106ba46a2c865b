"""JSON, tables and plain text, a record at a time and each with its line. Memory does not grow with the file."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from drafthead._errors import DraftheadError
from drafthead.training.data.rows import MAX_CHARACTERS, BrokenRow, column_key, is_message, too_deep, too_large

# (place, record). A `BrokenRow` stands for a record that could not be parsed, after which reading can go on.
Records = Iterator[tuple[str, Any]]

_FILLED, _NEXT_ROW = re.compile(r"\S"), re.compile(r'(?<=\n)[{\["]')
_DECODER = json.JSONDecoder()
_TITLE_LINES = 20


class _Cursor:
    """Moves through a text, and always has more than the longest row in memory ahead of it."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line, self.ended = file, "", 0, 1, False
        self.move(0)

    def move(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to
        if not self.ended and len(self.text) - to < MAX_CHARACTERS + 100:
            more = self.file.read(MAX_CHARACTERS + 100)
            self.text, self.at, self.ended = self.text[to:] + more, 0, not more

    def seek(self, pattern: re.Pattern[str] = _FILLED, skip: int = 0) -> str:
        """Moves to the next match and gives its first character, or nothing at the end."""
        while not (found := pattern.search(self.text, self.at + skip)) and not self.ended:
            self.move(max(len(self.text) - 1, self.at))
            skip = 0
        self.move(found.start() if found else len(self.text))
        return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self.text, self.at)
        except RecursionError:
            raise too_deep() from None
        except json.JSONDecodeError as error:
            reached = len(self.text) if error.msg.startswith("Unterminated") else error.pos
            if reached - self.at > MAX_CHARACTERS:
                raise too_large() from None
            cut = self.text[error.pos : error.pos + 1] == "\n"
            cause = "the line ends inside a string" if cut else error.msg.removesuffix(" at").removesuffix(" starting")
            further = self.text.count("\n", self.at, error.pos)
            where = f", on line {self.line + further}" if further else ""
            raise BrokenRow(f"not valid JSON ({cause}{where}).", "not valid JSON") from None
        except ValueError as error:  # a number of thousands of digits
            raise BrokenRow(f"not valid JSON ({error}).", "not valid JSON") from None
        if end - self.at > MAX_CHARACTERS:
            raise too_large()
        self.move(end)
        return value


def _array(cursor: _Cursor, name: str) -> Records:
    """The rows of an array, or else one row if it is a list of messages."""
    opened, number = cursor.line, 0
    messages: list[Any] = []
    while cursor.seek(skip=1) not in ("]", ""):
        number += 1
        place = f"{name}, line {cursor.line}, item {number}"
        try:
            value = cursor.value()
        except BrokenRow as error:  # there is no telling where the next item begins, so this one cannot be skipped
            raise DraftheadError(f"{place}: {error}") from error
        if messages or (number == 1 and is_message(value)):
            messages.append(value)
        else:
            yield place, value
        if cursor.seek() != ",":
            break
    if (found := cursor.seek()) != "]":
        cause = "a comma is missing" if found else f"the file ends inside the array that opens on line {opened}"
        raise DraftheadError(f"{name}, line {cursor.line}: not valid JSON ({cause}).")
    cursor.move(cursor.at + 1)
    if messages:
        yield f"{name}, line {opened}", {"messages": messages}


def json_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    """Arrays of rows, or one value after another as in JSON Lines."""
    cursor = _Cursor(file)
    while first := cursor.seek():
        place = f"{name}, line {cursor.line}"
        if first == "[":
            yield from _array(cursor, name)
        elif first == "\ufeff":  # files that were joined end to end keep their byte-order marks
            cursor.move(cursor.at + 1)
        else:
            try:
                value = cursor.value()
            except BrokenRow as error:
                value = error
                cursor.seek(_NEXT_ROW, skip=1)
            yield place, value


def _lines(file: TextIO) -> Iterator[str]:
    """Of a line that is over the limit, just enough to show that."""
    while line := file.readline(MAX_CHARACTERS + 2):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_CHARACTERS)
        yield line.removeprefix("\ufeff")


def _header(lines: list[str], name: str, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column, which also shows the separator. Gives its index, that and its cells."""
    separators = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    for index, line in enumerate(lines):
        splits = [(s, next(csv.reader([line[:100_000]], delimiter=s, skipinitialspace=True), [])) for s in separators]
        known = [(s, cells) for s, cells in splits if any(column_key(cell) in columns for cell in cells)]
        if known:
            separator, cells = max(known, key=lambda split: len(split[1]))
            keys = [key for key in map(column_key, cells) if key in columns]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise DraftheadError(f"{name}, line {index + 1}: two columns are named {twice[0]}. Rename one.")
            return index, separator, cells
    raise DraftheadError(
        f"{name}: none of the first {_TITLE_LINES} lines is a header with one of the columns {', '.join(columns)}. "
        "Name yours with data.columns.prompt=NAME."
    )


def table_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = _lines(file)
    top = list(islice(lines, _TITLE_LINES))
    index, separator, header = _header(top, name, columns)
    reader = csv.reader(chain(top[index + 1 :], lines), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{name}, line {index + 2 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            quotes = BrokenRow(f'a quote is out of place or never closed ({error}). Write " as "" inside quotes.')
            yield place, too_large() if "limit" in str(error) else quotes
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield place, BrokenRow(f"more fields than the header has. Quote text that holds {separator!r}.")
        elif cells not in (header, ["```"]):  # a repeated header, or the end of a Markdown block
            yield place, dict(zip(header, (cell.strip() for cell in cells), strict=False))


def text_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    for number, line in enumerate(_lines(file), 1):
        yield f"{name}, line {number}", too_large() if len(line) > MAX_CHARACTERS + 1 else {"text": line.strip()}
