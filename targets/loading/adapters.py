"""PEFT adapters. One is taken only if the base model's own forward computes all of it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from drafthead.targets.target import model_lock
from drafthead.utils.errors import DraftheadError, first_line
from drafthead.utils.hub import Location


@dataclass(frozen=True)
class Adapter:
    location: Location
    base: Location

    @classmethod
    def find(cls, location: Location) -> "Adapter | None":
        path = find_adapter_config_file(
            location.repository, revision=location.revision, subfolder=location.subfolder
        )
        if path is None:
            return None
        settings = json.loads(Path(path).read_text(encoding="utf-8"))
        _check_settings(settings)
        name = settings.get("base_model_name_or_path")
        if not name:
            raise DraftheadError(
                f"the adapter {location} names no base model. Set base_model_name_or_path in {path}."
            )
        base = Location.parse(name)
        if settings.get("revision") and not base.local:
            base = Location(base.repository, base.subfolder, settings["revision"])
        return cls(location, base.pinned())

    def resize(self, model: PreTrainedModel) -> None:
        """Gives the model the vocabulary of an adapter that was trained with added tokens."""
        path = self.location.file("adapter_model.safetensors")
        if path is None:
            return
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        names = [name for name, module in model.named_modules() if module in tables]
        sizes = {}
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                module = (
                    key.removeprefix("base_model.model.")
                    .removesuffix(".weight")
                    .removesuffix(".base_layer")
                )
                if module in names:
                    sizes[module] = file.get_slice(key).get_shape()[0]
        if set(sizes.values()) <= {tables[0].weight.shape[0]}:
            return
        if len(sizes) < len(names):
            lacking = min(set(names) - set(sizes))
            raise DraftheadError(
                f"the adapter {self.location} changes the vocabulary, but does not hold {lacking}. "
                "Save it with save_embedding_layers=True."
            )
        model.resize_token_embeddings(max(sizes.values()), mean_resizing=False)

    def merged_into(self, model: PreTrainedModel) -> PreTrainedModel:
        from peft import PeftModel

        self.resize(model)
        where = {"revision": self.location.revision, "subfolder": self.location.subfolder or None}
        try:
            adapted = PeftModel.from_pretrained(
                model, self.location.repository, torch_device="cpu", **where
            ).eval()
        except RuntimeError as error:  # torch names the tensor on the second line
            cause = " ".join(" ".join(str(error).splitlines()[:2]).split())
            raise DraftheadError(
                f"the adapter {self.location} does not fit {self.base}: {cause}"
            ) from error
        expected = _logits(adapted, model)
        _untie_if_adapted(model)
        try:
            merged = adapted.merge_and_unload()
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise DraftheadError(
                f"the adapter {self.location} cannot be merged: {first_line(error)}"
            ) from error
        if not _same(_logits(merged, merged), expected, merged):
            raise DraftheadError(
                f"merging the adapter {self.location} changes its logits. Load it with peft, and pass the model."
            )
        return merged


def _untie_if_adapted(model: PreTrainedModel) -> None:
    """Unties the embedding and the lm_head where a merge into one would change both."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, lm_head = (getattr(table, "base_layer", table) for table in tables)
    if [embedding, lm_head] != tables and embedding.weight is lm_head.weight:
        lm_head.weight = nn.Parameter(lm_head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False


def _check_settings(settings: dict[str, Any]) -> None:
    if settings.get("num_virtual_tokens"):
        raise DraftheadError(
            "adapters that add virtual tokens are not supported; LoRA and its kin are."
        )
    if settings.get("alora_invocation_tokens"):
        raise DraftheadError(
            "an activated LoRA (alora_invocation_tokens) is not supported: only peft's own forward switches it on."
        )


def unwrapped(model: Any) -> Any:
    """Returns the model inside a `PeftModel`, with the adapter's layers in place.

    Any other model as it is.
    """
    if not hasattr(model, "peft_config") or not hasattr(model, "get_base_model"):
        return model
    for name in model.active_adapters:
        _check_settings(vars(model.peft_config[name]))
    base = model.eval().get_base_model()
    try:
        same = _same(_logits(base, base), _logits(model, base), base)
    except (
        AttributeError,
        TypeError,
        ValueError,
        RuntimeError,
    ):  # one of the two needs inputs of its own
        same = False
    if not same:
        kind = model.active_peft_config.peft_type.value
        raise DraftheadError(
            f"a {kind} adapter is not supported: part of it runs outside the base model."
        )
    return base


@torch.no_grad()
def _logits(forward: nn.Module, model: PreTrainedModel) -> Tensor:
    tokens = torch.arange(4, device=model.device)[None]
    with model_lock(model):
        logits: Tensor = forward(input_ids=tokens, use_cache=False).logits
    return logits.float()


def _same(got: Tensor, expected: Tensor, model: PreTrainedModel) -> bool:
    """Returns whether two tensors are equal up to rounding."""
    exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    return bool((got - expected).norm() <= (1e-2 if exact else 0.2) * spread)
