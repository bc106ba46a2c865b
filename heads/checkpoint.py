"""Saves our heads, and loads them or another project's (see docs/formats.md)."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.kinds import build_head, new_head
from drafthead.heads.names import (
    BUILT_IN_NAMES,
    NATIVE,
    SHIPPED_HEADS,
    as_head_name,
    check_head_name,
)
from drafthead.heads.source import CONFIG, GGUF, WEIGHTS, Source, read_object, read_tensors
from drafthead.heads.weights import Weights
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.mtp_weights import read_mtp
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import write_json, write_tensors
from drafthead.utils.hub import Location, hub_problem
from drafthead.utils.schema import build

if TYPE_CHECKING:
    from drafthead.heads.formats.foreign import ForeignHead

FORMAT = "drafthead"
VERSION = 1


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except DraftheadError as error:
        raise DraftheadError(f"cannot load the head {name}: {error}") from error


@dataclass(frozen=True)
class StoredHead:
    """A head as it was read, before it is bound to a target."""

    name: str
    content: Head | ForeignHead
    provenance: dict[str, Any]

    @property
    def head(self) -> Head:
        if not isinstance(self.content, Head):
            raise DraftheadError(
                f"{self.name} is in another project's layout, and needs a target. Give --target."
            )
        return self.content

    @property
    def target_name(self) -> str:
        if isinstance(self.content, Head):
            return self.content.config.target.name
        if self.content.target_name:
            return self.content.target_name
        if record := self.content.origin.target:
            cause = f"was exported for a local folder named {record.name}, and does not say where that lies"
        else:
            cause = "does not say which model it drafts for; its model card should"
        raise DraftheadError(
            f"{self.name} {cause}. Give that model as --target (in Python, target=)."
        )

    def bind(self, target: Target, expect_other_weights: bool = False) -> Head:
        """Returns the head, bound to a target that has the shape of the one it was trained for.

        Other weights only draft worse, so they get a warning unless they are expected.
        """
        return self._built_for(target, expect_other_weights).bind(target)

    def frozen(self, target: Target) -> Head:
        """Returns the head bound and frozen, and on the target's own lm_head if it uses all that."""
        head = self._built_for(target)
        config = head.config
        borrows = not (config.own_outputs or config.projected_width)
        if borrows and len(head.vocab) == target.vocab_size and isinstance(target, MappedTarget):
            assert target.spec.lm_head
            head.shared_lm_head = target.packed(target.spec.lm_head)
        return head.bind(target).freeze(target.dtype)

    def _built_for(self, target: Target, expect_other_weights: bool = False) -> Head:
        content = self.content
        trained = content.config.target if isinstance(content, Head) else content.origin.target
        if trained:
            self._check_target(trained, target, expect_other_weights)
        if isinstance(content, Head):
            return content
        with _loading(self.name):
            return content.build(target)

    def _check_target(self, trained: TargetRecord, target: Target, any_weights: bool) -> None:
        given = TargetRecord.of(target)
        for size, label in (
            ("hidden_size", "hidden size"),
            ("num_layers", "depth"),
            ("vocab_size", "vocabulary size"),
        ):
            if getattr(trained, size) != getattr(given, size):
                raise DraftheadError(
                    f"{self.name} was trained for {trained.name} ({label} {getattr(trained, size)}), but the target "
                    f"has {label} {getattr(given, size)}.\nUse the head with its own target, "
                    f"or train one: drafthead train --target {given.name}"
                )
        if any_weights or not trained.signature:
            return
        if not trained.is_of(target):
            warnings.warn(
                f"{self.name} was trained for {trained.name}, and {given.name} has other weights. "
                "The output stays exact, but may come no faster; `drafthead audit` tells.",
                stacklevel=3,
            )


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_head(
    head: Head, folder: Path, provenance: dict[str, Any], dtype: torch.dtype = torch.float32
) -> None:
    tensors = head.state_dict() | {
        name: weight.to(dtype) for name, weight in head.named_parameters()
    }
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt", "sha256": _digest(tensors)})
    stamp = {"format": FORMAT, "format_version": VERSION}
    write_json(folder / CONFIG, {**stamp, **asdict(head.config), "provenance": provenance})


def _locate(name: str) -> tuple[Source, str | None]:
    """Returns the head's folder, and the GGUF file in it if the name is that of one."""
    if name in SHIPPED_HEADS:
        name = str(files("drafthead.recipes") / name)
    elif name in BUILT_IN_NAMES:
        raise DraftheadError(f"{name} is not a stored head. For a folder, write ./{name}.")
    check_head_name(name)
    location = Location.parse(name)
    if location.local:
        # Not resolved, since a file in the hub's cache is a link to one without a name.
        path = Path(name).expanduser()
        if path.is_dir():
            return Source(location), None
        return Source(Location.parse(path.parent.absolute())), path.name
    location = location.pinned()
    folder, _, last = location.subfolder.rpartition("/")
    gguf = last if last.endswith(".gguf") else None
    source = Source(replace(location, subfolder=folder) if gguf else location)
    try:
        source.find(gguf or CONFIG)
    except DraftheadError as error:
        raise DraftheadError(
            f"there is no head {name} on this machine, and none came from the hub: {hub_problem(error)}"
        ) from error
    return source, gguf


