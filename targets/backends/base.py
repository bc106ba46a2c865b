"""What every back end does: it prefills a text, verifies a draft, and commits the accepted part."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.kernels.select import REFERENCE
from drafthead.targets.kv_cache.batch import Counts, HostBatch, KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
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
    """Picks some taps out of the hidden states of `taps`."""
    if wanted == taps:
        return hidden_states
    if not wanted:
        return hidden_states[..., :0]
    parts = hidden_states.chunk(len(taps), -1)
    return torch.cat([parts[taps.index(tap)] for tap in wanted], -1)


class Backend(ABC):
    """Runs a target. It holds weights alone, so any number of engines may share it."""

    supports_trees: bool
    # Whether it keeps a state that no block holds, so that a prefix is reused only from a snapshot.
    recurrent = False
    state_bytes = 0  # of that state, where its size is known and fixed
    window = 0  # the longest of its layers that can forget what lies behind their window
    capturable = False  # whether a step can run as a CUDA graph
    captures_prefills = True  # whether a prefill then can too
    kernels = REFERENCE  # for a head to use too
    # The text length past which RoPE's frequencies, and so all keys, depend on that length.
    rope_threshold: int | None = None
    reread_at: int | None = None  # the cached length at which `generate` reads the whole text again

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def bytes_per_token(self, window: int = 0) -> int:
        """Returns the memory that a token takes in the layers that see further than `window`."""

    @abstractmethod
    def prefill(
        self, sequence: KVSequence, tokens: list[int], taps: Taps, num_logits: int = 1
    ) -> TargetOutput:
        """Caches the part of a text that `sequence` lacks.

        Returns the hidden states of that part, and the logits of its last `num_logits` tokens.
        """

    def can_prefill_together(self, counts: Sequence[int]) -> bool:
        """Returns whether one pass should prefill several texts, with this many new tokens each."""
        return False

    def prefill_padded(
        self, batch: KVBatch, tokens: Tensor, counts: Counts, taps: Taps
    ) -> TargetOutput:
        """Runs rows of `counts` tokens, each padded with its last one, and commits nothing.

        Only a back end that prefills texts together, or that can be captured, needs it.
        """
        raise NotImplementedError

    def prefill_together(
        self, batch: HostBatch, texts: Sequence[list[int]], taps: Taps
    ) -> list[TargetOutput]:
        """Does `prefill` for several texts in one pass, if `can_prefill_together` allows it."""
        device = self.target.device
        rows = [text[one.length :] for one, text in zip(batch.sequences, texts, strict=True)]
        counts = [len(row) for row in rows]
        width = max(counts)
        tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=device)
        logits, states = self.prefill_padded(batch, tokens, counts, taps)
        batch.advance(counts)
        return [
            TargetOutput(logits[row, None], states[row, None, :count])
            for row, count in enumerate(counts)
        ]

    @abstractmethod
    def verify(self, batch: KVBatch, tokens: Tensor, mask: Tensor, taps: Taps) -> TargetOutput:
        """Runs one forward pass over each text's draft. `mask` is that of `AttentionLayout`."""

    @abstractmethod
    def max_path_length(self, sequence: KVSequence) -> int:
        """Returns the length of the longest path that `verify` gets right on top of a text."""

    @abstractmethod
    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        """Appends the listed nodes to each text, and drops the others."""

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        """Returns [tokens, taps * hidden] for each of some finished texts, as training reads them."""
        return [
            self.prefill(KVSequence.alone(len(text)), text, taps).hidden_states[0] for text in texts
        ]
