"""Runs what the scheduler has decided: a prefill, or draft, verify and accept; then commits."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.prefill import prefill_output
from drafthead.inference.core.scheduler import Batch
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.cuda.graphs import Graphs
from drafthead.inference.outputs import StepOutput
from drafthead.inference.sampling.grammar_state import guide_tree
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.costs import Work
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.planner import MAX_FORCED, Planner
from drafthead.inference.spec_decode.proposer import propose
from drafthead.inference.spec_decode.rejection import Path
from drafthead.inference.spec_decode.search import TreeSearch
from drafthead.inference.spec_decode.step import Accepted, StepSpec, accept
from drafthead.inference.spec_decode.tuner import Outcome
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend, TargetOutput, select_taps
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import BLOCK_SIZE


class _Decoded(NamedTuple):
    """A decode step between `run` and `commit`."""

    spec: StepSpec
    batch: HostBatch  # the target's
    accepted: Accepted
    paths: list[Path]
    in_graph: bool
    search: TreeSearch | None
    started: float


class ModelRunner:
    """Runs the target and the drafter. A decode step changes no cached token until `commit`."""

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None,
        config: EngineConfig,
        planner: Planner,
        graphs: Graphs | None,
    ) -> None:
        self.backend = backend
        self.drafter = drafter
        self.config = config
        self.planner = planner
        self.graphs = graphs
        self.seconds: dict[str, float] = defaultdict(float)  # by phase of a decode step
        self._decoded: _Decoded | None = None
        self._clock = 0.0

    @property
    def captured(self) -> bool:
        return bool(self.graphs and self.graphs.works)

    def run(self, batch: Batch) -> list[StepOutput]:
        """Returns each request's output, before stops and limits have cut it."""
        if batch.phase == "prefill":
            return self._prefill(batch.sequences, batch.ends)
        return self._decode(batch.sequences)

    def commit(self, batch: Batch, outputs: list[StepOutput]) -> None:
        """Caches the tokens that the requests have kept."""
        if batch.phase == "decode":
            assert self._decoded
            self._commit_caches(self._decoded, batch.sequences, [len(x.tokens) for x in outputs])
            self._tell_tuner(self._decoded, batch.sequences)
            self._decoded = None
        for sequence, output in zip(batch.sequences, outputs, strict=True):
            if self.drafter and sequence.pending and not output.error:
                # A paused drafter reads late and in bulk. But until it has, no block can be shared.
                num_pending = sequence.target_kv.length - sequence.drafter_kv.length
                enough = BLOCK_SIZE if output.is_last else PREFILL_CHUNK
                if batch.phase == "prefill" or num_pending >= enough:
                    sequence.flush_pending(self.drafter)

    def _taps(self, sequences: list[Sequence]) -> tuple[int, ...]:
        taps = set(self.drafter.taps if self.drafter else ())
        return tuple(sorted(taps.union(*(sequence.request.taps for sequence in sequences))))

    def _lap(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self._clock
        self._clock = now

    def _prefill(self, sequences: list[Sequence], ends: list[int]) -> list[StepOutput]:
        """Prefills some texts. That writes only to their own blocks, so a failure ends one alone."""
        taps = self._taps(sequences)
        texts = [sequence.tokens[:end] for sequence, end in zip(sequences, ends, strict=True)]
        together = None
        if len(sequences) > 1:
            batch = HostBatch([sequence.target_kv for sequence in sequences])
            with suppress(Exception):  # each then tries alone, which shows whose fault it is
                together = self.backend.prefill_together(batch, texts, taps)
        outputs = []
        for row, (sequence, text) in enumerate(zip(sequences, texts, strict=True)):
            try:
                computed = together[row] if together else self._prefill_alone(sequence, text, taps)
                states = computed.hidden_states[0]
                if self.drafter:
                    sequence.defer(select_taps(states, taps, self.drafter.taps))
                if own := sequence.request.taps:
                    start = len(text) - len(states)
                    sequence.recorded.write(own, start, select_taps(states, taps, own))
                outputs.append(prefill_output(sequence, computed.logits))
            except Exception as error:  # most likely, the prompt is too long for the memory
                outputs.append(StepOutput(sequence.request.id, "prefill", [], error=error))
        return outputs

    def _prefill_alone(
        self, sequence: Sequence, text: list[int], taps: tuple[int, ...]
    ) -> TargetOutput:
        cached = sequence.target_kv
        if sequence.scores_prompt:
            return self.backend.prefill(cached, text, taps, len(text) - cached.length)
        graphs = None if sequence.prefills_alone else self.graphs
        replayed = graphs.prefill(cached, text, taps) if graphs else None
        return replayed or self.backend.prefill(cached, text, taps)

    def _decode(self, sequences: list[Sequence]) -> list[StepOutput]:
        self._clock = time.perf_counter()
        params = [sequence.request.params for sequence in sequences]
        sampling = any(one.temperature for one in params)
        for sequence in sequences:
            if sequence.known:
                chain = sequence.known.chain(sequence.tokens)
                sequence.lookup = sequence.lookup._replace(known=chain)
        known = [one.lookup.known for one in sequences if one.lookup.known.tokens]
        plan = self.planner.plan(
            len(sequences), _mean_length(sequences), sampling, self.captured, known
        )
        wanted_logprobs = [one.logprobs for one in params if one.logprobs is not None]
        spec = StepSpec(plan, self._taps(sequences), max(wanted_logprobs, default=None))
        if self.drafter and plan.depth:
            for sequence in sequences:
                sequence.flush_pending(self.drafter)

        started = (
            time.perf_counter()
        )  # what the drafter has just caught up on is no cost of this plan
        # A grammar's masks come from the host in mid-step, which a graph cannot wait for.
        has_grammar = any(one.grammar for one in params)
        accepted = self.graphs.decode(sequences, spec) if self.graphs and not has_grammar else None
        in_graph = accepted is not None
        search = num_valid = None
        batch = HostBatch([sequence.target_kv for sequence in sequences])
        if accepted is None:
            accepted, search, num_valid = self._eager_step(sequences, batch, spec, has_grammar)
        paths, logprobs = accepted.read(spec.num_logprobs is not None)
        del paths[len(sequences) :]  # a graph's padding
        if num_valid:
            paths = [path.within(count) for path, count in zip(paths, num_valid, strict=True)]
        self._lap("graph" if in_graph else "accept")
        self._decoded = _Decoded(spec, batch, accepted, paths, in_graph, search, started)
        return [
            self._output(self._decoded, logprobs, row, one) for row, one in enumerate(sequences)
        ]

    def _eager_step(
        self, sequences: list[Sequence], batch: HostBatch, spec: StepSpec, has_grammar: bool
    ) -> tuple[Accepted, TreeSearch | None, list[int] | None]:
        """Drafts, verifies and accepts. Under grammars, it also says how many nodes are valid."""
        target = self.backend.target
        states = [sequence.sampling for sequence in sequences]
        sampler = Sampler(states, target.vocab_size, target.device, self.config.fused_sampling)
        tree, search = propose(
            self.drafter,
            HostBatch([sequence.drafter_kv for sequence in sequences]),
            [sequence.tokens[-1] for sequence in sequences],
            spec.plan,
            sampler,
            [sequence.updated_lookup() for sequence in sequences] if spec.plan.lookup else None,
        )
        forbidden = num_valid = None
        if has_grammar:
            is_plain = self.config.tree_nodes == 1 or not (self.drafter or self.config.lookup)
            max_forced = 0 if is_plain else max(MAX_FORCED // len(sequences), 1)
            grammars = [sequence.grammar for sequence in sequences]
            tree, forbidden, num_valid = guide_tree(tree, grammars, target.vocab_size, max_forced)
        self._lap("draft")
        output = self.backend.verify(batch, tree.tokens, tree.mask, spec.taps)
        self._lap("verify")
        accepted = accept(tree, output, spec, sampler, self.config.acceptance, forbidden)
        return accepted, search, num_valid

    def _output(
        self, decoded: _Decoded, logprobs: Logprobs | None, row: int, sequence: Sequence
    ) -> StepOutput:
        request = sequence.request
        path = decoded.paths[row]
        tokens = path.tokens[: self.backend.max_path_length(sequence.target_kv)]
        num_drafted = len(path.tokens) - 1
        output = StepOutput(request.id, "decode", tokens, num_drafted, decoded.accepted.num_nodes)
        if logprobs and request.params.logprobs is not None:
            output.logprobs = logprobs.read(row, len(tokens), request.params.logprobs)
        if request.taps:
            states = decoded.accepted.hidden_states[row, : len(tokens)]
            output.hidden_states = select_taps(states, decoded.spec.taps, request.taps).clone()
            sequence.recorded.write(request.taps, sequence.target_kv.length, output.hidden_states)
        if sequence.grammar:
            output.error = sequence.grammar.error
        return output

    def _commit_caches(
        self, decoded: _Decoded, sequences: list[Sequence], counts: list[int]
    ) -> None:
        batch = decoded.batch
        if decoded.in_graph:  # it has moved the paths already
            batch.advance(counts)
        else:
            paths = [path.nodes[:count] for path, count in zip(decoded.paths, counts, strict=True)]
            self.backend.commit(batch, paths)
        self._lap("commit")
        if self.drafter is None:
            return
        accepted = decoded.accepted
        batch = HostBatch([sequence.drafter_kv for sequence in sequences])
        states = select_taps(accepted.hidden_states, decoded.spec.taps, self.drafter.taps)
        if not decoded.spec.plan.depth:
            for row, sequence in enumerate(sequences):
                sequence.defer(states[row, : counts[row]])
        elif decoded.in_graph:
            batch.advance(counts)
        else:
            self.drafter.commit(batch, accepted.paths.tokens, states, counts)
            self._lap("draft")

    def _tell_tuner(self, decoded: _Decoded, sequences: list[Sequence]) -> None:
        """Tells the search and the tuner how the step went."""
        seconds = time.perf_counter() - decoded.started
        plan = decoded.spec.plan
        search = decoded.search
        emitted = [path.tokens for path in decoded.paths]
        if search:
            search.observe(emitted)
        was_checked = decoded.in_graph and self.graphs and self.graphs.just_checked
        if self.planner.tuner is None or was_checked:
            return
        ordinary = [
            (sequence.lookup.ngrams, tokens[:-1])
            for sequence, tokens in zip(sequences, emitted, strict=True)
            if not sequence.lookup.known.tokens
        ]
        count = len(ordinary)
        guessed = 0
        if plan.lookup and plan.depth:  # the index still ends where it did for the draft
            guessed = sum(ngrams.num_guessed(drafts) for ngrams, drafts in ordinary)
        levels = search.num_levels if search else plan.depth
        outcome = Outcome(
            work=Work(len(sequences), _mean_length(sequences), decoded.accepted.num_nodes, levels),
            seconds=seconds,
            accepted=sum(len(drafts) for _, drafts in ordinary) / count if count else None,
            guessed=guessed / max(count, 1),
            expected=search.expected
            if search and plan.costs.trees and count == len(sequences)
            else None,
        )
        self.planner.tuner.record(outcome)


def _mean_length(sequences: list[Sequence]) -> float:
    return sum(len(sequence.tokens) for sequence in sequences) / len(sequences)
