"""Whole steps as CUDA graphs: the host sends one buffer, replays the step, and reads once.

On a paged KV cache nothing moves and a graph serves every context length, so all are captured at
load. On a dense one each bucket of lengths has its own, captured when it is first needed.
"""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from drafthead.inference.batch import DraftPlan, EngineConfig
from drafthead.inference.cuda.inputs import StepInputs
from drafthead.inference.sampling.sampler import Sampler, Stages
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.head_drafter import HeadDrafter
from drafthead.inference.spec_decode.planner import Planner
from drafthead.inference.spec_decode.step import Accepted, StepSpec, accept, draft
from drafthead.inference.spec_decode.topk import LookupChains
from drafthead.inference.state import RequestState
from drafthead.targets.backends.base import Backend, select_taps
from drafthead.targets.backends.hf import in_one_piece
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import StaticLayout
from drafthead.targets.kv_cache.paged import PAGE, PagedKVCache, PagedRows, pages_for
from drafthead.utils.errors import first_line

_MOST_LATE_GRAPHS = 64
_FEWEST_SLOTS = 256
# One graph of each shape serves every rare setting, with as many logprobs as OpenAI's API allows.
_ALL_STAGES = Stages(bias=True, penalties=True, sampling=True)
_MOST_LOGPROBS = 20
_logger = logging.getLogger("drafthead")


def bucket(size: int, least: int = 1) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, …, so that at most a third is padding."""
    size = max(size, least)
    power = 1 << (size - 1).bit_length()
    between = power * 3 // 4
    return between if power > 2 and between >= size else power


def capturable(backend: Backend, drafter: Drafter | None) -> bool:
    fixed = (
        isinstance(backend, TreeBackend)
        and backend.threshold is None
        and in_one_piece(backend.target)
    )
    return fixed and (drafter is None or isinstance(drafter, HeadDrafter))


def scratch_slots(plan: DraftPlan, drafter: Drafter | None) -> int:
    """Past a request's text: for the tree, the head's levels, or a parallel head's block."""
    block = ((drafter and drafter.max_depth) or 0) + 1
    return max(plan.nodes, plan.width * plan.depth, block)


class _Key(NamedTuple):
    rows: int
    slots: int  # that a row can hold
    spec: StepSpec
    stages: Stages

    @property
    def name(self) -> str:
        return f"the CUDA graph of {self.rows} rows of {self.spec.plan.nodes} nodes"


@dataclass
class _Graph:
    inputs: StepInputs
    sampler: Sampler
    replay: Callable[[], Accepted] | None = None
    is_wrong: bool = False


