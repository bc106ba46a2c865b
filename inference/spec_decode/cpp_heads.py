"""The built-in kinds of head in the CPU kernel.

On a small target, the overhead of torch's operators outweighs a head's work. These drafters hold
only packed weights, and not the head that they were made from.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.heads.config import LayerShape
from drafthead.heads.dflash import DFlash
from drafthead.heads.dspark import DSpark
from drafthead.heads.eagle import Eagle
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.medusa import Medusa
from drafthead.heads.mtp import Mtp
from drafthead.inference.spec_decode.cpu_drafter import (
    CpuAutoregressiveDrafter,
    CpuHeadDrafter,
    CpuParallelDrafter,
    lm_head_rows,
)
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.llama import FAMILIES
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu import stack as cpu_stack
from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.rotary import frequencies
from drafthead.targets.target import Target

# The `logit_error` against the head's own forward that rounding explains.
_EXACT_TOLERANCE = 1e-4
_QUANTIZED_TOLERANCE = 0.1

_log = logging.getLogger("drafthead")


def _geometry(shape: LayerShape) -> cpu_stack.Geometry:
    half, scale = frequencies(shape.head_dim, shape.max_positions, shape.rope_parameters)
    return cpu_stack.Geometry(shape.num_heads, shape.num_kv_heads, shape.norm_epsilon, half, scale)


def _norm_weights(*norms: Any) -> Tensor:
    return torch.stack([norm.weight.detach() for norm in norms])


class _Eagle3(CpuAutoregressiveDrafter):
    def _load(self, head: Any) -> None:
        self._fc = self._pack_linear(head.fc)
        self._tap_norms = _norm_weights(*head.tap_norms) if head.tap_norms else None
        layers = self._pack_layers(head, head.layers)
        layers[0] = replace(
            layers[0],
            beside_norm=head.embedding_norm.weight,
            norm_before_residual=head.options.norm_before_residual,
        )
        final_norm = head.norm.weight if head.options.norm_output else None
        self._stack = cpu_stack.Stack(layers, _geometry(head.config.layer), final_norm)
        self._lm_head_norm = None if head.options.norm_output else _norm_weights(head.norm)

    def _read(
        self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int
    ) -> Tensor:
        fused = self._fc(hidden_states, self._tap_norms, self._epsilon)
        return self._step(tokens, fused, layout, keep)

    def _step(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None
    ) -> Tensor:
        return self._stack(state, layout, keep=keep, beside=self._embed(tokens))[0]


class _Eagle(CpuAutoregressiveDrafter):
    def _load(self, head: Any) -> None:
        self._fc = self._pack_linear(head.fc)
        self._stack = cpu_stack.Stack(
            self._pack_layers(head, head.layers), _geometry(head.config.layer), None
        )

    def _step(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None
    ) -> Tensor:
        x = self._fc(torch.cat([self._embed(tokens), state], -1))
        return self._stack(x, layout, keep=keep)[0]


class _Mtp(CpuAutoregressiveDrafter):
    def _load(self, head: Any) -> None:
        module = head.layers[0]
        model = module.block.model
        if head.cascade or model.config.model_type not in FAMILIES:
            raise RuntimeError("it has several modules, or its layer is not of the Llama shape")
        geometry = cpu_stack.Geometry.from_decoder(model)
        self._zero_first_embedding = head.options.zero_first_embedding
        self._input_norms = _norm_weights(module.enorm, module.hnorm)
        self._eh_proj = self._pack_linear(module.eh_proj)
        self._stack = cpu_stack.Stack(
            self._pack_layers(head, model.layers), geometry, model.norm.weight
        )

    def _step(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, keep: int | None
    ) -> Tensor:
        embedded = self._embed(tokens)
        if self._zero_first_embedding and 0 in layout.lengths:
            embedded = embedded * (layout.positions != 0)[..., None]
        x = self._eh_proj(torch.cat([embedded, state], -1), self._input_norms, self._epsilon)
        return self._stack(x, layout, keep=keep)[0]


class _Medusa(CpuParallelDrafter):
    def _load(self, head: Any) -> None:
        self._blocks = [
            [self._pack_linear(block.linear) for block in blocks] for blocks in head.blocks
        ]
        self._lm_heads = [self._lm_head, *(self._pack(rows) for rows in list(head.own_rows)[1:])]

    def _read(
        self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int
    ) -> Tensor:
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


class _Block(CpuParallelDrafter):
    # For a bias from the previous token: by token, the input of the matrix that gives the bias.
    _bias_inputs: Callable[[Tensor], Tensor]
    _bias: cpu.Matrix | None = None

    def _load(self, head: Any) -> None:
        self._options = head.options
        self._tap_scale = head.tap_scale
        self._fc = self._pack_linear(head.fc)
        self._context_norm = head.hidden_norm.weight.detach()
        layers = self._pack_layers(head, head.layers)
        self._stack = cpu_stack.Stack(layers, _geometry(head.config.layer), head.norm.weight)
        self._embedding_factor = head.embedding_factor
        self._masks = head.mask_embedding.detach().expand(1, head.num_block_slots() - 1, -1)
        self._places = torch.arange(head.num_block_slots())

    def _read(
        self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout, keep: int
    ) -> Tensor:
        fused = self._fc(hidden_states * self._tap_scale)
        context = nn.functional.rms_norm(fused, fused.shape[-1:], self._context_norm, self._epsilon)
        self._stack.cache_context(context, layout)
        return context[:, -keep:]

    def _all_logits(self, state: Tensor, roots: Tensor) -> Tensor:
        batch = len(roots)
        size = len(self._places)
        layout = self.cache.layout(self._ids, torch.ones(batch, size, size, dtype=torch.bool))
        embedded = self._embed(roots)
        if self._embedding_factor != 1:
            embedded = embedded * self._embedding_factor
        x = torch.cat([embedded, self._masks.expand(batch, -1, -1)], 1)
        normed, _ = self._stack(
            x, layout, keep=self.max_depth, positions=layout.starts + self._places
        )
        logits = self._lm_head(normed)
        if self._options.logit_scale != 1:
            logits *= self._options.logit_scale
        if cap := self._options.logit_softcap:
            logits = (logits / cap).tanh() * cap
        return logits

    def _level(self, previous: Tensor) -> Tensor:
        logits = super()._level(previous)
        if self._bias is None:
            return logits
        return self._bias(self._bias_inputs(previous)).add_(logits)


class _DFlash(_Block):
    def _load(self, head: Any) -> None:
        super()._load(head)
        if head.options.previous_token_rank:
            table = head.previous_in.weight.detach()
            # The last row stands for all but the draft tokens.
            rows = torch.full((head.config.target.vocab_size,), len(head.vocab))
            rows[head.vocab] = torch.arange(len(head.vocab))
            self._bias_inputs = lambda previous: table[rows[previous]]
            self._bias = self._pack_linear(head.previous_out)
            self._weight_bytes += table.nbytes


class _DSpark(_Block):
    def _load(self, head: Any) -> None:
        super()._load(head)
        if head.options.markov_rank:
            table = head.markov_w1.weight.detach()
            self._bias_inputs = partial(torch.embedding, table)
            self._bias = self._pack_linear(head.markov_w2)
            self._weight_bytes += table.nbytes


_KINDS: dict[type[Head], Callable[[Head, Target, Format | None], CpuHeadDrafter]] = {
    Eagle3: _Eagle3,
    Eagle: _Eagle,
    Mtp: _Mtp,
    Medusa: _Medusa,
    DFlash: _DFlash,
    DSpark: _DSpark,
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
        logits.append(
            drafter.extend(tokens[None, 6:], parents, torch.eye(2, dtype=torch.bool)[None])
        )
    return torch.cat(logits, 1)


@torch.no_grad()
def kernel_drafter(
    head: Head, target: Target, reference: Drafter, quantized: bool
) -> CpuHeadDrafter | None:
    """The head in the kernel, if it drafts there as `reference` does with the head's own `forward`.

    With `quantized` its weights are int8, unless that moves its logits far.
    """
    kind = _KINDS.get(type(head))
    rows = lm_head_rows(head)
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
