"""Forward passes over finished text, for training: hidden states and logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from drafthead.targets.backends import llama
from drafthead.targets.backends.base import Backend, Taps, TargetOutput, join_taps
from drafthead.targets.backends.hf import HFForward
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.target import Target, model_lock

_PIECE = 512  # tokens whose logits are held at once
_PACK = 2048  # tokens that share a pass, whose mask is their number squared
_UNMASKED_PACK = 16384  # the same, where each text is attended to alone
_BY_TEXT = "drafthead_by_text"
# Not cuDNN, which would make a plan for every new length.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def send(x: Tensor, device: torch.device) -> Tensor:
    """To a GPU without waiting for the work that is queued there."""
    return x.to(device, non_blocking=device.type == "cuda")


@torch.inference_mode()
def read_pieces(
    backend: Backend,
    tokens: list[int],
    start: int,
    taps: Taps,
) -> Iterator[TargetOutput]:
    """In pieces: the states of all tokens but the last, and the logits for `tokens[start:]`."""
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


def _attend_by_text(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    text_lengths: list[int],
    **options: Any,
) -> tuple[Tensor, None]:
    """Without a mask, so that flash attention serves."""
    texts = zip(*(x.split(text_lengths, 2) for x in (query, key, value)), strict=True)
    mixed = []
    for text_query, text_key, text_value in texts:
        result = nn.functional.scaled_dot_product_attention(
            text_query,
            text_key,
            text_value,
            is_causal=True,
            scale=options["scaling"],
            enable_gqa=True,
        )
        mixed.append(result.transpose(1, 2))
    return torch.cat(mixed, 1), None


AttentionInterface.register(_BY_TEXT, _attend_by_text)


def _read_llama(target: Target, pack: list[list[int]], taps: Taps) -> list[Tensor]:
    """The Llama shape's own layers up to the last tap, with no KV cache and no lm_head."""
    lengths = [len(text) for text in pack]
    tokens = send(torch.tensor([[token for text in pack for token in text]]), target.device)
    positions = send(torch.cat([torch.arange(length) for length in lengths])[None], target.device)
    x = target.embed(tokens)
    rotation = target.decoder.rotary_emb(x, positions)
    hidden_states = {0: x}
    config = target.decoder.config
    with model_lock(target.model), sdpa_kernel(_SDPA_BACKENDS):
        attention = config._attn_implementation
        try:
            config._attn_implementation = _BY_TEXT
            for tap, layer in enumerate(target.layers[: max(taps)], 1):
                x = layer(x, position_embeddings=rotation, text_lengths=lengths)
                if tap in taps:
                    hidden_states[tap] = target.decoder.norm(x) if tap == target.num_layers else x
        finally:
            config._attn_implementation = attention
    joined = join_taps([hidden_states[tap] for tap in taps], tokens)
    return list(joined[0].split(lengths))


def _reads_by_text(target: Target) -> bool:
    """On a CPU, the back end's packed weights gain more."""
    return target.device.type == "cuda" and llama.fits(target)


@torch.inference_mode()
def read_states(backend: Backend, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
    """[tokens, taps * hidden] for each text.

    Texts are packed for the Llama shape on a GPU, and where the stock forward verifies trees. That
    matters most to a sharded target, which gathers all of its weights for every pass.
    """
    if _reads_by_text(backend.target):
        packs = _packs(texts, _UNMASKED_PACK)
        return [states for pack in packs for states in _read_llama(backend.target, pack, taps)]
    forward = getattr(backend, "forward", None)
    packing = forward if isinstance(forward, HFForward) and not backend.threshold else None
    states = []
    for pack in _packs(texts, _PACK if packing else 0):
        if packing and len(pack[0]) <= _PACK:
            states += _read_packed(packing, pack, taps)
        else:
            states.append(backend.prefill(0, pack[0], 0, taps).hidden_states[0])
    return states