def _lone_gguf(source: Source) -> str:
    if source.optional(GGUF):
        return GGUF
    names = source.gguf_names()
    if not names:
        raise DraftheadError(f"it has no {CONFIG}, and no .gguf file.")
    if len(names) > 1:
        raise DraftheadError(
            f"it has several GGUF files. Add one to its name, after a slash: {', '.join(names)}."
        )
    return names[0]


def _read(source: Source, gguf: str | None) -> tuple[Head | ForeignHead, dict[str, Any]]:
    config = source.find(CONFIG) if gguf is None else None
    values = read_object(config) if config else {}
    if values.get("format") == FORMAT:
        return _read_ours(values, source)

    from drafthead.heads.formats.foreign import from_folder, from_gguf
    from drafthead.heads.formats.origin import ORIGIN, Origin

    if config:
        foreign = from_folder(source, values, Origin.read(source.optional(ORIGIN)))
    else:
        gguf = gguf or _lone_gguf(source)
        origin = Origin.read(source.optional(ORIGIN))
        foreign = from_gguf(source.need(gguf), origin if gguf in origin.files else Origin())
    return foreign, foreign.origin.provenance


def is_head(name: str | PathLike[str]) -> bool:
    """Returns whether a name is that of a built-in head, or of a folder with one of ours."""
    location = Location.parse(name)
    if not location.local:
        return name in BUILT_IN_NAMES
    with suppress(OSError, ValueError):
        return read_object(Path(location.repository, CONFIG)).get("format") == FORMAT
    return False


def load_head(name: str | PathLike[str]) -> StoredHead:
    """Reads a head of ours, or one in any layout that docs/export.md lists."""
    name = as_head_name(name)
    source, gguf = _locate(name)
    with _loading(name):
        content, provenance = _read(source, gguf)
    if not source.location.local:
        subfolder = "/".join(filter(None, [source.location.subfolder, gguf]))
        provenance = provenance | {"source": str(replace(source.location, subfolder=subfolder))}
    return StoredHead(name, content, provenance)


def shipped_head_for(target: Target) -> str | None:
    """Returns the name of a shipped head that was trained on the weights of this target."""
    shape = target.hidden_size, target.num_layers, target.vocab_size
    for name in SHIPPED_HEADS:
        trained = build(TargetRecord, read_object(_locate(name)[0].need(CONFIG))["target"])
        is_alike = (trained.hidden_size, trained.num_layers, trained.vocab_size) == shape
        if is_alike and trained.is_of(target):
            return name
    return None


def native_head(target: Target, draft_vocab_size: int) -> StoredHead:
    modules = read_mtp(target)
    head = new_head(
        "mtp",
        target,
        draft_vocab_size,
        options={"modules": len(modules), "zero_first_embedding": False},
    )
    tensors = {
        f"layers.{k}.{name}": value
        for k, module in enumerate(modules)
        for name, value in module.items()
    }
    try:
        Weights(tensors).fill(head, {"vocab": head.vocab})
    except DraftheadError as error:
        raise DraftheadError(
            f"the MTP weights of {target.name} do not fit an mtp head: {error}"
        ) from error
    return StoredHead(NATIVE, head, {})


def _read_ours(values: dict[str, Any], source: Source) -> tuple[Head, dict[str, Any]]:
    del values["format"]
    if (version := values.pop("format_version", None)) != VERSION:
        raise DraftheadError(
            f"it has format version {version}, and this release reads {VERSION}. Upgrade drafthead."
        )
    if not isinstance(provenance := values.pop("provenance", {}), dict):
        raise DraftheadError(f"{CONFIG} is damaged: provenance must hold keys and values.")
    config = _with_true_target(build(HeadConfig, values), provenance)
    path = source.need(WEIGHTS)
    tensors = read_tensors(path)
    head = Weights(tensors).fill(build_head(config))
    with safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("sha256") not in (None, _digest(tensors)):
            raise DraftheadError(f"{WEIGHTS} is damaged: its checksum does not match.")
    return head, provenance


def _with_true_target(config: HeadConfig, provenance: dict[str, Any]) -> HeadConfig:
    """Mends the target of a head that release 0.1.0 continued on another model.

    That release kept the target of the head that it started from. The recipe names the true one, of
    whose weights there is no sample. Later releases record a lineage.
    """
    recipe = provenance.get("recipe")
    if "lineage" in provenance or not isinstance(recipe, dict) or not recipe.get("head.init"):
        return config
    name = recipe.get("target")
    if not isinstance(name, str) or name == config.target.name:
        return config
    return replace(config, target=replace(config.target, name=name, signature=()))
