"""The one reader of users' data: local files, or a data set through `datasets`."""

import glob
import gzip
import json
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from drafthead.training.data.options import Source
from drafthead.training.data.readers.csv import table_records, text_records
from drafthead.training.data.readers.images import without_sources
from drafthead.training.data.readers.json import json_records
from drafthead.training.data.readers.records import (
    MAX_CHARACTERS,
    BrokenRow,
    Records,
    column_key,
    too_large,
)
from drafthead.training.data.readers.rows import COLUMNS, DataRow, normalise
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location

HUB_ROWS = 1_000_000  # a stream may have no end in sight, so `max_rows` has a default there
_HUB_IMAGES = 20_000  # rows with images, which are copied to the disk before training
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
        raise DraftheadError(
            f"{path}: not {encoding} text ({error}). Save the file as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DraftheadError(f"{path}: damaged gzip file ({error}).") from error


def _file(path: Path, source: Source) -> Records:
    if (suffix := _suffix(path)) in _PARSERS:
        return _text_file(path, source)
    if suffix not in _SUFFIXES:
        raise DraftheadError(f"{path}: unknown kind of file. Name it {', '.join(_SUFFIXES)}.")
    from drafthead.training.data.readers import arrow

    return arrow.file_records(path, suffix[1:])


def _streamed(location: Location, source: Source) -> Records:
    from drafthead.training.data.readers import arrow

    return arrow.streamed_records(location, source)


def _folder(path: Path, source: Source) -> Records:
    """Reads a folder that `datasets` saved or that has a card, or else the files in it."""
    is_one_split = (path / "state.json").exists() and (path / "dataset_info.json").exists()
    if is_one_split or (path / "dataset_dict.json").exists():
        from drafthead.training.data.readers import arrow

        return arrow.saved_records(path, source)
    card = path / "README.md"
    if source.subset or (card.exists() and b"\nconfigs:" in card.read_bytes()):
        return _streamed(Location.parse(path), source)
    split = source.split or "train"

    def wanted(file: Path) -> bool:
        inner = file.relative_to(path)
        words = set(re.split(r"[^a-z]+", str(inner).lower()))
        hidden = (
            any(part.startswith((".", "__")) for part in inner.parts)
            or file.stem.lower() in _NOT_DATA
        )
        chosen = split.lower() in words or (split == "train" and not words & _OTHER_SPLITS)
        return chosen and not hidden and _suffix(file) in _SUFFIXES and file.is_file()

    if not (files := sorted(filter(wanted, path.rglob("*")))):
        raise DraftheadError(
            f"{path} holds no file of the split {split} that ends in {', '.join(_SUFFIXES)}."
        )
    return (record for file in files for record in _file(file, source))


def _local_records(source: Source) -> Records | None:
    path = Path(source.path).expanduser()
    if path.exists():
        return _folder(path, source) if path.is_dir() else _file(path, source)
    if files := sorted(glob.glob(str(path), recursive=True)):
        return (record for file in files for record in _file(Path(file), source))
    return None


def _hub_location(name: str) -> Location:
    """Parses a source that is no local file. A mistyped path is not sent to the hub."""
    location = Location.parse(name)
    owner, slash, _ = location.repository.partition("/")
    names_a_file = _suffix(Path(name.partition("@")[0])) in _SUFFIXES
    if location.local or not slash or names_a_file or Path(owner).is_dir():
        raise DraftheadError(f"there is no file {name}.")
    return location


def check_exists(source: Source) -> None:
    """Refuses a source that is no local file, folder or pattern, and cannot be a hub id."""
    path = Path(source.path).expanduser()
    if not path.exists() and not glob.glob(str(path), recursive=True):
        _hub_location(source.path)


def _check_text(row: DataRow) -> None:
    content = replace(row, messages=without_sources(row.messages)).content()
    text = json.dumps(content, ensure_ascii=False, default=str)
    if len(text) > MAX_CHARACTERS + 100:  # with room for the keys
        raise too_large()
    if found := _UNDECODED.search(text):
        if "\udc80" <= found[0] <= "\udcff":
            raise BrokenRow(
                "not UTF-8 text. Save the file as UTF-8, or set data.encoding, as in cp1252.",
                "not UTF-8",
            )
        raise BrokenRow(f"\\u{ord(found[0]):x} is half of a character.", "not UTF-8")
    if "\0" in (row.text or ""):
        raise BrokenRow("a NUL character. If this is text, save it as UTF-8.", "not UTF-8")


class Reader:
    """Reads and checks the rows of sources, and counts by reason what it drops or cuts.

    `check` may refuse a row with a `BrokenRow`. `revisions` has the commit that each source on the
    hub is read at: the one given, or the newest. Without `reads_images`, they are media like others.
    """

    def __init__(
        self,
        skip_broken: bool = False,
        check: Callable[[DataRow], object] | None = None,
        revisions: Mapping[str, str] | None = None,
        drop_media: bool = False,
        reads_images: bool = True,
        image_folder: str | None = None,
    ) -> None:
        if image_folder and not Path(image_folder).expanduser().is_dir():
            raise DraftheadError(
                f"data.image_folder is {image_folder}, and there is no such folder."
            )
        self.image_folder = image_folder
        self.keeps_images = reads_images and not drop_media
        self.skip_broken = skip_broken
        self.drop_media = drop_media
        self.check = check
        self.revisions = dict(revisions or {})
        self.counts: Counter[str] = Counter()

    def _records(self, source: Source) -> tuple[Records, int | None]:
        """Returns a source's records, and the most rows to take."""
        if local := _local_records(source):
            return local, source.max_rows
        location = _hub_location(source.path)
        if source.path in self.revisions:
            location = replace(location, revision=self.revisions[source.path])
        else:
            location = location.pinned("dataset")
        if location.revision:
            self.revisions[source.path] = location.revision
        return _streamed(location, source), source.max_rows or HUB_ROWS

    def _image_folders(self, place: str) -> list[Path]:
        """Returns where the paths in a row start from. Its place begins with its file's name."""
        if self.image_folder:
            return [Path(self.image_folder).expanduser()]
        path = Path(re.split(r", (?:line|row|item) \d", place)[0]).expanduser()
        if not path.exists():  # rows from the hub must not name files of this machine
            return []
        return [*dict.fromkeys([(path if path.is_dir() else path.parent).absolute(), Path.cwd()])]

    def _row(self, place: str, record: Any, source: Source) -> DataRow | None:
        folders = self._image_folders(place) if self.keeps_images else None
        try:
            if isinstance(record, BrokenRow):
                raise record
            if (row := normalise(record, place, source.columns, folders)) is None:
                self.counts["rows dropped: empty"] += 1
                return None
            if row.media and not self.drop_media:
                raise BrokenRow(
                    f"its {row.media[0]} is not text, and the model would answer without it. "
                    "Remove it, or to train on the text alone set data.drop_media=true."
                    + " data.columns.image=NAME names a column of images."
                    * self.keeps_images,
                    "images, audio or video",
                )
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
        records, most = self._records(source)
        unseen = {column_key(column) for column in source.columns.values()}
        count = num_with_images = 0
        for place, record in records:
            if count == most or (most == HUB_ROWS and num_with_images == _HUB_IMAGES):
                self.counts[f"sources cut: more than max_rows={count}"] += 1
                break
            if unseen and isinstance(record, dict):
                unseen -= set(map(column_key, record))
            if row := self._row(place, record, source):
                count += 1
                num_with_images += row.has_images and not source.max_rows
                yield row
        if unseen:
            raise DraftheadError(
                f"{source.path} has no column {min(unseen)}, which data.columns names."
            )
        if not count:
            raise DraftheadError(
                f"{source.path} has no rows{f' left ({tally(self.counts)})' if self.counts else ''}."
            )


def with_progress(rows: Iterator[DataRow]) -> Iterable[DataRow]:
    """Counts the rows on stderr, once reading has taken a while."""
    return tqdm(
        rows,
        "reading",
        unit=" rows",
        delay=5,
        leave=False,
        mininterval=0.5 if sys.stderr.isatty() else 30,
    )


def tally(counts: Counter[str]) -> str:
    """Words the counts of what was dropped or cut, so that none reads as the value of a key."""
    return "; ".join(
        f"{reason} ({'once' if count == 1 else f'{count:,} times'})"
        for reason, count in sorted((+counts).items())
    )


def read_rows(source: str | Source, image_folder: str | None = None) -> list[DataRow]:
    return list(
        Reader(image_folder=image_folder).rows(
            Source(source) if isinstance(source, str) else source
        )
    )
