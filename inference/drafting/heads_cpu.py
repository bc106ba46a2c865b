"""The built-in kinds of head in the CPU kernel.

On a small target, the overhead of torch's operators outweighs a head's work. These drafters hold
only packed weights, and not the head that they were made from.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.heads.config import LayerShape
from drafthead.heads.dflash import DFlash
from drafthead.heads.eagle import Eagle
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.medusa import Medusa
from drafthead.heads.mtp import Mtp
from drafthead.inference.drafting.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.llama import FAMILIES
from drafthead.targets.backends.probe import logit_error
from drafthead.targets.cache.base import AttentionLayout, causal
from drafthead.targets.cache.dense import DenseKVCache
from drafthead.targets.kernels import cpu
from drafthead.targets.kernels.quantize import BLOCK_SIZE, Format, quantize
from drafthead.targets.rotary import frequencies
from drafthead.targets.target import Target

_CPU = torch.device("cpu")
# The `logit_error` against the head's own forward that rounding explains.
_EXACT_TOLERANCE = 1e-4
_QUANTIZED_TOLERANCE = 0.1

_log = logging.getLogger("drafthead")


def _geometry(shape: LayerShape) -> cpu.Geometry:
    half, scale = frequencies(shape.head_dim, shape.max_positions, shape.rope_parameters)
    return cpu.Geometry(shape.num_heads, shape.num_kv_heads, shape.norm_epsilon, half, scale)


def _norm_weights(*norms: Any) -> Tensor:
    return torch.stack([norm.weight.detach() for norm in norms])


def _lm_head_rows(head: Head) -> Tensor:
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
        self.format = format
        self._epsilon = head.config.layer.norm_epsilon
        self._weight_bytes = 0
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if head.own_embedding is not None:
            table = head.own_embedding.weight.detach()
            self._embed = partial(torch.embedding, table)
            self._weight_bytes += table.nbytes
        self._lm_head = self._pack(_lm_head_rows(head))
        self._load(head)
        self.clear()

    @abstractmethod
    def _load(self, head: Any) -> None:
        """Packs the weights of its kind."""

    @abstractmethod
    def _read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int) -> Tensor:
        """Caches new slots. Returns the states from which a draft would start, for the last `keep`."""

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> cpu.Matrix:
        if self.format and weight.shape[1] % BLOCK_SIZE == 0:
            matrix = cpu.Matrix(quantize(weight, self.format), bias)
        else:
            matrix = cpu.Matrix(weight, bias)
        self._weight_bytes += matrix.nbytes
        return matrix

    def _pack_linear(self, linear: nn.Linear) -> cpu.Matrix:
        return self._pack(linear.weight, linear.bias)

    def _pack_layers(self, layers: nn.ModuleList) -> list[cpu.Layer]:
        return [cpu.Layer.from_module(layer, self._pack_linear) for layer in layers]

    def clear(self) -> None:
        self.cache = DenseKVCache()
        self._newest: dict[int, Tensor] = {}  # by request id, the state [1, 1, hidden] of its last slot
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
            self._newest[id] = self._read(following[:, part], hidden_states[:, part], layout, 1).clone()
            self.cache.advance([id], [count])

    def commit(self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]) -> None:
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

    def free(self, id: int) -> None:
        self.cache.free(id)
        self._newest.pop(id, None)

    def memory(self) -> int:
        return self._weight_bytes + self.cache.nbytes


class _Autoregressive(CpuHeadDrafter):
    _lm_head_norm: Tensor | None = None

    @abstractmethod
    def _step(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None) -> Tensor:
        """As the head's `forward`."""

    def _read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int) -> Tensor:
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


class _Eagle3(_Autoregressive):
    def _load(self, head: Any) -> None:
        self._fc = self._pack_linear(head.fc)
        self._tap_norms = _norm_weights(*head.tap_norms) if head.tap_norms else None
        layers = self._pack_layers(head.layers)
        layers[0] = replace(
            layers[0],
            beside_norm=head.embedding_norm.weight,
            norm_before_residual=head.options.norm_before_residual,
        )
        final_norm = head.norm.weight if head.options.norm_output else None
        self._stack = cpu.Stack(layers, _geometry(head.config.layer), final_norm)
        self._lm_head_norm = None if head.options.norm_output else _norm_weights(head.norm)

    def _read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int) -> Tensor:
        fused = self._fc(hidden_states, self._tap_norms, self._epsilon)
        return self._step(tokens, fused, layout, keep)

    def _step(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None) -> Tensor:
        return self._stack(state, layout, keep=keep, beside=self._embed(tokens))[0]


class _Eagle(_Autoregressive):
    def _load(self, head: Any) -> None:
        self._fc = self._pack_linear(head.fc)
        self._stack = cpu.Stack(self._pack_layers(head.layers), _geometry(head.config.layer), None)

    def _step(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None) -> Tensor:
        x = self._fc(torch.cat([self._embed(tokens), state], -1))
        return self._stack(x, layout, keep=keep)[0]


