"""Scorers run the target over rows of text and keep their caches: for trees, or for chains where trees are wrong."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from drafthead.targets.backends.hf import HFModel, TargetOutput
from drafthead.targets.cache.dense import AttentionLayout, DenseKVCache, causal
from drafthead.targets.rotary import length_threshold
from drafthead.targets.target import Target

PREFILL_CHUNK = 512  # bounds the size of a mask
_RECORDING_COUNTS = "recurrent_states_to_keep" in inspect.signature(DynamicCache.activate_past_recording).parameters


class Forward(Protocol):
    @property
    def label(self) -> str: ...

    def __call__(
        self, tokens: Tensor, step: AttentionLayout, taps: Sequence[int], keep: int, prompt_length: int = 0
    ) -> TargetOutput:
        """Logits of the last `keep` tokens, and the taps of all."""


class Backend(ABC):
    trees: bool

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
    def reusable(self, row: int, shared: int, prompt_length: int) -> int:
        """How many cached tokens of a row can serve a new prompt that begins with `shared` of them."""

    @abstractmethod
    def prefill(self, row: int, tokens: list[int], reused: int, taps: Sequence[int], keep: int = 1) -> TargetOutput:
        """Makes `tokens` the content of a row. Gives states from `reused` on, and the last `keep` logits."""

    @abstractmethod
    def score(self, tokens: Tensor, visible: Tensor, taps: Sequence[int]) -> TargetOutput:
        """Scores nodes on top of the first rows; `visible` is that of `AttentionLayout`."""

    @abstractmethod
    def room(self, row: int) -> int:
        """The longest path that `score` gets right on top of a row, as it stands."""

    @abstractmethod
    def commit(self, paths: list[list[int]]) -> None:
        """Appends the listed nodes to each of the first rows, and drops the others."""

    @abstractmethod
    def move(self, source: int, row: int) -> None: ...

    @abstractmethod
    def rehearse(self, rows: int, nodes: int) -> None:
        """Does the work of a step on the first rows, for timing it, and leaves them as they are."""


class TreeBackend(Backend):
    trees = True

    def __init__(self, target: Target, forward: Forward) -> None:
        super().__init__(target)
        self.forward, self.cache = forward, DenseKVCache()

    @property
    def summary(self) -> str:
        return f"trees ({self.forward.label})"

    def fresh(self) -> "TreeBackend":
        return TreeBackend(self.target, self.forward)

    def reusable(self, row: int, shared: int, prompt_length: int) -> int:
        held = self.cache.lengths[row]
        return 0 if self.threshold and max(held, prompt_length) > self.threshold else min(shared, held)

    def prefill(self, row: int, tokens: list[int], reused: int, taps: Sequence[int], keep: int = 1) -> TargetOutput:
        device, logits, states = self.target.device, [], []
        self.cache.truncate(row, reused)
        for chunk in torch.tensor([tokens[reused:]], device=device).split(PREFILL_CHUNK, 1):
            step = AttentionLayout(self.cache, causal(1, chunk.shape[1], device), row)
            wanted = min(max(step.end - (len(tokens) - keep), 1), step.new)
            scored = self.forward(chunk, step, taps, wanted, len(tokens))
            self.cache.lengths[row] = step.end
            logits.append(scored.logits)
            states.append(scored.states)
        return TargetOutput(torch.cat(logits, 1)[:, -keep:], torch.cat(states, 1))

    def score(self, tokens: Tensor, visible: Tensor, taps: Sequence[int]) -> TargetOutput:
        return self.forward(tokens, AttentionLayout(self.cache, visible), taps, tokens.shape[1])

    def room(self, row: int) -> int:
        held = self.cache.lengths[row]
        return (self.reread_at if self.reread_at and held < self.reread_at else self.target.context) - held

    def commit(self, paths: list[list[int]]) -> None:
        self.cache.commit(paths)

    def move(self, source: int, row: int) -> None:
        self.cache.move(source, row)

    def rehearse(self, rows: int, nodes: int) -> None:
        device = self.target.device
        self.score(torch.arange(rows * nodes, device=device).view(rows, -1) % 2, causal(rows, nodes, device), ())


class ChainBackend(Backend):
    """Row by row on transformers' own cache, which knows each family's recurrent state.

    Rejected tokens are cropped off. Where that does not restore the state, `replay` goes back to a copy of the
    cache and passes the accepted tokens again.
    """

    trees = False

    def __init__(self, stock: HFModel, replay: bool, reason: str) -> None:
        super().__init__(stock.target)
        self.stock, self.replay, self.reason = stock, replay, reason
        self._caches: dict[int, Any] = {}
        self._lengths: dict[int, int] = {}
        self._scored: dict[int, tuple[Tensor, Any]] = {}  # the last chain, and the cache as it was before

    @property
    def summary(self) -> str:
        return f"chains, as {self.reason}" + "; a rejection costs a second pass" * self.replay

    def fresh(self) -> "ChainBackend":
        return ChainBackend(self.stock, self.replay, self.reason)

    def reusable(self, row: int, shared: int, prompt_length: int) -> int:
        return self._lengths[row] if shared >= self._lengths[row] and not self.threshold else 0

    def _record(self, cache: Any, tokens: int) -> None:
        """Readies a cache to have `tokens` tokens cropped off after its next pass."""
        if self.replay:
            return
        cache.activate_past_recording(**({"recurrent_states_to_keep": tokens} if _RECORDING_COUNTS else {}))

    def _run(self, row: int, tokens: Tensor, taps: Sequence[int], keep: int) -> TargetOutput:
        start, end = self._lengths[row], self._lengths[row] + tokens.shape[1]
        inputs = {"position_ids": torch.arange(start, end, device=tokens.device)[None]}
        if "position_ids" not in self.stock.accepts:
            inputs = {}
        return self.stock(tokens, self._caches[row], taps, keep, **inputs)

    def prefill(self, row: int, tokens: list[int], reused: int, taps: Sequence[int], keep: int = 1) -> TargetOutput:
        if not reused:
            self._caches[row], self._lengths[row] = DynamicCache(config=self.target.model.config), 0
        else:
            self._record(self._caches[row], 0)
        scored = self._run(row, torch.tensor([tokens[reused:]], device=self.target.device), taps, keep)
        if reused and not self.replay:
            self._caches[row].crop(0)
        self._lengths[row] = len(tokens)
        return scored

    def score(self, tokens: Tensor, visible: Tensor, taps: Sequence[int]) -> TargetOutput:
        results = []
        for row, chain in enumerate(tokens.split(1)):
            chain = chain[:, : self.room(row)]
            self._scored[row] = chain, copy.deepcopy(self._caches[row]) if self.replay and chain.shape[1] > 1 else None
            self._record(self._caches[row], chain.shape[1])
            padding = (0, 0, 0, tokens.shape[1] - chain.shape[1])
            results.append([torch.nn.functional.pad(x, padding) for x in self._run(row, chain, taps, chain.shape[1])])
        return TargetOutput(*(torch.cat(parts) for parts in zip(*results, strict=True)))

    def room(self, row: int) -> int:
        # Past a RoPE threshold, each token needs a pass of its own.
        return max(1, (self.threshold or self.target.context) - self._lengths[row])

    def commit(self, paths: list[list[int]]) -> None:
        for row, path in enumerate(paths):
            chain, before = self._scored.pop(row)
            if not self.replay:
                self._caches[row].crop(len(path) - chain.shape[1])
            elif len(path) < chain.shape[1]:
                self._caches[row] = before
                self._run(row, chain[:, : len(path)], (), 1)
            self._lengths[row] += len(path)

    def move(self, source: int, row: int) -> None:
        self._caches[row], self._lengths[row] = self._caches.pop(source), self._lengths.pop(source)

    def rehearse(self, rows: int, nodes: int) -> None:
        twin, device = self.fresh(), self.target.device
        twin._caches, twin._lengths = {row: copy.deepcopy(self._caches[row]) for row in range(rows)}, {**self._lengths}
        twin.score(torch.zeros(rows, nodes, dtype=torch.long, device=device), causal(rows, nodes, device), ())
        twin.commit([[0]] * rows)
