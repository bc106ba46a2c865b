"""Reads a GGUF file's metadata and its table of tensors.

The gguf package's reader makes arrays for every token, and takes half a minute on a real file.
"""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray

from drafthead.utils.errors import DraftheadError

T = TypeVar("T")

# Gemma 4's header, the largest known, has 16 MB and 1.3 million array items.
_MAX_BYTES = 1 << 26
_MAX_ITEMS = 1 << 22
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
# The format character of each type of number, for `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_CUT_BYTES = 16  # so many zeros do not end a row of weights by chance


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as it lies in the file. `data` maps its bytes, with one row for each of its rows."""

    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


@dataclass(frozen=True)
class Header:
    """A file's metadata and tensors, both by name and in the file's order."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns a key's value, which must be of that type. Without a default, it is required."""
        value = self.metadata.get(key, default)
        if value is None:
            raise DraftheadError(f"it lacks the key {key}.")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise DraftheadError(f"its {key} is {value!r:.40}, which is no {kind.__name__}.")
        return value

    def get_list(self, key: str, kind: type[T]) -> list[T]:
        """Returns an array of that type, which is empty if the file lacks the key."""
        values = self.get(key, list, [])
        if values and type(values[0]) is not kind and (kind, type(values[0])) != (float, int):
            raise DraftheadError(f"its {key} is no list of {kind.__name__}.")
        return values

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise DraftheadError(f"it lacks the tensor {name}.")
        return self.tensors[name]


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of a split file, given any one. Other names stay alone."""
    found = re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", name, re.IGNORECASE)
    if not found or not int(found[3]):
        return [name]
    return [f"{found[1]}-{index + 1:05}{found[2]}" for index in range(int(found[3]))]


def read_parts(paths: Sequence[Path]) -> Header:
    """Reads a model's file, or all parts of a split one. The first holds the metadata."""
    parts = []
    for index, path in enumerate(paths):
        try:
            part = read_header(path)
            place = part.get("split.no", int, 0), part.get("split.count", int, 1) or 1
            if place != (index, len(paths)):
                raise DraftheadError(
                    f"it is part {place[0] + 1} of {place[1]} of a split file. Keep the parts "
                    f"together, under names that end as in -00001-of-{place[1]:05}.gguf."
                )
            _check_complete(part)
        except DraftheadError as error:
            raise DraftheadError(f"{path.name}: {error}" if paths[1:] else str(error)) from error
        parts.append(part)
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != sum(len(part.tensors) for part in parts):
        raise DraftheadError("two of its parts hold the same tensor, so they are not of one file.")
    return Header(parts[0].metadata, tensors)


def read_header(path: Path) -> Header:
    """Maps a file and checks that every tensor lies within it, but reads none of them."""
    try:
        # Copy-on-write, since torch takes no read-only arrays.
        return _parse(np.memmap(path, np.uint8, "c").view(np.ndarray))
    except struct.error as error:
        raise DraftheadError("it is not a whole GGUF file: its header does not end.") from error
    except (OSError, ValueError) as error:
        raise DraftheadError(f"it is not a whole GGUF file: {error}") from error


def dequantize(data: NDArray[np.uint8], kind: gguf.GGMLQuantizationType) -> NDArray[Any]:
    """Returns a copy of stored rows, in float32 unless they hold token ids."""
    if kind.name in ("I32", "I64"):
        return data.view(f"int{kind.name[1:]}").astype(np.int64)
    try:
        return np.array(gguf.dequantize(data, kind))
    except NotImplementedError as error:
        raise DraftheadError(f"its {kind.name} tensors cannot be read.") from error


class _Cursor:
    """Reads little-endian values one after another."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0
        self._items_left = _MAX_ITEMS

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        return self.values(self.value(_UINT32), self.value(_UINT64))

    def values(self, kind: int, count: int) -> list[Any]:
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError(f"its header has more than {_MAX_ITEMS:,} values.")
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}.")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        numbers = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return list(numbers)

    def _strings(self, count: int) -> list[str]:
        data, end, strings = self.data, self.position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                raise struct.error
            strings.append(str(data[start:end], "utf-8", "replace"))
        self.position = end
        return strings


def _parse(file: NDArray[np.uint8]) -> Header:
    cursor = _Cursor(file[:_MAX_BYTES].data)
    magic, version = cursor.values(_UINT32, 2)
    if magic != gguf.GGUF_MAGIC:
        raise ValueError("it does not begin with GGUF.")
    if version not in (2, 3):
        raise ValueError("its version is neither 2 nor 3, or it is big-endian.")
    num_tensors, num_keys = cursor.values(_UINT64, 2)
    if max(num_tensors, num_keys) > _MAX_ENTRIES:
        raise ValueError(f"it has more than {_MAX_ENTRIES:,} keys or tensors.")

    metadata = {}
    for _ in range(num_keys):
        key = cursor.value(_STRING)
        metadata[key] = cursor.value(cursor.value(_UINT32))
    table = {}
    for _ in range(num_tensors):
        name = cursor.value(_STRING)
        shape = tuple(reversed(cursor.values(_UINT64, cursor.value(_UINT32))))
        if not (1 <= len(shape) <= _MAX_DIMENSIONS and all(shape)):
            raise ValueError(f"the tensor {name!r:.80} has no valid shape.")
        table[name] = shape, gguf.GGMLQuantizationType(cursor.value(_UINT32)), cursor.value(_UINT64)
    if (len(metadata), len(table)) != (num_keys, num_tensors):
        raise ValueError("it has a key or a tensor twice.")

    header = Header(metadata, {})
    alignment = header.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1:
        raise ValueError(f"its alignment is {alignment}.")
    start = offset = cursor.position + -cursor.position % alignment
    for name, (shape, kind, stated) in table.items():
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        rows = math.prod(shape[:-1])
        end = offset + rows * (shape[-1] // block_size) * block_bytes
        # Like llama.cpp, this takes only tensors that follow each other.
        if start + stated != offset or shape[-1] % block_size:
            raise ValueError(f"the tensor {name!r:.80} has a wrong offset or shape.")
        if end > len(file):
            raise ValueError(f"it ends before the tensor {name!r:.80} does.")
        header.tensors[name] = StoredTensor(kind, shape, file[offset:end].reshape(rows, -1))
        offset = end + -end % alignment
    return header


def _check_complete(header: Header) -> None:
    """Refuses a file that has zeros where a stopped download reserved room for its weights.

    A model's own zeros are a bias or whole rows, such as those that pad the vocabulary.
    """
    weights = {name: x.data for name, x in header.tensors.items() if name.endswith(".weight")}
    for name, data in weights.items():
        if not data[0].any() and not data.any():
            raise DraftheadError(f"its tensor {name} is all zeros. Download it again.")
    if (name := next(reversed(header.tensors), "")) in weights:
        last_row = next(row for row in weights[name][::-1] if row.any())
        if not last_row[-_CUT_BYTES:].any():
            raise DraftheadError(f"it ends in zeros, within the tensor {name}. Download it again.")
