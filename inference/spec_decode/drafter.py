"""Drafters: what proposes tokens. The runner knows no more of them than this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.cpu.linear import memory
from drafthead.targets.kv_cache.layout import causal


class Drafter(ABC):
    name = "a drafter"  # for the engine's summary
    provenance: Mapping[str, Any] = {}  # of a stored head
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads
    vocab: Tensor | None = None  # the target's id for each of its logits; None if they are the same
    max_depth: int | None = None

    @cached_property
    def vocab_ids(self) -> list[int] | None:
        return None if self.vocab is None else self.vocab.tolist()

    def fresh(self) -> Self:
        """One with the same weights and an empty cache of its own."""
        twin = copy.copy(self)
        twin.clear()
        return twin

    @abstractmethod
    def clear(self) -> None:
        """Replaces all that it holds of requests with new, empty containers."""

    @abstractmethod
    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        """Makes `tokens` a request's text.

        `hidden_states` [1, n, width] are the target's for the n tokens before the last. It has
        already read the tokens up to the first of those.
        """

    @abstractmethod
    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        """Logits [batch, 1, draft vocabulary] for the children of each request's newest token."""

    @abstractmethod
    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        """Logits for the children of one more level of nodes [batch, width].

        `parents` index the level before. `mask` [batch, width, nodes] marks each node's path among
        all those extended since `begin`.
        """

    @abstractmethod
    def commit(
        self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]
    ) -> None:
        """Drops the draft, and reads each request's first `count` emitted tokens.

        `hidden_states` are the target's at the token before each.
        """

    @abstractmethod
    def transfer(self, source: int, id: int) -> None:
        """Gives a new request what it has cached of one that has ended, if anything."""

    @abstractmethod
    def copy(self, source: int, id: int, length: int) -> None:
        """Gives a new request its cache of the first `length` tokens of a running one."""

    @abstractmethod
    def free(self, id: int) -> None: ...

    @abstractmethod
    def memory(self) -> int:
        """Bytes of its weights and of its cache as it stands."""


class ModelDrafter(Drafter):
    """A separate, smaller model with the target's tokenizer. Its cache holds every token so far."""

    def __init__(self, backend: TreeBackend, target_vocab_size: int) -> None:
        self.backend = backend
        self.name = f"the model {backend.target.name}"
        # The two may be padded differently. A padding id is never drafted, and is read as some
        # other id.
        self._size = min(backend.target.vocab_size, target_vocab_size)
        if self._size < target_vocab_size:
            self.vocab = torch.arange(self._size, device=backend.target.device)
        self.clear()

    def clear(self) -> None:
        self.backend = self.backend.fresh()
        self._next_logits: dict[int, Tensor] = {}
        self._ids: list[int] = []  # of the draft under way

    def prefill(self, id: int, tokens: list[int], hidden_states: Tensor) -> None:
        known = [min(token, self._size - 1) for token in tokens]
        num_cached = len(tokens) - 1 - hidden_states.shape[1]
        self._next_logits[id] = self.backend.prefill(id, known, num_cached, ()).logits[0, 0]

    def begin(self, ids: list[int], roots: Tensor) -> Tensor:
        self._ids = ids
        return torch.stack([self._next_logits[id] for id in ids])[:, None, : self._size]

    def extend(self, tokens: Tensor, parents: Tensor, mask: Tensor) -> Tensor:
        output = self.backend.verify(self._ids, tokens.clamp(max=self._size - 1), mask, ())
        return output.logits[..., : self._size]

    def commit(
        self, ids: list[int], tokens: Tensor, hidden_states: Tensor, counts: list[int]
    ) -> None:
        tokens = tokens[:, : max(counts)].clamp(max=self._size - 1)
        mask = causal(len(ids), tokens.shape[1], tokens.device)
        logits = self.backend.verify(ids, tokens, mask, ()).logits
        self.backend.commit(ids, [list(range(count)) for count in counts])
        for index, id in enumerate(ids):
            self._next_logits[id] = logits[index, counts[index] - 1]

    def transfer(self, source: int, id: int) -> None:
        self.backend.transfer(source, id)
        self._next_logits.pop(source, None)

    def copy(self, source: int, id: int, length: int) -> None:
        self.backend.copy(source, id, length)

    def free(self, id: int) -> None:
        self.backend.free(id)
        self._next_logits.pop(id, None)

    def memory(self) -> int:
        return memory(self.backend.target.model) + self.backend.cache.nbytes