class Graphs:
    def __init__(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        assert isinstance(backend, TreeBackend)
        assert drafter is None or isinstance(drafter, HeadDrafter)
        self.backend = backend
        self.drafter = drafter
        self.config = config
        self.works = True  # until a capture fails
        self.just_captured = False  # in the last step, whose time then says nothing of its cost
        self.num_late_captures = 0  # since `capture_all`
        self._loaded: dict[_Key, _Graph] = {}
        self._late: dict[_Key, _Graph] = {}  # the most recently used last
        self._inputs: dict[tuple[int, int, Stages], StepInputs] = {}
        # Of the caches, as the graphs know them. Weak, so that one which is outgrown is freed.
        self._buffers: list[weakref.ref[torch.Tensor]] = []

    def _caches(self, drafting: bool = True) -> list[DenseKVCache | PagedKVCache]:
        return (
            [self.backend.cache, self.drafter.cache]
            if self.drafter and drafting
            else [self.backend.cache]
        )

    @contextmanager
    def _static(self, inputs: StepInputs, key: _Key) -> Iterator[None]:
        """The caches take their layouts from the inputs, and need no ids."""
        starts = inputs.tensors["starts"]
        rows = None
        if self.config.pool:
            rows = PagedRows.of(
                starts, inputs.tensors["tables"], scratch_slots(key.spec.plan, self.drafter)
            )
        try:
            for cache in self._caches():
                if isinstance(cache, PagedKVCache):
                    cache.static = rows
                else:
                    cache.static = StaticLayout(starts, key.slots)
                    cache.reserve(key.slots)
            yield
        finally:
            for cache in self._caches():
                cache.static = None

    def _step(self, graph: _Graph, key: _Key) -> Accepted:
        """It changes no committed slot, so it can be repeated."""
        spec = key.spec
        plan = spec.plan
        tensors = graph.inputs.tensors
        chains = None
        if plan.lookup:
            length = plan.lookup_length
            chains = LookupChains(
                tensors["lookup_tokens"][:, :length], tensors["lookup_scores"][:, :length]
            )
        with self._static(graph.inputs, key):
            tree = draft(
                self.drafter, [], tensors["roots"], chains, plan, graph.sampler, self.config
            )
            output = self.backend.verify([], tree.tokens, tree.mask, spec.taps)
            accepted = accept(tree, output, spec, graph.sampler, self.config)
            if plan.nodes > 1:
                self.backend.cache.compact(accepted.paths.nodes)
            if self.drafter and plan.depth:
                hidden_states = select_taps(accepted.hidden_states, spec.taps, self.drafter.taps)
                self.drafter.absorb(
                    [], accepted.paths.tokens, hidden_states, accepted.paths.lengths
                )
        return accepted

    def _num_rows(self, batch: int) -> int:
        """With pages only powers of two, since every graph costs time at load."""
        return 1 << (batch - 1).bit_length() if self.config.pool else bucket(batch)

    def _num_slots(self, states: list[RequestState], plan: DraftPlan) -> int:
        scratch = scratch_slots(plan, self.drafter)
        if self.config.pool:
            return min(self.backend.target.context + scratch, self.config.pool.num_pages * PAGE)
        return bucket(max(len(state.tokens) for state in states) + scratch, _FEWEST_SLOTS)

    def _with_all_stages(self, key: _Key) -> _Key:
        num_logprobs = min(_MOST_LOGPROBS, self.backend.target.vocab_size)
        return key._replace(spec=replace(key.spec, num_logprobs=num_logprobs), stages=_ALL_STAGES)

    def _key(self, states: list[RequestState], spec: StepSpec) -> _Key:
        stages = Stages.of(
            [state.request.params for state in states], self.backend.target.vocab_size
        )
        if self.config.fused_sampling:  # the kernel reads each row's cuts from its inputs
            stages = Stages(stages.bias, stages.penalties, stages.sampling)
        key = _Key(self._num_rows(len(states)), self._num_slots(states, spec.plan), spec, stages)
        if key in self._loaded or (spec.num_logprobs or 0) > _MOST_LOGPROBS:
            return key
        general = self._with_all_stages(key)
        return general if general in self._loaded else key

    def _new_graph(self, key: _Key) -> _Graph:
        target = self.backend.target
        shape = (key.rows, pages_for(key.slots) if self.config.pool else 0, key.stages)
        if shape not in self._inputs:
            self._inputs[shape] = StepInputs(target, *shape)
        inputs = self._inputs[shape]
        sampler = Sampler([], target.vocab_size, target.device, self.config.fused_sampling)
        sampler.bind(key.stages, inputs.tensors)
        return _Graph(inputs, sampler)

    def _late_graph(self, key: _Key) -> _Graph:
        graph = self._late.pop(key, None) or self._new_graph(key)
        self._late[key] = graph
        if len(self._late) > _MOST_LATE_GRAPHS:
            del self._late[next(iter(self._late))]
        return graph

    def _send(self, graph: _Graph, key: _Key, states: list[RequestState]) -> None:
        plan = key.spec.plan
        ids = [state.request.id for state in states]
        if isinstance(self.backend.cache, PagedKVCache):
            scratch = scratch_slots(plan, self.drafter)
            self.backend.cache.fill_tables(ids, scratch, graph.inputs.host["tables"])
        for cache in self._caches(drafting=plan.depth > 0):
            if isinstance(cache, DenseKVCache):
                cache.arrange(ids, key.rows - len(ids))
        graph.inputs.send(states, plan.lookup_length)

    def _drop_stale(self) -> None:
        """A dense cache that has grown lies elsewhere."""
        buffers = [buffer for cache in self._caches() for buffer in cache.buffers.values()]
        if list(map(id, buffers)) != [id(known()) for known in self._buffers]:
            self._buffers = [weakref.ref(buffer) for buffer in buffers]
            for graph in self._late.values():
                graph.replay = None

    def _capture(self, graph: _Graph, key: _Key, batch: int) -> None:
        """The replay must give the first `batch` rows what the same step gives them eagerly."""
        assert self.config.capture
        try:
            expected = self._step(graph, key)  # this also allocates and compiles
            self._drop_stale()
            replay = self.config.capture(lambda: self._step(graph, key))
            graph.is_wrong = not _agree(replay(), expected, batch)
        except torch.OutOfMemoryError:
            raise
        except (
            Exception
        ) as error:  # a family's forward may read a value, or use what cannot be captured
            self.works = False
            self._loaded.clear()
            self._late.clear()
            _logger.warning(
                "%s failed, so steps run without graphs, and slower (%s)",
                key.name,
                first_line(error),
            )
            return
        if graph.is_wrong:
            _logger.warning(
                "%s is not used, so those steps are slower (it differs from an eager step)",
                key.name,
            )
        else:
            graph.replay = replay

    def capture_all(self, state: RequestState, planner: Planner, taps: tuple[int, ...]) -> None:
        """Every shape that the planner can ask for, on a prefilled request and padding."""
        fused = self.config.fused_sampling
        keys = []
        rows = self._num_rows(self.config.max_batch_size)
        while rows:  # the largest first, so that the others fit into their memory
            for sampling in (False, True) if fused else (False,):
                for plan in planner.all_plans(rows, sampling):
                    spec = StepSpec(plan, taps, None)
                    key = _Key(
                        rows, self._num_slots([state], plan), spec, Stages(sampling=sampling)
                    )
                    keys += [self._with_all_stages(key), key] if fused else [key]
            rows //= 2
        for key in keys:
            if self.works and key not in self._loaded:
                graph = self._new_graph(key)
                self._loaded[key] = graph
                self._send(graph, key, [state])
                self._capture(graph, key, 1)

    def run(self, states: list[RequestState], spec: StepSpec) -> Accepted | None:
        """None if the step has to run eagerly. The caches' lengths change only in `commit`."""
        key = self._key(states, spec)
        graph = self._loaded.get(key) or self._late_graph(key)
        if graph.is_wrong:
            return None
        self._send(graph, key, states)
        self._drop_stale()
        self.just_captured = graph.replay is None
        if graph.replay is None:
            self.num_late_captures += 1
            self._capture(graph, key, len(states))
        return graph.replay() if graph.replay else None

    def commit(self, ids: list[int], counts: list[int], drafting: bool) -> None:
        for cache in self._caches(drafting):
            cache.advance(ids, counts)


def _agree(got: Accepted, expected: Accepted, batch: int) -> bool:
    """The same kernels ran on the same inputs, so even rounding should not differ."""
    if got.paths.read()[:batch] != expected.paths.read()[:batch]:
        return False
    got_states = got.hidden_states[:batch, 0]
    expected_states = expected.hidden_states[:batch, 0]
    return torch.allclose(got_states, expected_states, rtol=0.02, atol=0.02, equal_nan=True)
