"""Examples on disk, a safetensors shard for each round of writing. docs/formats.md describes the layout."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead._files import write_tensors

VERSION = 1


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [length]
    start: int  # the first token that the target chose or judged
    top_ids: Tensor  # [length - start, k] the target's likeliest tokens for each of those places
    top_log_probs: Tensor
    states: Tensor | None  # [length - 1, taps * hidden]; None if the disk budget had no room

    @property
    def anchors(self) -> int:
        """Places from which a draft can start and be checked."""
        return len(self.tokens) - self.start - 1


class ShardInfo(NamedTuple):
    lengths: list[int]
    starts: list[int]
    seconds: float  # spent writing it

    @property
    def anchors(self) -> list[int]:
        return [length - start - 1 for length, start in zip(self.lengths, self.starts, strict=True)]


def write_shard(path: Path, examples: Sequence[Example], seconds: float, with_states: bool) -> None:
    names = ["tokens", "top_ids", "top_log_probs", *["states"] * with_states] if examples else []
    tensors = {name: torch.cat([getattr(example, name) for example in examples]) for name in names}
    info = ShardInfo([len(example.tokens) for example in examples], [example.start for example in examples], seconds)
    write_tensors(path, tensors, {"format_version": str(VERSION), "info": json.dumps(info._asdict())})


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            metadata, self._names = file.metadata(), list(file.keys())
        if metadata.get("format_version") != str(VERSION):
            raise DraftheadError(f"{path} has format version {metadata.get('format_version')}. Upgrade drafthead.")
        self.info = ShardInfo(**json.loads(metadata["info"]))
        lengths, starts = self.info.lengths, self.info.starts
        judged = [0, *accumulate(length - start for length, start in zip(lengths, starts, strict=True))]
        self._offsets = {
            "tokens": [0, *accumulate(lengths)],
            "states": [0, *accumulate(length - 1 for length in lengths)],
            "top_ids": judged,
            "top_log_probs": judged,
        }

    def _open(self) -> Any:
        try:
            return safe_open(self.path, "pt")
        except SafetensorError as error:
            raise DraftheadError(
                f"{self.path} is damaged ({error}). Delete it, and it will be written again."
            ) from error

    def __len__(self) -> int:
        return len(self.info.lengths)

    def read(self, index: int, with_states: bool = True) -> Example:
        spans = {name: slice(*self._offsets[name][index : index + 2]) for name in self._names}
        if not with_states:
            spans.pop("states", None)
        with self._open() as file:
            parts = {name: file.get_slice(name)[span].clone() for name, span in spans.items()}
        return Example(start=self.info.starts[index], states=parts.pop("states", None), **parts)
