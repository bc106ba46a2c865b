"""Builds a head of any kind, from a config or for a target."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, LayerShape, TargetRecord
from drafthead.heads.options import MedusaOptions, MtpOptions
from drafthead.heads.registry import head_class
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import build


def build_head(config: HeadConfig, seed: int = 0) -> Head:
    taps = list(config.taps)
    layers = config.target.num_layers
    if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > layers + 1:
        raise DraftheadError(
            f"taps must be distinct, ascending and within 0..{layers + 1}, not {taps}."
        )
    if config.projected_width and (config.kind != "eagle3" or config.own_embedding):
        raise DraftheadError("only an eagle3 head without an embedding can have a projected_width.")
    with torch.random.fork_rng([]):  # nothing is drawn from the caller's random stream
        torch.default_generator.manual_seed(seed)
        return head_class(config.kind)(config)


def with_options(head: Head, options: Mapping[str, Any]) -> Head:
    """Returns an unbound head with the same weights, under options that change no tensor."""
    changed = build_head(replace(head.config, options=head.config.options | dict(options)))
    changed.load_state_dict(head.state_dict())
    return changed


def new_head(
    kind: str,
    target: Target,
    draft_vocab_size: int,
    taps: tuple[int, ...] | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    intermediate_size: int | None = None,
) -> Head:
    cls = head_class(kind)
    taps = cls.default_taps(target.num_layers) if taps is None else taps
    # Every option is stored, so that a later change of default cannot alter a saved head.
    every: dict[str, Any] = asdict(build(cls.Options, options or {}, "head."))
    size = min(draft_vocab_size, target.vocab_size)
    layer = LayerShape.like(target)
    if intermediate_size:
        if issubclass(cls.Options, MedusaOptions | MtpOptions):
            raise DraftheadError(f"a {kind} head takes no head.intermediate_size. Leave it out.")
        layer = replace(layer, intermediate_size=intermediate_size)
    config = HeadConfig(kind, TargetRecord.of(target), layer, taps, size, every)
    return build_head(cls.configure(config, target), seed)
