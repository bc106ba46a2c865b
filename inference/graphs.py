"""Whole steps as CUDA graphs: the host fills fixed buffers, replays the step, and reads once."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from drafthead._errors import first_line
from drafthead.inference.batch import Capture, EngineConfig
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.heads import HeadDrafter
from drafthead.inference.drafting.ngram import Continuation
from drafthead.inference.drafting.topk import LookupChains
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.state import RequestState
from drafthead.inference.step import Accepted, StepSpec, accept, draft
from drafthead.targets.backends.base import Backend, select_taps
from drafthead.targets.backends.hf import in_one_piece
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.cache.base import StaticLayout
from drafthead.targets.cache.dense import DenseKVCache

T = TypeVar("T")
_MOST_GRAPHS = 64
_FEWEST_SLOTS = 256


def bucket(size: int, least: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, …, so that at most a third is padding."""
    size = max(size, least)
    power = 1 << (size - 1).bit_length()
    between = power * 3 // 4
    return between if power > 2 and between >= size else power


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Makes it an error for the host to wait for the device, which a capture does not allow."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def cuda_capture(device: torch.device) -> Capture:
    """Its graphs share their memory, so a result holds only until the next replay of any of them."""
    stream = torch.cuda.Stream(device)
    first: list[torch.cuda.CUDAGraph] = []  # kept, since the shared pool ends with its last graph

    def capture(work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        pool = first[0].pool() if first else None
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            # A capture that fails can leave the allocator capturing, so work that would fail is found
            # out by a rehearsal. That also lets libraries set up their workspaces for this stream.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                with _no_waiting():
                    work()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    result = work()
        finally:
            torch.cuda.current_stream(device).wait_stream(stream)
        if not first:
            first.append(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay

    return capture


def capturable(backend: Backend, drafter: Drafter | None) -> bool:
    fixed = isinstance(backend, TreeBackend) and backend.threshold is None and in_one_piece(backend.target)
    return fixed and (drafter is None or isinstance(drafter, HeadDrafter))


@dataclass
class _Graph:
    numbers: Tensor  # [batch, 2 + lookup length]: each request's length, its root, and lookup's tokens
    scores: Tensor  # [batch, lookup length]
    sampler: Sampler
    replay: Callable[[], Accepted] | None = None


class Graphs:
    """A graph for each bucket of batch size and of slots, `StepSpec` and set of sampling stages."""

    def __init__(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        assert isinstance(backend, TreeBackend)
        assert drafter is None or isinstance(drafter, HeadDrafter)
        self.backend = backend
        self.drafter = drafter
        self.config = config
        self.works = True  # until a capture fails
        self.just_captured = False  # in the last step, whose time then says nothing of its cost
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: list[Tensor] = []  # of the caches, as the graphs know them

    def _caches(self, drafting: bool = True) -> list[DenseKVCache]:
        return [self.backend.cache, self.drafter.cache] if self.drafter and drafting else [self.backend.cache]

    @contextmanager
    def _static(self, layout: StaticLayout) -> Iterator[None]:
        """A failure inside turns graphs off. No committed slot has changed, so the step can run eagerly."""
        try:
            for cache in self._caches():
                cache.static = layout
                cache.reserve(layout.end)
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a family's forward may read a value, or use what cannot be captured
            self.works = False
            self._graphs.clear()
            warnings.warn(f"steps run without CUDA graphs, and so slower: {first_line(error)}", stacklevel=2)
        finally:
            for cache in self._caches():
                cache.static = None

    def _step(self, graph: _Graph, spec: StepSpec) -> Accepted:
        """A static layout stands for the requests, so it needs no ids."""
        plan = spec.plan
        chains = LookupChains(graph.numbers[:, 2:], graph.scores) if plan.lookup else None
        tree = draft(self.drafter, [], graph.numbers[:, 1], chains, plan, graph.sampler, self.config)
        output = self.backend.verify([], tree.tokens, tree.mask, spec.taps)
        accepted = accept(tree, output, spec, graph.sampler, self.config)
        if plan.nodes > 1:
            self.backend.cache.compact(accepted.paths.nodes)
        if self.drafter and plan.depth:
            hidden_states = select_taps(accepted.hidden_states, spec.taps, self.drafter.taps)
            self.drafter.absorb([], accepted.paths.tokens, hidden_states, accepted.paths.lengths)
        return accepted

    def _num_slots(self, states: list[RequestState], spec: StepSpec) -> int:
        """The bucket for the longest text and its scratch space, which may hold a parallel head's block."""
        block = ((self.drafter and self.drafter.max_depth) or 0) + 1
        scratch = max(spec.plan.nodes, spec.plan.width * spec.plan.depth, block)
        return bucket(max(len(state.tokens) for state in states) + scratch, _FEWEST_SLOTS)

    def _drop_stale(self) -> None:
        """A cache that has grown lies elsewhere."""
        buffers = [buffer for cache in self._caches() for buffer in cache.buffers.values()]
        if list(map(id, buffers)) != list(map(id, self._buffers)):
            self._buffers = buffers
            for graph in self._graphs.values():
                graph.replay = None

    def _filled(self, states: list[RequestState], spec: StepSpec, num_slots: int) -> _Graph:
        """The graph for this step, with its inputs in place."""
        target = self.backend.target
        length = spec.plan.lookup_length
        chains = [state.lookup().ngrams.continuation(length) if length else Continuation([], []) for state in states]
        numbers = torch.tensor(
            [
                [len(state.tokens) - 1, state.tokens[-1], *chain.tokens]
                for state, chain in zip(states, chains, strict=True)
            ]
        )
        scores = torch.tensor([chain.scores for chain in chains])
        sampler = Sampler([state.sampling for state in states], target.vocab_size, target.device)

        key = (len(states), num_slots, spec, sampler.stages)
        graph = self._graphs.pop(key, None) or _Graph(numbers.to(target.device), scores.to(target.device), sampler)
        self._graphs[key] = graph  # last, as the most recently used
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph.numbers.copy_(numbers)
        graph.scores.copy_(scores)
        graph.sampler.refill(sampler)
        return graph

    def run(self, states: list[RequestState], spec: StepSpec) -> Accepted | None:
        """None if the capture fails. The caches' lengths change only in `commit`."""
        assert self.config.capture
        padding = bucket(len(states)) - len(states)
        for cache in self._caches(drafting=spec.plan.depth > 0):
            cache.arrange([state.request.id for state in states], padding)
        num_slots = self._num_slots(states, spec)
        graph = self._filled(states + [states[0]] * padding, spec, num_slots)
        self._drop_stale()
        self.just_captured = graph.replay is None
        if graph.replay is None:
            with self._static(StaticLayout(graph.numbers[:, :1], num_slots)):
                self._step(graph, spec)  # allocates and compiles
                self._drop_stale()
                graph.replay = self.config.capture(lambda: self._step(graph, spec))
        return graph.replay() if self.works else None

    def commit(self, ids: list[int], counts: list[int], drafting: bool) -> None:
        for cache in self._caches(drafting):
            cache.advance(ids, counts)
