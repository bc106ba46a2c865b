"""Converts heads that engines know only in another form, which computes the same function."""

from dataclasses import replace

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig
from drafthead.heads.dflash import DFlash
from drafthead.heads.kinds import build_head
from drafthead.targets.target import Target

_ROWS_AT_ONCE = 4096


def served_config(config: HeadConfig) -> HeadConfig:
    """Returns the config in the form that engines know.

    Projected tables become the head's own, and DFlash with a bias from the previous token becomes
    DSpark.
    """
    if width := config.projected_width:
        return replace(config, projected_width=0, own_embedding=width, own_outputs=1)
    if config.kind != "dflash" or not config.options.get("previous_token_rank"):
        return config
    options = dict(config.options)
    options["markov_rank"] = options.pop("previous_token_rank")
    options |= {"sample_from_anchor": False, "confidence": "none"}
    return replace(config, kind="dspark", options=options)


@torch.no_grad()
def served_head(head: Head, target: Target) -> Head:
    """Returns a bound head in the form of `served_config`."""
    config = served_config(head.config)
    if config is head.config:
        return head
    state = head.state_dict()
    tokens = torch.arange(target.vocab_size, device=target.device)
    if isinstance(head, DFlash):
        del state["previous_in.weight"]
        state["markov_w1.weight"] = head.previous_rows(tokens)
        state["markov_w2.weight"] = state.pop("previous_out.weight")
    else:
        del state["projections.embedding"], state["projections.output"]
        parts = [head.reembed(target.embed(part)) for part in tokens.split(_ROWS_AT_ONCE)]
        state["own_embedding.weight"] = torch.cat(parts)
        state["own_rows.0"] = head.output_rows
    converted = build_head(config)
    converted.load_state_dict(state)
    return converted.bind(target)
