"""Whole steps as CUDA graphs: the host fills fixed buffers, replays draft, score, accept and commit, and reads once."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from drafthead._errors import first_line
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.heads import HeadDrafter
from drafthead.inference.rows import Row
from drafthead.inference.sampling.acceptance import Rule
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.settings import Settings
from drafthead.inference.step import Design, Verdict, accept, draft
from drafthead.inference.tuning.costs import SIZES, Costs, measure
from drafthead.targets.backends.hf import in_one_piece
from drafthead.targets.backends.tree import Backend, TreeBackend
from drafthead.targets.cache.dense import DenseKVCache, StaticLayout

T = TypeVar("T")
# Takes work whose inputs and outputs are fixed tensors, and which can be repeated. Gives what replays it.
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]
_MOST_GRAPHS = 64


def bucket(size: int, least: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, …, so that at most a third is padding."""
    power = 1 << (max(size, least) - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(size, least) and power > 2 else power


def cuda_capture(device: torch.device) -> Capture:
    """Its graphs share their memory, so a result holds only until the next replay of any of them."""
    stream = torch.cuda.Stream(device)
    first: list[torch.cuda.CUDAGraph] = []  # kept, since the shared pool ends with its last graph

    def capture(work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()  # libraries set up their workspaces for each stream
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, pool=first[0].pool() if first else None, stream=stream):
                result = work()
        first[:] = first or [graph]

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
    numbers: Tensor  # [rows, 2 + lookup length]: each row's length, its root, and what lookup found
    scores: Tensor  # [rows, lookup length]
    sampler: Sampler
    replay: Callable[[], Verdict] | None = None


class Graphs:
    """A graph for each bucket of rows and of slots, kind of tree and settings. After a failure, `works` is off."""

    def __init__(self, backend: Backend, drafter: Drafter | None, rule: Rule, capture: Capture) -> None:
        assert isinstance(backend, TreeBackend) and (drafter is None or isinstance(drafter, HeadDrafter))
        self.backend, self.drafter, self.rule, self.capture = backend, drafter, rule, capture
        self.works = True
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: list[Tensor] = []  # of the caches, as the graphs know them

    @property
    def _caches(self) -> list[DenseKVCache]:
        return [self.backend.cache, *([self.drafter.cache] if self.drafter else [])]

    @contextmanager
    def _pinned(self, starts: Tensor, end: int) -> Iterator[None]:
        """A failure inside turns graphs off. No committed slot has changed by then, so the step can run eagerly."""
        try:
            for cache in self._caches:
                cache.pinned = StaticLayout(starts, end)
                for name, buffer in cache.buffers.items():
                    cache.buffer(name, buffer, buffer.shape[1], end)
            yield
        except Exception as error:  # a family's forward may read a value, or use what cannot be captured
            self.works = False
            self._graphs.clear()
            warnings.warn(f"steps run without CUDA graphs, and so slower: {first_line(error)}", stacklevel=2)
        finally:
            for cache in self._caches:
                cache.pinned = None

    def _step(self, graph: _Graph, design: Design) -> Verdict:
        tree = draft(self.drafter, graph.numbers[:, 1], (graph.numbers[:, 2:], graph.scores), design, graph.sampler)
        scored = self.backend.score(tree.tokens, tree.mask, self.drafter.taps if self.drafter else ())
        verdict = accept(tree, scored, self.rule, graph.sampler)
        longest = 1 + max(design.shape.depth, design.lookup_length)
        path, emitted, lengths = verdict.summary[..., :longest].unbind(1)
        if longest > 1:
            self.backend.cache.keep(path)
        if self.drafter and design.shape.depth:
            self.drafter.absorb(emitted, verdict.states[:, :longest], lengths[:, 0])
        return verdict._replace(logits=verdict.logits.new_empty(0))  # a graph holds on to what it returns

    def _slots(self, rows: Sequence[Row], scratch: int) -> int:
        """The bucket for the longest row and its scratch space, which must also hold a parallel head's block."""
        block = ((self.drafter and self.drafter.max_depth) or 0) + 1
        return bucket(max(len(row.tokens) for row in rows) + max(scratch, block), 256)

    def _drop_stale(self) -> None:
        """A cache that has grown lies elsewhere."""
        buffers = [buffer for cache in self._caches for buffer in cache.buffers.values()]
        if [id(buffer) for buffer in buffers] != [id(buffer) for buffer in self._buffers]:
            self._buffers = buffers
            for graph in self._graphs.values():
                graph.replay = None

    def run(self, rows: Sequence[Row], settings: Settings, design: Design) -> Verdict | None:
        """Leaves the caches' lengths to the caller, and spoils the spare rows of the bucket. None if capture fails."""
        target, shape, size = self.backend.target, design.shape, bucket(len(rows))
        end = self._slots(rows, max(shape.nodes, shape.width * shape.depth))
        padded = [*rows, *[rows[0]] * (size - len(rows))]
        found = [row.suffixes().chain(design.lookup_length) if design.lookup else ([], []) for row in padded]
        numbers = [[len(row.tokens) - 1, row.tokens[-1], *chain] for row, (chain, _) in zip(padded, found, strict=True)]
        inputs = torch.tensor(numbers), torch.tensor([scores for _, scores in found])
        sampler = Sampler(settings, padded, target.vocab_size, target.device)

        key = (size, end, shape.nodes, shape.depth, shape.width, *design[1:], repr(settings))
        graph = self._graphs.pop(key, None) or _Graph(inputs[0].to(target.device), inputs[1].to(target.device), sampler)
        self._graphs[key] = graph  # last, as the most recently used
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph.numbers.copy_(inputs[0])
        graph.scores.copy_(inputs[1])
        graph.sampler.refill(sampler)
        self._drop_stale()
        if graph.replay is None:
            with self._pinned(graph.numbers[:, :1], end):
                self._step(graph, design)  # allocates and compiles
                self._drop_stale()
                graph.replay = self.capture(lambda: self._step(graph, design))
        return graph.replay() if graph.replay else None

    def advance(self, counts: list[int], drafted: bool) -> None:
        for cache in self._caches[: 1 + drafted]:
            cache.advance(counts)

    def costs(self, rows: Sequence[Row]) -> Costs | None:
        """Of captured passes, since launching their kernels one by one would hide what the nodes cost."""
        starts = torch.tensor([[len(row.tokens) - 1] for row in rows], device=self.backend.target.device)
        with self._pinned(starts, self._slots(rows, SIZES[-1])):
            return measure(self.backend, self.drafter, len(rows), self.capture)
        return None
