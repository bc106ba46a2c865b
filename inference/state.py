"""What the runner keeps of each request, and how a new one reuses the caches of another."""

from itertools import count

import torch
from torch import Tensor

from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar_state import Guide
from drafthead.inference.sampling.sampler import SamplingState
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.ngram import NgramIndex
from drafthead.inference.spec_decode.search import Lookup, Trust
from drafthead.targets.backends.base import Backend


class RequestState:
    def __init__(
        self, request: Request, sampling: SamplingState, guide: Guide | None = None
    ) -> None:
        self.request = request
        self.sampling = sampling
        self.guide = guide
        self.tokens = list(request.prompt)  # and the output
        self.num_unread = len(self.tokens)  # by the target; after the prefill, only the last
        # Pieces [tokens, taps * hidden] of the target's hidden states.
        self.recorded: list[Tensor] = []  # all so far, for the request's own taps
        self.pending: list[Tensor] = []  # the newest, which the drafter has yet to read
        self.num_pending = 0
        self._lookup = Lookup(NgramIndex(), Trust())

    @property
    def num_read(self) -> int:
        return len(self.tokens) - self.num_unread

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.num_unread = 1
        self.sampling.extend(tokens)
        if self.guide:
            self.guide.extend(tokens)

    def lookup(self) -> Lookup:
        """Indexed on demand, since many steps do without."""
        ngrams = self._lookup.ngrams
        ngrams.extend(self.tokens[ngrams.size :])
        return self._lookup

    def hold(self, hidden_states: Tensor) -> None:
        """Keeps a copy for the drafter: a view would keep its whole batch alive."""
        self.pending.append(hidden_states.clone())
        self.num_pending += len(hidden_states)

    def start_over(self) -> None:
        """Its whole text is to be read again."""
        self.num_unread = len(self.tokens)
        self.recorded = []
        self.pending = []
        self.num_pending = 0

    def hold_all(self) -> None:
        """For a drafter that has read nothing, and whose taps are the request's own."""
        self.pending = list(self.recorded)
        self.num_pending = self.num_read

    def catch_up(self, drafter: Drafter) -> None:
        if self.pending:
            drafter.prefill(
                self.request.id, self.tokens[: self.num_read + 1], torch.cat(self.pending)[None]
            )
            self.pending = []
            self.num_pending = 0


def _num_shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class PrefixCache:
    """Ended requests keep their KV caches until a new request takes one over.

    Each new request takes or evicts one if there is any, so there are never more than once ran
    together.
    """

    def __init__(self, backend: Backend, drafter: Drafter | None) -> None:
        self._backend = backend
        self._owners: list[Backend | Drafter] = [backend, drafter] if drafter else [backend]
        self._ended: dict[int, RequestState] = {}  # by the id that their caches now have
        self._ids = count(-1, -1)  # no request's

    @property
    def ended_ids(self) -> list[int]:
        return list(self._ended)

    def add(self, state: RequestState) -> None:
        id = next(self._ids)
        state.guide = None
        self._ended[id] = state
        for owner in self._owners:
            owner.transfer(state.request.id, id)

    def clear(self) -> None:
        while self._ended:
            self.evict_oldest()

    def change_drafter(self, drafter: Drafter) -> None:
        """Texts whose hidden states were recorded stay, for it to read when they are reused."""
        for id, state in list(self._ended.items()):
            if state.request.taps == drafter.taps:
                state.hold_all()
            else:
                self._evict(id)
        self._owners = [self._backend, drafter]

    def _reusable(self, id: int, source: RequestState, state: RequestState) -> int:
        if state.request.params.prompt_logprobs:
            return 0
        if state.request.taps and state.request.taps != source.request.taps:
            return 0
        # One fewer than is shared, since a head's slot also depends on the next token.
        num_shared = max(_num_shared(source.tokens, state.tokens) - 1, 0)
        return self._backend.reusable(id, num_shared, len(state.tokens))

    def take(self, state: RequestState, running: dict[int, RequestState]) -> int:
        """Gives a new request its best caches: an ended request's, or a copy of a running one's.

        Returns how many tokens they hold of it.
        """
        sources = self._ended | running  # of equals, the first wins
        lengths = {id: self._reusable(id, source, state) for id, source in sources.items()}
        id = max(lengths, key=lengths.__getitem__, default=None)
        if id is None or (id in running and not lengths[id]):
            return 0
        num_cached = lengths[id]
        if id in running:
            self.evict_oldest()
            for owner in self._owners:
                owner.copy(id, state.request.id, num_cached)
        else:
            del self._ended[id]
            for owner in self._owners:
                owner.transfer(id, state.request.id)

        source = sources[id]
        state.num_unread -= num_cached
        if state.request.taps and num_cached:
            state.recorded = [torch.cat(source.recorded)[:num_cached]]
        num_drafter_read = source.num_read - source.num_pending
        if source.pending and num_cached > num_drafter_read:
            state.hold(torch.cat(source.pending)[: num_cached - num_drafter_read])
        return num_cached

    def evict_oldest(self) -> None:
        if self._ended:
            self._evict(next(iter(self._ended)))

    def _evict(self, id: int) -> None:
        del self._ended[id]
        for owner in self._owners:
            owner.free(id)
