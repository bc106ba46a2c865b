"""Drafters: what proposes tokens. Their rows mirror the target's, and the loop knows no more of them than this."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.cache.dense import causal
from drafthead.targets.kernels.linear import memory


class Drafter(ABC):
    taps: tuple[int, ...] = ()  # the target's states that it reads
    vocab: Tensor | None = None  # the target's id for each of its logits; None if they are the same
    max_depth: int | None = None
    description = ""  # all that its speed depends on

    @cached_property
    def vocab_ids(self) -> list[int] | None:
        return None if self.vocab is None else self.vocab.tolist()

    @abstractmethod
    def prefill(self, row: int, tokens: list[int], states: Tensor) -> None:
        """Starts a row on `tokens`. `states` [1, n, width] are the target's for the n tokens before the last;
        the tokens up to the first of those n are what the row began with before."""

    @abstractmethod
    def begin(self, roots: Tensor) -> Tensor:
        """Logits [batch, 1, draft vocabulary] for the children of each row's newest token."""

    @abstractmethod
    def extend(self, tokens: Tensor, parents: Tensor, visible: Tensor) -> Tensor:
        """Logits for the children of one more level of nodes [batch, width]. `parents` index the level before;
        `visible` [batch, width, nodes] marks each one's path among all the nodes extended since `begin`."""

    @abstractmethod
    def observe(self, emitted: Tensor, states: Tensor, counts: list[int]) -> None:
        """Forgets the draft and takes in a step: each row's first `count` emitted tokens, and the target's states at
        the token before each."""

    @abstractmethod
    def move(self, source: int, row: int) -> None: ...

    @abstractmethod
    def memory(self) -> int:
        """Bytes of its weights and of its cache as it stands."""


class ModelDrafter(Drafter):
    """A separate, smaller model with the target's tokenizer. Its cache holds every token so far."""

    def __init__(self, backend: TreeBackend, target_vocab_size: int) -> None:
        self.backend, own = backend, backend.target.vocab_size
        self.description = f"{backend.target.name} {backend.summary}"
        # The two may be padded differently. A padding id is never drafted, and is read as some other id.
        self._size = min(own, target_vocab_size)
        self.vocab = torch.arange(own, device=backend.target.device) if own < target_vocab_size else None
        self._newest: dict[int, Tensor] = {}  # by row, the logits after its last token

    def prefill(self, row: int, tokens: list[int], states: Tensor) -> None:
        known = [min(token, self._size - 1) for token in tokens]
        self._newest[row] = self.backend.prefill(row, known, len(tokens) - 1 - states.shape[1], ()).logits[0, 0]

    def begin(self, roots: Tensor) -> Tensor:
        return torch.stack([self._newest[row] for row in range(len(roots))])[:, None, : self._size]

    def extend(self, tokens: Tensor, parents: Tensor, visible: Tensor) -> Tensor:
        return self.backend.score(tokens.clamp(max=self._size - 1), visible, ()).logits[..., : self._size]

    def observe(self, emitted: Tensor, states: Tensor, counts: list[int]) -> None:
        tokens = emitted[:, : max(counts)].clamp(max=self._size - 1)
        logits = self.backend.score(tokens, causal(len(tokens), tokens.shape[1], tokens.device), ()).logits
        self.backend.commit([list(range(count)) for count in counts])
        self._newest |= {row: logits[row, count - 1] for row, count in enumerate(counts)}

    def move(self, source: int, row: int) -> None:
        self.backend.move(source, row)
        self._newest[row] = self._newest[source]

    def memory(self) -> int:
        return memory(self.backend.target.model) + self.backend.cache.nbytes
