"""Runs the built-in kinds of head in the CPU kernel.

On a small target, the overhead of torch's operators outweighs a head's work. These steps hold only
packed weights, and not the head that they were made from.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.embedding import TokenTables
from drafthead.heads.layers import select
from drafthead.inference.spec_decode.head_drafter import AutoregressiveStep, HeadStep, ParallelStep
from drafthead.targets.kernels.cpu.matrix import Matrix, as_slice
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, quantize
from drafthead.targets.kernels.cpu.stack import Stack
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.families import read_spec
from drafthead.targets.models.parts import (
    module_names,
    named_rows,
    named_weight,
    optional,
    present,
    read_layer,
    read_mlp,
)
from drafthead.targets.models.rotary import frequencies
from drafthead.targets.models.spec import (
    AttentionSpec,
    BlockConvSpec,
    DecoderSpec,
    LayerSpec,
    RopeSpec,
)


def _head_spec(head: Any, final_norm: str | None) -> DecoderSpec:
    """Describes a head whose `layers` are those of heads/layers.py."""
    shape = head.config.layer
    half, scale = frequencies(shape.head_dim, shape.max_positions, shape.rope_parameters)
    rope = RopeSpec(tuple(half.tolist()), scale)
    names = module_names(head)

    def block_conv(conv: Any) -> BlockConvSpec | None:
        return conv and BlockConvSpec(
            f"{names[conv]}.base_kernel",
            names[conv.kernel_projection],
            conv.kernel_size,
            conv.group_size,
        )

    def read(index: int, layer: Any) -> LayerSpec:
        module = layer.self_attn
        attention = AttentionSpec(
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            rope=rope,
            inputs=present(module, names, "q_proj", "k_proj", "v_proj"),
            out=names[module.o_proj],
            q_norm=optional(module, names, "q_norm"),
            k_norm=optional(module, names, "k_norm"),
            window=head.layer_window(index),
            causal=head.layer_is_causal(index),
        )
        return read_layer(
            layer,
            names,
            attention=attention,
            mlp=read_mlp(layer.mlp, names),
            mixer_conv=block_conv(getattr(layer, "attention_conv", None)),
            mlp_conv=block_conv(getattr(layer, "mlp_conv", None)),
        )

    layers = tuple(read(index, layer) for index, layer in enumerate(head.layers))
    return DecoderSpec(head.hidden_size, shape.norm_epsilon, layers, final_norm)


@dataclass(frozen=True)
class _HeadWeights:
    head: nn.Module
    pack: Callable[[Tensor, Tensor | None], Matrix]

    def packed(self, name: str, rows: range | None = None) -> Matrix:
        return self.pack(*named_rows(self.head, name, as_slice(rows)))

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
        self._lm_head = self._pack(
            head.own_rows[0] if head.config.own_outputs else head.output_rows
        )
        self._load(head)

    @abstractmethod
    def _load(self, head: Any) -> None:
        """Packs the weights of its kind."""

    def _table(self, embedding: nn.Embedding) -> Tensor:
        self.nbytes += embedding.weight.nbytes
        return embedding.weight.detach()

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if self._format and weight.shape[1] % BLOCK_SIZE == 0:
            matrix = Matrix(quantize(weight, self._format), bias)
        else:
            matrix = Matrix(weight, bias)
        self.nbytes += matrix.nbytes
        return matrix

    def _pack_linear(self, linear: nn.Linear) -> Matrix:
        return self._pack(linear.weight, linear.bias)

    def _pack_stack(self, head: Any, spec: DecoderSpec) -> Stack:
        return Stack(spec, _HeadWeights(head, self._pack))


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
        spec = _head_spec(head, "norm" if options.norm_output else None)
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
        self._stack = self._pack_stack(head, _head_spec(head, None))

    def _run(
        self, tokens: Tensor, state: Tensor, layout: AttentionLayout, num_outputs: int | None
    ) -> Tensor:
        x = self._fc(torch.cat([self._embed(tokens), state], -1))
        return self._stack(x, layout, (), num_outputs)[0]


class _Mtp(_Autoregressive):
    def _load(self, head: Any) -> None:
        module = head.layers[0]
        spec = _mtp_spec(head)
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


def _mtp_spec(head: Any) -> DecoderSpec | None:
    """Describes the layer of a head with one module, if the target's family has a reader."""
    spec = None if head.cascade else read_spec(head.layers[0].block.model, head)
    if spec is None:
        return None
    (layer,) = spec.layers
    assert layer.attention
    attention = replace(layer.attention, window=head.layer_window(0))
    return replace(spec, layers=(replace(layer, attention=attention),))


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
        self._stack = self._pack_stack(head, _head_spec(head, "norm"))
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
        normed, _ = self._stack(x, layout, (), self._max_depth, positions=positions)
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


_STEPS: dict[str, type[CppStep]] = {
    "eagle3": _Eagle3,
    "eagle": _Eagle,
    "mtp": _Mtp,
    "medusa": _Medusa,
    "dflash": _DFlash,
    "dspark": _DSpark,
}


def cpp_step_for(head: Any) -> type[CppStep] | None:
    """Returns the step that runs a head in the kernel, if its kind has one."""
    kind = head.config.kind
    return None if kind == "mtp" and _mtp_spec(head) is None else _STEPS.get(kind)
