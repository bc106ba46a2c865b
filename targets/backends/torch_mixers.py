"""The mixers of the torch forward: attention, Gated DeltaNet and the short convolution.

Each takes the output of a layer's first product, and returns the input of its second.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drafthead.targets.backends.torch_passes import Conv, Pass
from drafthead.targets.backends.torch_weights import Weights
from drafthead.targets.kernels.delta_rule import DeltaTokens
from drafthead.targets.kernels.reference import Rope
from drafthead.targets.models.parts import named_weight
from drafthead.targets.models.spec import AttentionSpec, ConvSpec, DeltaNetSpec, ShortConvSpec

Mixer = Callable[[Tensor, Pass, int], Tensor]  # the last argument is the layer's index


def _channel_order(spec: AttentionSpec) -> Tensor:
    """Orders a head's channels so that its two halves are RoPE's pairs, if only some are turned.

    Queries and keys get the same order, so no score changes.
    """
    pairs = len(spec.rope.frequencies)
    channels = torch.arange(spec.head_dim)
    parts = channels[: 2 * pairs].view(2, pairs), channels[2 * pairs :].view(2, -1)
    return torch.cat(parts, 1).flatten()


def _qkv_columns(spec: AttentionSpec) -> Tensor:
    """Picks the queries, keys and values among a projection's outputs."""
    heads = torch.arange(spec.input_width).view(-1, spec.head_dim)
    step = 1 + spec.gated
    queries, kv = heads[: step * spec.num_heads : step], heads[step * spec.num_heads :]
    turned = torch.cat([queries, kv[: spec.num_kv_heads]])[:, _channel_order(spec)]
    return torch.cat([turned, kv[-spec.num_kv_heads :]]).flatten()


def _query_factors(spec: AttentionSpec) -> Tensor:
    """Returns what makes up for the kernels' scales: 1 / sqrt(head_dim), and RoPE's on all channels."""
    factors = torch.full((spec.head_dim,), spec.scale * spec.head_dim**0.5 if spec.scale else 1.0)
    factors[2 * len(spec.rope.frequencies) :] /= spec.rope.scale**2
    return factors[_channel_order(spec)]


class Attention:
    def __init__(self, spec: AttentionSpec, weights: Weights) -> None:
        device = weights.target.device
        self._spec = spec
        self._plain_norm = weights.plain_norm
        self._num_kv_heads = spec.num_kv_heads if spec.kv_from is None else 0
        columns = _qkv_columns(spec)
        is_in_order = torch.equal(columns, torch.arange(spec.input_width))
        self._columns = None if is_in_order else columns.to(device)
        factors = _query_factors(spec)
        self._factors = None if torch.allclose(factors, torch.ones(1)) else factors.to(device)
        norms = None
        if spec.q_norm:
            names = [spec.q_norm] * spec.num_heads + [spec.k_norm or ""] * self._num_kv_heads
            norms = torch.stack([weights.norm_weight(name) for name in names])
            norms = norms[:, _channel_order(spec)]
            if self._factors is not None:  # the norm's weights take them over
                norms = norms.float()
                norms[: spec.num_heads] *= self._factors
                self._factors = None
        still = (0.0,) * (spec.head_dim // 2 - len(spec.rope.frequencies))
        frequencies = torch.tensor(spec.rope.frequencies + still, dtype=torch.float32)
        self._rope = Rope(
            frequencies.to(device), spec.rope.scale, self._num_kv_heads, norms, weights.epsilon
        )

    def __call__(self, projected: Tensor, work: Pass, index: int) -> Tensor:
        spec = self._spec
        qkv = projected if self._columns is None else projected.index_select(-1, self._columns)
        qkv = qkv.unflatten(-1, (-1, spec.head_dim))
        if self._factors is not None:
            qkv[:, :, : spec.num_heads].mul_(self._factors)
        if spec.v_norm and self._num_kv_heads:
            values = qkv[:, :, -self._num_kv_heads :]
            values.copy_(self._plain_norm(values))
        output = work.attend(index, qkv, self._rope)
        if spec.gated:
            gates = projected.unflatten(-1, (-1, spec.head_dim))[:, :, 1 : 2 * spec.num_heads : 2]
            output = output * gates.sigmoid()
        return output.flatten(2)


def _conv(spec: ConvSpec, weights: Weights) -> Conv:
    weight, bias = named_weight(weights.target.model, spec.name)
    by_lag = weight.detach()[:, 0].T.float().contiguous()
    return Conv(by_lag, None if bias is None else bias.detach().float())


class ShortConv:
    def __init__(self, spec: ShortConvSpec, weights: Weights) -> None:
        self._conv = _conv(spec.conv, weights)

    def __call__(self, projected: Tensor, work: Pass, index: int) -> Tensor:
        b, c, x = projected.chunk(3, -1)
        return c * work.convolve(index, b * x, self._conv).to(c.dtype)


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, weights: Weights) -> None:
        self._spec = spec
        self._conv = _conv(spec.conv, weights)
        self._rates = -weights.tensor(spec.a_log).float().exp()
        self._dt_bias = weights.tensor(spec.dt_bias).float()
        self._norm_weight = weights.tensor(spec.norm)
        self._plain_norm = weights.plain_norm

    def __call__(self, projected: Tensor, work: Pass, index: int) -> Tensor:
        spec = self._spec
        heads = spec.num_value_heads
        widths = [spec.conv.channels, spec.output_width, heads, heads]
        qkv, z, b, a = projected.split_with_sizes(widths, -1)
        qkv = nn.functional.silu(work.convolve(index, qkv, self._conv))
        qk = qkv[..., : -spec.output_width].unflatten(-1, (-1, spec.key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        query, key = qk.repeat_interleave(heads // spec.num_key_heads, 2).chunk(2, 2)
        tokens = (
            query * spec.key_dim**-0.5,
            key,
            qkv[..., -spec.output_width :].unflatten(-1, (heads, -1)),
            (self._rates * nn.functional.softplus(a + self._dt_bias))[..., None],
            b.float().sigmoid()[..., None],
        )
        output = work.recur(index, DeltaTokens(*(x.transpose(1, 2) for x in tokens)))
        output = self._plain_norm(output.transpose(1, 2)) * self._norm_weight
        return (output.flatten(2) * nn.functional.silu(z.float())).to(z.dtype)


def mixer_for(spec: AttentionSpec | DeltaNetSpec | ShortConvSpec, weights: Weights) -> Mixer:
    if isinstance(spec, AttentionSpec):
        return Attention(spec, weights)
    return DeltaNet(spec, weights) if isinstance(spec, DeltaNetSpec) else ShortConv(spec, weights)
