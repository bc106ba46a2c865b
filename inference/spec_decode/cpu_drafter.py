"""What the heads in the CPU kernel have in common, and their two schedules."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu import stack as cpu_stack
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, quantize
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.target import Target

_CPU = torch.device("cpu")


def lm_head_rows(head: Head) -> Tensor:
    rows: Tensor = head.own_rows[0] if head.config.own_outputs else head.output_rows
    return rows


@cache
def _short_run(batch: int, tokens: int) -> Tensor:
    return causal(batch, tokens, _CPU).contiguous()


class CpuHeadDrafter(Drafter):
    def __init__(self, head: Head, target: Target, format: Format | None) -> None:
        self.taps = head.config.taps
        self.vocab = head.vocab
        self.max_depth = head.max_depth
        self._format = format
        self._epsilon = head.config.layer.norm_epsilon
        self._weight_bytes = 0
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if head.own_embedding is not None:
            table = head.own_embedding.weight.detach()
            self._embed = partial(torch.embedding, table)
            self._weight_bytes += table.nbytes
        if head.projections is not None:
            projection = self._pack(head.projections.embedding)
            self._embed = lambda tokens: projection(target.embed(tokens))
        self._lm_head = self._pack(lm_head_rows(head))
        self._load(head)
        self.clear()

    @abstractmethod
    def _load(self, head: Any) -> None:
        """Packs the weights of its kind."""

    @abstractmethod
    def _read(
        self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int
    ) -> Tensor:
        """Caches new slots.

        Returns the states from which a draft would start, for the last `keep`.
        """

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> cpu.Matrix:
        if self._format and weight.shape[1] % BLOCK_SIZE == 0:
            matrix = cpu.Matrix(quantize(weight, self._format), bias)
        else:
            matrix = cpu.Matrix(weight, bias)
        self._weight_bytes += matrix.nbytes
        return matrix

    def _pack_linear(self, linear: nn.Linear) -> cpu.Matrix:
        return self._pack(linear.weight, linear.bias)

    def _pack_layers(self, head: Head, modules: nn.ModuleList) -> list[cpu_stack.Layer]:
        layers = []
        for index, module in enumerate(modules):
            layer = cpu_stack.Layer.from_module(module, self._pack_linear)
            layers.append(
                replace(layer, window=head.layer_window(index), causal=head.layer_is_causal(index))
            )
        return layers

    def clear(self) -> None:
        self.cache = DenseKVCache()
        # By request id, the state [1, 1, hidden] of its last slot.
        self._newest: dict[int, Tensor] = {}
        # Of the draft under way.
        self._ids: list[int] = []
        self._state = torch.empty(0)
        self._depth = 0

    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        num_new = hidden_states.shape[1]
        self.cache.truncate(id, len(tokens) - 1 - num_new)
        following = torch.tensor([tokens[-num_new:]])
        for start in range(0, num_new, PREFILL_CHUNK):
            part = slice(start, start + PREFILL_CHUNK)
            count = min(PREFILL_CHUNK, num_new - start)
            layout = self.cache.layout([id], causal(1, count, _CPU))
            self._newest[id] = self._read(
                following[:, part], hidden_states[:, part], layout, 1
            ).clone()
            self.cache.advance([id], [count])

    def commit(
        self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]
    ) -> None:
        width = max(counts)
        if width < tokens.shape[1]:
            tokens = tokens[:, :width]
        if width < hidden_states.shape[1]:
            hidden_states = hidden_states[:, :width]
        layout = self.cache.layout(ids, _short_run(len(ids), width))
        if len(ids) == 1:
            self._newest[ids[0]] = self._read(tokens, hidden_states, layout, 1)
        else:
            states = self._read(tokens, hidden_states, layout, width)
            for index, id in enumerate(ids):
                self._newest[id] = states[index, None, counts[index] - 1, None]
        self.cache.advance(ids, counts)

    def _start(self, ids: list[int]) -> Tensor:
        """Begins a draft, and returns the state of each request's last slot."""
        self._ids = ids
        self._depth = 0
        states = [self._newest[id] for id in ids]
        return states[0] if len(ids) == 1 else torch.cat(states)

    def transfer(self, source: int, id: int) -> None:
        self.cache.transfer(source, id)
        self._newest.pop(source, None)

    def copy(self, source: int, id: int, length: int) -> None:
        self.cache.copy(source, id, length)

    def free(self, id: int) -> None:
        self.cache.free(id)
        self._newest.pop(id, None)

    def memory(self) -> int:
        return self._weight_bytes + self.cache.nbytes


class CpuAutoregressiveDrafter(CpuHeadDrafter):
    _lm_head_norm: Tensor | None = None

    @abstractmethod
    def _step(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None
    ) -> Tensor:
        """As the head's `forward`."""

    def _read(
        self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int
    ) -> Tensor:
        return self._step(tokens, hidden_states, layout, keep)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        self._state = self._start(ids)
        return self._lm_head(self._state, self._lm_head_norm, self._epsilon)

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        if len(self._ids) == 1:
            state = self._state.index_select(1, parents[0])
        else:
            state = self._state.take_along_dim(parents[..., None], 1)
        self._state = self._step(tokens, state, self.cache.layout(self._ids, mask), None)
        return self._lm_head(self._state, self._lm_head_norm, self._epsilon)


class CpuParallelDrafter(CpuHeadDrafter):
    @abstractmethod
    def _all_logits(self, state: Tensor, roots: Tensor) -> Tensor:
        """[batch, depth, draft vocabulary]. All depths share one read of the lm_head."""

    def _level(self, previous: Tensor) -> Tensor:
        """Logits after each of the tokens `previous` [batch, width], at the present depth."""
        return self._state[:, self._depth, None].expand(-1, previous.shape[1], -1)

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        roots = roots[:, None]
        self._state = self._all_logits(self._start(ids), roots)
        return self._level(roots)

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        self._depth += 1
        return self._level(tokens)
