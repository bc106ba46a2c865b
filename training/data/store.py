"""Keeps examples on disk, in a safetensors shard for each round (see docs/formats.md)."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import (
    checksum,
    is_partial,
    lock_folder,
    open_versioned,
    read_versioned,
    write_json,
    write_tensors,
)

VERSION = 1
MANIFEST = "data.json"
LOCK = "data.lock"
_SHARD = re.compile(r"(round-\d{5,}|held-out|reference)\.safetensors")
_REMEDY = "Delete it, and it will be written again."
_ALWAYS = ("tokens", "top_ids", "top_log_probs")
_ADDED_LATER = ("weights",)  # parts of an origin that early stores do not record


@dataclass(frozen=True)
class Example:
    """A prompt and its answer, with the target's distributions and hidden states."""

    tokens: Tensor  # [length]
    start: int  # the first token that the target chose or judged
    top_ids: Tensor  # [length - start, k] the target's likeliest tokens for each of those places
    top_log_probs: Tensor
    states: Tensor | None  # [length - 1, taps * hidden]; None where they are not kept
    has_images: bool = False  # if so, its states cannot be computed from its tokens

    @property
    def anchors(self) -> int:
        """Counts the places from which a draft can start and be checked."""
        return len(self.tokens) - self.start - 1


def write_shard(
    path: Path,
    examples: Sequence[Example],
    seconds: float,
    with_states: bool,
    counts: Mapping[str, int] | None = None,
) -> None:
    with_states = with_states or any(example.has_images for example in examples)
    names = [*_ALWAYS, *["states"] * with_states] if examples else []
    tensors = {name: torch.cat([getattr(example, name) for example in examples]) for name in names}
    tensors |= {
        f"crc32/{name}": torch.tensor([checksum(getattr(e, name)) for e in examples])
        for name in names
    }
    info = {
        "lengths": [len(e.tokens) for e in examples],
        "starts": [e.start for e in examples],
        "seconds": seconds,
        "with_images": [index for index, e in enumerate(examples) if e.has_images],
    }
    metadata = {
        "format_version": str(VERSION),
        "info": json.dumps(info),
        "counts": json.dumps(counts or {}),
    }
    write_tensors(path, tensors, metadata)


class Shard:
    """Reads single examples from one file, and checks their checksums."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            metadata = file.metadata()
            names = list(file.keys())
        self.has_states = "states" in names
        self._checked = "crc32/tokens" in names
        try:
            info = json.loads(metadata["info"])
            self.lengths, self.starts = (
                np.array(info[key], dtype=np.int32) for key in ("lengths", "starts")
            )
            self.seconds: float = info["seconds"]  # spent writing it
            self._with_images = set(info.get("with_images", ()))
            # Dropped or cut, by reason.
            self.counts: Counter[str] = Counter(json.loads(metadata.get("counts", "{}")))
        except (KeyError, ValueError) as error:
            raise DraftheadError(f"{path} is damaged ({error}). {_REMEDY}") from error

    def _open(self) -> AbstractContextManager[Any]:
        return open_versioned(self.path, VERSION, _REMEDY)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def anchors(self) -> list[int]:
        return list((self.lengths - self.starts - 1).tolist())

    def read(self, index: int, with_states: bool = True) -> Example:
        judged = self.lengths - self.starts
        sizes = {"tokens": self.lengths, "top_ids": judged, "top_log_probs": judged}
        sizes |= {"states": self.lengths - 1} if with_states and self.has_states else {}
        parts = {}
        with self._open() as file:
            for name, rows in sizes.items():
                first = int(rows[:index].sum())
                parts[name] = file.get_slice(name)[first : first + int(rows[index])].clone()
                if self._checked and checksum(parts[name]) != int(
                    file.get_tensor(f"crc32/{name}")[index]
                ):
                    raise DraftheadError(
                        f"{self.path} is damaged (the checksum of its {name} is wrong). {_REMEDY}"
                    )
        return Example(
            start=int(self.starts[index]),
            states=parts.pop("states", None),
            has_images=index in self._with_images,
            **parts,
        )


class Store:
    """A folder of shards, and the manifest that says what they were written from."""

    def __init__(
        self, folder: Path, origin: dict[str, Any], taps: Sequence[int], round_rows: int
    ) -> None:
        """Opens a store. One that has examples keeps its own taps, and its own rows to a round."""
        self.folder = folder
        self._path = folder / MANIFEST
        self._manifest: dict[str, Any] = {
            "format_version": VERSION,
            "taps": list(taps),
            "origin": origin,
        }
        self._manifest |= {"rounds": None, "round_rows": round_rows}
        if self._path.exists():
            self._manifest = _read_manifest(folder)
            found = {key: origin[key] for key in _ADDED_LATER} | self._manifest["origin"]
            for key in origin | found:
                if found.get(key) != origin.get(key):
                    raise DraftheadError(
                        f"{folder} holds examples for another {key}. Choose another folder."
                    )
        self.taps: tuple[int, ...] = tuple(self._manifest["taps"])
        self.round_rows: int = self._manifest["round_rows"]
        self.rounds: int | None = self._manifest["rounds"]  # known once writing is done

    @property
    def is_complete(self) -> bool:
        """Tells whether writing is done, and no round has been deleted since."""
        return bool(self.rounds) and all(self.path(i).exists() for i in range(self.rounds or 0))

    def save(self, rounds: int | None) -> None:
        write_json(self._path, self._manifest | {"rounds": rounds})

    def forget(self) -> None:
        for path in [*_shard_paths(self.folder), self._path]:
            path.unlink()

    def path(self, name: int | str) -> Path:
        return self.folder / (
            f"{name}.safetensors" if isinstance(name, str) else f"round-{name:05}.safetensors"
        )

    def seconds_spent(self, world: int) -> float:
        return sum(Shard(path).seconds for path in _shard_paths(self.folder)) / world


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _shard_paths(folder))


def _shard_paths(folder: Path) -> list[Path]:
    """Lists the shards, and no other file that has been put there."""
    return [path for path in folder.glob("*.safetensors") if _SHARD.fullmatch(path.name)]


def _read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned(
        folder / MANIFEST, VERSION, required=("taps", "origin", "rounds", "round_rows")
    )


def claim_store(folder: Path) -> AbstractContextManager[None]:
    """Locks a store, once any other run has finished its examples there.

    It leaves no empty store behind.
    """
    found = list(folder.iterdir()) if folder.exists() else []
    if folder / MANIFEST in found:
        _read_manifest(folder)
    elif any(path.name != LOCK and not is_partial(path) for path in found):
        raise DraftheadError(
            f"{folder} holds something other than examples. Choose another data.store."
        )
    busy = f"waiting for another run to finish its examples in {folder}"
    return lock_folder(folder / LOCK, folder / MANIFEST, busy, wait=True)
