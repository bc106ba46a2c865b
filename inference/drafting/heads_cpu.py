"""EAGLE-3 in the native kernel. On a small target, the overhead of torch's operators outweighs the head's work."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.eagle3 import Eagle3
from drafthead.inference.drafting.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.probe import logit_error
from drafthead.targets.cache.base import causal
from drafthead.targets.cache.dense import DenseKVCache
from drafthead.targets.kernels import cpu
from drafthead.targets.kernels.linear import can_pack, memory, packed_bytes
from drafthead.targets.rotary import frequencies
from drafthead.targets.target import Target


def _geometry(head: Head) -> cpu.Geometry:
    shape = head.config.layer
    half, scale = frequencies(shape.head_dim, shape.max_positions, shape.rope_parameters)
    return cpu.Geometry(shape.num_heads, shape.num_kv_heads, shape.norm_epsilon, half, scale)


@cache
def _short_run(rows: int, tokens: int) -> Tensor:
    return causal(rows, tokens, torch.device("cpu")).contiguous()


class CpuHeadDrafter(Drafter):
    def __init__(self, head: Any, target: Target) -> None:
        self.head, self.taps, self.vocab = head, head.config.taps, head.vocab
        layers = [cpu.Layer.from_module(layer, lambda m: cpu.Matrix(m.weight, m.bias)) for layer in head.layers]
        layers[0] = replace(layers[0], beside_norm=head.embedding_norm.weight)
        self._stack = cpu.Stack(layers, _geometry(head), head.norm.weight)
        self._fc, self._output = cpu.Matrix(head.fc.weight), cpu.Matrix(head.output_rows)
        self._embed, self._epsilon = target.embed, head.config.layer.norm_epsilon
        self._tap_norm = head.tap_norms[0].weight[None] if len(head.tap_norms) == 1 else None
        self._last_norm = None if head.options.norm_output else head.norm.weight[None]
        self.clear()

    def clear(self) -> None:
        self.cache = DenseKVCache()
        self._newest: dict[int, Tensor] = {}  # by request id, the state of its last slot
        # Of the draft under way.
        self._ids: list[int] = []
        self._state = torch.empty(0)

    def _fuse(self, taps: Tensor) -> Tensor:
        return self.head.fuse(taps) if self._tap_norm is None else self._fc(taps, self._tap_norm, self._epsilon)

    def _run(self, ids: list[int], tokens: Tensor, state: Tensor, mask: Tensor, keys_only: bool = False) -> Tensor:
        """Overwrites `state`."""
        normed, _ = self._stack(
            state,
            self.cache.layout(ids, mask),
            (),
            0 if keys_only else None,
            self._embed(tokens),
        )
        return normed if self._last_norm is None else state

    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        num_new = hidden_states.shape[1]
        self.cache.truncate(id, len(tokens) - 1 - num_new)
        following = torch.tensor([tokens[-num_new:]])
        for start in range(0, num_new - 1, PREFILL_CHUNK):  # all but the last give only keys and values
            end = min(start + PREFILL_CHUNK, num_new - 1)
            mask = causal(1, end - start, following.device)
            self._run([id], following[:, start:end], self._fuse(hidden_states[:, start:end]), mask, keys_only=True)
            self.cache.advance([id], [end - start])
        self.commit([id], following[:, -1:], hidden_states[:, -1:], [1])

    def commit(self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]) -> None:
        width = max(counts)
        state = self._run(ids, tokens[:, :width], self._fuse(hidden_states[:, :width]), _short_run(len(ids), width))
        for index, id in enumerate(ids):
            self._newest[id] = state[index, counts[index] - 1 : counts[index]]
        self.cache.advance(ids, counts)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        self._ids = ids
        self._state = torch.stack([self._newest[id] for id in ids])
        return self._output(self._state, self._last_norm, self._epsilon)

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        self._state = self._run(self._ids, tokens, self._state.take_along_dim(parents[..., None], 1), mask)
        return self._output(self._state, self._last_norm, self._epsilon)

    def transfer(self, source: int, id: int) -> None:
        self.cache.transfer(source, id)
        self._newest.pop(source, None)

    def free(self, id: int) -> None:
        self.cache.free(id)
        self._newest.pop(id, None)

    def memory(self) -> int:
        own = self._stack.nbytes + self._fc.nbytes + self._output.nbytes + self.cache.nbytes
        return memory(self.head) + packed_bytes(self.head.output_rows) + own


@torch.no_grad()
def native_twin(head: Head, target: Target, reference: Drafter) -> CpuHeadDrafter | None:
    """Only if it drafts as `reference` does with the head's own `forward`: the kernel does not know every option."""

    def draft(drafter: Drafter) -> Tensor:
        width, one = len(drafter.taps) * target.hidden_size, torch.zeros(1, 1, dtype=torch.long)
        drafter.prefill(0, [0, 1, 0, 1], torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0)))
        return torch.cat([drafter.begin([0], one[0]), drafter.extend(one, one, causal(1, 1, target.device))])

    # The kernel has no window, and the check below is too short to notice one.
    if getattr(head.options, "sliding_window", None):
        return None
    if type(head) is not Eagle3 or head.own_embedding is not None or head.output_rows.ndim != 2:
        return None
    if not can_pack(head.fc.weight) or not cpu.takes(_geometry(head), head.config.layer.head_dim):
        return None
    try:
        native = CpuHeadDrafter(head, target)
        same = logit_error(draft(native), draft(reference)) < 1e-4
    except RuntimeError:
        return None
    return native.fresh() if same else None
