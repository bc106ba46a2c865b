"""EAGLE-3 (Li et al., 2025): fused taps, and a decoder layer that feeds on its own output."""

import torch
from torch import Tensor, nn

from drafthead.heads.base import AutoregressiveHead
from drafthead.heads.config import HeadConfig, spread_taps
from drafthead.heads.layers import Attend, Layer, Norm
from drafthead.heads.options import Eagle3Options


class Eagle3(AutoregressiveHead):
    Options = Eagle3Options

    default_taps = staticmethod(spread_taps)

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.options.check_layers(self.options.num_layers)
        hidden = self.hidden_size
        epsilon = config.layer.norm_epsilon
        taps = len(config.taps)
        joined = taps * config.target.hidden_size
        parts = {"joined": 1, "each": taps, "none": 0}[self.options.tap_norm]
        self.tap_norms = nn.ModuleList(Norm(joined // parts, epsilon) for _ in range(parts))
        self.fc = nn.Linear(joined, hidden, bias=False)
        self.embedding_norm = Norm(hidden, epsilon)
        widths = [2 * hidden] + [hidden] * (self.options.num_layers - 1)
        self.layers = nn.ModuleList(
            Layer(index, width, hidden, config.layer) for index, width in enumerate(widths)
        )
        self.layers[0].norm_before_residual = self.options.norm_before_residual
        self.norm = Norm(hidden, epsilon)

    def _parts(self, taps: Tensor) -> list[tuple[nn.Module, Tensor]]:
        return list(zip(self.tap_norms, taps.chunk(len(self.tap_norms) or 1, -1), strict=False))

    def calibrate(self, taps: Tensor) -> None:
        for norm, part in self._parts(taps):
            assert isinstance(norm, Norm)
            norm.even_out(part)

    def normed_taps(self, taps: Tensor) -> Tensor:
        normed = [norm(part) for norm, part in self._parts(taps)] or [taps.to(self.fc.weight.dtype)]
        return torch.cat(normed, -1)

    def fuse(self, taps: Tensor) -> Tensor:
        if len(self.tap_norms) == 1 and self.fc.weight.requires_grad:
            # With the norm's weight folded into `fc`, no gradient has to flow back to its input.
            (norm,) = self.tap_norms
            assert isinstance(norm, Norm)
            return nn.functional.linear(norm.unscaled(taps), self.fc.weight * norm.weight)
        state: Tensor = self.fc(self.normed_taps(taps))
        return state

    def forward(
        self,
        embedded: Tensor,
        state: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        for index, layer in enumerate(self.layers):
            input_embeds = None if index else self.embedding_norm(self.reembed(embedded))
            state = layer(
                state,
                positions,
                attend,
                keep if index + 1 == len(self.layers) else None,
                input_embeds,
            )
        return self.norm(state) if self.options.norm_output else state

    def features(self, state: Tensor) -> Tensor:
        return state if self.options.norm_output else self.norm(state)
