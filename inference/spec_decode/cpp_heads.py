"""Runs the built-in kinds of head in the CPU kernel.

On a small target, the overhead of torch's operators outweighs a head's work. These steps hold only
packed weights, and not the head that they were made from.
"""

import copy
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from drafthead.heads.dflash2 import rescored
from drafthead.heads.embedding import TokenTables
from drafthead.heads.layers import select
from drafthead.inference.spec_decode.head_drafter import AutoregressiveStep, HeadStep, ParallelStep
from drafthead.inference.spec_decode.head_specs import head_spec, mtp_spec
from drafthead.inference.spec_decode.shortlist import shortlist_of
from drafthead.targets.kernels.cpu.matrix import Matrix, as_slice
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, quantize
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.parts import named_rows, named_weight
from drafthead.targets.models.spec import DecoderSpec

_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _HeadWeights:
    head: nn.Module
    spec: DecoderSpec
    pack: Callable[[Tensor, Tensor | None, bool], Matrix]

    def packed(self, name: str, rows: range | None = None) -> Matrix:
        return self.pack(*named_rows(self.head, name, as_slice(rows)), name in self.spec.routers)

    def vector(self, name: str) -> Tensor:
        return named_weight(self.head, name)[0]


def _norm_weights(*norms: Any) -> Tensor:
    return torch.stack([norm.weight.detach() for norm in norms])


