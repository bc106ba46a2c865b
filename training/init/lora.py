"""Adapts a trained head with LoRA, through peft."""

import copy

import torch
from torch import nn

from drafthead.heads.base import Head
from drafthead.training.recipe import LoraRecipe
from drafthead.utils.errors import DraftheadError, suggestion


def add_adapter(head: Head, recipe: LoraRecipe, seed: int) -> None:
    """Adds an adapter to the head in place, and freezes the head's own weights."""
    from peft import LoraConfig, inject_adapter_in_model

    linears = {
        name: name.rpartition(".")[2]
        for name, module in head.named_modules()
        if type(module) is nn.Linear
    }
    for wanted in set(recipe.modules or ()) - set(linears.values()):
        raise DraftheadError(
            f"lora.modules: the head has no {wanted}. {suggestion(wanted, set(linears.values()))}"
        )
    names = [name for name, last in linears.items() if not recipe.modules or last in recipe.modules]
    assert recipe.rank and recipe.alpha
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(
            LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules=names), head
        )


def merged_copy(head: Head) -> Head:
    """Returns an ordinary head, with any adapter added into its weights."""
    merged = copy.deepcopy(head)
    for name, module in list(merged.named_modules()):
        if hasattr(module, "base_layer"):
            module.merge()
            merged.set_submodule(name, module.get_submodule("base_layer"))
    return merged
