"""Reads a model's sizes from a GGUF file's metadata, and refuses those that no model has."""

import math
from collections.abc import Mapping
from typing import TypeVar

from drafthead.targets.loading.gguf.header import Header
from drafthead.utils.errors import DraftheadError

Number = TypeVar("Number", int, float)

_LARGEST_SIZE = 1 << 18


class Keys:
    """Reads the keys that begin with a prefix, which by default is the file's architecture."""

    def __init__(self, header: Header, prefix: str = "") -> None:
        self.header = header
        self.prefix = prefix or header.get("general.architecture", str)

    def get(self, key: str, kind: type[Number], default: Number | None = None) -> Number:
        return self.header.get(f"{self.prefix}.{key}", kind, default)

    def refusal(self, key: str, demand: str) -> DraftheadError:
        stated = self.header.metadata.get(f"{self.prefix}.{key}")
        return DraftheadError(f"its {self.prefix}.{key} is {stated!s:.40}, and {demand}.")

    def positive(self, key: str, kind: type[Number], default: Number | None = None) -> Number:
        if not 0 < (value := self.get(key, kind, default)) < math.inf:
            raise self.refusal(key, "must be positive")
        return value

    def size(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        if (value := self.positive(key, int, default)) > most:
            raise self.refusal(key, f"must be at most {most}")
        return value

    def count(self, key: str, most: int = _LARGEST_SIZE) -> int:
        """Does `size` for what a model may have none of."""
        return self.get(key, int, 0) and self.size(key, most=most)

    @property
    def num_layers(self) -> int:
        """Blocks behind these are MTP modules."""
        blocks = self.positive("block_count", int)
        return blocks - self.count("nextn_predict_layers", blocks - 1)

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.metadata.get(f"{self.prefix}.{key}"), list)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """Reads a key that holds either one number, or one for each block."""
        if not self.is_list(key):
            return [self.size(key, default)] * self.num_layers
        values: list[int] = self.header.metadata[f"{self.prefix}.{key}"]
        are_sizes = all(isinstance(one, int) and 0 <= one <= _LARGEST_SIZE for one in values)
        if not are_sizes or len(values) < self.num_layers:
            raise self.refusal(key, "must hold a size for each layer")
        return values[: self.num_layers]

    def pattern(self, key: str, period: int) -> list[bool]:
        """Reads a flag for each layer. Where there are none, all but each period's last are set."""
        if self.is_list(key):
            return list(map(bool, self.by_layer(key)))
        return [(index + 1) % period != 0 for index in range(self.num_layers)]

    def require(self, assumed: Mapping[str, object]) -> None:
        """Refuses a key that is stated with another value than the assumed one."""
        for key, value in assumed.items():
            if self.header.metadata.get(f"{self.prefix}.{key}", value) != value:
                raise self.refusal(key, f"only {value} is supported")
