"""Passes over text that is already written: for the target's states, and for its view of each next token."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from drafthead.targets.backends.hf import HFForward, TargetOutput
from drafthead.targets.backends.tree import Backend
from drafthead.targets.cache.dense import AttentionLayout, DenseKVCache

_PIECE = 512  # tokens whose logits are held at once
_PACK = 2048  # tokens that share a pass, whose mask is their number squared


@torch.inference_mode()
def read_pieces(backend: Backend, tokens: list[int], start: int, taps: Sequence[int]) -> Iterator[TargetOutput]:
    """Piece by piece: the states of all tokens but the last, and the logits that predict `tokens[start:]`."""
    done = 0
    for first in range(start - 1, len(tokens) - 1, _PIECE):
        end = min(first + _PIECE, len(tokens) - 1)
        yield backend.prefill(0, tokens[:end], done, taps, keep=end - first)
        done = end


def _packs(texts: Sequence[list[int]], size: int) -> Iterator[list[list[int]]]:
    pack: list[list[int]] = []
    for text in texts:
        if pack and sum(map(len, pack)) + len(text) > size:
            yield pack
            pack = []
        pack.append(text)
    yield from [pack] if pack else []


@torch.inference_mode()
def read_states(backend: Backend, texts: Sequence[list[int]], taps: Sequence[int]) -> list[Tensor]:
    """[tokens, taps * hidden] for each text.

    Where the stock forward scores trees, several texts share a pass as the trees of one forest. That matters most to
    a sharded target, which gathers all of its weights for every pass.
    """
    forward, device, states = getattr(backend, "forward", None), backend.target.device, []
    stock = forward if isinstance(forward, HFForward) and not backend.threshold else None
    for pack in _packs(texts, _PACK if stock else 0):
        if stock is None or len(pack[0]) > _PACK:
            states.append(backend.prefill(0, pack[0], 0, taps).states[0])
            continue
        lengths, cache = [len(text) for text in pack], DenseKVCache()
        cache.truncate(0, 0)
        owners = torch.repeat_interleave(torch.tensor(lengths)).to(device)
        step = AttentionLayout(cache, (owners[:, None] == owners).tril()[None])
        tokens = torch.tensor([[token for text in pack for token in text]], device=device)
        states += stock(tokens, step, taps, 1).states[0].split(lengths)
    return states
