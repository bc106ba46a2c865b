"""Runs whole steps as CUDA graphs: the host sends one buffer, replays, and reads once.

Triton's attention reads each text's length on the device, so one graph serves every length.
torch's own copies whole block tables, so there each bucket of lengths has a graph of its own.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.kv_cache_manager import KVCacheManager
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.cuda.checked_graph import CheckedGraph
from drafthead.inference.cuda.inputs import StepInputs
from drafthead.inference.cuda.prefill_graphs import PrefillGraphs
from drafthead.inference.sampling.sampler import Sampler, Stages
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.planner import Planner
from drafthead.inference.spec_decode.proposer import propose_static
from drafthead.inference.spec_decode.step import Accepted, StepSpec, accept
from drafthead.inference.spec_decode.topk import LookupChains
from drafthead.targets.backends.base import Backend, Taps, TargetOutput, select_taps
from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.cache import KVSequence, blocks_for

_MOST_GRAPHS = 256  # further shapes run eagerly
_FEWEST_SLOTS = 256
# One graph of each shape serves every rare setting, with as many logprobs as OpenAI's API allows.
_ALL_STAGES = Stages(bias=True, penalties=True, sampling=True)
_MOST_LOGPROBS = 20


def bucket(size: int, least: int = 1) -> int:
    """Rounds up to the next of 1, 2, 3, 4, 6, 8, 12, …, so that at most a third is padding."""
    size = max(size, least)
    power = 1 << (size - 1).bit_length()
    between = power * 3 // 4
    return between if power > 2 and between >= size else power


class GraphKey(NamedTuple):
    rows: int
    table_width: int
    spec: StepSpec
    stages: Stages


def _compared(batch: int, accepted: Accepted) -> list[Tensor]:
    """Picks the first node of each real row, and the path and tokens that follow it."""
    return [accepted.paths.packed[:batch], accepted.hidden_states[:batch, 0]]


def _reads_lengths(kernels: Kernels) -> bool:
    return kernels.paged_attention is not REFERENCE.paged_attention


class Graphs:
    """Keeps one engine's graphs. Each is captured at its first use, or by `capture_all`."""

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None,
        config: EngineConfig,
        manager: KVCacheManager,
        planner: Planner,
    ) -> None:
        assert config.capture
        self._capture = config.capture
        self._backend = backend
        self._drafter = drafter
        self._config = config
        self._manager = manager
        self._planner = planner
        self._lookahead = planner.num_lookahead_slots
        self._max_length = min(backend.target.context, manager.max_length)
        self._reads_lengths = _reads_lengths(backend.kernels) and (
            drafter is None or _reads_lengths(drafter.kernels)
        )
        self._inputs: dict[tuple[int, int, Stages], StepInputs] = {}
        self.steps: dict[GraphKey, CheckedGraph[Accepted]] = {}
        self.prefills = PrefillGraphs(
            backend, manager.target_cache, self._max_length, config.capture
        )
        self.works = True  # until the very first capture is refused, as it is for some families
        self.just_checked = False  # in the last step, whose time then says nothing of its cost

    def _step(self, key: GraphKey, inputs: StepInputs) -> Accepted:
        """Drafts, verifies, accepts and moves the path. It can be repeated, as no length changes."""
        spec = key.spec
        plan = spec.plan
        drafter = self._drafter
        target = self._backend.target
        tensors = inputs.tensors
        sampler = Sampler([], target.vocab_size, target.device, self._config.fused_sampling)
        sampler.bind(key.stages, tensors)
        chains = None
        if length := plan.lookup_length:
            chains = LookupChains(
                tensors["lookup_tokens"][:, :length], tensors["lookup_scores"][:, :length]
            )
        target_batch, draft_batch = inputs.batches()
        tree = propose_static(drafter, draft_batch, tensors["roots"], plan, sampler, chains)
        output = self._backend.verify(target_batch, tree.tokens, tree.mask, spec.taps)
        accepted = accept(tree, output, spec, sampler, self._config.acceptance)
        paths = accepted.paths
        if plan.nodes > 1:
            target_batch.compact(paths.nodes)
        if target_batch.form_states:
            target_batch.form_states(paths.nodes.gather(1, paths.lengths[:, None] - 1)[:, 0])
        if drafter and plan.depth:
            states = select_taps(accepted.hidden_states, spec.taps, drafter.taps)
            drafter.extend_cache(draft_batch, paths.tokens, states, paths.lengths)
        return accepted

    def _key(self, batch: int, length: int, spec: StepSpec, stages: Stages) -> GraphKey:
        """Rounds a step up to the graph that serves it."""
        slots = self._max_length + self._lookahead
        if not self._reads_lengths:
            slots = bucket(length + self._lookahead, _FEWEST_SLOTS)
        if self._config.fused_sampling:  # the kernel reads each row's cuts from its inputs
            stages = Stages(stages.bias, stages.penalties, stages.sampling)
            is_rare = stages.bias or stages.penalties or spec.num_logprobs is not None
            if is_rare and (spec.num_logprobs or 0) <= _MOST_LOGPROBS:
                num_logprobs = min(_MOST_LOGPROBS, self._backend.target.vocab_size)
                spec = replace(spec, num_logprobs=num_logprobs)
                stages = _ALL_STAGES
        return GraphKey(1 << (batch - 1).bit_length(), blocks_for(slots), spec, stages)

    def _run(self, key: GraphKey, sequences: list[Sequence]) -> Accepted:
        target = self._backend.target
        shape = (key.rows, key.table_width, key.stages)
        if shape not in self._inputs:
            caches = [self._manager.target_cache, self._manager.drafter_cache]
            self._inputs[shape] = StepInputs(target, caches, *shape)
        inputs = self._inputs[shape]
        if key not in self.steps:
            name = f"the CUDA graph of {key.rows} rows of {key.spec.plan.nodes} nodes"
            work = partial(self._step, key, inputs)
            self.steps[key] = CheckedGraph(name, work, self._capture, target.fallbacks)
        graph = self.steps[key]
        self.just_checked = graph.checks_left > 0
        inputs.send(sequences, key.spec.plan.lookup_length)
        accepted = graph.run(partial(_compared, len(sequences)))
        if graph.is_refused and len(self.steps) == 1:
            self.works = False
        return accepted

    def decode(self, sequences: list[Sequence], spec: StepSpec) -> Accepted | None:
        """Runs a decode step, or returns None if it has to run without a graph."""
        params = [sequence.request.params for sequence in sequences]
        stages = Stages.of(params, self._backend.target.vocab_size)
        key = self._key(len(sequences), max(len(one.tokens) for one in sequences), spec, stages)
        if not self.works or (key not in self.steps and len(self.steps) >= _MOST_GRAPHS):
            return None
        return self._run(key, sequences)

    def prefill(self, sequence: KVSequence, tokens: list[int], taps: Taps) -> TargetOutput | None:
        """Does the back end's `prefill`, or returns None if that has to run without a graph."""
        if self.works and self._backend.captures_prefills and _reads_lengths(self._backend.kernels):
            return self.prefills.run(sequence, tokens, taps)
        return None

    def _usual_keys(self) -> list[GraphKey]:
        """Lists the graphs that the planner can ask for, those that take the most memory first."""
        taps = tuple(sorted(set(self._drafter.taps if self._drafter else ())))
        fused = self._config.fused_sampling
        keys = set()
        for batch in range(1, self._config.max_batch_size + 1):
            for sampling in (False, True) if fused else (False,):
                for plan in self._planner.all_plans(batch, sampling):
                    for num_logprobs in (None, 0) if fused else (None,):
                        spec = StepSpec(plan, taps, num_logprobs)
                        keys.add(self._key(batch, 1, spec, Stages(sampling=sampling)))

        def size(key: GraphKey) -> tuple[bool, int, int]:
            return key.stages == _ALL_STAGES, key.rows * key.spec.plan.nodes, key.spec.plan.depth

        return sorted(keys, key=size, reverse=True)

    def capture_all(self, sequence: Sequence) -> None:
        """Captures the usual graphs on a request of one token. All fit into the first one's memory."""
        for key in self._usual_keys():
            if self.works:
                with suppress(torch.OutOfMemoryError):  # the engine will split such a step
                    self._run(key, [sequence])

    def run_largest(self, sequence: Sequence) -> None:
        """Runs the usual step that takes the most memory, on a prefilled request and padding."""
        rows, _, spec, _ = self._usual_keys()[0]
        spec = replace(spec, num_logprobs=min(_MOST_LOGPROBS, self._backend.target.vocab_size))
        stages = _ALL_STAGES._replace(top_p=True)
        self._run(self._key(rows, len(sequence.tokens), spec, stages), [sequence])
