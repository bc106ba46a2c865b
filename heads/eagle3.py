"""EAGLE-3 (Li et al., 2025): three fused taps and one decoder layer that feeds on its own output."""

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, LayerShape
from drafthead.heads.layers import Attend, Attention, GatedMLP, Norm, select


class _Layer(nn.Module):
    def __init__(self, hidden: int, shape: LayerShape) -> None:
        super().__init__()
        self.input_layernorm = Norm(hidden, shape.norm_epsilon)
        self.hidden_norm = Norm(hidden, shape.norm_epsilon)
        self.self_attn = Attention(0, 2 * hidden, hidden, shape)
        self.post_attention_layernorm = Norm(hidden, shape.norm_epsilon)
        self.mlp = GatedMLP(hidden, shape)

    def forward(
        self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None
    ) -> Tensor:
        joined = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], -1)
        state = select(state, keep) + self.self_attn(joined, positions, attend, keep)
        result: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return result


class Eagle3(Head):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        hidden, epsilon = config.target.hidden_size, config.layer.norm_epsilon
        # One norm over the joined taps, because a norm for each tap does not load in llama.cpp.
        self.input_norm = Norm(len(config.taps) * hidden, epsilon)
        self.fc = nn.Linear(len(config.taps) * hidden, hidden, bias=False)
        self.layers = nn.ModuleList([_Layer(hidden, config.layer)])
        self.norm = Norm(hidden, epsilon)

    @staticmethod
    def default_taps(num_layers: int) -> tuple[int, ...]:
        usual = (2, num_layers // 2, num_layers - 3)
        if usual[0] < usual[1] < usual[2]:
            return usual
        # Serving engines cannot tap the embedding or the final state, so those are the last resort.
        return (1, num_layers // 2, num_layers - 1) if num_layers > 3 else tuple(range(num_layers + 1))[-3:]

    @torch.no_grad()
    def calibrate(self, taps: Tensor) -> None:
        # Late taps and a few outlying channels are far larger than the rest; the norm's weight evens them out.
        scale = self.input_norm(taps).square().mean(0).sqrt()
        self.input_norm.weight.copy_(1 / scale.clamp(min=1e-2))

    def fuse(self, taps: Tensor) -> Tensor:
        state: Tensor = self.fc(self.input_norm(taps))
        return state

    def forward(
        self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None
    ) -> Tensor:
        result: Tensor = self.layers[0](embedded, state, positions, attend, keep)
        return result

    def features(self, state: Tensor) -> Tensor:
        normed: Tensor = self.norm(state)
        return normed
