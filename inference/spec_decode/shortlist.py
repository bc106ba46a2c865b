"""Drafts among the common tokens, for a head that has the whole of a large vocabulary.

Qwen3.5's lm_head is a third of its smallest model, and its MTP module would read all of that for
each level of a tree. A tokenizer numbers common tokens first, so the first rows serve most texts.
The others, such as Chinese ones, show by their own tokens that they need all rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.heads.base import AutoregressiveHead, Head
from drafthead.inference.spec_decode.drafter import DraftLevel
from drafthead.inference.spec_decode.head_drafter import AutoregressiveDrafter, AutoregressiveStep
from drafthead.targets.kv_cache.batch import HostBatch, KVBatch

_FIRST = 48 * 1024
_LAST = 512  # where special tokens are added
_MEMORY = 0.97  # for each token


def shortlist_of(head: Head) -> Tensor | None:
    """Returns the ids of the common tokens, if the head gains by drafting among them."""
    size = len(head.vocab)
    if not (head.shared_lm_head and isinstance(head, AutoregressiveHead) and size > 2 * _FIRST):
        return None
    return torch.cat([torch.arange(_FIRST), torch.arange(size - _LAST, size)])


class ShortlistDrafter(AutoregressiveDrafter):
    """Chooses one of two steps for each draft, and takes on its vocabulary until the next.

    A sequence's `state` is the share of its recent tokens that are not on the shortlist.
    """

    def __init__(
        self,
        head: Head,
        whole: AutoregressiveStep,
        short: AutoregressiveStep,
        shortlist: Tensor,
        most_missed: float,
    ) -> None:
        """Takes `short` as long as the shortlist lacks no more than the share `most_missed`."""
        super().__init__(head, whole)
        self.nbytes = short.nbytes
        self._whole = whole, self.vocab, self.vocab_ids
        self._short = short, shortlist, shortlist.tolist()
        self._listed = frozenset(shortlist.tolist())
        self._most_missed = most_missed

    def begin(self, batch: KVBatch, roots: Tensor) -> DraftLevel:
        assert isinstance(batch, HostBatch)
        missed = sum(sequence.state or 0 for sequence in batch.sequences) / len(roots)
        chosen = self._short if missed <= self._most_missed else self._whole
        self.step, self.vocab, self.vocab_ids = chosen
        return super().begin(batch, roots)

    def commit(
        self, batch: HostBatch, tokens: Tensor, hidden_states: Tensor, counts: Sequence[int]
    ) -> None:
        super().commit(batch, tokens, hidden_states, counts)
        for sequence, row, count in zip(batch.sequences, tokens.tolist(), counts, strict=True):
            missed = sequence.state or 0.0
            for token in row[:count]:
                missed += (1 - _MEMORY) * ((token not in self._listed) - missed)
            sequence.state = missed
