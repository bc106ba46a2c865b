"""The engine without its conveniences: add requests, abort them, and step.

For one thread at a time.
"""

from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import torch

from drafthead.inference.batch import EngineConfig, StepOutput
from drafthead.inference.core.model_runner import Runner
from drafthead.inference.core.scheduler import Scheduler
from drafthead.inference.cuda.warm_up import warm_up
from drafthead.inference.request import Request
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.head_drafter import HeadDrafter
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.tree import TreeBackend


class EngineCore:
    def __init__(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        """It shares the weights of `backend` and `drafter`, and has caches of its own."""
        self._start(backend, drafter, config)

    def _start(self, backend: Backend, drafter: Drafter | None, config: EngineConfig) -> None:
        self.target = backend.target
        self.backend = backend.fresh()
        self.drafter = drafter.fresh() if drafter else None
        if config.pool:
            assert isinstance(backend, TreeBackend)
            self.backend = backend.on_pages(config.pool)
            if isinstance(self.drafter, HeadDrafter):
                self.drafter.share_pages(self.backend.cache)
        self.config = config
        self.lossy = config.acceptance == "typical"
        self.runner = Runner(self.backend, self.drafter, config)
        self.scheduler = Scheduler(
            self.target, config, backend.reread_at, self.lossy, self.runner.has_room
        )
        if config.pool:
            warm_up(self.runner)

    def with_config(self, **changes: Any) -> "EngineCore":
        return EngineCore(self.backend, self.drafter, replace(self.config, **changes))

    def without_drafter(self, lookup: bool = False) -> "EngineCore":
        """Plain decoding, or prompt lookup alone."""
        return EngineCore(self.backend, None, replace(self.config, lookup=lookup, rank_scores=None))

    def swap_drafter(self, drafter: Drafter) -> None:
        """Takes a first head, or new weights and a new vocabulary for the one that it has.

        No request may be unfinished.
        """
        assert not self.scheduler.unfinished
        if self.drafter is None:  # plans, pages and graphs all change
            self.clear()
            self._start(self.backend, drafter, self.config)
            return
        if self.runner.graphs or self.config.pool:  # they hold the old head's addresses
            assert isinstance(self.drafter, HeadDrafter)
            assert isinstance(drafter, HeadDrafter)
            self.drafter.copy_weights(drafter)
        else:
            self.drafter = drafter.fresh()
        self.runner.change_drafter(self.drafter)

    @property
    def summary(self) -> str:
        sources = [self.drafter.name] if self.drafter else []
        if self.config.lookup:
            sources.append("prompt lookup")
        parts = [
            f"drafts from {' and '.join(sources)}" if sources else "no drafts",
            f"verifies {self.backend.summary}",
        ]
        if self.runner.room:
            parts.append(f"a paged KV cache of {self.runner.room.max_length:,} tokens")
        if self.runner.captured:
            parts.append("CUDA graphs")
        if self.lossy:
            parts.append("LOSSY typical acceptance")
        return f"{self.target.name} in {self.target.precision} on {self.target.device}: {'; '.join(parts)}"

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, id: int) -> None:
        """The request gives no further output, and no `Completion`."""
        self.scheduler.abort(id)
        self.runner.free(id)

    def clear(self) -> None:
        """Drops every request, and every cached prefix."""
        self.scheduler.clear()
        self.runner.clear()

    @torch.inference_mode()
    def step(self) -> list[StepOutput]:
        """One target pass. It gives no output if there is nothing to do.

        What fails for one request alone is its output's `error`. An error that is raised ends them
        all.
        """
        try:
            batch = self.scheduler.schedule()
            if batch is None:
                return []
            results = self.runner.run(batch)
            outputs = self.scheduler.update(batch, results)
            self.runner.commit(batch, [len(output.tokens) for output in outputs])
            for output in outputs:
                if output.is_last:
                    self.runner.free(output.request_id)
            return outputs
        except BaseException:  # Ctrl-C included: the caches may be half written
            self.clear()
            raise

    def run(self, requests: Iterable[Request]) -> Generator[StepOutput, None, None]:
        """For a caller that has the core to itself. Leaving early aborts what is unfinished."""
        try:
            for request in requests:
                self.add(request)
            while outputs := self.step():
                for output in outputs:
                    if output.error:
                        raise output.error
                    if output.tokens:
                        yield output
        finally:
            for id in self.scheduler.unfinished:
                self.abort(id)