class _Mtp(_Autoregressive):
    def _load(self, head: Any) -> None:
        module = head.layers[0]
        model = module.block.model
        if head.cascade or model.config.model_type not in FAMILIES:
            raise RuntimeError("it has several modules, or its layer is not of the Llama shape")
        geometry = cpu.Geometry.from_decoder(model)
        self._zero_first_embedding = head.options.zero_first_embedding
        self._input_norms = _norm_weights(module.enorm, module.hnorm)
        self._eh_proj = self._pack_linear(module.eh_proj)
        self._stack = cpu.Stack(self._pack_layers(model.layers), geometry, model.norm.weight)

    def _step(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None) -> Tensor:
        embedded = self._embed(tokens)
        if self._zero_first_embedding and 0 in layout.lengths:
            embedded = embedded * (layout.positions != 0)[..., None]
        x = self._eh_proj(torch.cat([embedded, state], -1), self._input_norms, self._epsilon)
        return self._stack(x, layout, keep=keep)[0]


class _Parallel(CpuHeadDrafter):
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


class _Medusa(_Parallel):
    def _load(self, head: Any) -> None:
        self._blocks = [[self._pack_linear(block.linear) for block in blocks] for blocks in head.blocks]
        self._lm_heads = [self._lm_head, *(self._pack(rows) for rows in list(head.own_rows)[1:])]

    def _read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int) -> Tensor:
        return hidden_states[:, -keep:].clone()

    def _all_logits(self, state: Tensor, roots: Tensor) -> Tensor:
        states = []
        for blocks in self._blocks:
            x = state
            for linear in blocks:
                x = nn.functional.silu(linear(x), inplace=True).add_(x)
            states.append(x)
        if len(self._lm_heads) == 1:
            return self._lm_head(torch.cat(states, 1))
        return torch.cat([lm_head(x) for lm_head, x in zip(self._lm_heads, states, strict=True)], 1)


class _DFlash(_Parallel):
    def _load(self, head: Any) -> None:
        self._tap_scale = head.tap_scale
        self._fc = self._pack_linear(head.fc)
        self._context_norm = head.hidden_norm.weight.detach()
        self._stack = cpu.Stack(self._pack_layers(head.layers), _geometry(head.config.layer), head.norm.weight)
        self._masks = head.mask_embedding.detach().expand(1, head.max_depth, -1)
        self._places = torch.arange(head.max_depth + 1)
        self._previous_out = None
        if head.options.previous_token_rank:
            self._previous_in = head.previous_in.weight.detach()
            self._previous_out = self._pack_linear(head.previous_out)
            # By token, its row of `previous_in`. The last row stands for all but the draft tokens.
            self._previous_rows = torch.full((head.config.target.vocab_size,), len(head.vocab))
            self._previous_rows[head.vocab] = torch.arange(len(head.vocab))

    def _read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int) -> Tensor:
        fused = self._fc(hidden_states * self._tap_scale)
        context = nn.functional.rms_norm(fused, fused.shape[-1:], self._context_norm, self._epsilon)
        self._stack.cache_context(context, layout)
        return context[:, -keep:]

    def _all_logits(self, state: Tensor, roots: Tensor) -> Tensor:
        batch = len(roots)
        block = len(self._places)
        layout = self.cache.layout(self._ids, torch.ones(batch, block, block, dtype=torch.bool))
        x = torch.cat([self._embed(roots), self._masks.expand(batch, -1, -1)], 1)
        # Each mask predicts the token in its own place, so the root's result is not needed.
        normed, _ = self._stack(x, layout, keep=block - 1, positions=layout.starts + self._places)
        return self._lm_head(normed)

    def _level(self, previous: Tensor) -> Tensor:
        logits = super()._level(previous)
        if self._previous_out is None:
            return logits
        return self._previous_out(self._previous_in[self._previous_rows[previous]]).add_(logits)


_KINDS: dict[type[Head], Callable[[Head, Target, Format | None], CpuHeadDrafter]] = {
    Eagle3: _Eagle3,
    Eagle: _Eagle,
    Mtp: _Mtp,
    Medusa: _Medusa,
    DFlash: _DFlash,
}


def _sample_draft(drafter: Drafter, target: Target) -> Tensor:
    """The logits of a short draft after a prompt, on a cache of its own."""
    drafter = drafter.fresh()
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(target.vocab_size, (8,), generator=generator)
    hidden_states = torch.randn(1, 5, len(drafter.taps) * target.hidden_size, generator=generator)
    drafter.prefill(0, tokens[:6].tolist(), hidden_states)
    logits = [drafter.begin([0], tokens[5:6])]
    if drafter.max_depth != 1:
        parents = torch.zeros(1, 2, dtype=torch.long)
        logits.append(drafter.extend(tokens[None, 6:], parents, torch.eye(2, dtype=torch.bool)[None]))
    return torch.cat(logits, 1)


@torch.no_grad()
def cpu_drafter(head: Head, target: Target, reference: Drafter, quantized: bool) -> CpuHeadDrafter | None:
    """The head in the kernel, if it drafts there as `reference` does with the head's own `forward`.

    With `quantized` its weights are int8, unless that moves its logits far.
    """
    kind = _KINDS.get(type(head))
    rows = _lm_head_rows(head)
    if kind is None or not rows.is_cpu or rows.dtype != torch.float32 or not cpu.available():
        return None
    expected = _sample_draft(reference, target)
    try:
        exact = kind(head, target, None)
        error = logit_error(_sample_draft(exact, target), expected)
    except RuntimeError as problem:
        _log.info("the head does not run in the CPU kernel: %s", problem)
        return None
    if not error < _EXACT_TOLERANCE:
        _log.info("the head does not run in the CPU kernel: its logits there differ by %.2g", error)
        return None
    if quantized:
        small = kind(head, target, "int8")
        if logit_error(_sample_draft(small, target), expected) < _QUANTIZED_TOLERANCE:
            return small
    return exact
