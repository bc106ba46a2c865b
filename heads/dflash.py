"""DFlash: a block of mask tokens, filled in one pass by layers that all attend to the target's fused states.

DSpark's option adds a low-rank bias from the previous token, which ties a block's independent guesses together.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead._errors import DraftheadError
from drafthead._schema import bounded
from drafthead.heads.base import ParallelHead
from drafthead.heads.config import HeadConfig, spread_taps
from drafthead.heads.layers import Attend, Layer, Norm
from drafthead.targets.target import Target


class DFlash(ParallelHead):
    @dataclass(frozen=True)
    class Options:
        num_layers: int = bounded(2)
        block_size: int | None = bounded(None, low=2, high=33)  # with the root
        mask_token_id: int | None = bounded(None, low=0)
        previous_token_rank: int = bounded(0, low=0)

    train_defaults: ClassVar = {"anchor_share": 0.5, "depth_decay": 0.7}
    default_taps = staticmethod(spread_taps)
    mask_embedding: Tensor

    @classmethod
    def configure(cls, config: HeadConfig, target: Target) -> HeadConfig:
        # Any id serves, since only its embedding is used, and only in the head.
        mask = getattr(target.tokenizer, "mask_token_id", None) or target.vocab_size - 1
        defaults = {"block_size": 4 if target.device.type == "cpu" else 8, "mask_token_id": mask}
        return replace(
            config, options=config.options | {k: v for k, v in defaults.items() if config.options[k] is None}
        )

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        hidden, epsilon, options = self.hidden_size, config.layer.norm_epsilon, self.options
        if options.block_size is None or options.mask_token_id not in range(config.target.vocab_size):
            raise DraftheadError(f"dflash needs a block_size, and a mask_token_id below {config.target.vocab_size}.")
        self.max_depth = options.block_size - 1
        # The taps' scales are fixed, and so fold into `fc` for engines that have no such tensor.
        self.register_buffer("tap_scale", torch.ones(len(config.taps) * hidden))
        self.register_buffer("mask_embedding", torch.empty(0), persistent=False)
        self.fc = nn.Linear(len(config.taps) * hidden, hidden, bias=False)
        self.hidden_norm = Norm(hidden, epsilon)
        self.layers = nn.ModuleList(
            Layer(i, hidden, hidden, config.layer, qk_norm=True) for i in range(options.num_layers)
        )
        self.norm = Norm(hidden, epsilon)
        if rank := options.previous_token_rank:
            # Only draft tokens have a row; the last row stands for all others.
            self.previous_in = nn.Embedding(config.draft_vocab_size + 1, rank)
            self.previous_out = nn.Linear(rank, config.draft_vocab_size, bias=False)
            nn.init.zeros_(self.previous_out.weight)

    def bind(self, target: Target) -> Self:
        mask, own = self.options.mask_token_id, self.own_embedding
        self.mask_embedding = own.weight[mask] if own else target.embed(torch.tensor([mask], device=target.device))[0]
        return super().bind(target)

    def calibrate(self, taps: Tensor) -> None:
        self.get_buffer("tap_scale").copy_(1 / taps.float().abs().quantile(0.68, 0).clamp(min=1e-3))

    def fuse(self, taps: Tensor) -> Tensor:
        state: Tensor = self.hidden_norm(self.fc((taps * self.get_buffer("tap_scale")).to(self.fc.weight.dtype)))
        return state

    def context(self, state: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [layer.self_attn.keys_values(state, positions) for layer in self.layers if isinstance(layer, Layer)]

    def forward(self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        masks = self.mask_embedding.expand(len(embedded), self.max_depth, *embedded.shape[1:])
        x = torch.cat([self.reembed(embedded)[:, None], masks], 1).flatten(1, 2).to(self.fc.weight.dtype)
        places = torch.arange(1, self.max_depth + 2, device=x.device)[:, None] + positions[:, None]
        for layer in self.layers:
            x = layer(x, places.flatten(1), attend, None)
        return torch.unflatten(x, 1, (self.max_depth + 1, -1))[:, 1:]  # each mask predicts the token in its own place

    def features(self, state: Tensor) -> Tensor:
        normed: Tensor = self.norm(state)
        return normed

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        logits = super().logits(state)
        if not self.options.previous_token_rank or previous is None:
            return logits
        row = torch.searchsorted(self.vocab, previous.contiguous())
        known = self.vocab[row.clamp(max=len(self.vocab) - 1)] == previous
        bias: Tensor = self.previous_out(self.previous_in(row.where(known, len(self.vocab))))
        return logits + bias
