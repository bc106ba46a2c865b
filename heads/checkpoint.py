"""A head on disk: ours, as `config.json` and `model.safetensors`, or another project's.

See docs/formats.md.
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.formats.foreign import ForeignHead, from_folder, from_gguf
from drafthead.heads.formats.origin import ORIGIN, Origin
from drafthead.heads.formats.source import GGUF, Source, read_object, read_tensors
from drafthead.heads.kinds import build_head, new_head
from drafthead.heads.weights import Weights
from drafthead.targets.loading.mtp_weights import read_mtp
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import write_json, write_tensors
from drafthead.utils.hub import Location, hub_problem
from drafthead.utils.schema import build

FORMAT = "drafthead"
VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHIPPED = "smollm2-135m"  # the default
_BUNDLED = (SHIPPED, "smollm2-1.7b")
NATIVE = "target-mtp"  # stands for the MTP weights in the target's own checkpoint


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except DraftheadError as error:
        raise DraftheadError(f"cannot load the head {name}: {error}") from error


@dataclass(frozen=True)
class StoredHead:
    name: str
    content: Head | ForeignHead
    provenance: dict[str, Any]

    @property
    def head(self) -> Head:
        if isinstance(self.content, ForeignHead):
            raise DraftheadError(
                f"{self.name} is in another project's layout, and needs a target. Give --target."
            )
        return self.content

    @property
    def target_name(self) -> str:
        if not isinstance(self.content, ForeignHead):
            name: str | None = self.head.config.target.name
        else:
            name = self.content.target_name
        if name:
            return name
        if isinstance(self.content, ForeignHead) and (record := self.content.origin.target):
            cause = f"was exported for a local folder named {record.name}, and does not say where that lies"
        else:
            cause = "does not say which model it drafts for; its model card should"
        raise DraftheadError(
            f"{self.name} {cause}. Give that model as --target (in Python, target=)."
        )

    def bind(self, target: Target) -> Head:
        if not isinstance(self.content, ForeignHead):
            self._check_target(self.head.config.target, target)
            return self.head.bind(target)
        if self.content.origin.target:
            self._check_target(self.content.origin.target, target)
        with _loading(self.name):
            return self.content.build(target).bind(target)

    def _check_target(self, trained: TargetRecord, target: Target) -> None:
        """Another shape is an error; other weights only draft worse, so they get a warning."""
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
        if trained.signature and not trained.same_weights(given, target.sample_weights().error):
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


def _no_head(name: str) -> str:
    return (
        f"there is no head {name}. "
        f"Give a folder from `drafthead train`, a hub id, lookup, {' or '.join(_BUNDLED)}."
    )


def _locate(name: str) -> tuple[Source, str | None]:
    """The head's folder, and the GGUF file in it if the name is that of one."""
    if name in _BUNDLED and not (Path(name) / CONFIG).exists():
        name = str(files("drafthead.recipes") / name)
    location = Location.parse(name)
    if location.local:
        # Not resolved, since a file in the hub's cache is a link to one without a name.
        path = Path(name).expanduser()
        if path.is_dir():
            return Source(location), None
        if not path.is_file():
            raise DraftheadError(_no_head(name))
        if path.suffix != ".gguf":
            raise DraftheadError(f"{name} is a file. Give the head's folder, or a .gguf file.")
        return Source(Location.parse(path.parent.absolute())), path.name
    among_heads = not location.revision and any(Path(name).parent.glob(f"*/{CONFIG}"))
    if "/" not in location.repository or among_heads:  # a mistyped folder is not sent to the hub
        hint = f" For the one on the hub, write {name}@main." if "/" in name else ""
        raise DraftheadError(_no_head(name) + hint)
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
    if gguf is None and (config := source.find(CONFIG)):
        values = read_object(config)
        if values.get("format") == FORMAT:
            return _read_ours(values, source)
        foreign = from_folder(source, values, Origin.read(source.optional(ORIGIN)))
    else:
        gguf = gguf or _lone_gguf(source)
        origin = Origin.read(source.optional(ORIGIN))
        foreign = from_gguf(source.need(gguf), origin if gguf in origin.files else Origin())
    return foreign, foreign.origin.provenance


def load_head(name: str | Path) -> StoredHead:
    """Ours, or one in any layout that docs/export.md lists."""
    source, gguf = _locate(str(name))
    with _loading(name):
        content, provenance = _read(source, gguf)
    if not source.location.local:
        subfolder = "/".join(filter(None, [source.location.subfolder, gguf]))
        provenance = provenance | {"source": str(replace(source.location, subfolder=subfolder))}
    return StoredHead(str(name), content, provenance)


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
    """Release 0.1.0 left a continued head with the target of the head that it started from.

    Its recipe names the true one, of whose weights it has no sample. Later releases record a
    lineage.
    """
    recipe = provenance.get("recipe")
    if "lineage" in provenance or not isinstance(recipe, dict) or not recipe.get("head.init"):
        return config
    name = recipe.get("target")
    if not isinstance(name, str) or name == config.target.name:
        return config
    return replace(config, target=replace(config.target, name=name, signature=()))
