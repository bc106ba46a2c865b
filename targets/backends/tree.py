"""The back end for trees: a forward pass that takes a mask, on our own KV cache."""

from typing import Protocol

import torch
from torch import Tensor

from drafthead.targets.backends.base import PREFILL_CHUNK, Backend, Taps, TargetOutput
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.kv_cache.paged import PagedKVCache, PagePool
from drafthead.targets.target import Target


class Forward(Protocol):
    @property
    def label(self) -> str: ...

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        """Logits of the last `num_logits` tokens, and the hidden states of all."""


class TreeBackend(Backend):
    supports_trees = True

    def __init__(self, target: Target, forward: Forward) -> None:
        super().__init__(target)
        self.forward = forward
        self.prefill_forward = forward  # for one request's causal chunk
        self.cache: DenseKVCache | PagedKVCache = DenseKVCache()

    @property
    def summary(self) -> str:
        return f"trees ({self.forward.label})"

    def fresh(self) -> "TreeBackend":
        return TreeBackend(self.target, self.forward)

    def on_pages(self, pool: PagePool) -> "TreeBackend":
        """As `fresh`, with a paged KV cache. Only `GpuLlamaForward` can read one."""
        twin = self.fresh()
        twin.cache = PagedKVCache(pool, self.target.model)
        return twin

    def reusable(self, id: int, num_shared: int, prompt_length: int) -> int:
        num_cached = self.cache.length(id)
        if self.threshold and max(num_cached, prompt_length) > self.threshold:
            return 0
        return min(num_shared, num_cached)

    def prefill(
        self, id: int, tokens: list[int], num_cached: int, taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        device = self.target.device
        first_with_logits = len(tokens) - num_logits
        outputs = []
        self.cache.truncate(id, num_cached)
        for chunk in torch.tensor([tokens[num_cached:]], device=device).split(PREFILL_CHUNK, 1):
            layout = self.cache.layout([id], causal(1, chunk.shape[1], device))
            end = self.cache.length(id) + layout.num_new
            wanted = min(max(end - first_with_logits, 1), layout.num_new)
            outputs.append(self.prefill_forward(chunk, layout, taps, wanted, len(tokens)))
            self.cache.advance([id], [layout.num_new])
        logits = torch.cat([output.logits for output in outputs], 1)
        hidden_states = torch.cat([output.hidden_states for output in outputs], 1)
        return TargetOutput(logits[:, -num_logits:], hidden_states)

    def verify(self, ids: list[int], tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        return self.forward(tokens, self.cache.layout(ids, mask), taps, tokens.shape[1])

    def room(self, id: int) -> int:
        num_cached = self.cache.length(id)
        if self.reread_at and num_cached < self.reread_at:
            return self.reread_at - num_cached
        return self.target.context - num_cached

    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        self.cache.commit(ids, paths)

    def transfer(self, source: int, id: int) -> None:
        self.cache.transfer(source, id)

    def copy(self, source: int, id: int, length: int) -> None:
        self.cache.copy(source, id, length)

    def free(self, id: int) -> None:
        self.cache.free(id)
