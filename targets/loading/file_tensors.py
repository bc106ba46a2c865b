"""Finds a model's tensors in its safetensors files, where their names may differ from the model's."""

import json
import re
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.loading.matrices import FloatMatrix, JoinedMatrix, StoredMatrix
from drafthead.utils.hub import Location


def safetensors_files(location: Location) -> list[Path]:
    if single := location.optional_file("model.safetensors"):
        return [single]
    index = location.file("model.safetensors.index.json")
    if index is None:
        return []
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [path for shard in sorted(shards) if (path := location.file(shard))]


def bare_name(name: str) -> str:
    """Drops the wrappers around a text decoder, which files and classes nest in several ways."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


class FileTensors:
    """Gives views of the files, so it copies nothing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._tensors = {
            bare_name(name): one for path in paths for name, one in load_file(path).items()
        }

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(bare_name(name))

    def experts(self, name: str, format: Format | None) -> StoredMatrix | None:
        """Returns stacked experts, if the files hold each by itself."""
        owner, _, last = bare_name(name).rpartition(".")
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        names = (f"{owner}.{expert}.{part}.weight" for expert in count() for part in parts)
        found = [self._tensors[one] for one in takewhile(self._tensors.__contains__, names)]
        return JoinedMatrix([FloatMatrix(one, format) for one in found]) if found else None

    def matrix(self, name: str, format: Format | None) -> StoredMatrix:
        """Returns a matrix that a spec names, or raises KeyError."""
        weight = self._tensors.get(bare_name(f"{name}.weight"))
        if weight is not None:
            return FloatMatrix(weight, format)
        return self.experts(name, format) or FloatMatrix(self._tensors[bare_name(name)], format)
