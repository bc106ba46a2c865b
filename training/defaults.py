"""The values of the recipe keys that depend on the head, the target and the hardware."""

from dataclasses import replace
from typing import Any, TypeVar

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig
from drafthead.heads.options import LONG_WINDOW
from drafthead.targets.target import Target
from drafthead.training.data.options import DataRecipe
from drafthead.training.recipe import Recipe, TrainRecipe
from drafthead.utils.device import default_dtype

T = TypeVar("T", DataRecipe, TrainRecipe)
_EPOCHS = 3  # how often generated data is meant to be seen
_BIG_TARGET = 1e9  # weights, from which on hidden states are not kept unless asked for


def _filled(section: T, **defaults: Any) -> T:
    return replace(
        section, **{key: value for key, value in defaults.items() if getattr(section, key) is None}
    )


def _num_weights(target: Target) -> int:
    if sizes := target.sizes:  # a mapped model's parameters hold blocks of bytes, or one expert
        return sizes.dense + sizes.experts
    return sum(weight.numel() for weight in target.model.parameters())


def _generation_batch_size(target: Target) -> int:
    """Chooses how many answers are written at once.

    A GPU computes over a hundred in about the time that it takes to read the weights. But the stock
    forward copies each request's keys and values at the length of the longest.
    """
    if target.device.type == "cpu":
        return 32
    return 128 if target.device.type == "cuda" and target.spec else 64


def _bfloat16_pays(config: HeadConfig, device: torch.device) -> bool:
    if device.type == "cpu":  # in a narrow head, the conversions cost more than they save
        return config.target.hidden_size >= 256 and torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and default_dtype(device) == torch.bfloat16


def complete_train(train: TrainRecipe, head: Head, device: torch.device) -> TrainRecipe:
    """Fills the `train.*` keys that were left open, for a head that trains on `device`."""
    cpu = device.type == "cpu"
    hidden_size = head.config.target.hidden_size
    bounded_otherwise = train.minutes or train.epochs
    return _filled(
        _filled(train, **head.train_defaults),
        # float16 would need a loss scaler shared by two optimizers.
        precision="bfloat16" if _bfloat16_pays(head.config, device) else "float32",
        stretch_share=0.0 if (head.layer_window(0) or LONG_WINDOW) < LONG_WINDOW else 0.25,
        shortlist=2048 if cpu else 0,
        depth_decay=0.8,
        anchor_share=1.0,
        max_steps=None if bounded_otherwise else max(100, hidden_size * (1 if cpu else 2)),
        batch_tokens=min(1024 if cpu else 8192, 8 * hidden_size),
        depth=head.max_depth or (3 if cpu else 6),
        learning_rate=min(1e-2, (2.0 if train.optimizer == "muon" else 1.0) / hidden_size),
    )


def complete(recipe: Recipe, head: Head, target: Target) -> Recipe:
    """Fills every key that was left open."""
    config = head.config
    train = complete_train(recipe.train, head, target.device)
    assert train.batch_tokens
    seen = train.max_steps and train.max_steps * train.batch_tokens
    data = _filled(
        recipe.data.limited(target.device.type == "cpu", target.context),
        tokens=seen
        if recipe.data.sources or not seen
        else max(seen // _EPOCHS, train.batch_tokens),
        batch_size=_generation_batch_size(target),
    )
    if data.states == "auto" and _num_weights(target) >= _BIG_TARGET:
        data = replace(data, states="online")
    return replace(
        recipe,
        target=target.name,
        head=replace(
            recipe.head,
            kind=config.kind,
            taps=config.taps,
            draft_vocab_size=config.draft_vocab_size,
            options=config.options,
        ),
        lora=replace(
            recipe.lora, alpha=recipe.lora.alpha or (recipe.lora.rank and 2.0 * recipe.lora.rank)
        ),
        data=data,
        train=train,
    )
