"""The `data.*` keys of a recipe. docs/recipes.md describes them."""

import codecs
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from drafthead.training.data.readers.records import FIELDS
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class Source:
    path: str  # a file, a folder, a pattern of files or a hub id
    weight: float | None = bounded(None, low=1e-6)
    split: str | None = None
    subset: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    max_rows: int | None = bounded(None)

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            if name not in FIELDS:
                raise DraftheadError(
                    f"unknown key data.columns.{name}. {suggestion(str(name), FIELDS)}"
                )
            if not isinstance(column, str | int):
                raise DraftheadError(
                    f"data.columns.{name} must be the name of a column, not {column!r}."
                )
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)  # some codecs are not for text
        except LookupError:
            raise DraftheadError(
                f"unknown encoding {self.encoding}. Try cp1252, gb18030 or shift_jis."
            ) from None


@dataclass(frozen=True)
class ServerRecipe:
    url: str | None = None
    model: str | None = None
    concurrency: int = bounded(64, high=4096)
    retries: int = bounded(24, low=0)
    timeout: float = bounded(600.0, low=0.01)


@dataclass(frozen=True)
class DataRecipe:
    source: str | None = None
    mix: tuple[Source, ...] = ()
    split: str | None = None
    subset: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    encoding: str | None = None
    max_rows: int | None = bounded(None)
    skip_broken: bool = False
    drop_media: bool = False
    answers: Literal["target", "data"] = "target"
    template: dict[str, Any] = field(default_factory=dict)
    server: ServerRecipe = field(default_factory=ServerRecipe)
    tokens: int | None = bounded(None)
    max_new_tokens: int | None = bounded(None, low=2)
    max_length: int | None = bounded(None, low=4)
    temperature: float = bounded(0.0, low=0)
    held_out: int = bounded(32)
    batch_size: int | None = bounded(None)
    time_share: float = bounded(0.6, low=0.01, high=0.95)
    states: Literal["auto", "online", "cache"] = "auto"
    memory_gb: float = bounded(4.0, low=0)
    disk_gb: float = bounded(20.0, low=0)
    store: str | None = None

    def __post_init__(self) -> None:
        if self.source and self.mix:
            raise DraftheadError(
                "data.source and data.mix are both set. List every source under data.mix."
            )
        if len({source.weight is None for source in self.sources}) > 1:
            raise DraftheadError(
                "only some sources of data.mix have a weight. Give one to each, or to none."
            )
        if self.answers == "data" and self.server.url:
            raise DraftheadError(
                "data.answers=data keeps the data's answers, so data.server.url has none to generate."
            )

    @property
    def sources(self) -> list[Source]:
        """Returns the sources, each with the section's reading keys wherever it sets none."""
        shared = ("split", "subset", "columns", "encoding", "max_rows")
        listed = [Source(self.source)] if self.source else self.mix
        return [
            replace(s, **{key: getattr(s, key) or getattr(self, key) for key in shared})
            for s in listed
        ]

    def limited(self, cpu: bool, context: int) -> "DataRecipe":
        """Fills in the lengths that were left open, and keeps all within the target's context."""
        length = min(self.max_length or (1024 if cpu else 2048), context)
        answer = min(self.max_new_tokens or (128 if cpu else 512), length // 2)
        return replace(self, max_length=length, max_new_tokens=answer)


def source_keys(paths: list[str]) -> dict[str, Any]:
    """Returns the keys that put paths from the command line in place of a recipe's sources."""
    if len(paths) > 1:
        return {"data.source": None, "data.mix": [{"path": path} for path in paths]}
    return {"data.source": paths[0], "data.mix": []} if paths else {}
