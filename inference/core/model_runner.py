"""Runs what the scheduler has decided: a prefill, or draft, verify and accept; then commits."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drafthead.inference.batch import Batch, Builder, DraftPlan, EngineConfig, StepResult
from drafthead.inference.core.kv_cache_manager import DenseRoom, Room, dense_caches
from drafthead.inference.core.prefill import prefill_chunk
from drafthead.inference.cuda.graphs import Graphs, capturable, scratch_slots
from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar_state import Guide, GuidedTree, guide_tree
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode import step
from drafthead.inference.spec_decode.costs import Work
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.planner import Planner
from drafthead.inference.spec_decode.rejection import Path
from drafthead.inference.spec_decode.search import TreeSearch
from drafthead.inference.spec_decode.step import Accepted, StepSpec
from drafthead.inference.spec_decode.topk import LookupChains
from drafthead.inference.spec_decode.tree import Tree
from drafthead.inference.spec_decode.tuner import Outcome
from drafthead.inference.state import PrefixCache, RequestState
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend, select_taps
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kv_cache.paged import PagedKVCache

# Nodes that grammars may add to a step. The rows of a batch have one size, and share them.
_MAX_FORCED = 16


@dataclass
class _Decoded:
    """A decode step between `run` and `commit`."""

    spec: StepSpec
    accepted: Accepted
    paths: list[Path]
    replayed: bool  # as a graph
    search: TreeSearch | None
    started: float


class Runner:
    """Holds by request id all that lies on the device. Nothing is final until `commit`."""

    def __init__(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        self.backend = backend
        self.drafter = drafter
        self.config = config
        self.planner = Planner(backend, drafter, config)
        self.graphs = (
            Graphs(backend, drafter, config)
            if config.capture and capturable(backend, drafter)
            else None
        )
        # On the host's clock, by phase of a decode step.
        self.seconds: dict[str, float] = defaultdict(float)
        self.states: dict[int, RequestState] = {}
        self._prefixes = PrefixCache(backend, drafter)
        self._dense_room = (
            DenseRoom(config.dense_slots, self._prefixes) if config.dense_slots else None
        )
        self.room: Room | None = None  # of a paged KV cache
        if isinstance(backend, TreeBackend) and isinstance(backend.cache, PagedKVCache):
            plans = self.planner.all_plans(1, sampling=False) + self.planner.all_plans(
                1, sampling=True
            )
            self.room = Room(
                backend.cache, self._prefixes, max(scratch_slots(plan, drafter) for plan in plans)
            )
        self._results: list[StepResult] = []
        self._decoded: _Decoded | None = None
        self._drafting = True  # whether the drafter took part in the last decode step
        self._clock = 0.0

    @property
    def captured(self) -> bool:
        return bool(self.graphs and self.graphs.works)

    def has_room(self, request: Request) -> bool:
        if self._dense_room:
            return not self._dense_room.must_wait(request, self.states.values())
        return self.room is None or not self.room.must_wait(request)

    def run(self, batch: Batch) -> list[StepResult]:
        if batch.phase == "prefill":
            self._results = [self._prefill_or_fail(request) for request in batch.requests]
        else:
            self._results = self._decode([self.states[request.id] for request in batch.requests])
        return self._results

    def commit(self, batch: Batch, counts: list[int]) -> None:
        """Makes each request's first `count` tokens final."""
        if batch.phase == "prefill" and self._results[0].error:
            return
        states = [self.states[request.id] for request in batch.requests]
        if self._decoded:
            self._commit_caches(self._decoded, states, counts)
            self._learn(self._decoded, states)
            self._decoded = None
        for state, result, count in zip(states, self._results, counts, strict=True):
            if count:
                state.extend(result.tokens[:count])
            if result.hidden_states is not None and batch.phase == "decode":
                state.recorded.append(result.hidden_states[:count])
            if self.drafter and (self._drafting or state.num_pending >= PREFILL_CHUNK):
                state.catch_up(self.drafter)

    def free(self, id: int) -> None:
        """Its caches are kept for the next request, which may begin alike."""
        if id in self.states:
            self._prefixes.add(self.states.pop(id))

    def clear(self) -> None:
        """Forgets every request, even in the middle of a step."""
        for id in list(self.states):
            self._drop(id)
        self._prefixes.clear()
        self._decoded = None

    def change_drafter(self, drafter: Drafter) -> None:
        """For one of the same shape, while no request runs. The tuner keeps what it knows."""
        self.drafter = drafter
        self._prefixes.change_drafter(drafter)

    def _drop(self, id: int) -> None:
        self.states.pop(id, None)
        self.backend.free(id)
        if self.drafter:
            self.drafter.free(id)

    def _taps(self, states: list[RequestState]) -> tuple[int, ...]:
        taps = set(self.drafter.taps if self.drafter else ())
        return tuple(sorted(taps.union(*(state.request.taps for state in states))))

    def _sampler(self, states: list[RequestState]) -> Sampler:
        target = self.backend.target
        fused = self.config.fused_sampling
        return Sampler(
            [state.sampling for state in states], target.vocab_size, target.device, fused
        )

    def _lap(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self._clock
        self._clock = now

    def _prefill_or_fail(self, request: Request) -> StepResult:
        """A prefill writes only to its own caches, so its failure need not end the others."""
        try:
            return self._prefill(request)
        except Exception as error:  # most likely, the prompt is too long for the memory
            self._drop(request.id)
            return StepResult([], error=error)

    def _prefill(self, request: Request) -> StepResult:
        state = self.states.get(request.id)
        num_reused = 0
        if state is None:
            target = self.backend.target
            running = dict(self.states) if self.config.copy_prefixes else {}
            if self.room:
                self.room.check(request)
            if self._dense_room:
                caches = dense_caches(self.backend, self.drafter)
                self._dense_room.admit(request, self.states.values(), caches)
            guide = Guide(request.params, target.vocab_size) if request.params.grammar else None
            state = RequestState(
                request, SamplingState(request, target.vocab_size, target.device), guide
            )
            self.states[request.id] = state
            num_reused = self._prefixes.take(state, running)
            if self.room:
                self.room.reserve(state)
        elif state.sampling.num_generated:
            state.start_over()
        result = prefill_chunk(
            self.backend, self.drafter, state, self._taps([state]), self.config.prefill_chunk
        )
        return replace(result, num_reused=num_reused)

    def _decode(self, states: list[RequestState]) -> list[StepResult]:
        self._clock = time.perf_counter()
        params = [state.request.params for state in states]
        sampling = any(one.temperature for one in params)
        plan = self.planner.plan(len(states), _mean_length(states), sampling, self.captured)
        num_logprobs = max(
            (one.logprobs for one in params if one.logprobs is not None), default=None
        )
        spec = StepSpec(plan, self._taps(states), num_logprobs)
        self._drafting = plan.depth > 0
        if self.drafter and self._drafting:
            for state in states:
                state.catch_up(self.drafter)

        # What the drafter has just caught up on is no cost of this plan.
        started = time.perf_counter()
        search = None
        guided = None
        # Its masks come from the host, in mid-step.
        has_grammar = any(state.guide for state in states)
        accepted = (
            self.graphs.run(states, spec)
            if self.graphs and self.captured and not has_grammar
            else None
        )
        replayed = accepted is not None
        if accepted is None:
            sampler = self._sampler(states)
            tree, search = self._draft(states, plan, sampler)
            if has_grammar:
                guided = self._guide(tree, states)
                tree = guided.tree
            self._lap("draft")
            output = self.backend.verify(_ids(states), tree.tokens, tree.mask, spec.taps)
            self._lap("score")
            accepted = step.accept(
                tree, output, spec, sampler, self.config, guided.forbidden if guided else None
            )
        paths, logprobs = accepted.read(num_logprobs is not None)
        del paths[len(states) :]  # a graph's padding
        if guided:
            paths = [
                _within(path, count) for path, count in zip(paths, guided.num_valid, strict=True)
            ]
        self._lap("graph" if replayed else "accept")
        self._decoded = _Decoded(spec, accepted, paths, replayed, search, started)
        return self._results_of(self._decoded, logprobs, states)

    def _draft(
        self, states: list[RequestState], plan: DraftPlan, sampler: Sampler
    ) -> tuple[Tree, TreeSearch | None]:
        device = self.backend.target.device
        roots = [state.tokens[-1] for state in states]
        lookups = [state.lookup() for state in states] if plan.lookup else None
        if plan.builder is Builder.SEARCH:
            search = TreeSearch(self.drafter, _ids(states), roots, plan, sampler, lookups)
            return search.tree, search
        chains = None
        if lookups:
            found = [lookup.ngrams.continuation(plan.lookup_length) for lookup in lookups]
            chains = LookupChains(
                tokens=torch.tensor([chain.tokens for chain in found], device=device),
                scores=torch.tensor([chain.scores for chain in found], device=device),
            )
        root_tokens = torch.tensor(roots, device=device)
        return step.draft(
            self.drafter, _ids(states), root_tokens, chains, plan, sampler, self.config
        ), None

    def _guide(self, tree: Tree, states: list[RequestState]) -> GuidedTree:
        is_plain = self.config.tree_nodes == 1 or not (self.drafter or self.config.lookup)
        max_forced = 0 if is_plain else max(_MAX_FORCED // len(states), 1)
        return guide_tree(
            tree, [state.guide for state in states], self.backend.target.vocab_size, max_forced
        )

    def _results_of(
        self, decoded: _Decoded, all_logprobs: Logprobs | None, states: list[RequestState]
    ) -> list[StepResult]:
        accepted = decoded.accepted
        results = []
        for index, (state, path) in enumerate(zip(states, decoded.paths, strict=True)):
            request = state.request
            tokens = path.tokens[: self.backend.room(request.id)]
            logprobs = None
            if all_logprobs and request.params.logprobs is not None:
                logprobs = all_logprobs.read(index, len(tokens), request.params.logprobs)
            hidden_states: Tensor | None = None
            if request.taps:
                own = accepted.hidden_states[index, : len(tokens)]
                hidden_states = select_taps(own, decoded.spec.taps, request.taps).clone()
            error = state.guide.error if state.guide else None
            num_drafted = len(path.tokens) - 1
            results.append(
                StepResult(
                    tokens, num_drafted, accepted.num_nodes, logprobs, hidden_states, error=error
                )
            )
        return results

    def _commit_caches(
        self, decoded: _Decoded, states: list[RequestState], counts: list[int]
    ) -> None:
        ids = _ids(states)
        if self.graphs and decoded.replayed:
            self.graphs.commit(ids, counts, self._drafting)
        else:
            self.backend.commit(
                ids, [path.nodes[:count] for path, count in zip(decoded.paths, counts, strict=True)]
            )
        self._lap("commit")
        if self.drafter is None:
            return
        hidden_states = select_taps(
            decoded.accepted.hidden_states, decoded.spec.taps, self.drafter.taps
        )
        if not self._drafting:
            for index, state in enumerate(states):
                state.hold(hidden_states[index, : counts[index]])
        elif not decoded.replayed:
            self.drafter.commit(ids, decoded.accepted.paths.tokens, hidden_states, counts)
            self._lap("draft")

    def _learn(self, decoded: _Decoded, states: list[RequestState]) -> None:
        """Tells the search and the tuner how the step went, before the requests have its tokens."""
        seconds = time.perf_counter() - decoded.started
        plan = decoded.spec.plan
        search = decoded.search
        emitted = [path.tokens for path in decoded.paths]
        if search:
            search.observe(emitted)
        if self.planner.tuner is None or (
            self.graphs and decoded.replayed and self.graphs.just_captured
        ):
            return
        guessed = 0
        if plan.lookup and plan.depth:
            for state, tokens in zip(states, emitted, strict=True):
                guessed += state.lookup().ngrams.num_guessed(tokens[:-1])
        levels = search.num_levels if search else plan.depth
        outcome = Outcome(
            work=Work(len(states), _mean_length(states), decoded.accepted.num_nodes, levels),
            seconds=seconds,
            accepted=sum(map(len, emitted)) / len(states) - 1,
            guessed=guessed / len(states),
            expected=search.expected if search and plan.prices.trees else None,
        )
        self.planner.tuner.record(outcome)


def _within(path: Path, num_nodes: int) -> Path:
    """Its part among a tree's first nodes."""
    nodes = [node for node in path.nodes if node < num_nodes]
    return Path(nodes, path.tokens[: len(nodes)])


def _ids(states: list[RequestState]) -> list[int]:
    return [state.request.id for state in states]


def _mean_length(states: list[RequestState]) -> float:
    return sum(len(state.tokens) for state in states) / len(states)
