"""The one reader of users' data: local files, or a data set through `datasets`."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drafthead._errors import DraftheadError, first_line
from drafthead.training.data.rows import COLUMNS, DataRow, normalise

Records = Iterator[tuple[str, Any]]  # (place, record)
_FIELD_LIMIT = 1 << 24


def _json(text: str, name: str) -> Records:
    """An array of rows, or one value after another as in JSON Lines."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while at < len(text):
        if text[at].isspace():
            line, at = line + (text[at] == "\n"), at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            cause = "the line ends inside a string" if text[error.pos : error.pos + 1] == "\n" else error.msg
            raise DraftheadError(
                f"{name}, line {error.lineno}: not valid JSON ({cause.removesuffix(' at')})."
            ) from error
        except RecursionError as error:
            raise DraftheadError(f"{name}, line {line}: nested too deeply.") from error
        if not isinstance(value, list):
            yield f"{name}, line {line}", value
        elif value and all(isinstance(item, dict) and "role" in item for item in value):
            yield f"{name}, line {line}", {"messages": value}
        else:
            yield from ((f"{name}, item {number}", item) for number, item in enumerate(value, 1))
        line, at = line + text.count("\n", at, end), end


def _table(text: str, name: str) -> Records:
    """The header is the first line that names a known column, and it shows the separator."""
    lines = list(io.StringIO(text))
    csv.field_size_limit(_FIELD_LIMIT)
    headers = (
        (skipped, separator, cells)
        for skipped, line in enumerate(lines[:20])
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if any(cell.strip().lower() in COLUMNS for cell in cells)
    )
    skipped, separator, header = next(headers, (0, "", []))
    if not header:
        raise DraftheadError(f"{name}: no header line names one of the columns {', '.join(COLUMNS)}.")
    reader = csv.reader(lines[skipped + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{name}, line {skipped + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise DraftheadError(f"{place}: more fields than the header has. Quote text that holds {separator!r}.")
            if cells not in (header, ["```"]):  # a repeated header, or the end of a Markdown block
                yield place, dict(zip(header, (cell.strip() for cell in cells), strict=False))
    except csv.Error as error:
        raise DraftheadError(f"{name}, line {skipped + 1 + reader.line_num}: {error}.") from error


def _lines(text: str, name: str) -> Records:
    return ((f"{name}, line {number}", {"text": line.strip()}) for number, line in enumerate(text.split("\n"), 1))


_PARSERS = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".csv": _table, ".tsv": _table, ".txt": _lines}


def _decode(path: Path) -> str:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise DraftheadError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DraftheadError(f"{path}: damaged gzip file ({error}).") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DraftheadError(f"{path}, line {line}: a NUL character. If this is text, save it as UTF-8.")
    return io.StringIO(text, newline=None).read()


def _dataset(source: str) -> Records:
    import datasets

    try:
        if Path(source).is_file():
            rows = datasets.load_dataset("parquet", data_files=source, split="train", streaming=True)
        else:
            rows = datasets.load_dataset(source, split="train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield f"{source}, row {number}", row
    except Exception as error:  # files, the network and Arrow each have their own kinds
        raise DraftheadError(f"cannot read the data set {source}: {first_line(error)}") from error


def _records(source: str) -> Records:
    path = Path(source)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_file() and suffix in _PARSERS:
        return _PARSERS[suffix](_decode(path), source)
    if path.is_file() and suffix != ".parquet":
        raise DraftheadError(f"{source}: unknown kind of file. Name it {', '.join(_PARSERS)} or .parquet.")
    if not path.exists() and (source.count("/") != 1 or suffix in (*_PARSERS, ".parquet") or path.parent.is_dir()):
        raise DraftheadError(f"there is no file {source}.")  # and a mistyped path is not sent to the hub
    return _dataset(source)


def read_rows(source: str) -> list[DataRow]:
    rows = [row for place, record in _records(source) if (row := normalise(record, place))]
    if not rows:
        raise DraftheadError(f"{source} has no rows.")
    return rows
