"""The engine without its conveniences: add requests, abort them, and step."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import torch

from drafthead.inference.arguments import fit_context
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.block_pool import BlockPool
from drafthead.inference.core.capacity import kv_cache_tokens
from drafthead.inference.core.detokenizer import detokenizers
from drafthead.inference.core.kv_cache_manager import KVCacheManager
from drafthead.inference.core.model_runner import ModelRunner
from drafthead.inference.core.scheduler import Batch, Scheduler
from drafthead.inference.core.sequence import RequestGroup, Sequence
from drafthead.inference.cuda.graphs import Graphs
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.known import EarlierAnswers, KnownTexts
from drafthead.inference.spec_decode.planner import Planner
from drafthead.inference.spec_decode.select import try_kernels
from drafthead.targets.backends.base import Backend
from drafthead.targets.kv_cache.cache import blocks_for


class EngineCore:
    """Joins a scheduler, a KV cache manager and a model runner. One thread at a time may use it."""

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None,
        config: EngineConfig,
        pool: BlockPool | None = None,
    ) -> None:
        self.target = backend.target
        self.backend = backend
        self.config = config
        self.lossy = config.acceptance == "typical"
        self._new_detokenizer = detokenizers(self.target)
        self._answers = EarlierAnswers(config.share_answers)
        self._start(drafter, pool)

    def _start(self, drafter: Drafter | None, pool: BlockPool | None) -> None:
        backend = self.backend
        config = self.config
        planner = Planner(
            config, drafter, self.target.device, backend.supports_trees, self.target.sizes
        )
        lookahead = planner.num_lookahead_slots
        if pool is None:
            num_blocks = blocks_for(kv_cache_tokens(backend, drafter, config) + lookahead)
            max_idle = config.max_idle_tokens and blocks_for(config.max_idle_tokens)
            pool = BlockPool(num_blocks, max_idle)
        manager = KVCacheManager(pool, backend, drafter, lookahead, config)
        graphs = None
        if config.capture and backend.capturable and (drafter is None or drafter.capturable):
            graphs = Graphs(backend, drafter, config, manager, planner)
        self.runner = ModelRunner(backend, drafter, config, planner, graphs)
        # Last, so that a swap that fails leaves the engine as it was.
        self.drafter = drafter
        self.kv_cache_manager = manager
        self.scheduler = Scheduler(backend, manager, config)

    def with_drafter(self, drafter: Drafter | None, **changes: Any) -> "EngineCore":
        """Makes another core on the same weights and the same pool of blocks, for a comparison."""
        config = replace(self.config, **changes)
        return EngineCore(self.backend, drafter, config, self.kv_cache_manager.pool)

    def with_config(self, **changes: Any) -> "EngineCore":
        return self.with_drafter(self.drafter, **changes)

    def without_drafter(self, lookup: bool = False) -> "EngineCore":
        """Makes a core that decodes plainly, or with prompt lookup alone."""
        return self.with_drafter(None, lookup=lookup, fixed_tree=False)

    def swap_drafter(self, drafter: Drafter) -> None:
        """Takes a first head, or new weights for the one that it has.

        Running requests are preempted, so that the new head reads their texts when they go on.
        """
        self.scheduler.preempt_all()
        if self.drafter is None:  # plans, buffers and graphs all change
            groups = self.scheduler.groups
            self.kv_cache_manager.clear()
            try_kernels(drafter, self.backend)
            self._start(drafter, self.kv_cache_manager.pool)
            for group in groups:
                self.scheduler.add(group)
        else:
            self.drafter = self.runner.drafter = self.drafter.replaced_by(drafter)
            self.kv_cache_manager.drafter_has_changed()

    @property
    def summary(self) -> str:
        target = self.target
        sources = [self.drafter.name] if self.drafter else []
        if self.config.lookup:
            sources.append("prompt lookup")
        parts = [
            f"drafts from {' and '.join(sources)}" if sources else "no drafts",
            f"verifies {self.backend.summary}",
            f"a KV cache of {self.kv_cache_manager.max_length:,} tokens",
        ]
        states = self.kv_cache_manager.states
        if states and 0 < states.num_places < self.config.max_batch_size:
            parts.append(f"recurrent states for a batch of {states.num_places}")
        if target.device.type == "cpu":
            parts.append(f"threads: {torch.get_num_threads()}")
        if self.runner.captured:
            parts.append("CUDA graphs")
        if target.fallbacks.dropped:
            parts.append(f"without {', '.join(dict.fromkeys(target.fallbacks.dropped))}")
        if self.lossy:
            parts.append("LOSSY typical acceptance")
        return f"{target.name} in {target.precision} on {target.device}: {'; '.join(parts)}"

    def fit(self, request: Request, label: str = "the prompt") -> Request:
        """Cuts `max_new_tokens` to what the context and the KV cache leave, or refuses the prompt."""
        return fit_context(self.target, request, label, self.kv_cache_manager.max_length)

    def group(self, requests: Iterable[Request], batch_size: int | None = None) -> RequestGroup:
        """Readies the requests of one call for the scheduler. Any thread may do this."""
        group = RequestGroup(batch_size)
        for request in map(self.fit, requests):
            detokenizer = self._new_detokenizer(request)
            group.waiting.append(Sequence(request, group, self.target, detokenizer))
        return group

    def add(self, requests: Iterable[Request]) -> RequestGroup:
        """Queues the requests of one call. Steps leave their outputs in the group that it returns."""
        group = self.group(requests)
        self.scheduler.add(group)
        return group

    def abort(self, group: RequestGroup) -> None:
        """Ends a group's requests, which give no further output and no `Completion`."""
        self.scheduler.abort(group)

    def clear(self, error: BaseException | None = None) -> None:
        """Ends every request, with an error if one is given, and forgets every prefix and answer."""
        for group in list(self.scheduler.groups):
            group.error = error
            self.abort(group)
        self.kv_cache_manager.clear()
        self._answers.clear()

    @torch.inference_mode()
    def step(self) -> bool:
        """Runs one target pass, and returns whether there was one to run.

        What fails for one request alone is its output's `error`. An error that is raised ends all.
        """
        try:
            batch = self.scheduler.schedule()
            if batch:
                self._run_batch(batch)
            return batch is not None
        except BaseException as error:  # Ctrl-C included: the caches may be half written
            self.clear(error)
            raise

    def _run_batch(self, batch: Batch) -> None:
        sequences = batch.sequences
        try:
            outputs = self.runner.run(batch)
        except torch.OutOfMemoryError as error:
            if not self.backend.supports_trees:  # its states may have moved on
                raise
            shortage = error.with_traceback(None)  # whose frames hold the step's tensors
        else:
            return self._commit(batch, outputs)
        if half := len(sequences) // 2:  # a decode step has changed nothing, so each half retries
            self._run_batch(batch._replace(sequences=sequences[:half]))
            self._run_batch(batch._replace(sequences=sequences[half:]))
        else:
            (alone,) = sequences
            alone.group.outputs.append(StepOutput(alone.request.id, "decode", [], error=shortage))
            self.scheduler.finish(alone)

    def _commit(self, batch: Batch, outputs: list[StepOutput]) -> None:
        for sequence, output in zip(batch.sequences, outputs, strict=True):
            sequence.append(output, self.lossy)
        self.runner.commit(batch, outputs)
        for sequence, output in zip(batch.sequences, outputs, strict=True):
            sequence.group.outputs.append(output)
            if not output.error:
                self.kv_cache_manager.share_full_blocks(sequence)
            if output.is_last:
                self.scheduler.finish(sequence)
                if output.completion and self.config.draws_on_answers:
                    self._answers.add(sequence.request, output.completion.token_ids)
            elif batch.phase == "prefill" and sequence.num_generated == 1:
                answers = self._answers.follower(sequence.request)
                if answers or sequence.request.prediction:
                    sequence.known = KnownTexts(sequence.request, answers)

    def run(self, requests: Iterable[Request]) -> Generator[StepOutput, None, None]:
        """Yields the outputs that have tokens. Leaving early aborts what is unfinished."""
        group = self.add(requests)
        try:
            while self.step():
                while group.outputs:
                    output = group.outputs.popleft()
                    if output.error:
                        raise output.error
                    if output.tokens:
                        yield output
        finally:
            self.abort(group)
