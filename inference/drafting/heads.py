"""Drafting with a head: one drafter for each schedule. A head's cache has a slot for each token the target has read."""

from abc import abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.heads.base import AutoregressiveHead, Head, ParallelHead
from drafthead.heads.layers import Attend, select
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.heads_cpu import native_twin
from drafthead.targets.attention import attend
from drafthead.targets.backends.tree import PREFILL_CHUNK
from drafthead.targets.cache.dense import AttentionLayout, DenseKVCache, causal
from drafthead.targets.kernels.linear import memory, packed_bytes
from drafthead.targets.target import Target

H = TypeVar("H", bound=Head)


def _cached(step: AttentionLayout, mask: Tensor, keep: Tensor | None = None) -> Attend:
    def mix(layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        rows = mask if query.shape[2] == step.new else select(mask[:, 0], keep)[:, None]
        return attend(query, step.store((layer, "keys"), keys), step.store((layer, "values"), values), rows)

    return mix


class HeadDrafter(Drafter, Generic[H]):
    def __init__(self, head: H, target: Target) -> None:
        self.head, self.target = head, target
        self.taps, self.vocab, self.max_depth = head.config.taps, head.vocab, head.max_depth
        self.description = f"{type(self).__name__} {head.config}"
        self.cache = DenseKVCache()
        self._state = torch.empty(0)  # of the draft under way
        self._depth = 0

    @abstractmethod
    def _read(self, tokens: Tensor, state: Tensor, step: AttentionLayout, last: Tensor) -> Tensor:
        """Caches new slots from their fused states. Returns [batch, 1, hidden], for the slots `last`."""

    def absorb(self, tokens: Tensor, states: Tensor, counts: Tensor, first_row: int = 0) -> None:
        """Fills the slots after each row's last, of which the first `counts` matter. The lengths stay as they are."""
        step = AttentionLayout(self.cache, causal(len(tokens), tokens.shape[1], tokens.device), first_row)
        newest = self._read(tokens, self.head.fuse(states), step, counts[:, None] - 1)
        # A draft starts from this. Kept by slot, it moves with its row, and a repeated step finds the old one intact.
        step.store("start", newest[:, None].expand(-1, 1, step.new, -1))

    def prefill(self, row: int, tokens: list[int], states: Tensor) -> None:
        self.cache.truncate(row, len(tokens) - 1 - states.shape[1])
        following = torch.tensor([tokens[-states.shape[1] :]], device=states.device)
        for ids, part in zip(following.split(PREFILL_CHUNK, 1), states.split(PREFILL_CHUNK, 1), strict=True):
            self.absorb(ids, part, ids.new_full((1,), ids.shape[1]), row)
            self.cache.lengths[row] += ids.shape[1]

    def observe(self, emitted: Tensor, states: Tensor, counts: list[int]) -> None:
        self.absorb(emitted[:, : max(counts)], states[:, : max(counts)], emitted.new_tensor(counts))
        self.cache.advance(counts)

    def _start(self, rows: int) -> Tensor:
        self._depth, kept = 0, self.cache.buffers["start"]
        if self.cache.pinned:
            return select(kept[:rows, 0], (self.cache.pinned.starts - 1).clamp(min=0))
        return torch.stack([kept[row, :, length - 1] for row, length in enumerate(self.cache.lengths[:rows])])

    def move(self, source: int, row: int) -> None:
        self.cache.move(source, row)

    def memory(self) -> int:
        return memory(self.head) + packed_bytes(self.head.output_rows) + self.cache.nbytes


class AutoregressiveDrafter(HeadDrafter[AutoregressiveHead]):
    def _run(self, tokens: Tensor, state: Tensor, step: AttentionLayout, keep: Tensor | None, depth: int) -> Tensor:
        mix = _cached(step, step.mask(state.dtype), keep)
        result: Tensor = self.head(self.target.embed(tokens), state, step.positions, mix, keep, depth)
        return result

    def _read(self, tokens: Tensor, state: Tensor, step: AttentionLayout, last: Tensor) -> Tensor:
        return self._run(tokens, state, step, last, 0)

    def begin(self, roots: Tensor) -> Tensor:
        self._state = self._start(len(roots))
        return self.head.logits(self._state)

    def extend(self, tokens: Tensor, parents: Tensor, visible: Tensor) -> Tensor:
        self._depth += 1
        self._state = self._run(
            tokens, select(self._state, parents), AttentionLayout(self.cache, visible), None, self._depth
        )
        return self.head.logits(self._state)


class CascadeDrafter(AutoregressiveDrafter):
    """Module k reads a token together with module k - 1's state at the token before, and drafts for depth k.

    So a node of depth d passes through modules d and up, and the states are cached beside the keys.
    """

    def _run(self, tokens: Tensor, state: Tensor, step: AttentionLayout, keep: Tensor | None, depth: int) -> Tensor:
        assert self.max_depth
        embedded, mask = self.target.embed(tokens), step.mask(state.dtype)
        key_positions = (mask == 0).cumsum(-1) - 1
        before = (key_positions[:, 0] == step.positions[..., None] - 1).byte().argmax(-1)  # the parent's slot
        outputs = []
        for module in range(depth, self.max_depth):
            if module:
                state = select(self.cache.buffers[module - 1, "states"][step.rows, 0], before)
            # Module k has nothing to read in a text's first k slots.
            mix = _cached(step, mask.masked_fill(key_positions < module, torch.finfo(mask.dtype).min))
            outputs.append(self.head(embedded, state, step.positions, mix, None, module))
            step.store((module, "states"), outputs[-1][:, None])
        return select(outputs[0], keep)


class ParallelDrafter(HeadDrafter[ParallelHead]):
    def _read(self, tokens: Tensor, state: Tensor, step: AttentionLayout, last: Tensor) -> Tensor:
        for layer, (keys, values) in enumerate(self.head.context(state, step.positions)):
            step.store((layer, "keys"), keys)
            step.store((layer, "values"), values)
        return select(state, last)

    def begin(self, roots: Tensor) -> Tensor:
        rows, roots, block = len(roots), roots[:, None], self.head.max_depth + 1
        step = AttentionLayout(self.cache, torch.ones(rows, block, block, dtype=torch.bool, device=roots.device))
        state = self._start(rows)
        self._state = self.head(self.target.embed(roots), state, step.starts - 1, _cached(step, step.mask(state.dtype)))
        return self.head.logits(self._state[:, 0], roots)

    def extend(self, tokens: Tensor, parents: Tensor, visible: Tensor) -> Tensor:
        self._depth += 1
        return self.head.logits(self._state[:, self._depth], tokens).expand(-1, tokens.shape[1], -1)


def head_drafter(head: Head, target: Target) -> Drafter:
    if isinstance(head, ParallelHead):
        return ParallelDrafter(head, target)
    assert isinstance(head, AutoregressiveHead)
    drafter = (CascadeDrafter if head.cascade else AutoregressiveDrafter)(head, target)
    return native_twin(head, target, AutoregressiveDrafter(head, target)) or drafter
