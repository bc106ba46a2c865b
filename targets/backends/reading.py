"""Forward passes over finished text, for training: hidden states, and the logits of each next token."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from drafthead.targets.backends.base import Backend, Taps, TargetOutput
from drafthead.targets.backends.hf import HFForward
from drafthead.targets.cache.dense import DenseKVCache

_PIECE = 512  # tokens whose logits are held at once
_PACK = 2048  # tokens that share a pass, whose mask is their number squared


@torch.inference_mode()
def read_pieces(backend: Backend, tokens: list[int], start: int, taps: Taps) -> Iterator[TargetOutput]:
    """Piece by piece: the states of all tokens but the last, and the logits that predict `tokens[start:]`."""
    num_cached = 0
    for first in range(start - 1, len(tokens) - 1, _PIECE):
        end = min(first + _PIECE, len(tokens) - 1)
        yield backend.prefill(0, tokens[:end], num_cached, taps, num_logits=end - first)
        num_cached = end


def _packs(texts: Sequence[list[int]], size: int) -> Iterator[list[list[int]]]:
    pack: list[list[int]] = []
    for text in texts:
        if pack and sum(map(len, pack)) + len(text) > size:
            yield pack
            pack = []
        pack.append(text)
    if pack:
        yield pack


def _read_packed(forward: HFForward, pack: list[list[int]], taps: Taps) -> list[Tensor]:
    """The texts share a pass, as the trees of one forest."""
    device = forward.target.device
    lengths = [len(text) for text in pack]
    owners = torch.repeat_interleave(torch.tensor(lengths)).to(device)
    cache = DenseKVCache()
    cache.truncate(0, 0)
    layout = cache.layout([0], (owners[:, None] == owners).tril()[None])
    tokens = torch.tensor([[token for text in pack for token in text]], device=device)
    return list(forward(tokens, layout, taps, 1).hidden_states[0].split(lengths))


@torch.inference_mode()
def read_states(backend: Backend, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
    """[tokens, taps * hidden] for each text.

    Where the stock forward verifies trees, texts are packed. That matters most to a sharded target,
    which gathers all of its weights for every pass.
    """
    forward = getattr(backend, "forward", None)
    packing = forward if isinstance(forward, HFForward) and not backend.threshold else None
    states = []
    for pack in _packs(texts, _PACK if packing else 0):
        if packing and len(pack[0]) <= _PACK:
            states += _read_packed(packing, pack, taps)
        else:
            states.append(backend.prefill(0, pack[0], 0, taps).hidden_states[0])
    return states
