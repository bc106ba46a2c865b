"""Reads Parquet and Arrow files, saved data sets and streams from the hub, through `datasets`."""

import glob
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from drafthead.training.data.options import Source
from drafthead.training.data.readers.records import Records
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.hub import Location, hub_problem

_BATCH_ROWS = 32


def file_records(path: Path, kind: str) -> Records:
    files = glob.escape(str(path))
    return _records(
        str(path),
        lambda: datasets.load_dataset(kind, data_files=files, split="train", streaming=True),
    )


def saved_records(path: Path, source: Source) -> Records:
    """Reads a folder from `save_to_disk`."""

    def load() -> Any:
        saved = datasets.load_from_disk(path)
        if not isinstance(saved, datasets.DatasetDict):
            return saved
        split = _split(source)
        if split not in saved:
            raise DraftheadError(f"data.split cannot be {split}. {suggestion(split, saved)}")
        return saved[split]

    return _records(str(path), load)


def streamed_records(location: Location, source: Source) -> Records:
    """Streams a data set from the hub, or from a folder that is laid out as one."""

    def load() -> Any:
        return datasets.load_dataset(
            location.repository,
            source.subset,
            data_dir=location.subfolder or None,
            revision=location.revision,
            split=_split(source),
            streaming=True,
        )

    return _records(source.path, load)


def _split(source: Source) -> str:
    split = source.split or "train"
    if "[" in split:
        raise DraftheadError(
            f"data.split cannot be the slice {split}. Give its name alone, with data.max_rows=N."
        )
    return split


def _records(name: str, load: Callable[[], Any]) -> Records:
    # Or it would report even a local file's loading.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    number = 0
    try:
        # In Arrow's format, images and audio stay bytes. Decoding them would need further
        # libraries.
        for table in load().with_format("arrow").iter(_BATCH_ROWS):
            row_type = pa.struct(list(table.schema))
            for row in table.to_pylist():
                number += 1
                yield f"{name}, row {number}", _as_written(row, row_type)
    except Exception as error:  # files, the network and Arrow each have their own kinds
        raise DraftheadError(f"cannot read the data set {name}: {_problem(error)}") from error


def _as_written(value: Any, kind: Any) -> Any:
    """Removes the null fields that Arrow adds to give all rows one shape.

    Those in JSON are real, and stay.
    """
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(kind):
        filled = [field for field in kind if value[field.name] is not None]
        return {field.name: _as_written(value[field.name], field.type) for field in filled}
    if isinstance(value, list):
        item_kind = getattr(kind, "value_type", pa.null())
        return [_as_written(item, item_kind) for item in value]
    return value


def _problem(error: Exception) -> str:
    """Words an error of `datasets`, with the recipe key that mends it where there is one."""
    said = str(error)
    if said.startswith("Config name is missing"):
        names = said.partition("available configs: ")[2].partition("\n")[0]
        return f"it has several subsets. Set data.subset to one of {names}."
    if said.startswith("BuilderConfig"):
        return f"{said}. Set data.subset."
    if said.startswith("Bad split"):
        return f"{said}. Set data.split."
    return hub_problem(error)
