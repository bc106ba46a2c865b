"""Drafts with a separate, smaller model that has the target's tokenizer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.inference.spec_decode.drafter import Drafter, DraftLevel
from drafthead.targets.backends.base import Backend
from drafthead.targets.kv_cache.batch import KVBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError


class ModelDrafter(Drafter):
    """Caches every token so far, and keeps the logits after the last as a sequence's state."""

    def __init__(self, backend: Backend, target_vocab_size: int) -> None:
        self.backend = backend
        self.name = f"the model {backend.target.name}"
        self.nbytes = backend.target.nbytes
        self.window = backend.window
        # The two may be padded differently. A padding id is never drafted, and is read as some
        # other id.
        self._size = min(backend.target.vocab_size, target_vocab_size)
        if self._size < target_vocab_size:
            self.vocab = torch.arange(self._size, device=backend.target.device)

    def prefill(self, sequence: KVSequence, tokens: list[int], hidden_states: Tensor) -> None:
        known = [min(token, self._size - 1) for token in tokens]
        sequence.state = self.backend.prefill(sequence, known, ()).logits[0, 0, : self._size]

    def _logits(self, batch: KVBatch, tokens: Tensor, mask: Tensor) -> Tensor:
        output = self.backend.verify(batch, tokens.clamp(max=self._size - 1), mask, ())
        return output.logits[..., : self._size]

    def begin(self, batch: KVBatch, roots: Tensor) -> DraftLevel:
        return DraftLevel(torch.stack([one.state for one in batch.sequences])[:, None], batch)

    def extend(
        self, level: DraftLevel, tokens: Tensor, parents: Tensor, mask: Tensor
    ) -> DraftLevel:
        return level._replace(logits=self._logits(level.batch, tokens, mask))

    def extend_cache(
        self, batch: KVBatch, tokens: Tensor, hidden_states: Tensor, counts: Sequence[int] | Tensor
    ) -> None:
        logits = self._logits(batch, tokens, causal(len(tokens), tokens.shape[1], tokens.device))
        for row, sequence in enumerate(batch.sequences):
            sequence.state = logits[row, counts[row] - 1]


def model_drafter(backend: Backend, target: Target) -> ModelDrafter:
    """Checks that a model can draft for the target, and makes its drafter."""
    small = backend.target
    if small.tokenizer is not None and target.tokenizer is not None:
        ours = small.tokenizer.get_vocab()
        theirs = target.tokenizer.get_vocab()
        # A few special tokens often differ within a family, which costs only their drafts.
        if sum(theirs.get(token) == index for token, index in ours.items()) < 0.99 * len(ours):
            raise DraftheadError(
                f"{small.name} cannot draft for {target.name}: their tokenizers differ."
            )
    if backend.recurrent:
        reason = (
            "it has recurrent layers"
            if backend.supports_trees
            else f"it allows only {backend.summary}"
        )
        raise DraftheadError(f"{small.name} cannot draft: {reason}. Train a head instead.")
    return ModelDrafter(backend, target.vocab_size)
