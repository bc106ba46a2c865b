"""A head on disk: `config.json` and `model.safetensors`. docs/formats.md describes both."""

import hashlib
import json
import warnings
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from drafthead._errors import DraftheadError, first_line
from drafthead._files import write_json, write_tensors
from drafthead._schema import build
from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, TargetRecord
from drafthead.heads.kinds import build_head, new_head
from drafthead.targets.native_mtp import read_mtp
from drafthead.targets.target import Target

FORMAT, VERSION = "drafthead", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SHIPPED = "smollm2-135m"
NATIVE = "target-mtp"  # stands for the MTP weights in the target's own checkpoint


@dataclass(frozen=True)
class StoredHead:
    name: str
    head: Head
    provenance: dict[str, Any]

    @property
    def target_name(self) -> str:
        return self.head.config.target.name

    def bind(self, target: Target) -> Head:
        """The head on its target. Another shape is an error; other weights only draft worse, so they get a warning."""
        trained, given = self.head.config.target, TargetRecord.of(target)
        for size, label in ("hidden_size", "hidden size"), ("num_layers", "depth"), ("vocab_size", "vocabulary size"):
            if getattr(trained, size) != getattr(given, size):
                raise DraftheadError(
                    f"{self.name} was trained for {trained.name} ({label} {getattr(trained, size)}), but the target "
                    f"has {label} {getattr(given, size)}.\nLeave out --target to use the head's own, "
                    f"or train one: drafthead train --target {given.name}"
                )
        if not trained.same_weights(given):
            warnings.warn(
                f"{self.name} was trained for {trained.name}, and {given.name} has other weights. "
                "The output stays exact, but may come no faster; `drafthead audit` tells.",
                stacklevel=2,
            )
        return self.head.bind(target)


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


def _locate(name: str) -> Path:
    if (Path(name) / CONFIG).exists():
        return Path(name)
    if name == SHIPPED:
        return Path(str(files("drafthead.recipes"))) / SHIPPED
    if Path(name).is_dir():
        return Path(name)
    missing = f"there is no head {name}. Give a folder from `drafthead train`, a hub id, or {SHIPPED}."
    if name.count("/") != 1 or Path(name).parent.is_dir():  # a mistyped path is not sent to the hub
        raise DraftheadError(missing)
    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG, WEIGHTS]))
    except (OSError, ValueError) as error:
        raise DraftheadError(f"{missing}\nThe hub said: {first_line(error)}") from error


def load_head(name: str | Path) -> StoredHead:
    folder = _locate(str(name))
    try:
        for file in CONFIG, WEIGHTS:
            if not (folder / file).is_file():
                raise DraftheadError(f"it has no {file}.")
        config, provenance = _read_config(folder / CONFIG)
        head = build_head(config)
        _read_weights(head, folder / WEIGHTS)
    except DraftheadError as error:
        raise DraftheadError(f"cannot load the head {name}: {error}") from error
    return StoredHead(str(name), head, provenance)


def native_head(target: Target, draft_vocab_size: int) -> StoredHead:
    modules = read_mtp(target)
    head = new_head("mtp", target, draft_vocab_size, options={"modules": len(modules), "zero_first_embedding": False})
    tensors = {f"layers.{k}.{name}": value for k, module in enumerate(modules) for name, value in module.items()}
    try:
        _load_strictly(head, tensors | {"vocab": head.vocab})
    except DraftheadError as error:
        raise DraftheadError(f"the MTP weights of {target.name} do not fit an mtp head: {error}") from error
    return StoredHead(NATIVE, head, {})


def _read_config(path: Path) -> tuple[HeadConfig, dict[str, Any]]:
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise DraftheadError(f"{CONFIG} is damaged ({error}).") from error
    if not isinstance(values, dict) or values.pop("format", None) != FORMAT:
        raise DraftheadError(f"{CONFIG} is not that of a drafthead head. If this is a model, pass it as the target.")
    if (version := values.pop("format_version", None)) != VERSION:
        raise DraftheadError(f"it has format version {version}, and this release reads {VERSION}. Upgrade drafthead.")
    if not isinstance(provenance := values.pop("provenance", {}), dict):
        raise DraftheadError(f"{CONFIG} is damaged: provenance must hold keys and values.")
    return build(HeadConfig, values), provenance


def _read_weights(head: Head, path: Path) -> None:
    try:
        with safe_open(path, "pt") as file:
            checksum = (file.metadata() or {}).get("sha256")
        tensors = load_file(path)
    except SafetensorError as error:
        raise DraftheadError(f"{WEIGHTS} is damaged ({error}).") from error
    _load_strictly(head, tensors)
    if checksum not in (None, _digest(tensors)):
        raise DraftheadError(f"{WEIGHTS} is damaged: its checksum does not match.")


def _load_strictly(head: Head, tensors: dict[str, Tensor]) -> None:
    expected = head.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors or name not in expected:
            raise DraftheadError(f"the tensor {name} is {'missing' if name in expected else 'unknown'}.")
        if tensors[name].shape != expected[name].shape:
            raise DraftheadError(f"{name} has shape {list(tensors[name].shape)}, not {list(expected[name].shape)}.")
        if not tensors[name].isfinite().all():
            raise DraftheadError(f"{name} is damaged: not all of its values are finite.")
    vocab = tensors["vocab"]
    if vocab[0] < 0 or vocab[-1] >= head.config.target.vocab_size or (vocab.diff() <= 0).any():
        raise DraftheadError("vocab is damaged: it must hold ascending ids of the target.")
    head.load_state_dict(tensors)
