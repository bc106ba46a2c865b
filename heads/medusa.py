"""Medusa (Cai et al., 2024): for each offset, residual blocks on the target's final state.

It sees no token.
"""

import torch
from torch import Tensor, nn

from drafthead.heads.base import ParallelHead
from drafthead.heads.config import HeadConfig, require_final_tap
from drafthead.heads.layers import Attend
from drafthead.heads.options import MedusaOptions


class _Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + nn.functional.silu(self.linear(x))


class Medusa(ParallelHead):
    Options = MedusaOptions

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        require_final_tap(config)
        self.max_depth = self.options.num_heads
        self.blocks = nn.ModuleList(
            nn.Sequential(*(_Block(self.hidden_size) for _ in range(self.options.num_layers)))
            for _ in range(self.max_depth)
        )

    def forward(self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states = [blocks(state.to(next(blocks.parameters()).dtype)) for blocks in self.blocks]
        # `logits` is not told the offset, so the logits stand in for the states.
        if self.config.own_outputs > 1:
            states = [
                nn.functional.linear(x, rows) for x, rows in zip(states, self.own_rows, strict=True)
            ]
        return torch.stack(states, 1)

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        return state if self.config.own_outputs > 1 else super().logits(state)
