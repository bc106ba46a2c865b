"""What the runner keeps of each request, and how a new one takes over the caches of one that has ended."""

from itertools import count

import torch
from torch import Tensor

from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.ngram import NgramIndex
from drafthead.inference.drafting.search import Lookup, Trust
from drafthead.inference.request import Request
from drafthead.inference.sampling.sampler import SamplingState
from drafthead.targets.backends.base import Backend


class RequestState:
    def __init__(self, request: Request, sampling: SamplingState) -> None:
        self.request = request
        self.sampling = sampling
        self.tokens = list(request.prompt)  # and the output; the target has read all but the last
        # Pieces [tokens, taps * hidden] of the target's hidden states.
        self.recorded: list[Tensor] = []  # all so far, for the request's own taps
        self.pending: list[Tensor] = []  # the newest, which the drafter has yet to read
        self.num_pending = 0
        self._lookup = Lookup(NgramIndex(), Trust())

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.sampling.extend(tokens)

    def lookup(self) -> Lookup:
        """Indexed on demand, since many steps do without."""
        ngrams = self._lookup.ngrams
        ngrams.extend(self.tokens[ngrams.size :])
        return self._lookup

    def hold(self, hidden_states: Tensor) -> None:
        """Keeps a copy for the drafter: a view would keep its whole batch alive."""
        self.pending.append(hidden_states.clone())
        self.num_pending += len(hidden_states)

    def forget_hidden_states(self) -> None:
        self.recorded = []
        self.pending = []
        self.num_pending = 0

    def catch_up(self, drafter: Drafter) -> None:
        if self.pending:
            drafter.prefill(self.request.id, self.tokens, torch.cat(self.pending)[None])
            self.pending = []
            self.num_pending = 0


def _num_shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class PrefixCache:
    """Ended requests keep their KV caches until a new request takes one over.

    Each new request takes one if there is any, so there are never more than once ran together.
    """

    def __init__(self, backend: Backend, drafter: Drafter | None) -> None:
        self._backend = backend
        self._owners: list[Backend | Drafter] = [backend, drafter] if drafter else [backend]
        self._ended: dict[int, RequestState] = {}  # by the id that their caches now have
        self._ids = count(-1, -1)  # no request's

    def add(self, state: RequestState) -> None:
        id = next(self._ids)
        self._ended[id] = state
        for owner in self._owners:
            owner.transfer(state.request.id, id)

    def clear(self) -> None:
        for id in self._ended:
            for owner in self._owners:
                owner.free(id)
        self._ended.clear()

    def _reusable(self, id: int, state: RequestState) -> int:
        ended = self._ended[id]
        if state.request.taps and state.request.taps != ended.request.taps:
            return 0
        # One fewer than is shared, since a head's slot also depends on the next token.
        num_shared = max(_num_shared(ended.tokens, state.tokens) - 1, 0)
        return self._backend.reusable(id, num_shared, len(state.tokens))

    def take(self, state: RequestState) -> int:
        """Gives a new request the caches that serve it best. Returns how many tokens they hold of it."""
        if not self._ended:
            return 0
        lengths = {id: self._reusable(id, state) for id in self._ended}
        id = max(lengths, key=lengths.__getitem__)
        num_cached = lengths[id]
        ended = self._ended.pop(id)
        for owner in self._owners:
            owner.transfer(id, state.request.id)
        if state.request.taps and num_cached:
            state.recorded = [torch.cat(ended.recorded)[:num_cached]]
        num_drafter_read = len(ended.tokens) - 1 - ended.num_pending
        if ended.pending and num_cached > num_drafter_read:
            state.hold(torch.cat(ended.pending)[: num_cached - num_drafter_read])
        return num_cached
