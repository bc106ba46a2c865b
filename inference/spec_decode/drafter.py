"""`Drafter`: what proposes tokens. The engine knows no more of one than this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.batch import HostBatch, KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.target import Target


class DraftLevel(NamedTuple):
    """What a drafter has computed for the newest level of a tree."""

    logits: Tensor  # [batch, nodes of the level, draft vocabulary], for their children
    batch: KVBatch
    state: Any = None  # the drafter's own, for the next level
    depth: int = 0


class Drafter(ABC):
    """Holds weights alone. What it has read of a text lies in a `KVSequence`."""

    name = "a drafter"  # for the engine's summary
    head_name: str | None = None  # that a stored head was loaded by
    provenance: Mapping[str, Any] = {}  # of a stored head
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads
    vocab: Tensor | None = None  # the target's id for each of its logits; None if they are the same
    max_depth: int | None = None
    # For a fixed tree: [depth, rank], the log of how often a draft of that rank was accepted.
    rank_scores: Tensor | None = None
    capturable = False  # whether it can draft inside a CUDA graph
    window = 0  # the longest of its layers that can forget what lies behind their window
    kernels = REFERENCE
    nbytes = 0  # of its weights

    @cached_property
    def vocab_ids(self) -> list[int] | None:
        return None if self.vocab is None else self.vocab.tolist()

    @abstractmethod
    def prefill(self, sequence: KVSequence, tokens: list[int], hidden_states: Tensor) -> None:
        """Reads the part of a text that `sequence` lacks.

        `hidden_states` [1, n, width] are the target's for the n tokens before the last. It has
        already read the tokens up to the first of those.
        """

    @abstractmethod
    def begin(self, batch: KVBatch, roots: Tensor) -> DraftLevel:
        """Starts a draft behind each text's newest token."""

    @abstractmethod
    def extend(
        self, level: DraftLevel, tokens: Tensor, parents: Tensor, mask: Tensor
    ) -> DraftLevel:
        """Runs one more level of nodes [batch, width].

        `parents` index `level`. `mask` [batch, width, nodes] marks each node's path among all those
        extended since `begin`.
        """

    @abstractmethod
    def extend_cache(
        self, batch: KVBatch, tokens: Tensor, hidden_states: Tensor, counts: Sequence[int] | Tensor
    ) -> None:
        """Reads each row's first `count` emitted tokens into its scratch slots.

        `hidden_states` are the target's at the token before each.
        """

    def commit(
        self, batch: HostBatch, tokens: Tensor, hidden_states: Tensor, counts: Sequence[int]
    ) -> None:
        """Does `extend_cache`, and commits those slots."""
        width = max(counts)
        if width < tokens.shape[1]:
            tokens = tokens[:, :width]
        if width < hidden_states.shape[1]:
            hidden_states = hidden_states[:, :width]
        self.extend_cache(batch, tokens, hidden_states, counts)
        batch.advance(counts)

    def use_kernels(self, kernels: Kernels) -> None:  # noqa: B027
        """May run on a GPU's kernels from now on."""

    def replaced_by(self, other: "Drafter") -> "Drafter":
        """Returns a drafter with the weights of `other`, which has the same shape as this one."""
        return other

    @torch.inference_mode()
    def bytes_per_token(self, target: Target, window: int = 0) -> int:
        """Returns the memory that a token takes in the layers that see further than `window`."""
        sequence = KVSequence.alone(2, window)
        width = len(self.taps) * target.hidden_size
        states = torch.zeros(1, 1, width, dtype=target.dtype, device=target.device)
        self.prefill(sequence, [0, 0], states)
        return sequence.cache.bytes_per_token
