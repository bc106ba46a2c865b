"""Checks that two heads compute the same function."""

import torch
from torch import Tensor

from drafthead.heads.base import Head, ParallelHead
from drafthead.targets.kernels.attention import attend
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

_SLOTS = 12


@torch.no_grad()
def _logits(head: Head, target: Target) -> Tensor:
    """Returns logits [predictions, draft vocabulary] for a fixed random input.

    Its positions lie far enough apart to tell RoPE settings apart.
    """
    generator = torch.Generator().manual_seed(0)
    taps = torch.randn(
        1, _SLOTS, len(head.config.taps) * target.hidden_size, generator=generator
    ).to(target.device)
    tokens = torch.randint(target.vocab_size, (1, _SLOTS), generator=generator).to(target.device)
    embedded = target.embed(tokens)
    positions = torch.arange(_SLOTS, device=target.device)[None] ** 2
    state = head.fuse(taps)
    context = head.context(state, positions) if isinstance(head, ParallelHead) else []

    def mix(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if context:
            keys, values = (
                torch.cat(pair, 2) for pair in zip(context[layer], (keys, values), strict=True)
            )
        return attend(query, keys, values, query.new_zeros(1, 1, query.shape[2], keys.shape[2]))

    if isinstance(head, ParallelHead):
        return head.logits(head(embedded, state, positions, mix), tokens[:, None]).flatten(0, -2)
    first = head(embedded, state, positions, mix, None, 0)
    return head.logits(torch.cat([first, head(embedded, first, positions + 1, mix, None, 1)], 1))[0]


def _structure(head: Head) -> tuple[object, ...]:
    """Returns the settings that the logits of one short text cannot show."""
    layers = range(getattr(head.options, "num_layers", 1))
    masks = [(head.layer_window(layer), head.layer_is_causal(layer)) for layer in layers]
    return head.config.kind, head.config.taps, head.max_depth, head.vocab.tolist(), masks


def check_same(source: Head, copy: Head, target: Target, rounded: bool) -> None:
    """Raises unless two bound heads give the same logits.

    Rounding may send a token to another expert, so with `rounded` the median error is the judge.
    """
    if _structure(source) != _structure(copy):
        raise DraftheadError("its kind, taps, depth, vocabulary or masks differ from the source's.")
    expected = _logits(source, target)
    got = _logits(copy, target)
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    error = float(errors.median() if rounded else errors.max())
    if not error <= (0.05 if rounded else 1e-4):
        raise DraftheadError(f"its logits differ from the source's by {error:.2%}.")
