"""The parts of a Llama-shaped layer, with attention left to whichever schedule drives the head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from drafthead.heads.config import LayerShape

# (layer, query, keys, values) -> output. The inputs are [batch, heads, tokens, head_dim], and the
# output is [batch, queries, heads, head_dim].
# The schedule adds the keys and values of earlier calls: from a cache in drafting, from the unroll
# in training.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def select(x: Tensor, keep: Tensor | None) -> Tensor:
    """Picks the tokens `keep` [batch, kept] from [batch, tokens, ...], or all for None."""
    return x if keep is None else x[torch.arange(x.shape[0], device=x.device)[:, None], keep]


class Norm(nn.Module):
    """RMS norm in float32: a target's residual stream can overflow float16 when squared."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.epsilon = epsilon

    def unscaled(self, x: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon)
        return normed.to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.unscaled(x) * self.weight

    @torch.no_grad()
    def even_out(self, sample: Tensor) -> None:
        """Sets the weight so that all channels of a sample come out at one size.

        Late taps and a few outlying channels are far larger than the rest.
        """
        self.weight.div_(self(sample).square().mean(0).sqrt().clamp(min=1e-2))


class Rotary(nn.Module):
    """RoPE in the half-split layout."""

    bits: Tensor  # integers move with a head, and are left alone when it is cast

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        half, self.scale = shape.rope()
        self.is_partial = 2 * len(half) < shape.head_dim
        self.register_buffer(
            "bits", torch.cat([-half, half]).float().view(torch.int32), persistent=False
        )

    @property
    def frequencies(self) -> Tensor:
        return self.bits.view(torch.float32)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotates x [batch, heads, tokens, head_dim] by its positions [batch, tokens]."""
        if not self.is_partial:
            return self._rotate(x, positions)
        width = len(self.bits)
        return torch.cat([self._rotate(x[..., :width], positions), x[..., width:]], -1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, :, None] * self.frequencies
        rotated = x * angles.cos() + x.roll(x.shape[-1] // 2, -1) * angles.sin()
        return (rotated if self.scale == 1 else rotated * self.scale).to(x.dtype)


class Attention(nn.Module):
    def __init__(
        self, index: int, inputs: int, hidden: int, shape: LayerShape, qk_norm: bool
    ) -> None:
        super().__init__()
        self.index = index
        self.head_dim = shape.head_dim
        self.rotary = Rotary(shape)
        self.q_proj = nn.Linear(inputs, shape.num_heads * shape.head_dim, bias=shape.qkv_bias)
        self.k_proj = nn.Linear(inputs, shape.num_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.v_proj = nn.Linear(inputs, shape.num_kv_heads * shape.head_dim, bias=shape.qkv_bias)
        self.o_proj = nn.Linear(shape.num_heads * shape.head_dim, hidden, bias=shape.output_bias)
        self.q_norm, self.k_norm = (
            Norm(self.head_dim, shape.norm_epsilon) if qk_norm else nn.Identity() for _ in "qk"
        )

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], -1, self.head_dim).transpose(1, 2)

    def keys_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        values = self._heads(self.v_proj(x))
        return self.rotary(self.k_norm(self._heads(self.k_proj(x))), positions).to(
            values.dtype
        ), values

    def forward(self, x: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        query = self.rotary(
            self.q_norm(self._heads(self.q_proj(select(x, keep)))), select(positions, keep)
        )
        attn_output: Tensor = self.o_proj(
            attend(self.index, query, *self.keys_values(x, positions)).flatten(2)
        )
        return attn_output


class GatedMLP(nn.Module):
    def __init__(self, hidden: int, shape: LayerShape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, shape.intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden, shape.intermediate_size, bias=False)
        self.down_proj = nn.Linear(shape.intermediate_size, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return result


class Layer(nn.Module):
    """A pre-norm decoder layer.

    Its attention may read a second input, which goes in front of the normed state.
    """

    norm_before_residual = False  # whether attention is added to the normed state

    def __init__(
        self,
        index: int,
        inputs: int,
        hidden: int,
        shape: LayerShape,
        input_norm: bool = True,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        self.input_layernorm = Norm(hidden, shape.norm_epsilon) if input_norm else nn.Identity()
        self.self_attn = Attention(index, inputs, hidden, shape, qk_norm or shape.qk_norm)
        self.post_attention_layernorm = Norm(hidden, shape.norm_epsilon)
        self.mlp = GatedMLP(hidden, shape)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        input_embeds: Tensor | None = None,
    ) -> Tensor:
        normed = self.input_layernorm(x)
        attn_output = self.self_attn(
            normed if input_embeds is None else torch.cat([input_embeds, normed], -1),
            positions,
            attend,
            keep,
        )
        x = select(normed if self.norm_before_residual else x, keep) + attn_output
        result: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return result
