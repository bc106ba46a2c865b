"""Reads and writes drafthead.json, which an export holds beside the engine's files.

It never holds a local path.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from drafthead.heads.config import TargetRecord
from drafthead.heads.formats.layouts.published import pick
from drafthead.targets.kernels.cpu.build import cache_folder
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import read_versioned, write_json

ORIGIN = "drafthead.json"
_VERSION = 1


def is_local(name: str) -> bool:
    """Says whether a text is a path on any machine. A prompt such as /no_think is not."""
    path = PureWindowsPath(name)  # which takes both kinds of separator
    rooted = bool(path.root) and len(path.parts) > 2
    return rooted or name.startswith(("./", "../", "~/")) or os.path.exists(name)


def public_name(name: str) -> str:
    """Returns a hub id as it is, and a path's last part."""
    return PureWindowsPath(name).name if is_local(name) else name


def without_paths(value: Any) -> Any:
    """Returns a JSON value with every path cut to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    return public_name(value) if isinstance(value, str) else value


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _note_path(key: str) -> Path:
    return cache_folder() / "targets" / f"{_digest(key)}.json"


@dataclass(frozen=True)
class Origin:
    target: TargetRecord | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    # Set if the target is a local folder. It names a note in the cache, which holds the path.
    target_key: str | None = None

    @classmethod
    def read(cls, path: Path | None) -> "Origin":
        if path is None or not path.is_file():
            return cls()
        return pick(cls, read_versioned(path, _VERSION))

    @classmethod
    def write(cls, folder: Path, target: TargetRecord, provenance: dict[str, Any]) -> None:
        """Records the files that are in the folder by now."""
        key = None
        if is_local(target.name):
            key = _digest(target.name)
            with suppress(OSError):  # without the note, the export asks for --target
                write_json(_note_path(key), {"format_version": _VERSION, "path": target.name})
        origin = cls(
            target=replace(target, name=public_name(target.name)),
            provenance=without_paths(provenance),
            files=tuple(sorted(file.name for file in folder.iterdir())),
            target_key=key,
        )
        write_json(folder / ORIGIN, {"format_version": _VERSION, **asdict(origin)})

    @property
    def target_name(self) -> str | None:
        """Returns the name that loads the target. Only the exporting machine knows a folder's."""
        if self.target_key is None:
            return self.target.name if self.target else None
        try:
            return str(read_versioned(_note_path(self.target_key), _VERSION)["path"])
        except (OSError, KeyError, DraftheadError):
            return None
