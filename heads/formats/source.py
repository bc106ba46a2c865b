"""The files of a head, in a folder or on the hub. Only what is asked for is downloaded, and no code is ever run."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drafthead._errors import DraftheadError, first_line

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MEDUSA_WEIGHTS = "medusa_lm_head.pt"
_CANDIDATES = (
    INDEX,
    WEIGHTS,
    "medusa_lm_head.safetensors",
    MEDUSA_WEIGHTS,
    "pytorch_model.bin.index.json",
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
        raise DraftheadError(f"{path.name} is damaged, or holds objects whose loading could run code.") from error
    except Exception as error:  # a damaged archive fails in many ways
        raise DraftheadError(f"{path.name} is damaged ({first_line(error)}).") from error


def read_tensors(path: Path, wanted: Callable[[str], bool] = bool) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
        except SafetensorError as error:
            raise DraftheadError(f"{path.name} is damaged ({error}).") from error
    tensors = unpickle(path)
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(x, Tensor) for k, x in tensors.items()
    ):
        raise DraftheadError(f"{path.name} must hold named tensors and nothing else.")
    return {name: x.detach() for name, x in tensors.items() if wanted(name)}


@dataclass(frozen=True)
class Source:
    folder: Path
    repository: str | None = None  # on the hub, if the folder is a snapshot that may lack files

    def find(self, name: str) -> Path | None:
        if self.repository and not (self.folder / name).exists():
            try:
                hf_hub_download(self.repository, name, revision=self.folder.name)
            except EntryNotFoundError:  # on the hub or, when that is out of reach, in the cache
                return None
            except (OSError, ValueError) as error:
                raise DraftheadError(f"cannot download {name}: {first_line(error)}") from error
        return self.folder / name if (self.folder / name).is_file() else None

    def need(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise self._lacks(name)
        return path

    def _lacks(self, what: str) -> DraftheadError:
        return DraftheadError(f"it has no {what}{', or the hub is out of reach' if self.repository else ''}.")

    def tensors(self, wanted: Callable[[str], bool] = bool) -> dict[str, Tensor]:
        if (path := next(filter(None, map(self.find, _CANDIDATES)), None)) is None:
            raise self._lacks(f"{WEIGHTS}, nor weights under another usual name")
        if path.suffix != ".json":
            return read_tensors(path, wanted)
        places = read_object(path).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(shard)).name != shard for shard in places.values()):
            raise DraftheadError(
                f"{path.name} is damaged: its weight_map must name a file in the folder for each tensor."
            )
        shards = sorted({shard for name, shard in places.items() if wanted(name)})
        return {name: x for shard in shards for name, x in read_tensors(self.need(shard), wanted).items()}