class CppStep(HeadStep):
    def __init__(self, head: Any, target: TokenTables, format: Format | None) -> None:
        self.nbytes = 0
        self._format = format
        self._epsilon = head.config.layer.norm_epsilon
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if head.own_embedding is not None:
            self._embed = partial(torch.embedding, self._table(head.own_embedding))
        if head.projections is not None:
            projection = self._pack(head.projections.embedding)
            self._embed = lambda tokens: projection(target.embed(tokens))
        shared: Matrix | None = head.shared_lm_head
        self._lm_head = shared or self._pack(
            head.own_rows[0] if head.config.own_outputs else head.output_rows
        )
        # Each draft reads all rows, and that is twice as quick from a quantized copy.
        if shared and format and not shared.quantized and shortlist_of(head) is None:
            self._lm_head = self._pack_outputs(head.vocab)
        self._load(head)

    def among(self, tokens: Tensor) -> Self:
        """Returns a step on the same layers, which gives the logits of some tokens alone."""
        step = copy.copy(self)
        step._lm_head = step._pack_outputs(tokens)
        return step

    @abstractmethod
    def _load(self, head: Any) -> None:
        """Packs the weights of its kind."""

    def _table(self, embedding: nn.Embedding) -> Tensor:
        self.nbytes += embedding.weight.nbytes
        return embedding.weight.detach()

    def _pack(self, weight: Tensor, bias: Tensor | None = None, exact: bool = False) -> Matrix:
        if self._format and not exact and weight.shape[1] % BLOCK_SIZE == 0:
            matrix = Matrix(quantize(weight, self._format), bias)
        else:
            matrix = Matrix(weight, bias)
        self.nbytes += matrix.nbytes
        return matrix

    def _pack_outputs(self, tokens: Tensor) -> Matrix:
        rows = torch.empty(len(tokens), self._lm_head.inputs, dtype=torch.bfloat16)
        for part, ids in zip(rows.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
            part.copy_(self._lm_head.rows(ids))
        return self._pack(rows)

    def _pack_linear(self, linear: nn.Linear) -> Matrix:
        return self._pack(linear.weight, linear.bias)

    def _pack_stack(self, head: Any, spec: DecoderSpec) -> Stack:
        return Stack(spec, _HeadWeights(head, spec, self._pack))


class _Autoregressive(CppStep, AutoregressiveStep):
    _lm_head_norm: Tensor | None = None

    @abstractmethod
    def _run(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, num_outputs: int | None
    ) -> Tensor:
        """Computes what the head's `forward` does."""

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        return self._run(tokens, hidden_states, layout, 1)

    def forward(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, depth: int) -> Tensor:
        return self._run(tokens, state, layout, None)

    def logits(self, state: Tensor) -> Tensor:
        return self._lm_head(state, self._lm_head_norm, self._epsilon)


class _Eagle3(_Autoregressive):
    def _load(self, head: Any) -> None:
        options = head.options
        self._fc = self._pack_linear(head.fc)
        self._tap_norms = _norm_weights(*head.tap_norms) if head.tap_norms else None
        spec = head_spec(head, "norm" if options.norm_output else None)
        first = replace(
            spec.layers[0],
            embeds_norm="embedding_norm",
            norm_before_residual=options.norm_before_residual,
        )
        self._stack = self._pack_stack(head, replace(spec, layers=(first, *spec.layers[1:])))
        self._lm_head_norm = None if options.norm_output else _norm_weights(head.norm)

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        return self._run(tokens, self._fc(hidden_states, self._tap_norms, self._epsilon), layout, 1)

    def _run(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, num_outputs: int | None
    ) -> Tensor:
        return self._stack(state, layout, (), num_outputs, self._embed(tokens))[0]


class _Eagle(_Autoregressive):
    def _load(self, head: Any) -> None:
        self._fc = self._pack_linear(head.fc)
        self._stack = self._pack_stack(head, head_spec(head, None))

    def _run(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, num_outputs: int | None
    ) -> Tensor:
        x = self._fc(torch.cat([self._embed(tokens), state], -1))
        return self._stack(x, layout, (), num_outputs)[0]


class _Mtp(_Autoregressive):
    def _load(self, head: Any) -> None:
        module = head.layers[0]
        spec = mtp_spec(head)
        assert spec
        self._zero_first_embedding = head.options.zero_first_embedding
        self._input_norms = _norm_weights(module.enorm, module.hnorm)
        self._eh_proj = self._pack_linear(module.eh_proj)
        self._stack = self._pack_stack(head, spec)

    def _run(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, num_outputs: int | None
    ) -> Tensor:
        embedded = self._embed(tokens)
        if self._zero_first_embedding and any(not one.length for one in layout.batch.sequences):
            embedded = embedded * (layout.positions != 0)[..., None]
        x = self._eh_proj(torch.cat([embedded, state], -1), self._input_norms, self._epsilon)
        return self._stack(x, layout, (), num_outputs)[0]


class _Parallel(CppStep, ParallelStep):
    """Returns logits from `forward` already, so that all depths share one read of the lm_head."""

    def __init__(self, head: Any, target: TokenTables, format: Format | None) -> None:
        self.num_block_slots = head.num_block_slots()
        super().__init__(head, target, format)

    def logits(self, output: Tensor, previous: Tensor) -> Tensor:
        return output[:, None]


class _Medusa(_Parallel):
    def _load(self, head: Any) -> None:
        self._blocks = [
            [self._pack_linear(block.linear) for block in blocks] for blocks in head.blocks
        ]
        self._lm_heads = [self._lm_head, *(self._pack(rows) for rows in list(head.own_rows)[1:])]

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        return select(hidden_states, layout.last_tokens)

    def forward(self, roots: Tensor, state: Tensor, layout: AttentionLayout) -> Tensor:
        states = []
        for blocks in self._blocks:
            x = state
            for linear in blocks:
                x = nn.functional.silu(linear(x), inplace=True).add_(x)
            states.append(x)
        if len(self._lm_heads) == 1:
            return self._lm_head(torch.cat(states, 1))
        return torch.cat([lm_head(x) for lm_head, x in zip(self._lm_heads, states, strict=True)], 1)


class _Block(_Parallel):
    # For a bias from the previous token: by token, the input of the matrix that gives the bias.
    _bias_inputs: Callable[[Tensor], Tensor]
    _bias: Matrix | None = None

    def _load(self, head: Any) -> None:
        self._options = head.options
        self._max_depth = head.max_depth
        self._tap_scale = head.tap_scale
        self._fc = self._pack_linear(head.fc)
        self._context_norm = head.hidden_norm.weight.detach()
        self._stack = self._pack_stack(head, head_spec(head, "norm"))
        self._embedding_factor = head.embedding_factor
        self._masks = head.mask_embedding.detach().expand(1, self.num_block_slots - 1, -1)
        self._places = torch.arange(self.num_block_slots)

    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        fused = self._fc(hidden_states * self._tap_scale)
        context = nn.functional.rms_norm(fused, fused.shape[-1:], self._context_norm, self._epsilon)
        self._stack.cache_context(context, layout)
        return context[:, :1, :1]  # a block reads the context from the cache alone

    def forward(self, roots: Tensor, state: Tensor, layout: AttentionLayout) -> Tensor:
        embedded = self._embed(roots)
        if self._embedding_factor != 1:
            embedded = embedded * self._embedding_factor
        x = torch.cat([embedded, self._masks.expand(len(roots), -1, -1)], 1)
        positions = layout.starts + self._places
        return self._output(self._stack(x, layout, (), self._max_depth, positions=positions)[0])

    def _output(self, normed: Tensor) -> Tensor:
        logits = self._lm_head(normed)
        if self._options.logit_scale != 1:
            logits *= self._options.logit_scale
        if cap := self._options.logit_softcap:
            logits = (logits / cap).tanh() * cap
        return logits

    def logits(self, output: Tensor, previous: Tensor) -> Tensor:
        if self._bias is None:
            return output[:, None]
        return self._bias(self._bias_inputs(previous)).add_(output[:, None])


class _DFlash(_Block):
    def _load(self, head: Any) -> None:
        super()._load(head)
        if head.options.previous_token_rank:
            table = self._table(head.previous_in)
            # The last row stands for all but the draft tokens.
            rows = torch.full((head.config.target.vocab_size,), len(head.vocab))
            rows[head.vocab] = torch.arange(len(head.vocab))
            self._bias_inputs = lambda previous: table[rows[previous]]
            self._bias = self._pack_linear(head.previous_out)


class _DSpark(_Block):
    def _load(self, head: Any) -> None:
        super()._load(head)
        if head.options.markov_rank:
            self._bias_inputs = partial(torch.embedding, self._table(head.markov_w1))
            self._bias = self._pack_linear(head.markov_w2)


class _DFlash2(_Block):
    """Its output is the logits, and behind them what the selector reads of the state."""

    def _load(self, head: Any) -> None:
        super()._load(head)
        selector = head.candidate_selector
        dtype = torch.bfloat16 if self._format else torch.float32
        self._projection = self._pack_linear(selector.hidden_projection)
        self._predecessors = selector.predecessor_codebook.detach().to(dtype)
        self._successors = selector.successor_codebook.detach().to(dtype)[head.vocab]
        self.nbytes += self._predecessors.nbytes + self._successors.nbytes

    def _output(self, normed: Tensor) -> Tensor:
        return torch.cat([super()._output(normed), self._projection(normed)], -1)

    def logits(self, output: Tensor, previous: Tensor) -> Tensor:
        size = len(self._successors)
        queries = self._predecessors[previous] * output[:, None, size:]

        def score(candidates: Tensor) -> Tensor:
            return torch.bmm(queries, self._successors[candidates[:, 0]].float().mT)

        return rescored(output[:, None, :size], self._options.selector_top_k, score)


_STEPS: dict[str, type[CppStep]] = {
    "eagle3": _Eagle3,
    "eagle": _Eagle,
    "mtp": _Mtp,
    "medusa": _Medusa,
    "dflash": _DFlash,
    "dspark": _DSpark,
    "dflash2": _DFlash2,
}


def cpp_step_for(head: Any) -> type[CppStep] | None:
    """Returns the step that runs a head in the kernel, if its kind has one."""
    kind = head.config.kind
    return None if kind == "mtp" and mtp_spec(head) is None else _STEPS.get(kind)
