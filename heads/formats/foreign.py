"""Import: recognises a head in another project's layout, and builds ours from it once the target is known."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead._files import read_versioned
from drafthead.heads.base import Head
from drafthead.heads.config import TargetRecord
from drafthead.heads.formats import dflash, eagle, eagle3, medusa, mtp, speculators
from drafthead.heads.formats.llama_cpp import read_gguf
from drafthead.heads.formats.mtp_families import MIMO
from drafthead.heads.formats.published import Published, pick
from drafthead.heads.formats.source import Source, unpickle
from drafthead.targets.target import Target

LAYOUTS: dict[str, ModuleType] = {"eagle3": eagle3, "eagle": eagle, "medusa": medusa, "mtp": mtp, "dflash": dflash}
GGUF, TOKEN_MAP = "head.gguf", "token_map.pt"
ORIGIN, ORIGIN_VERSION = "drafthead.json", 1
_PREFIX = re.compile(r"^(model|medusa_heads?)\.")
_DERIVED = re.compile(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.")  # from the config, or the target's


@dataclass(frozen=True)
class Origin:
    """What our own exports record beside the engine's files."""

    target: TargetRecord | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    files: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Origin":
        return pick(cls, read_versioned(path, ORIGIN_VERSION)) if path.is_file() else cls()


@dataclass(frozen=True)
class _Keys:
    architectures: tuple[str, ...] = ()
    model_type: str = ""
    num_hidden_layers: int | None = None
    base_model_name_or_path: str | None = None


@dataclass(frozen=True)
class ForeignHead:
    kind: str
    published: Published
    origin: Origin
    target_name: str | None

    def build(self, target: Target) -> Head:
        head: Head = LAYOUTS[self.kind].read(self.published, target)
        return head


def _kind(config: dict[str, Any]) -> str:
    keys = pick(_Keys, config)
    architecture = " ".join(keys.architectures)
    if keys.model_type == "medusa" or "Medusa" in architecture or "medusa_num_heads" in config:
        return "medusa"
    if "DFlash" in architecture or "dflash_config" in config:
        return "dflash"
    if "Eagle3" in architecture or config.keys() >= {"draft_vocab_size", "hidden_size"}:
        return "eagle3"
    if mtp.stored_family(config):
        return "mtp"
    if "Eagle" in architecture or keys.num_hidden_layers == 1:
        return "eagle"
    raise DraftheadError(
        "config.json is not that of a drafthead head, nor of an EAGLE, EAGLE-3, Medusa, MTP or DFlash head in a "
        "layout that drafthead reads. If this is a model, pass it as the target."
    )


def _in_medusa_head(name: str) -> bool:
    return name.startswith("medusa_head")


def _token_map(path: Path) -> Tensor:
    try:
        return torch.as_tensor(unpickle(path))
    except (TypeError, RuntimeError) as error:
        raise DraftheadError(f"{path.name} must hold a list of token ids.") from error


def from_gguf(path: Path, origin: Origin) -> ForeignHead:
    published = read_gguf(path)
    return ForeignHead(_kind(published.config), published, origin, origin.target.name if origin.target else None)


def from_folder(source: Source, config: dict[str, Any], origin: Origin) -> ForeignHead:
    if "speculators_model_type" in config:
        config = speculators.flatten(config)
    kind, keys = _kind(config), pick(_Keys, config)
    named, itself = keys.base_model_name_or_path, source.repository or str(source.folder)
    if stored := kind == "mtp" and mtp.stored_family(config):  # a whole model, of which only the module is read
        tensors = source.tensors(lambda name: name.startswith(stored[1]))
        if not tensors:
            raise DraftheadError(
                f"it is a model with no MTP tensors under {stored[1]}*. AttentionLayout it as the target."
            )
        if stored[0] is not MIMO:
            named, origin = itself, replace(origin, target=None)
    elif kind == "medusa" and "intermediate_size" in config and (tensors := source.tensors(_in_medusa_head)):
        named = itself  # Medusa-2 tunes the model too, and stores both together
    else:
        tensors = source.tensors()
    if kind != "mtp":
        tensors = {_PREFIX.sub("", name): x for name, x in tensors.items()}
    tensors = {name: x for name, x in tensors.items() if not _DERIVED.search(name)}
    if kind == "dflash" and source.find("mask_embedding.pt"):
        raise DraftheadError("it has a mask embedding of its own, in mask_embedding.pt, which drafthead cannot use.")
    if kind == "eagle" and (path := source.find(TOKEN_MAP)):
        tensors[eagle.TOKEN_MAP] = _token_map(path)
    return ForeignHead(kind, Published(config, tensors), origin, origin.target.name if origin.target else named)
