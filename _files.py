"""Atomic writes: a reader sees the old file or the new one, never a part."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from drafthead._errors import DraftheadError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    try:
        values = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DraftheadError(f"{path} is damaged ({error}).") from error
    _check_version(path, values.get("format_version"), version)
    return values


@contextmanager
def open_versioned(path: Path, version: int, remedy: str) -> Iterator[Any]:
    """A safetensors file with `format_version` in its metadata. `remedy` says what to do if it is damaged."""
    try:
        with safe_open(path, "pt") as file:
            _check_version(path, (file.metadata() or {}).get("format_version"), version)
            yield file
    except SafetensorError as error:
        raise DraftheadError(f"{path} is damaged ({error}). {remedy}") from error


def _check_version(path: Path, found: object, version: int) -> None:
    if str(found) != str(version):
        raise DraftheadError(f"{path} has format version {found}, and this release reads {version}. Upgrade drafthead.")


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file readable by its owner alone
        try:
            save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        scratch.chmod(mode)
