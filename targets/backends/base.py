"""What every back end does: it runs the target over requests, and keeps their caches by id."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.models.rotary import length_threshold
from drafthead.targets.target import Target

Taps = Sequence[int]  # tap i is entry i of transformers' `hidden_states`
PREFILL_CHUNK = 512  # tokens; bounds the size of a mask


class TargetOutput(NamedTuple):
    logits: Tensor  # [batch, num_logits, vocabulary]
    hidden_states: Tensor  # [batch, tokens, taps * hidden]


def join_taps(taps: Sequence[Tensor], tokens: Tensor) -> Tensor:
    if not taps:
        return tokens.new_zeros(*tokens.shape, 0)
    return torch.cat([tap.to(tokens.device) for tap in taps], -1)


def select_taps(hidden_states: Tensor, taps: Taps, wanted: Taps) -> Tensor:
    """Some of the joined `taps`."""
    if wanted == taps:
        return hidden_states
    if not wanted:
        return hidden_states[..., :0]
    parts = hidden_states.chunk(len(taps), -1)
    return torch.cat([parts[taps.index(tap)] for tap in wanted], -1)


class Backend(ABC):
    supports_trees: bool

    def __init__(self, target: Target) -> None:
        self.target = target
        self.threshold = length_threshold(target.config)
        # Phi-3's `generate` reads the whole text again when it crosses the LongRoPE threshold.
        rereads = "prepare_inputs_for_generation" in vars(type(target.model))
        marked = getattr(target.config, "original_max_position_embeddings", None)
        self.reread_at = self.threshold if rereads and marked == self.threshold else None

    @property
    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def fresh(self) -> "Backend":
        """One with the same weights and an empty cache."""

    @abstractmethod
    def reusable(self, id: int, num_shared: int, prompt_length: int) -> int:
        """How many of a request's cached tokens can serve a prompt that shares `num_shared`."""

    @abstractmethod
    def prefill(
        self, id: int, tokens: list[int], num_cached: int, taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        """Makes `tokens` a request's text, of which its cache already holds the first `num_cached`.

        Returns the hidden states of the others, and the logits of the last `num_logits`.
        """

    @abstractmethod
    def verify(self, ids: list[int], tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        """One forward pass over each request's draft; `mask` is that of `AttentionLayout`."""

    @abstractmethod
    def room(self, id: int) -> int:
        """The longest path that `verify` gets right on top of a request's text."""

    @abstractmethod
    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        """Appends the listed nodes to each request's text, and drops the others."""

    @abstractmethod
    def transfer(self, source: int, id: int) -> None:
        """Gives a new request the cache of one that has ended."""

    @abstractmethod
    def copy(self, source: int, id: int, length: int) -> None:
        """Gives a new request the first tokens of a running one, as `reusable` allows."""

    @abstractmethod
    def free(self, id: int) -> None: ...
