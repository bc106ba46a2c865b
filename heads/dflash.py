"""DFlash fills a block of mask tokens in one pass, attending to the target's fused states."""

from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead.heads.base import ParallelHead
from drafthead.heads.config import HeadConfig, spread_taps
from drafthead.heads.embedding import TokenTables, embedding_multiplier
from drafthead.heads.layers import Attend, Layer, Norm
from drafthead.heads.options import DFlashOptions
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError


class BlockHead(ParallelHead):
    """The body that DFlash, DSpark and DFlash 2 share."""

    train_defaults: ClassVar = {"anchor_share": 0.5, "depth_decay": 0.7}
    default_taps = staticmethod(spread_taps)
    mask_embedding: Tensor

    @classmethod
    def configure(cls, config: HeadConfig, target: Target) -> HeadConfig:
        options = dict(config.options)
        if options["block_size"] is None:
            options["block_size"] = 4 if target.device.type == "cpu" else 8
        if options["mask_token_id"] is None:
            # Any id serves, since only its embedding is used, and only in the head.
            options["mask_token_id"] = (
                getattr(target.tokenizer, "mask_token_id", None) or target.vocab_size - 1
            )
        return replace(config, options=options)

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self._check_options()
        hidden = self.hidden_size
        self.max_depth = self.options.block_size - 1
        self.embedding_factor = 1.0
        # The taps' scales are fixed, and so fold into `fc` for engines that have no such tensor.
        self.register_buffer("tap_scale", torch.ones(len(config.taps) * hidden))
        self.register_buffer("mask_embedding", torch.empty(0), persistent=False)
        self.fc = nn.Linear(len(config.taps) * hidden, hidden, bias=False)
        self.hidden_norm = Norm(hidden, config.layer.norm_epsilon)
        self.layers = nn.ModuleList(
            self.new_layer(index) for index in range(self.options.num_layers)
        )
        self.norm = Norm(hidden, config.layer.norm_epsilon)

    def _check_options(self) -> None:
        options = self.options
        vocab_size = self.config.target.vocab_size
        if options.block_size is None or options.mask_token_id not in range(vocab_size):
            raise DraftheadError(
                f"{self.config.kind} needs a block_size, and a mask_token_id below {vocab_size}."
            )
        options.check_layers(options.num_layers)
        # Engines disagree on whether a window also hides the later slots of a block.
        if options.sliding_window and options.sliding_window < options.block_size:
            raise DraftheadError(
                f"head.sliding_window is {options.sliding_window}, and must hold a whole block of {options.block_size}."
            )
        if options.causal_layers == "sliding" and not options.sliding_window:
            raise DraftheadError("head.causal_layers=sliding needs a head.sliding_window.")

    def new_layer(self, index: int) -> Layer:
        return Layer(index, self.hidden_size, self.hidden_size, self.config.layer, qk_norm=True)

    def num_block_slots(self) -> int:
        return int(self.options.block_size)

    def layer_is_causal(self, layer: int) -> bool:
        return bool(self.options.is_causal(layer))

    def bind(self, target: TokenTables) -> Self:
        scale = self.options.embedding_scale
        if self.own_embedding is not None:
            mask = self.own_embedding.weight[self.options.mask_token_id]
            multiplier: float | None = 1.0
        else:
            mask = target.embed(torch.tensor([self.options.mask_token_id], device=target.device))[0]
            multiplier = embedding_multiplier(target)
        if scale is not None:
            if multiplier is None:
                raise DraftheadError(
                    f"{target.name} norms its embedding, which head.embedding_scale cannot undo."
                )
            self.embedding_factor = scale / multiplier
        self.mask_embedding = mask * self.embedding_factor
        return super().bind(target)

    def reembed(self, embedded: Tensor) -> Tensor:
        return super().reembed(embedded) * self.embedding_factor

    def calibrate(self, taps: Tensor) -> None:
        self.get_buffer("tap_scale").copy_(1 / taps.float().abs().quantile(0.68, 0).clamp(min=1e-3))

    def fuse(self, taps: Tensor) -> Tensor:
        state: Tensor = self.hidden_norm(
            self.fc((taps * self.get_buffer("tap_scale")).to(self.fc.weight.dtype))
        )
        return state

    def context(self, state: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            layer.self_attn.keys_values(state, positions)
            for layer in self.layers
            if isinstance(layer, Layer)
        ]

    def forward(self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        size = self.num_block_slots()
        masks = self.mask_embedding.expand(len(embedded), size - 1, *embedded.shape[1:])
        x = (
            torch.cat([self.reembed(embedded)[:, None], masks], 1)
            .flatten(1, 2)
            .to(self.fc.weight.dtype)
        )
        places = torch.arange(1, size + 1, device=x.device)[:, None] + positions[:, None]
        for layer in self.layers:
            x = layer(x, places.flatten(1), attend, None)
        # Each mask predicts the token in its own place. If the root's slot counts too, each
        # predicts the next.
        return torch.unflatten(x, 1, (size, -1))[:, -self.max_depth :]

    def features(self, state: Tensor) -> Tensor:
        normed: Tensor = self.norm(state)
        return normed

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        logits = super().logits(state)
        if self.options.logit_scale != 1:
            logits = logits * self.options.logit_scale
        if cap := self.options.logit_softcap:
            logits = (logits / cap).tanh() * cap
        return logits


class DFlash(BlockHead):
    Options = DFlashOptions

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        if rank := self.options.previous_token_rank:
            # Only draft tokens have a row; the last row stands for all others.
            self.previous_in = nn.Embedding(config.draft_vocab_size + 1, rank)
            self.previous_out = nn.Linear(rank, config.draft_vocab_size, bias=False)
            nn.init.zeros_(self.previous_out.weight)

    def draft_vocab_tables(self) -> list[str]:
        names = ["previous_in.weight", "previous_out.weight"]
        return names if self.options.previous_token_rank else []

    def previous_rows(self, previous: Tensor) -> Tensor:
        row = torch.searchsorted(self.vocab, previous.contiguous())
        known = self.vocab[row.clamp(max=len(self.vocab) - 1)] == previous
        rows: Tensor = self.previous_in(row.where(known, len(self.vocab)))
        return rows

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        logits = super().logits(state)
        if not self.options.previous_token_rank or previous is None:
            return logits
        bias: Tensor = self.previous_out(self.previous_rows(previous))
        return logits + bias
