"""Reads the files of a head, from a folder or the hub.

Only what is asked for is downloaded, and no code is ever run.
"""

import json
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.hub import Location, hub_problem

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GGUF = "head.gguf"
TOKEN_MAP = "token_map.pt"
MEDUSA_WEIGHTS = "medusa_lm_head.pt"
_PICKLED_INDEX = "pytorch_model.bin.index.json"
_CANDIDATES = (
    INDEX,
    WEIGHTS,
    "medusa_lm_head.safetensors",
    MEDUSA_WEIGHTS,
    _PICKLED_INDEX,
    "pytorch_model.bin",
)


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise DraftheadError(f"{path.name} is damaged ({error}).") from error
    if not isinstance(values, dict):
        raise DraftheadError(f"{path.name} is damaged: it must hold keys and values.")
    return values


def unpickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DraftheadError(
            f"{path.name} is damaged, or holds objects whose loading could run code."
        ) from error
    except Exception as error:  # a damaged archive fails in many ways
        raise DraftheadError(f"{path.name} is damaged ({first_line(error)}).") from error


def _weight_map(path: Path) -> dict[str, str]:
    places = read_object(path).get("weight_map")
    if not isinstance(places, dict) or any(
        Path(str(shard)).name != shard for shard in places.values()
    ):
        raise DraftheadError(
            f"{path.name} is damaged: its weight_map must name a file in the folder for each tensor."
        )
    return places


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise DraftheadError(f"{path.name} is damaged ({error}).") from error


def read_tensors(path: Path, wanted: Callable[[str], bool] = bool) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        with _opened(path) as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    tensors = unpickle(path)
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(x, Tensor) for k, x in tensors.items()
    ):
        raise DraftheadError(f"{path.name} must hold named tensors and nothing else.")
    return {name: x.detach() for name, x in tensors.items() if wanted(name)}


@dataclass(frozen=True)
class Source:
    location: Location  # of a folder

    def find(self, name: str) -> Path | None:
        try:
            return self.location.file(name)
        except (OSError, ValueError) as error:
            raise DraftheadError(f"cannot download {name}: {hub_problem(error)}") from error

    def need(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise DraftheadError(f"it has no {name}.")
        return path

    def optional(self, name: str) -> Path | None:
        """Returns a file if there is one. With the hub out of reach, only the cache counts."""
        try:
            return self.find(name)
        except DraftheadError as error:
            if isinstance(error.__cause__, LocalEntryNotFoundError):
                return None
            raise

    def gguf_names(self) -> list[str]:
        location = self.location
        if location.local:
            return sorted(path.name for path in Path(location.repository).glob("*.gguf"))
        try:
            listed = huggingface_hub.list_repo_files(
                location.repository, revision=location.revision
            )
        except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
            raise DraftheadError(
                f"it has no {CONFIG}, and its files cannot be listed: {hub_problem(error)}\n"
                f"Name a GGUF file in full, as {location.repository}/FILE.gguf."
            ) from error
        paths = [PurePosixPath(name) for name in listed if name.endswith(".gguf")]
        folder = PurePosixPath(location.subfolder)
        return sorted(path.name for path in paths if path.parent == folder)

    def tensor_names(self) -> list[str]:
        """Returns the names that are known without downloading or unpickling weights."""
        for index in INDEX, _PICKLED_INDEX:
            if path := self.optional(index):
                return list(_weight_map(path))
        if self.location.local and (path := self.find(WEIGHTS)):
            with _opened(path) as file:
                return list(file.keys())
        return []

    def tensors(self, wanted: Callable[[str], bool] = bool) -> dict[str, Tensor]:
        path = next(filter(None, map(self.optional, _CANDIDATES)), None)
        if path is None:
            self.find(WEIGHTS)  # raises if the hub is out of reach, which is then the cause
            raise DraftheadError(f"it has no {WEIGHTS}, nor weights under another usual name.")
        if path.suffix != ".json":
            return read_tensors(path, wanted)
        tensors: dict[str, Tensor] = {}
        for shard in sorted({shard for name, shard in _weight_map(path).items() if wanted(name)}):
            tensors |= read_tensors(self.need(shard), wanted)
        return tensors
