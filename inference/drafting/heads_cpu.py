"""EAGLE-3 in the native kernel. On a small target, the overhead of torch's operators outweighs the head's work."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.eagle3 import Eagle3
from drafthead.inference.drafting.drafter import Drafter
from drafthead.targets.backends.probe import logit_error
from drafthead.targets.backends.tree import PREFILL_CHUNK
from drafthead.targets.cache.dense import AttentionLayout, DenseKVCache, causal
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
        self.description = f"native {head.config}"
        self.cache = DenseKVCache()
        layers = [cpu.Layer.from_module(layer, lambda m: cpu.Matrix(m.weight, m.bias)) for layer in head.layers]
        layers[0] = replace(layers[0], beside_norm=head.embedding_norm.weight)
        self._stack = cpu.Stack(layers, _geometry(head), head.norm.weight)
        self._fc, self._output = cpu.Matrix(head.fc.weight), cpu.Matrix(head.output_rows)
        self._embed, self._epsilon = target.embed, head.config.layer.norm_epsilon
        self._tap_norm = head.tap_norms[0].weight[None] if len(head.tap_norms) == 1 else None
        self._last_norm = None if head.options.norm_output else head.norm.weight[None]
        self._newest: dict[int, Tensor] = {}  # by row, the state of its last slot
        self._state = torch.empty(0)  # of the draft under way

    def _fuse(self, taps: Tensor) -> Tensor:
        return self.head.fuse(taps) if self._tap_norm is None else self._fc(taps, self._tap_norm, self._epsilon)

    def _run(self, tokens: Tensor, state: Tensor, visible: Tensor, row: int = 0, keys_only: bool = False) -> Tensor:
        """Overwrites `state`."""
        normed, _ = self._stack(
            state,
            AttentionLayout(self.cache, visible, row),
            (),
            0 if keys_only else None,
            self._embed(tokens),
        )
        return normed if self._last_norm is None else state

    def prefill(self, row: int, tokens: list[int], states: Tensor) -> None:
        self.cache.truncate(row, len(tokens) - 1 - states.shape[1])
        following = torch.tensor([tokens[-states.shape[1] :]])
        for start in range(0, states.shape[1] - 1, PREFILL_CHUNK):  # all but the last give only keys and values
            ids, part = (x[:, start : min(start + PREFILL_CHUNK, states.shape[1] - 1)] for x in (following, states))
            self._run(ids, self._fuse(part), causal(1, ids.shape[1], ids.device), row, keys_only=True)
            self.cache.lengths[row] += ids.shape[1]
        self._newest[row] = self._run(following[:, -1:], self._fuse(states[:, -1:]), _short_run(1, 1), row)[0]
        self.cache.lengths[row] += 1

    def observe(self, emitted: Tensor, states: Tensor, counts: list[int]) -> None:
        width = max(counts)
        state = self._run(emitted[:, :width], self._fuse(states[:, :width]), _short_run(len(counts), width))
        self._newest |= {row: state[row, count - 1 : count] for row, count in enumerate(counts)}
        self.cache.advance(counts)

    def begin(self, roots: Tensor) -> Tensor:
        self._state = torch.stack([self._newest[row] for row in range(len(roots))])
        return self._output(self._state, self._last_norm, self._epsilon)

    def extend(self, tokens: Tensor, parents: Tensor, visible: Tensor) -> Tensor:
        self._state = self._run(tokens, self._state.take_along_dim(parents[..., None], 1), visible)
        return self._output(self._state, self._last_norm, self._epsilon)

    def move(self, source: int, row: int) -> None:
        self.cache.move(source, row)
        self._newest[row] = self._newest[source]

    def memory(self) -> int:
        own = self._stack.nbytes + self._fc.nbytes + self._output.nbytes + self.cache.nbytes
        return memory(self.head) + packed_bytes(self.head.output_rows) + own


@torch.no_grad()
def native_twin(head: Head, target: Target, reference: Drafter) -> CpuHeadDrafter | None:
    """Only if it drafts as `reference` does with the head's own `forward`: the kernel does not know every option."""

    def draft(drafter: Drafter) -> Tensor:
        width, one = len(drafter.taps) * target.hidden_size, torch.zeros(1, 1, dtype=torch.long)
        drafter.prefill(0, [0, 1, 0, 1], torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0)))
        return torch.cat([drafter.begin(one[0]), drafter.extend(one, one, causal(1, 1, target.device))])

    if type(head) is not Eagle3 or head.own_embedding is not None or head.output_rows.ndim != 2:
        return None
    if not can_pack(head.fc.weight) or not cpu.takes(_geometry(head), head.config.layer.head_dim):
        return None
    try:
        native = CpuHeadDrafter(head, target)
        same = logit_error(draft(native), draft(reference)) < 1e-4
    except RuntimeError:
        return None
    native.cache = DenseKVCache()
    return native if same else None
