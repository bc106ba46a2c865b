"""What every head has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from drafthead._errors import DraftheadError
from drafthead._schema import build
from drafthead.heads.config import HeadConfig
from drafthead.heads.layers import Attend
from drafthead.targets.packed import Linear, pack, pack_layers
from drafthead.targets.target import Target


@dataclass(frozen=True)
class NoOptions:
    pass


class Head(nn.Module, ABC):
    """An autoregressive head. Slot p joins the target's state at p with token p + 1, and predicts token p + 2.

    The embedding and the output rows are the target's and stay frozen, so a checkpoint holds neither.
    """

    Options: ClassVar[type] = NoOptions
    vocab: Tensor  # [draft vocabulary] the target's ids, ascending
    output_rows: Tensor

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.options: Any = build(self.Options, config.options, "head.")
        self.register_buffer("vocab", torch.arange(config.draft_vocab_size))
        self.register_buffer("output_rows", torch.empty(0), persistent=False)
        self._packed_output: Linear | None = None

    @staticmethod
    @abstractmethod
    def default_taps(num_layers: int) -> tuple[int, ...]: ...

    def calibrate(self, taps: Tensor) -> None:
        """May fit initial weights to a sample [tokens, taps * hidden] of the target's states."""

    @abstractmethod
    def fuse(self, taps: Tensor) -> Tensor:
        """The target's joined taps -> the state that `forward` takes."""

    @abstractmethod
    def forward(
        self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None
    ) -> Tensor:
        """One step for [batch, slots]. All slots give keys and values; those in `keep` give the next state."""

    @abstractmethod
    def features(self, state: Tensor) -> Tensor:
        """A state from `forward` -> what the output rows multiply."""

    def logits(self, state: Tensor) -> Tensor:
        """Over the draft vocabulary."""
        features = self.features(state)
        if self._packed_output:
            return self._packed_output(features)
        return nn.functional.linear(features, self.output_rows)

    def bind(self, target: Target) -> "Head":
        """Copies the draft vocabulary's rows from the target, and moves to its device."""
        widths = {target.output_weight.shape[1], target.embed(self.vocab[:1].to(target.device)).shape[-1]}
        if widths != {target.hidden_size}:
            raise DraftheadError(
                f"{target.name} has embeddings of another width than its states; heads need one width."
            )
        rows = target.output_weight.detach()[self.vocab.to(target.output_weight.device)]
        self.output_rows = rows.to(next(self.parameters()).dtype)
        return self.to(target.device)

    def freeze(self, dtype: torch.dtype) -> "Head":
        """Readies a bound head for drafting, with packed weights where they help. It cannot be trained afterwards."""
        self.to(dtype).eval().requires_grad_(False)
        for layer, forward in pack_layers(self).items():
            vars(layer)["forward"] = forward
        self._packed_output = pack(self.output_rows)
        return self
