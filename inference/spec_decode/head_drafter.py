"""Drafts with a head: its cache, and the two schedules that it can follow.

A head's KV cache has a slot for each token that the target has read. What the head computes in a
step is passed in: torch_heads.py runs any head's own `forward`, and cpp_heads.py the CPU kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.layers import select
from drafthead.inference.spec_decode.drafter import Drafter, DraftLevel
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.kernels.cpu.linear import can_pack
from drafthead.targets.kernels.select import Kernels
from drafthead.targets.kv_cache.batch import HostBatch, KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import AttentionLayout, causal

# The state that a draft starts from is kept by slot, so that a graph's step can be repeated.
_START = "start"
_SHORT = 64  # tokens


class HeadStep(ABC):
    """What a head computes, wherever it runs."""

    nbytes: int  # of its weights
    head: Head | None = None  # the module that it runs, if it runs one

    @abstractmethod
    def read(self, tokens: Tensor, hidden_states: Tensor, layout: AttentionLayout) -> Tensor:
        """Caches new slots, and returns the state [batch, 1, hidden] of each row's last real one."""

    def use_kernels(self, kernels: Kernels) -> None:  # noqa: B027
        """May run on a GPU's kernels from now on."""


class AutoregressiveStep(HeadStep):
    @abstractmethod
    def forward(self, tokens: Tensor, state: Tensor, layout: AttentionLayout, depth: int) -> Tensor:
        """Takes nodes and the states of their parents, and returns their own states."""

    @abstractmethod
    def logits(self, state: Tensor) -> Tensor: ...


class ParallelStep(HeadStep):
    num_block_slots: int

    @abstractmethod
    def forward(self, roots: Tensor, state: Tensor, layout: AttentionLayout) -> Tensor:
        """Runs the block behind roots [batch, 1], and returns an output for each [batch, depth]."""

    @abstractmethod
    def logits(self, output: Tensor, previous: Tensor) -> Tensor:
        """Returns one depth's logits after each of the tokens `previous` [batch, width]."""


S = TypeVar("S", bound=HeadStep)


@cache
def _short_run(batch: int, tokens: int) -> Tensor:
    return causal(batch, tokens, torch.device("cpu")).contiguous()


class HeadDrafter(Drafter, Generic[S]):
    def __init__(self, head: Head, step: S) -> None:
        self.step = step
        self.taps = head.config.taps
        self.vocab = head.vocab
        self.max_depth = head.max_depth
        self.nbytes = step.nbytes
        self.capturable = step.head is not None
        layers = range(len(getattr(head, "layers", ())))
        self.window = max((head.layer_window(layer) or 0 for layer in layers), default=0)

    def prefill(self, sequence: KVSequence, tokens: list[int], hidden_states: Tensor) -> None:
        batch = HostBatch([sequence])
        following = torch.tensor([tokens[sequence.length + 1 :]], device=hidden_states.device)
        chunks = (x.split(PREFILL_CHUNK, 1) for x in (following, hidden_states))
        for chunk, states in zip(*chunks, strict=True):
            self.commit(batch, chunk, states, [chunk.shape[1]])

    def extend_cache(
        self, batch: KVBatch, tokens: Tensor, hidden_states: Tensor, counts: Sequence[int] | Tensor
    ) -> None:
        rows, width = tokens.shape
        is_reusable = rows * width <= _SHORT and not self.capturable
        mask = _short_run(rows, width) if is_reusable else causal(rows, width, tokens.device)
        newest = self.step.read(tokens, hidden_states, AttentionLayout(batch, mask, counts))
        batch.keep_last(_START, newest, counts)

    def use_kernels(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.step.use_kernels(kernels)

    @torch.inference_mode()
    def replaced_by(self, other: Drafter) -> Drafter:
        """Copies the weights in place unless they are packed, since graphs hold their addresses."""
        assert isinstance(other, HeadDrafter)
        head = self.step.head
        if head is None or can_pack(head.output_rows):
            return other
        head.load_state_dict(other.step.head.state_dict())
        head.output_rows.copy_(other.step.head.output_rows)
        self.name = other.name
        self.provenance = other.provenance
        vars(self).pop("vocab_ids", None)
        return self


class AutoregressiveDrafter(HeadDrafter[AutoregressiveStep]):
    """Runs the head once for each level of the tree."""

    def begin(self, batch: KVBatch, roots: Tensor) -> DraftLevel:
        state = batch.last(_START)
        return DraftLevel(self.step.logits(state), batch, state)

    def extend(
        self, level: DraftLevel, tokens: Tensor, parents: Tensor, mask: Tensor
    ) -> DraftLevel:
        if len(parents) == 1:  # noqa: SIM108
            state = level.state.index_select(1, parents[0])
        else:
            state = select(level.state, parents)
        depth = level.depth + 1
        state = self.step.forward(tokens, state, AttentionLayout(level.batch, mask), depth)
        return DraftLevel(self.step.logits(state), level.batch, state, depth)


class ParallelDrafter(HeadDrafter[ParallelStep]):
    """Runs the head once for the whole tree."""

    def _level(self, batch: KVBatch, outputs: Tensor, depth: int, previous: Tensor) -> DraftLevel:
        logits = self.step.logits(outputs[:, depth], previous).expand(-1, previous.shape[1], -1)
        return DraftLevel(logits, batch, outputs, depth)

    def begin(self, batch: KVBatch, roots: Tensor) -> DraftLevel:
        size = self.step.num_block_slots
        mask = torch.ones(len(roots), size, size, dtype=torch.bool, device=roots.device)
        outputs = self.step.forward(
            roots[:, None], batch.last(_START), AttentionLayout(batch, mask)
        )
        return self._level(batch, outputs, 0, roots[:, None])

    def extend(
        self, level: DraftLevel, tokens: Tensor, parents: Tensor, mask: Tensor
    ) -> DraftLevel:
        return self._level(level.batch, level.state, level.depth + 1, tokens)


def drafter_for(head: Head, step: HeadStep) -> Drafter:
    if isinstance(step, ParallelStep):
        return ParallelDrafter(head, step)
    assert isinstance(step, AutoregressiveStep)
    return AutoregressiveDrafter(head, step)
