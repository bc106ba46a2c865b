"""Examples on disk, a safetensors shard for each round of writing. docs/formats.md describes the layout."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead._files import PARTIAL, open_versioned, read_versioned, write_json, write_tensors

VERSION = 1
_REMEDY = "Delete it, and it will be written again."
_ALWAYS = ("tokens", "top_ids", "top_log_probs")
_ADDED_LATER = ("weights",)  # parts of an origin that early stores do not record


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [length]
    start: int  # the first token that the target chose or judged
    top_ids: Tensor  # [length - start, k] the target's likeliest tokens for each of those places
    top_log_probs: Tensor
    states: Tensor | None  # [length - 1, taps * hidden]; None where they are not kept

    @property
    def anchors(self) -> int:
        """Places from which a draft can start and be checked."""
        return len(self.tokens) - self.start - 1


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data)


def write_shard(
    path: Path, examples: Sequence[Example], seconds: float, with_states: bool, counts: Mapping[str, int] | None = None
) -> None:
    names = [*_ALWAYS, *["states"] * with_states] if examples else []
    tensors = {name: torch.cat([getattr(example, name) for example in examples]) for name in names}
    tensors |= {f"crc32/{name}": torch.tensor([_checksum(getattr(e, name)) for e in examples]) for name in names}
    info = {"lengths": [len(e.tokens) for e in examples], "starts": [e.start for e in examples], "seconds": seconds}
    metadata = {"format_version": str(VERSION), "info": json.dumps(info), "counts": json.dumps(counts or {})}
    write_tensors(path, tensors, metadata)


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            metadata, names = file.metadata(), list(file.keys())
        self.has_states, self._checked = "states" in names, "crc32/tokens" in names
        try:
            info = json.loads(metadata["info"])
            self.lengths, self.starts = (np.array(info[key], dtype=np.int32) for key in ("lengths", "starts"))
            self.seconds: float = info["seconds"]  # spent writing it
            self.counts: Counter[str] = Counter(json.loads(metadata.get("counts", "{}")))  # dropped or cut, by reason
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
                if self._checked and _checksum(parts[name]) != int(file.get_tensor(f"crc32/{name}")[index]):
                    raise DraftheadError(f"{self.path} is damaged (the checksum of its {name} is wrong). {_REMEDY}")
        return Example(start=int(self.starts[index]), states=parts.pop("states", None), **parts)


class Store:
    """A folder of shards, and the manifest that says what they were written from."""

    def __init__(self, folder: Path, origin: dict[str, Any], taps: Sequence[int], round_rows: int) -> None:
        """A folder that has examples already keeps its own taps, and its own rows to a round."""
        self.folder, self._path = folder, folder / "data.json"
        self._manifest: dict[str, Any] = {"format_version": VERSION, "taps": list(taps), "origin": origin}
        self._manifest |= {"rounds": None, "round_rows": round_rows}
        if self._path.exists():
            self._manifest = read_versioned(self._path, VERSION)
            found = {key: origin[key] for key in _ADDED_LATER} | self._manifest["origin"]
            for key in origin | found:
                if found.get(key) != origin.get(key):
                    raise DraftheadError(f"{folder} holds examples for another {key}. Choose another folder.")
        elif folder.exists() and any(path.suffix != PARTIAL for path in folder.iterdir()):
            raise DraftheadError(f"{folder} holds something other than examples. Choose another data.store.")
        self.taps: tuple[int, ...] = tuple(self._manifest["taps"])
        self.round_rows: int = self._manifest["round_rows"]
        self.rounds: int | None = self._manifest["rounds"]  # known once writing is done

    def save(self, rounds: int | None) -> None:
        write_json(self._path, self._manifest | {"rounds": rounds})

    def forget(self) -> None:
        for path in [*self.folder.glob("*.safetensors"), self._path]:
            path.unlink()

    def path(self, name: int | str) -> Path:
        return self.folder / (f"{name}.safetensors" if isinstance(name, str) else f"round-{name:05}.safetensors")

    def seconds_spent(self, world: int) -> float:
        return sum(Shard(path).seconds for path in self.folder.glob("*.safetensors")) / world


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
