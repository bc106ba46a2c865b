"""Writes files atomically, reads them by their format version, and locks folders."""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drafthead.utils.console import note, printable_json
from drafthead.utils.errors import DraftheadError

PARTIAL = ".partial"
_SCRATCH = re.compile(r"\..+\.drafthead-[0-9a-f]{16}\.partial")


def scratch_path(path: Path) -> Path:
    """Returns a random name beside `path`, since containers may share a process id."""
    return path.with_name(f".{path.name}.drafthead-{secrets.token_hex(8)}{PARTIAL}")


def is_partial(path: Path) -> bool:
    """Tells whether a file is a hidden, unfinished one, which does not make its folder in use."""
    return path.name.startswith(".") and path.suffix == PARTIAL


def remove_scratch(folder: Path) -> None:
    """Deletes the scratch files that a killed process left, and no other program's.

    The caller holds the folder's lock.
    """
    for path in folder.iterdir():
        if _SCRATCH.fullmatch(path.name):
            path.unlink()


@contextmanager
def lock_folder(lock: Path, record: Path, busy: str, wait: bool = False) -> Iterator[None]:
    """Makes the folder of the file `lock`, and keeps other processes out of it.

    If another holds it, `busy` is the error, or with `wait` a remark. Unless the file `record`
    exists by the end of the block, the lock and the new folders are removed again.
    """
    made = [folder for folder in lock.parents if not folder.exists()]
    lock.parent.mkdir(parents=True, exist_ok=True)
    file_lock = FileLock(lock)
    try:
        held = file_lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise DraftheadError(busy) from None
        note(busy)
        held = file_lock.acquire()
    with held:
        remove_scratch(lock.parent)
        try:
            yield
        finally:
            if not record.exists():
                with suppress(OSError):
                    lock.unlink()
                    for folder in made:
                        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(path)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as scratch:
        text = printable_json(json.dumps(value, indent=2, ensure_ascii=False))
        scratch.write_text(text + "\n", encoding="utf-8")


def read_versioned(path: Path, version: int, required: Iterable[str] = ()) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DraftheadError(f"{path} is damaged ({error}).") from error
    _check_version(path, values.get("format_version"), version)
    if missing := [key for key in required if key not in values]:
        raise DraftheadError(f"{path} is damaged (it lacks {missing[0]}).")
    return values


@contextmanager
def open_versioned(path: Path, version: int, remedy: str) -> Iterator[Any]:
    """Opens a safetensors file with `format_version` in its metadata.

    `remedy` says what to do if it is damaged.
    """
    try:
        with safe_open(path, "pt") as file:
            _check_version(path, (file.metadata() or {}).get("format_version"), version)
            yield file
    except SafetensorError as error:
        raise DraftheadError(f"{path} is damaged ({error}). {remedy}") from error


def _check_version(path: Path, found: object, version: int) -> None:
    if found is None:
        raise DraftheadError(
            f"{path} has no format version: it is damaged, or drafthead did not write it."
        )
    if str(found) not in map(str, range(1, version + 1)):
        raise DraftheadError(
            f"{path} has format version {found}, and this release reads {version}. Upgrade drafthead."
        )


def checksum(tensor: Tensor) -> int:
    """Returns the CRC-32 of a tensor's bytes."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as scratch:
        scratch.touch()
        # safetensors would leave the file readable by its owner alone.
        mode = scratch.stat().st_mode
        try:
            save_file(
                {name: value.detach().cpu().contiguous() for name, value in tensors.items()},
                scratch,
                metadata,
            )
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        scratch.chmod(mode)
