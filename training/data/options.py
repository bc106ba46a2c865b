"""Defines the `data.*` keys of a recipe. `make docs` copies their docstrings into the reference."""

import codecs
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from drafthead.training.data.readers.records import FIELDS
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.schema import bounded

KEY_VARIABLE = "DRAFTHEAD_SERVER_KEY"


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
    url: tuple[str, ...] = ()
    """Has your OpenAI-compatible server generate the answers. Put commas between several."""
    states: str | None = None
    """Makes vLLM the teacher, which hands hidden states over in this shared folder."""
    model: str | None = None
    """Names the model there. Default: the only one served, or the target."""
    concurrency: int = bounded(64, high=4096)
    """Limits the open requests of all processes."""
    retries: int = bounded(24, low=0)
    """Limits the retries of a request."""
    timeout: float = bounded(600.0, low=0.01)
    """Limits a request's seconds."""

    def __post_init__(self) -> None:
        if not all(map(_is_address, self.url)):
            raise DraftheadError(
                f"data.server.url must be like http://localhost:8000/v1, with any key in {KEY_VARIABLE}."
            )
        if self.states and not self.url:
            raise DraftheadError(
                "data.server.states needs data.server.url, where vLLM will listen."
            )


def _is_address(url: str) -> bool:
    try:
        address = urlsplit(url)
        is_http = address.scheme in ("http", "https") and address.port != 0
    except ValueError:
        return False
    return is_http and bool(address.hostname) and not address.username


@dataclass(frozen=True)
class DataRecipe:
    source: str | None = None
    """Names a file, folder, pattern or hub id, as `--data` does."""
    mix: tuple[Source, ...] = ()
    """Lists sources, each with a `path` and perhaps a `weight` and the next five keys."""
    split: str | None = None
    """Picks a data set's split. Default: `train`."""
    subset: str | None = None
    """Picks a data set's subset."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Names the column of a field, as in `data.columns.prompt=body`."""
    encoding: str | None = None
    """Names the encoding of text files, such as `cp1252`."""
    max_rows: int | None = bounded(None)
    """Takes only a source's first rows. Default: all, or a million from the hub (20,000 with images)."""
    image_folder: str | None = None
    """Names the folder that images' paths start from. Default: the file's, then the current one."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Says how images are prepared, as in `data.processor.do_image_splitting=false`."""
    pages: bool = False
    """Has a model that reads images write texts, which are drawn as pages for it to read."""
    skip_broken: bool = False
    """Drops and counts broken rows."""
    drop_media: bool = False
    """Trains on the text alone of rows that hold images, audio or video."""
    answers: Literal["target", "data"] = "target"
    """Says whose answers to train on."""
    writer: str | None = None
    """Names a smaller model with the same tokenizer, which writes the text for the target to read."""
    template: dict[str, Any] = field(default_factory=dict)
    """Sets chat template variables, as in `data.template.enable_thinking=false`."""
    server: ServerRecipe = field(default_factory=ServerRecipe)
    tokens: int | None = bounded(None)
    """Stops generating after the round of prompts that reaches this many answer tokens.

    Default: enough for `train.max_steps`, or a third of that with self-generated prompts.
    """
    max_new_tokens: int | None = bounded(None, low=2)
    """Limits an answer. Default: 128 on a CPU, else 512."""
    max_length: int | None = bounded(None, low=4)
    """Limits a prompt and its answer together. Default: 1024 on a CPU, else 2048; 4096 with images."""
    temperature: float = bounded(0.0, low=0)
    """Samples the training answers. Held-out ones are greedy."""
    held_out: int = bounded(32)
    """Keeps this many prompts for validation, but at most a tenth of your rows."""
    batch_size: int | None = bounded(None)
    """Sets the answers generated at once.

    Default: 32 on a CPU, 128 on CUDA's fast path, else 64.
    """
    time_share: float = bounded(0.6, low=0.01, high=0.95)
    """Limits generating to this share of `train.minutes`.

    Giving it, `tokens` or `store` turns off the split by measured speeds.
    """
    states: Literal["auto", "online", "cache"] = "auto"
    """Says whether hidden states are computed in each step or kept on disk."""
    memory_gb: float = bounded(4.0, low=0)
    """Limits the cached states in each process's memory."""
    disk_gb: float = bounded(20.0, low=0)
    """Limits the cached states on disk, under `auto`."""
    store: str | None = None
    """Names a folder of examples that runs can share."""

    def __post_init__(self) -> None:
        if self.source and self.mix:
            raise DraftheadError(
                "data.source and data.mix are both set. List every source under data.mix."
            )
        if len({source.weight is None for source in self.sources}) > 1:
            raise DraftheadError(
                "only some sources of data.mix have a weight. Give one to each, or to none."
            )
        if self.pages and self.sources:
            raise DraftheadError("data.pages draws its own images, so it takes no --data.")
        answers_elsewhere = self.answers == "data" or (self.server.url and not self.server.states)
        if self.writer and answers_elsewhere:
            raise DraftheadError(
                "data.writer has nothing to write, since the answers come from the data or a server."
            )
        if self.answers == "data" and self.server.url and not self.server.states:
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

    def for_images(self) -> "DataRecipe":
        """Returns the keys for prompts with images, whose hidden states are computed just once."""
        refused = {
            "data.writer": self.writer,
            "data.server": self.server.url,
            "data.states=online": self.states == "online",
        }
        for key in filter(refused.get, refused):
            raise DraftheadError(
                f"{key} works from tokens alone, so it would lose the images. Leave it out, "
                "or set data.drop_media=true to train on the text."
            )
        return replace(self, states="cache", max_length=self.max_length or 4096)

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
