"""What every head has in common, and the two schedules that a head can follow."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from drafthead.heads.config import HeadConfig
from drafthead.heads.embedding import OwnEmbedding, Projections, TokenTables
from drafthead.heads.layers import Attend
from drafthead.heads.options import WindowOptions
from drafthead.targets.kernels.cpu.linear import Linear, pack, pack_layers
from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import build


@dataclass(frozen=True)
class NoOptions:
    pass


class Head(nn.Module, ABC):
    """A draft head, which proposes the next tokens from the target's hidden states.

    The embedding and the output rows are the target's and stay frozen, unless an imported head
    brings its own.
    """

    Options: ClassVar[type] = NoOptions  # a dataclass of the kind's own `head.*` recipe keys
    train_defaults: ClassVar[Mapping[str, Any]] = {}  # for `train.*` keys that a recipe leaves open
    # Half the width of uniform noise on the target's states, in training.
    input_noise: ClassVar[float] = 0
    max_depth: int | None = None  # the most tokens that it can draft in a row
    vocab: Tensor  # [draft vocabulary] the target's ids, ascending
    output_rows: Tensor
    # The target's packed lm_head, with which a head that only drafts needs no `output_rows`.
    shared_lm_head: Matrix | None = None

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        self.hidden_size = (
            config.own_embedding or config.projected_width or config.target.hidden_size
        )
        self.options: Any = build(self.Options, config.options, "head.")
        self.register_buffer("vocab", torch.arange(config.draft_vocab_size))
        self.register_buffer("output_rows", torch.empty(0), persistent=False)
        self._packed_output: Linear | None = None
        self.own_embedding = (
            OwnEmbedding(config.target.vocab_size, self.hidden_size)
            if config.own_embedding
            else None
        )
        self.projections = (
            Projections(config.target.hidden_size, self.hidden_size)
            if config.projected_width
            else None
        )
        self.own_rows = nn.ParameterList(
            torch.zeros(config.draft_vocab_size, self.hidden_size)
            for _ in range(config.own_outputs)
        )

    @staticmethod
    def default_taps(num_layers: int) -> tuple[int, ...]:
        return (num_layers,)

    @classmethod
    def configure(cls, config: HeadConfig, target: Target) -> HeadConfig:
        """Completes a new head's config from the target."""
        return config

    def calibrate(self, taps: Tensor) -> None:
        """Fits initial weights to a sample [tokens, taps * hidden] of the target's states."""

    def layer_window(self, layer: int) -> int | None:
        """Returns the sliding window of the attention layer with this index."""
        return self.options.window(layer) if isinstance(self.options, WindowOptions) else None

    def layer_is_causal(self, layer: int) -> bool:
        """Tells whether a slot is kept from seeing the later slots of the same call."""
        return True

    def token_tables(self) -> list[str]:
        """Returns the names of the kind's weights with a row for each of the target's tokens."""
        return []

    def draft_vocab_tables(self) -> list[str]:
        """Returns the names of the kind's weights with a row for each draft token."""
        return []

    def reembed(self, embedded: Tensor) -> Tensor:
        """Turns the target's embedding of some tokens into the head's."""
        if self.projections is not None:
            return self.projections.embed(embedded)
        return embedded if self.own_embedding is None else self.own_embedding(embedded)

    def fuse(self, taps: Tensor) -> Tensor:
        """Turns the target's joined taps into the state that the head starts from."""
        return taps

    def features(self, state: Tensor) -> Tensor:
        """Turns a state from `forward` into what the output rows multiply."""
        return state

    def logits(self, state: Tensor, previous: Tensor | None = None) -> Tensor:
        """Returns the logits over the draft vocabulary.

        A parallel head is also told the token before the one that it predicts.
        """
        features = self.features(state)
        if self._packed_output:
            return self._packed_output(features)
        rows = self.own_rows[0] if self.config.own_outputs else self.output_rows
        # Training may keep them in bfloat16.
        return nn.functional.linear(features.to(rows.dtype), rows)

    def loss(self, token_loss: Tensor, state: Tensor, next_taps: Tensor) -> Tensor:
        """Returns the loss [anchors], to which a kind may add a loss on states.

        `next_taps` are the taps from which the target predicts the same token.
        """
        return token_loss

    def confidence_loss(self, state: Tensor, previous: Tensor | None, acceptance: Tensor) -> Tensor:
        """Returns the loss [anchors] of a kind that predicts its drafts' chance of `acceptance`."""
        return torch.zeros_like(acceptance)

    def bind(self, target: TokenTables) -> Self:
        """Copies the draft vocabulary's rows from the target, and moves to its device."""
        first = self.vocab[:1].to(target.device)
        widths = {target.output_rows(first).shape[-1], target.embed(first).shape[-1]}
        if widths != {target.hidden_size}:
            raise DraftheadError(
                f"the embeddings and states of {target.name} differ in width; heads need one width."
            )
        if not (self.config.own_outputs or self.shared_lm_head):
            self.output_rows = target.output_rows(self.vocab).to(next(self.parameters()).dtype)
        if self.projections is not None:
            self.output_rows = self.projections.output_rows(self.output_rows)
        if self.own_embedding is not None:
            self.own_embedding.bind(target)
        return self.to(target.device)

    def freeze(self, dtype: torch.dtype) -> Self:
        """Readies a bound head for drafting, with packed weights where they help.

        It cannot be trained afterwards.
        """
        for module in self.modules():  # not `to`, which would round buffers too
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(dtype)
        self.output_rows = (
            self.own_rows[0].data if self.config.own_outputs else self.output_rows.to(dtype)
        )
        for layer, forward in pack_layers(self).items():
            vars(layer)["forward"] = forward
        self._packed_output = self.shared_lm_head or pack(self.output_rows)
        return self.eval().requires_grad_(False)


class AutoregressiveHead(Head):
    """A head that drafts one token at a time.

    Slot p joins the target's state at p with token p + 1, and predicts token p + 2. Each further
    step takes the head's own state and the token just drafted.
    """

    # Whether each depth has a module of its own, which reads the previous module's states along the
    # whole text.
    cascade = False

    @abstractmethod
    def forward(
        self,
        embedded: Tensor,
        state: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        """Runs one step for [batch, slots], and returns the next states.

        All slots give keys and values; those in `keep` give the next state.
        """


class ParallelHead(Head):
    """A head that drafts a whole block in one pass.

    From the target's states up to p and token p + 1 (the root), it predicts tokens p + 2 onwards.
    """

    max_depth: int

    def num_block_slots(self) -> int:
        """Returns how many slots `forward` hands to `attend` for each anchor.

        The first is at the root's position.
        """
        return self.max_depth + 1

    def layer_is_causal(self, layer: int) -> bool:
        return False

    def context(self, state: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns each layer's keys and values [batch, heads, slots, head_dim] of fused states."""
        return []

    @abstractmethod
    def forward(self, embedded: Tensor, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Returns the states [batch, depth, anchors, hidden] of each anchor's block.

        The inputs are the root's embedding, the fused state at p, and p, each for [batch, anchors].
        `attend` takes blocks laid out as [place in the block, anchor]; each sees itself and its
        context up to p.
        """
