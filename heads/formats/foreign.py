"""Recognises a head in another project's layout, and builds ours from it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.formats.layouts import (
    dflash,
    dflash2,
    dspark,
    eagle,
    eagle3,
    medusa,
    mtp,
    speculators,
)
from drafthead.heads.formats.layouts.llama_cpp import read_gguf
from drafthead.heads.formats.layouts.mtp_families import MIMO, NATIVE
from drafthead.heads.formats.layouts.published import BLOCK_KINDS, Published, pick
from drafthead.heads.formats.layouts.variants import (
    names_a_drafter,
    refuse_variant,
    unknown_architecture,
)
from drafthead.heads.formats.origin import Origin
from drafthead.heads.source import TOKEN_MAP, Source, unpickle
from drafthead.heads.weights import TensorMismatch
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

LAYOUTS: dict[str, ModuleType] = {
    "eagle3": eagle3,
    "eagle": eagle,
    "medusa": medusa,
    "mtp": mtp,
    "dflash": dflash,
    "dspark": dspark,
    "dflash2": dflash2,
}
_PREFIX = re.compile(r"^(model|medusa_heads?)\.")
# Tensors that follow from the config, or are copies of the target's.
_DERIVED = re.compile(r"rotary_emb\.inv_freq$|^verifier_(norm|lm_head)\.")


@dataclass(frozen=True)
class _Keys:
    architectures: tuple[str, ...] = ()
    model_type: str = ""
    num_hidden_layers: int | None = None
    base_model_name_or_path: str | None = None
    target_model_name_or_path: str | None = None  # DeepSpec's


@dataclass(frozen=True)
class ForeignHead:
    """A head that has been read, and can be built once its target is loaded."""

    kind: str
    published: Published
    origin: Origin
    target_name: str | None

    def build(self, target: Target) -> Head:
        try:
            head: Head = LAYOUTS[self.kind].read(self.published, target)
        except TensorMismatch as error:
            # The config of a whole model names that model's architecture.
            if self.kind in ("mtp", "medusa"):
                raise
            if reason := unknown_architecture(self.published.config):
                raise DraftheadError(f"{error} {reason}") from error
            raise
        return head


def _kind(config: dict[str, Any]) -> str | None:
    keys = pick(_Keys, config)
    architecture = " ".join(keys.architectures)
    if keys.model_type == "medusa" or "Medusa" in architecture or "medusa_num_heads" in config:
        return "medusa"
    if "DFlash2" in architecture:
        return "dflash2"
    if "DSpark" in architecture:
        return "dspark"
    if "DFlash" in architecture or config.keys() & {"dflash_config", "dspark_config"}:
        return "dspark" if dspark.is_dspark(config) else "dflash"
    if "Eagle3" in architecture or config.keys() >= {"draft_vocab_size", "hidden_size"}:
        return "eagle3"
    if names_a_drafter(config):
        return None
    if mtp.stored_family(config):
        return "mtp"
    if "Eagle" in architecture or keys.num_hidden_layers == 1:
        return "eagle"
    return None


def _unrecognised(config: dict[str, Any]) -> DraftheadError:
    if names_a_drafter(config):
        refuse_variant(config)
        return DraftheadError(
            f"it is a draft head in a layout of its own. {unknown_architecture(config)}"
        )
    if mtp.declares_module(config):
        return DraftheadError(
            f"it is a {config.get('model_type')} model with an MTP module, and drafthead reads that "
            f"module from the files of {', '.join(NATIVE)} only. transformers may know its layout: "
            "pass it as the target, with --head target-mtp."
        )
    return DraftheadError(
        "config.json is not that of a drafthead head, nor of an EAGLE, EAGLE-3, Medusa, MTP, DFlash or DSpark head "
        "in a layout that drafthead reads. If this is a model, pass it as the target."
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
    kind = _kind(published.config)
    assert kind
    return ForeignHead(kind, published, origin, origin.target_name)


def _from_model(source: Source, config: dict[str, Any], origin: Origin) -> ForeignHead:
    """Reads the MTP module out of a model's checkpoint, and nothing else of the model."""
    stored = mtp.stored_family(config)
    assert stored
    family, prefix = stored
    mtp.check_quantization(config)  # before any shard is downloaded
    tensors = source.tensors(lambda name: name.startswith(prefix))
    if not tensors:
        raise DraftheadError(
            f"it is a model with no MTP tensors under {prefix}*. Pass it as the target."
        )
    published = Published(config, _without_derived(tensors))
    if family is MIMO:
        return ForeignHead("mtp", published, origin, origin.target_name)
    return ForeignHead("mtp", published, replace(origin, target=None), str(source.location))


def _without_derived(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in tensors.items() if not _DERIVED.search(name)}


def from_folder(source: Source, config: dict[str, Any], origin: Origin) -> ForeignHead:
    if "speculators_model_type" in config:
        config = speculators.flatten(config)
    kind = _kind(config)
    if kind is None:
        if not any(map(_in_medusa_head, source.tensor_names())):
            raise _unrecognised(config)
        kind = "medusa"
    if kind == "mtp":
        return _from_model(source, config, origin)
    keys = pick(_Keys, config)
    named = keys.base_model_name_or_path or keys.target_model_name_or_path
    if kind != "medusa":
        refuse_variant(config)
    if kind in BLOCK_KINDS and source.optional("mask_embedding.pt"):
        raise DraftheadError(
            "it has a mask embedding of its own, in mask_embedding.pt, which drafthead cannot use."
        )
    if (
        kind == "medusa"
        and "intermediate_size" in config
        and (tensors := source.tensors(_in_medusa_head))
    ):
        named = str(source.location)  # Medusa-2 tunes the model too, and stores both together
    else:
        tensors = source.tensors()
    tensors = _without_derived({_PREFIX.sub("", name): x for name, x in tensors.items()})
    if kind == "eagle" and (path := source.optional(TOKEN_MAP)):
        tensors[eagle.TOKEN_MAP] = _token_map(path)
    if origin.target:
        named = origin.target_name
    return ForeignHead(kind, Published(config, tensors), origin, named)
