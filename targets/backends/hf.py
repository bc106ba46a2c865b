"""Verifies trees with transformers' own forward, given a 4D mask, positions and our KV cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from drafthead.targets.backends.base import Taps, TargetOutput
from drafthead.targets.backends.hf_attention import tree_attention
from drafthead.targets.backends.hf_model import HFModel, overriding
from drafthead.targets.backends.tree import TreeBackend, packs
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import AttentionLayout, additive
from drafthead.targets.models.rotary import at_lengths
from drafthead.targets.models.windows import layer_types
from drafthead.targets.target import model_lock

MASKED_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_PACK = 2048  # tokens of finished texts that share a pass, whose mask is their number squared


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Shows one layer of the KV cache to transformers, at full length even under a window."""

    is_sliding = False

    def __init__(
        self, layout: AttentionLayout, index: int, num_slots: int, reported_length: int
    ) -> None:
        super().__init__()
        self.layout = layout
        self.index = index
        self.num_slots = num_slots
        self.reported_length = reported_length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Does nothing, since the KV cache allocates on the first write."""

    def _extended(self, name: str, new: Tensor) -> Tensor:
        buffer = self.layout.cache.buffer((self.index, name), new, new.shape[1])
        self.layout.write(buffer, new.transpose(1, 2))
        return self.layout.gather(buffer)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._extended("keys", key_states), self._extended("values", value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.num_slots, 0

    def get_seq_length(self) -> int:
        return self.reported_length

    def get_max_length(self) -> int:
        return -1


class HFBackend(TreeBackend):
    """Runs any family whose layers all mix tokens by masked attention."""

    def __init__(self, model: HFModel, reported_length: int = 0) -> None:
        super().__init__(model.target)
        self.model = model
        self.label = "stock forward" + (", packed weights" if model.packed else "")
        self.rope_threshold = model.rope_threshold
        self.reread_at = model.reread_at
        self.capturable = self.rope_threshold is None and self.target.in_one_piece
        # Ragged rows have no one length, so a model must not depend on it. The probe changes it to
        # find out.
        self.reported_length = reported_length
        self._layer_types = set(layer_types(self.target.config))
        self._rotaries = [
            module for module in self.target.decoder.modules() if hasattr(module, "rope_type")
        ]

    def _mask(self, layout: AttentionLayout, layer_type: str) -> Tensor:
        """Narrows what is seen to a window or a chunk, by position, which is not a node's slot."""
        config = self.target.config
        seen = layout.seen(layout.mask_for(layer_type == "sliding_attention"))
        if layer_type != "full_attention":
            queries = layout.positions[..., None]
            keys = seen.cumsum(-1) - 1
            if layer_type == "chunked_attention":
                size = config.attention_chunk_size
                seen = seen & (queries // size == keys // size)
            elif config.sliding_window:
                seen = seen & (queries - keys < config.sliding_window)
        return additive(seen, self.target.dtype)

    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        target = self.target
        config = target.decoder.config
        masks = {kind: self._mask(layout, kind) for kind in self._layer_types}
        num_slots = next(iter(masks.values())).shape[-1]
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        attention_blocks = range(max(target.num_layers, target.config.num_hidden_layers))
        cache = Cache(
            layers=[
                _PagedLayer(layout, index, num_slots, self.reported_length)
                for index in attention_blocks
            ]
        )
        # Nodes past the end of the context are never emitted, but must not index past a table of
        # positions.
        positions = layout.rope_positions.clamp(max=target.context - 1)
        with model_lock(target.model):
            rotaries: dict[nn.Module, Callable[..., Any]] = {}
            if self.rope_threshold:  # `generate` passes a prompt whole, and then each token alone
                lengths = (positions + 1).clamp(min=prompt_length)
                rotaries = {
                    module: at_lengths(module.forward, lengths, self.rope_threshold)
                    for module in self._rotaries
                }
            attention = config._attn_implementation
            try:
                config._attn_implementation = tree_attention(target.model, attention)
                with overriding(rotaries):
                    inputs = {"attention_mask": mask, "position_ids": positions}
                    return self.model(tokens, cache, taps, num_logits, layout.images, **inputs)
            finally:
                config._attn_implementation = attention

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        """Packs the texts into passes, as the trees of a forest.

        That matters most to a sharded target, which gathers all of its weights for every pass.
        """
        states: list[Tensor] = []
        for pack in packs(texts, _PACK):
            lengths = [len(text) for text in pack]
            if self.rope_threshold or lengths[0] > _PACK:
                states += super().hidden_states(pack, taps)
                continue
            device = self.target.device
            owners = torch.repeat_interleave(torch.tensor(lengths)).to(device)
            batch = HostBatch([KVSequence.alone(len(owners))])
            layout = AttentionLayout(batch, (owners[:, None] == owners).tril()[None])
            tokens = torch.tensor([[token for text in pack for token in text]], device=device)
            states += self.forward(tokens, layout, taps, 1).hidden_states[0].split(lengths)
        return states
