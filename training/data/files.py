"""The one reader of users' data: local files, or a data set through `datasets`."""

import glob
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from drafthead._errors import DraftheadError, first_line
from drafthead.training.data.options import Source
from drafthead.training.data.parsers import Records, json_records, table_records, text_records
from drafthead.training.data.rows import COLUMNS, MAX_CHARACTERS, BrokenRow, DataRow, column_key, normalise, too_large

HUB_ROWS = 1_000_000  # a stream may have no end in sight, so `max_rows` has a default there
_PARSERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), json_records),
    **dict.fromkeys((".csv", ".tsv"), table_records),
    ".txt": text_records,
}
_SUFFIXES = (*_PARSERS, ".parquet", ".arrow")
_OTHER_SPLITS = {"test", "validation", "valid", "val", "dev", "eval"}
_NOT_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_UNDECODED = re.compile("[\ud800-\udfff]")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _text_file(path: Path, source: Source) -> Records:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    # Input and output alone also make a row.
    columns = [*COLUMNS, "input", *map(column_key, source.columns.values())]
    try:
        with opener(path, "rb") as file:
            encoding = source.encoding or json.detect_encoding(file.read(4))
        # Bytes that do not decode are let through, to be reported with their row.
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield from _PARSERS[_suffix(path)](file, str(path), columns)
    except UnicodeError as error:
        raise DraftheadError(f"{path}: not {encoding} text ({error}). Save the file as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DraftheadError(f"{path}: damaged gzip file ({error}).") from error


def _dataset(name: str, load: Callable[[Any], Any]) -> Records:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would report even a local file's loading
    try:
        for number, row in enumerate(load(datasets), 1):
            yield f"{name}, row {number}", row
    except Exception as error:  # files, the network and Arrow each have their own kinds
        raise DraftheadError(f"cannot read the data set {name}: {first_line(error)}") from error


def _streamed(name: str, source: Source) -> Records:
    return _dataset(name, lambda d: d.load_dataset(name, source.subset, split=source.split or "train", streaming=True))


def _file(path: Path, source: Source) -> Records:
    if (suffix := _suffix(path)) in _PARSERS:
        return _text_file(path, source)
    if suffix not in _SUFFIXES:
        raise DraftheadError(f"{path}: unknown kind of file. Name it {', '.join(_SUFFIXES)}.")
    options = {"data_files": glob.escape(str(path)), "split": "train", "streaming": True}
    return _dataset(str(path), lambda datasets: datasets.load_dataset(suffix[1:], **options))


def _folder(path: Path, source: Source) -> Records:
    """One that `datasets` saved or describes in a card, or else any folder of files."""
    split, card = source.split or "train", path / "README.md"
    if (path / "dataset_dict.json").exists():
        return _dataset(str(path), lambda datasets: datasets.load_from_disk(path)[split])
    if (path / "state.json").exists() and (path / "dataset_info.json").exists():
        return _dataset(str(path), lambda datasets: datasets.load_from_disk(path))
    if source.subset or (card.exists() and b"\nconfigs:" in card.read_bytes()):
        return _streamed(str(path), source)

    def wanted(file: Path) -> bool:
        inner = file.relative_to(path)
        words = set(re.split(r"[^a-z]+", str(inner).lower()))
        hidden = any(part.startswith((".", "__")) for part in inner.parts) or file.stem.lower() in _NOT_DATA
        chosen = split.lower() in words or (split == "train" and not words & _OTHER_SPLITS)
        return chosen and not hidden and _suffix(file) in _SUFFIXES and file.is_file()

    if not (files := sorted(filter(wanted, path.rglob("*")))):
        raise DraftheadError(f"{path} holds no file of the split {split} that ends in {', '.join(_SUFFIXES)}.")
    return (record for file in files for record in _file(file, source))


def _records(source: Source) -> tuple[Records, int | None]:
    """With the most rows to take."""
    path = Path(source.path).expanduser()
    if path.exists():
        return (_folder if path.is_dir() else _file)(path, source), source.max_rows
    if files := sorted(glob.glob(str(path), recursive=True)):
        return (record for file in files for record in _file(Path(file), source)), source.max_rows
    if source.path.count("/") != 1 or _suffix(path) in _SUFFIXES or path.parent.is_dir():
        raise DraftheadError(f"there is no file {source.path}.")  # and a mistyped path is not sent to the hub
    return _streamed(source.path, source), source.max_rows or HUB_ROWS


def _check_text(row: DataRow) -> None:
    text = json.dumps(row.content(), ensure_ascii=False, default=str)
    if len(text) > MAX_CHARACTERS + 100:  # with room for the keys
        raise too_large()
    if found := _UNDECODED.search(text):
        if "\udc80" <= found[0] <= "\udcff":
            raise BrokenRow("not UTF-8 text. Save the file as UTF-8, or set data.encoding, as in cp1252.", "not UTF-8")
        raise BrokenRow(f"\\u{ord(found[0]):x} is half of a character.", "not UTF-8")
    if "\0" in (row.text or ""):
        raise BrokenRow("a NUL character. If this is text, save it as UTF-8.", "not UTF-8")


class Reader:
    """`check` may refuse a row with a `BrokenRow`. `counts` has what was dropped or cut, by reason."""

    def __init__(self, skip_broken: bool = False, check: Callable[[DataRow], object] | None = None) -> None:
        self.skip_broken, self.check = skip_broken, check
        self.counts: Counter[str] = Counter()

    def _row(self, place: str, record: Any, source: Source) -> DataRow | None:
        try:
            if isinstance(record, BrokenRow):
                raise record
            if (row := normalise(record, place, source.columns)) is None:
                self.counts["rows dropped: empty"] += 1
                return None
            _check_text(row)
            if self.check:
                self.check(row)
        except BrokenRow as error:
            if not self.skip_broken:
                raise DraftheadError(f"{place}: {error}") from error
            self.counts[f"rows dropped: {error.reason}"] += 1
            return None
        if row.media:
            self.counts["rows cut: parts that are not text"] += 1
        return row

    def rows(self, source: Source) -> Iterator[DataRow]:
        records, most = _records(source)
        unseen, count = {column_key(column) for column in source.columns.values()}, 0
        for place, record in records:
            if count == most:
                self.counts[f"sources cut: more than max_rows={most}"] += 1
                break
            if unseen and isinstance(record, dict):
                unseen -= set(map(column_key, record))
            if row := self._row(place, record, source):
                count += 1
                yield row
        if unseen:
            raise DraftheadError(f"{source.path} has no column {min(unseen)}, which data.columns names.")
        if not count:
            raise DraftheadError(f"{source.path} has no rows{f' left ({tally(self.counts)})' if self.counts else ''}.")


def with_progress(rows: Iterator[DataRow]) -> Iterable[DataRow]:
    """A count on stderr, once reading has taken a while."""
    return tqdm(rows, "reading", unit=" rows", delay=5, leave=False, mininterval=0.5 if sys.stderr.isatty() else 30)


def tally(counts: Counter[str]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in sorted(counts.items()) if count)


def read_rows(source: str | Source) -> list[DataRow]:
    return list(Reader().rows(Source(source) if isinstance(source, str) else source))
