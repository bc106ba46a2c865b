"""Initialises a new EAGLE-3 head with two patterns of attention that training is slow to find.

Slot p holds the target's state at p and the embedding of token p + 1, and that embedding reaches
the rest of the head only as a value of attention. So one query head of each group starts out
attending to its own slot. Another starts as an induction head (Olsson et al., 2022): it finds the
slots whose state is that of its own token, and proposes the tokens that followed there.

The first matches on the fast half of RoPE's frequencies, and the second on the slow half, where
distance matters little. All of these weights are then trained like any other.
"""

import torch
from torch import Tensor, nn

from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.embedding import TokenTables
from drafthead.heads.layers import Attention
from drafthead.training.init.warm_start import least_squares

_MATCH_SCORE = 8.0  # before the softmax
_CODE_SHARE = 0.25  # the most of the fused state that is given over to naming its token
# Of the random weights that remain, so that they do not drown those that are set.
_FC_SCALE, _STATE_VALUE_SCALE = 0.5, 0.3
_LOGIT_SPREAD = 1.25  # the most that random features give
_RIDGE = 0.1
_SMALLEST_AXIS, _EMPTY_AXIS = 1e-2, 1e-4  # as mean squares, where the average axis has 1


def _readouts(embedded: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Returns `count` random mixes of the embedding's main axes, each axis at unit size."""
    axes, sizes, _ = torch.linalg.svd(embedded.T @ embedded)
    # A vocabulary smaller than the width leaves axes empty, and rounding would choose among those.
    kept = min(count, int((sizes > _EMPTY_AXIS).sum()))
    axes, sizes = axes[:, :kept], sizes[:kept].clamp(min=_SMALLEST_AXIS).sqrt()
    # Mixed through the axes themselves, so that their signs do not matter.
    noise = torch.randn(len(axes), count, generator=generator).to(axes)
    left, _, right = torch.linalg.svd(noise.T @ axes, full_matrices=False)
    readouts: Tensor = nn.functional.normalize(left @ right, dim=-1) @ (axes / sizes).T
    return readouts


def _favouring(rows: Tensor) -> Tensor:
    """Returns, for each output row, features that raise its own logit more than the others'."""
    moments = rows.T @ rows
    moments.diagonal().add_(moments.diagonal().mean())
    features: Tensor = torch.linalg.solve(moments, rows, left=False)
    return features


@torch.no_grad()
def init_induction_heads(
    head: Eagle3, target: TokenTables, taps: Tensor, tokens: Tensor, mass: Tensor, seed: int
) -> None:
    """Sets the attention weights of a head that has been calibrated.

    `taps` are the target's at `tokens`, and `mass` is how common each of the target's tokens is.
    """
    shape = head.config.layer
    hidden, width = head.hidden_size, shape.head_dim
    groups, group_size = shape.num_kv_heads, shape.num_heads // shape.num_kv_heads
    is_slow = torch.arange(width) % (width // 2) >= width // 4
    slow, fast = is_slow.nonzero()[:, 0], (~is_slow).nonzero()[:, 0]
    num_codes = min(groups, int(_CODE_SHARE * hidden) // len(slow))
    if not (num_codes and len(fast)):  # its attention heads are too wide or too narrow
        return
    attention = head.layers[0].self_attn
    assert isinstance(attention, Attention)
    queries = attention.q_proj.weight.view(groups, group_size, width, 2 * hidden)
    keys = attention.k_proj.weight.view(groups, width, 2 * hidden)
    values = attention.v_proj.weight.view(groups, width, 2 * hidden)
    outputs = attention.o_proj.weight.view(hidden, groups, group_size, width)
    gain = (_MATCH_SCORE * width**0.5 / len(slow)) ** 0.5

    # The draft tokens' rows, weighted so that a sum of squares over them is a mean.
    shares = mass[head.vocab.cpu()].sqrt().float().to(taps.device) + 1e-3
    shares = (shares / shares.sum())[:, None]
    embedded = head.embedding_norm(target.embed(head.vocab)) * shares.sqrt()
    rows = target.output_rows(head.vocab).float()
    rows = (rows - (rows * shares).sum(0)) * shares.sqrt()
    favouring = _favouring(rows)
    head.norm.weight.mul_((_LOGIT_SPREAD / rows.norm()).clamp(max=1))

    generator = torch.Generator().manual_seed(seed)
    values[..., :hidden] = _readouts(embedded, groups * width, generator).view(groups, width, -1)
    values[..., hidden:] *= _STATE_VALUE_SCALE

    # The first channels of the fused state name its token, as read from the earliest tap.
    codes = _readouts(embedded, num_codes * len(slow), generator)
    head.fc.weight.mul_(_FC_SCALE)
    state_size = head.fuse(taps).square().mean().sqrt()
    pairs = head.normed_taps(taps)[:, :hidden], head.embedding_norm(target.embed(tokens)) @ codes.T
    head.fc.weight[: len(codes)] = 0
    head.fc.weight[: len(codes), :hidden] = least_squares([pairs], _RIDGE) * state_size

    for group in range(groups):
        # Where a group has one query head, the groups take turns.
        if group_size > 1 or group % 2 == 0:
            keys[group, fast] = gain * nn.functional.normalize(keys[group, fast], dim=-1)
            queries[group, 0, fast] = keys[group, fast]
            queries[group, 0, slow] = 0
        if group_size > 1 or group % 2 == 1:
            member = min(1, group_size - 1)
            channels = torch.arange(len(slow)) + group % num_codes * len(slow)
            keys[group, slow] = 0
            keys[group, slow, hidden + channels] = gain
            queries[group, member] = 0
            queries[group, member, slow, :hidden] = gain * codes[channels]
            copied = embedded @ values[group, :, :hidden].T
            back = least_squares([(copied, favouring)], _RIDGE)
            size = (copied @ back.T).norm() * (groups / hidden) ** 0.5
            outputs[:, group, member] = back * state_size / size
