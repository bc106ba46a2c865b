"""EAGLE-1 (Li et al., 2024): one decoder layer that extrapolates the target's final state."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from drafthead.heads.base import AutoregressiveHead
from drafthead.heads.config import HeadConfig, require_final_tap
from drafthead.heads.layers import Attend, Layer
from drafthead.heads.options import EagleOptions

_TOKEN_WEIGHT = 0.1


class Eagle(AutoregressiveHead):
    Options = EagleOptions

    train_defaults: ClassVar = {"depth": 1}  # the regression is what keeps later steps on track
    input_noise = 0.1

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        require_final_tap(config)
        self.options.check_layers(1)
        self.fc = nn.Linear(2 * self.hidden_size, self.hidden_size, bias=self.options.fc_bias)
        self.layers = nn.ModuleList(
            [Layer(0, self.hidden_size, self.hidden_size, config.layer, input_norm=False)]
        )

    def forward(
        self,
        embedded: Tensor,
        state: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        joined = torch.cat([self.reembed(embedded), state], -1).to(self.fc.weight.dtype)
        result: Tensor = self.layers[0](self.fc(joined), positions, attend, keep)
        return result

    def loss(self, token_loss: Tensor, state: Tensor, next_taps: Tensor) -> Tensor:
        regression = nn.functional.smooth_l1_loss(
            state.float(), next_taps.float(), reduction="none"
        ).mean(-1)
        return regression + _TOKEN_WEIGHT * token_loss
