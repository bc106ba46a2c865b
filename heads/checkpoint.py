"""A head on disk: ours, as `config.json` and `model.safetensors`, or another project's. See docs/formats.md."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from drafthead._errors import DraftheadError, first_line
from drafthead._files import write_json, write_tensors
from drafthead._schema import build
from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.formats.foreign import GGUF, ORIGIN, ForeignHead, Origin, from_folder, from_gguf
from drafthead.heads.formats.source import Source, read_object, read_tensors
from drafthead.heads.kinds import build_head, new_head
from drafthead.heads.weights import Weights
from drafthead.targets.mtp_weights import read_mtp
from drafthead.targets.target import Target

FORMAT, VERSION = "drafthead", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHIPPED = "smollm2-135m"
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
            raise DraftheadError(f"{self.name} is in another project's layout, and needs a target. Give --target.")
        return self.content

    @property
    def target_name(self) -> str:
        name = self.content.target_name if isinstance(self.content, ForeignHead) else self.head.config.target.name
        if not name:
            raise DraftheadError(
                f"{self.name} does not say which model it drafts for; its model card should. "
                "Give that model as --target (in Python, target=)."
            )
        return name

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
        for size, label in ("hidden_size", "hidden size"), ("num_layers", "depth"), ("vocab_size", "vocabulary size"):
            if getattr(trained, size) != getattr(given, size):
                raise DraftheadError(
                    f"{self.name} was trained for {trained.name} ({label} {getattr(trained, size)}), but the target "
                    f"has {label} {getattr(given, size)}.\nLeave out --target to use the head's own, "
                    f"or train one: drafthead train --target {given.name}"
                )
        if not trained.same_weights(given, target.sample_weights().error):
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


def save_head(head: Head, folder: Path, provenance: dict[str, Any], dtype: torch.dtype = torch.float32) -> None:
    tensors = head.state_dict() | {name: weight.to(dtype) for name, weight in head.named_parameters()}
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt", "sha256": _digest(tensors)})
    stamp = {"format": FORMAT, "format_version": VERSION}
    write_json(folder / CONFIG, {**stamp, **asdict(head.config), "provenance": provenance})


def _locate(name: str) -> Source:
    if (Path(name) / CONFIG).exists():
        return Source(Path(name))
    if name == SHIPPED:
        return Source(Path(str(files("drafthead.recipes"))) / SHIPPED)
    if Path(name).is_dir():
        return Source(Path(name))
    if Path(name).is_file():
        raise DraftheadError(f"{name} is a file. Give the head's folder, or a .gguf file.")
    missing = f"there is no head {name}. Give a folder from `drafthead train`, a hub id, or {SHIPPED}."
    if name.count("/") != 1 or Path(name).parent.is_dir():  # a mistyped path is not sent to the hub
        raise DraftheadError(missing)
    try:
        return Source(Path(snapshot_download(name, allow_patterns=[CONFIG, ORIGIN, GGUF])), name)
    except (OSError, ValueError) as error:
        raise DraftheadError(f"{missing}\nThe hub said: {first_line(error)}") from error


def load_head(name: str | Path) -> StoredHead:
    """Ours, or one in any layout that docs/export.md lists."""
    lone = Path(name) if Path(name).suffix == ".gguf" and Path(name).is_file() else None
    source = Source(lone.parent) if lone else _locate(str(name))
    with _loading(name):
        origin = Origin.read(source.folder / ORIGIN)
        if lone:
            foreign = from_gguf(lone, origin if lone.name in origin.files else Origin())
        elif not (source.folder / CONFIG).exists() and len(ggufs := list(source.folder.glob("*.gguf"))) == 1:
            foreign = from_gguf(ggufs[0], origin)
        elif (values := read_object(source.need(CONFIG))).get("format") != FORMAT:
            foreign = from_folder(source, values, origin)
        else:
            return StoredHead(str(name), *_read_ours(values, source))
    return StoredHead(str(name), foreign, foreign.origin.provenance)


def native_head(target: Target, draft_vocab_size: int) -> StoredHead:
    modules = read_mtp(target)
    head = new_head("mtp", target, draft_vocab_size, options={"modules": len(modules), "zero_first_embedding": False})
    tensors = {f"layers.{k}.{name}": value for k, module in enumerate(modules) for name, value in module.items()}
    try:
        Weights(tensors).fill(head, {"vocab": head.vocab})
    except DraftheadError as error:
        raise DraftheadError(f"the MTP weights of {target.name} do not fit an mtp head: {error}") from error
    return StoredHead(NATIVE, head, {})


def _read_ours(values: dict[str, Any], source: Source) -> tuple[Head, dict[str, Any]]:
    del values["format"]
    if (version := values.pop("format_version", None)) != VERSION:
        raise DraftheadError(f"it has format version {version}, and this release reads {VERSION}. Upgrade drafthead.")
    if not isinstance(provenance := values.pop("provenance", {}), dict):
        raise DraftheadError(f"{CONFIG} is damaged: provenance must hold keys and values.")
    config, path = build(HeadConfig, values), source.need(WEIGHTS)
    tensors = read_tensors(path)
    head = Weights(tensors).fill(build_head(config))
    with safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("sha256") not in (None, _digest(tensors)):
            raise DraftheadError(f"{WEIGHTS} is damaged: its checksum does not match.")
    return head, provenance
