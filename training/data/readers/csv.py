"""Reads CSV, TSV and plain text, a record at a time and each with its line."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TextIO

from drafthead.training.data.readers.records import (
    MAX_CHARACTERS,
    BrokenRow,
    Records,
    column_key,
    too_large,
)
from drafthead.utils.errors import DraftheadError

_TITLE_LINES = 20
_NO_SEPARATOR = "\x1f"
# A quoted cell may hold line breaks, so only `csv` can tell where a row ends, and it must hold the
# row to do so. A row is read up to this size in order to be skipped; a larger one ends the file.
_MOST_HELD = 2 * MAX_CHARACTERS


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]


class _RowMeter:
    """Hands lines to `csv.reader`, and measures the row that it is in."""

    def __init__(self, lines: Iterable[str], name: str, line: int) -> None:
        self._lines = iter(lines)
        self._name = name
        self._next_line = line
        self.start_row()

    def start_row(self) -> None:
        self.place = f"{self._name}, line {self._next_line}"
        self.characters = 0
        self.lines = 0
        self.quotes = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self._next_line += 1
            self.characters += len(line)
            self.lines += 1
            self.quotes += line.count('"')
            if self.characters > _MOST_HELD:
                raise DraftheadError(f"{self.place}: {too_large()} Is a quote never closed?")
            yield line


def table_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    csv.field_size_limit(_MOST_HELD)
    pieces = iter(lambda: file.readline(_MOST_HELD + 2), "")
    lines: Iterator[str] = (line.removeprefix("\ufeff") for line in pieces)
    header = _find_header(lines, name, columns)
    if len(header.cells) == 1:
        lines = _below_lone_header(lines, header, name, columns)
    meter = _RowMeter(lines, name, header.line + 1)
    reader = csv.reader(meter, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        meter.start_row()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = (
                f'a quote is out of place or never closed ({error}). Write " as "" inside quotes.'
            )
            if meter.lines > 1 or meter.quotes % 2:  # the lines that follow may belong to this row
                raise DraftheadError(f"{meter.place}: {cause}") from error
            yield meter.place, BrokenRow(cause)
            continue
        if cells is None:
            return
        if meter.characters > MAX_CHARACTERS + 1:
            yield meter.place, too_large()
        elif any(cell.strip() for cell in cells[len(header.cells) :]):
            cause = f"more fields than the header has. Quote text that holds {header.separator!r}."
            yield meter.place, BrokenRow(cause)
        elif cells not in (header.cells, ["```"]):  # a repeated header, or a Markdown fence
            yield meter.place, dict(zip(header.cells, map(str.strip, cells), strict=False))


def _as_header(line: str, number: int, name: str, columns: Collection[str]) -> _Header | None:
    """Parses a line that names a known column, by the separator that gives the most cells."""
    is_tsv = name.lower().endswith((".tsv", ".tsv.gz"))
    # One cell shows no separator. It may be a semicolon, in which case commas are not quoted.
    separators = "\t,;|" if is_tsv else _NO_SEPARATOR + ",;\t|"
    headers = []
    for separator in separators:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if any(column_key(cell) in columns for cell in cells):
            headers.append(_Header(number, separator, cells))
    return max(headers, key=lambda header: len(header.cells), default=None)


def _find_header(lines: Iterator[str], name: str, columns: Collection[str]) -> _Header:
    for number, line in zip(range(1, _TITLE_LINES + 1), lines, strict=False):
        if len(line) > MAX_CHARACTERS:
            raise DraftheadError(f"{name}, line {number}: {too_large()}")
        if header := _as_header(line, number, name, columns):
            known = [key for key in map(column_key, header.cells) if key in columns]
            if twice := [key for key in columns if known.count(key) > 1]:
                raise DraftheadError(
                    f"{name}, line {number}: two columns are named {twice[0]}. Rename one."
                )
            return header
    raise DraftheadError(
        f"{name}: none of the first {_TITLE_LINES} lines is a header with one of the columns {', '.join(columns)}. "
        "Name yours with data.columns.prompt=NAME."
    )


def _below_lone_header(
    lines: Iterator[str], header: _Header, name: str, columns: Collection[str]
) -> Iterator[str]:
    """Yields the lines below a header of one cell, unless the next could be the real header.

    A title such as "Question" passes for a header, and each row below would become one cell.
    """
    for number, line in enumerate(lines, header.line + 1):
        if line.strip():
            second = _as_header(line[:10_000], number, name, columns)
            if second and len(second.cells) > 1:
                raise DraftheadError(
                    f"{name}: lines {header.line} and {number} could each be the header. "
                    "Delete the first if it is a title, or else put the second in quotes."
                )
            yield from chain([line], lines)
            return
        yield line


def text_records(file: TextIO, name: str, columns: Collection[str]) -> Records:
    most = MAX_CHARACTERS + 2
    for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
        place = f"{name}, line {number}"
        if len(line) < most:
            yield place, {"text": line.removeprefix("\ufeff").strip()}
            continue
        yield place, too_large()
        while line and not line.endswith("\n"):  # the row is being skipped
            line = file.readline(most)
