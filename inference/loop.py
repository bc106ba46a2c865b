"""The decoding loop: draft, score, accept, commit, over a batch whose finished rows make room for waiting ones."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.graphs import Capture, Graphs, bucket, capturable
from drafthead.inference.rows import Request, Row
from drafthead.inference.sampling.acceptance import Rule, match
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.settings import Settings
from drafthead.inference.step import Design, Verdict, accept
from drafthead.inference.tree import Tree
from drafthead.inference.tuning.planner import Planner
from drafthead.targets.backends.tree import Backend


@dataclass(frozen=True)
class Progress:
    """What one target pass gave one row."""

    row: Row
    tokens: list[int]
    texts: list[str]  # for each token, the text that it made final
    drafted: int  # how many of the tokens, from the first, were drafts
    logits: Tensor | None  # if recording: [tokens, vocabulary], the raw logits that each token was chosen from
    nodes: int = 0  # positions that the target computed for it; 0 for a prompt's pass
    batch: int = 0  # rows that shared the pass; 0 for a prompt's


class Loop:
    """Rows in flight occupy the first rows of the caches.

    `record` names taps to keep for training. With `capture`, steps run as graphs where they can.
    """

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None = None,
        tree_nodes: int | None = None,
        rule: Rule = match,
        record: tuple[int, ...] = (),
        rank_scores: Tensor | None = None,
        lookup: bool = False,
        capture: Capture | None = None,
    ) -> None:
        self.backend, self.target, self.drafter = backend, backend.target, drafter
        self.tree_nodes, self.rule, self.record, self.rank_scores = tree_nodes, rule, record, rank_scores
        self.lookup, self.capture = lookup, capture
        self.graphs = Graphs(backend, drafter, rule, capture) if capture and capturable(backend, drafter) else None
        self.planner = Planner(backend, drafter, self.graphs, tree_nodes, rule, rank_scores, lookup)
        self.seconds: dict[str, float] = defaultdict(float)  # on the host's clock, by phase of the steps so far
        self._taps = drafter.taps if drafter else record
        self._held: dict[int, Row] = {}  # whose text each row of the caches holds, finished or not
        self._runs, self._clock = 0, 0.0

    def like(self, **changes: Any) -> "Loop":
        """Another on the same weights, with a cache of its own for the target. The drafter's is shared."""
        names = ("drafter", "tree_nodes", "rule", "rank_scores", "lookup", "capture")
        return Loop(self.backend.fresh(), **{name: getattr(self, name) for name in names} | changes)

    def forget(self) -> None:
        """The next prompts reuse nothing."""
        self._held.clear()

    def run(self, requests: Iterable[Request], settings: Settings, batch_size: int) -> Generator[Progress, None, None]:
        self._runs += 1
        run, waiting = self._runs, iter(requests)
        rows: list[Row] = []
        while True:
            try:
                with torch.inference_mode():
                    progress = self._advance(rows, waiting, settings, batch_size)
            except BaseException:  # Ctrl-C included: the caches may be half written
                self.forget()
                raise
            if not progress:
                return
            yield from progress
            if run != self._runs:
                if all(row.finish_reason for row in rows) and next(waiting, None) is None:
                    return
                raise DraftheadError("this stream was cut off by a later call: an engine serves one call at a time.")

    def _advance(self, rows: list[Row], waiting: Iterable[Request], settings: Settings, size: int) -> list[Progress]:
        """One target pass: over a waiting prompt if there is room for it, or else over the rows in flight."""
        free = next((place for place, row in enumerate(rows) if row.finish_reason), len(rows))
        if free < size and (request := next(iter(waiting), None)):
            row = Row(request, Detokenizer(self.target.decode, settings.stop), list(request.prompt))
            rows[free : free + 1] = [row]
            return [self._prefill(free, row, self._reusable(free, row), settings)]
        for place in reversed(range(len(rows))):
            if rows[place].finish_reason:
                last = rows.pop()
                if place < len(rows):
                    self._move(len(rows), place)
                    rows[place] = last
        for place, row in enumerate(rows):
            if len(row.tokens) - 1 == self.backend.reread_at:
                row.steps += 1
                return [self._prefill(place, row, 0, settings)]
        return self._step(rows, settings) if rows else []

    def _move(self, source: int, place: int) -> None:
        self._held[place] = self._held.pop(source)
        self.backend.move(source, place)
        if self.drafter and self._held[place].drafter_length:
            self.drafter.move(source, place)

    def _reusable(self, place: int, row: Row) -> int:
        if place not in self._held:
            return 0
        # One fewer than is shared, since a head's slot also depends on the next token.
        pairs = zip(self._held[place].tokens, row.tokens, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) - 1
        return self.backend.reusable(place, max(shared, 0), len(row.tokens))

    def _sampler(self, rows: list[Row], settings: Settings) -> Sampler:
        return Sampler(settings, rows, self.target.vocab_size, self.target.device)

    def _prefill(self, place: int, row: Row, reused: int, settings: Settings) -> Progress:
        logits, states = self.backend.prefill(place, row.tokens, reused, self._taps)
        sampler = self._sampler([row], settings)
        token = int(sampler.draw(sampler.process(logits), 0))
        text = row.append(token, settings.eos_ids)
        if self.record:
            row.states = [torch.cat(self._held[place].states)[:reused], states[0]] if reused else [states[0]]
        if self.drafter:
            held = self._held.get(place)
            behind = reused - held.drafter_length if held else 0
            row.unread = [torch.cat(held.unread)[:behind], states[0]] if held and behind > 0 else [states[0]]
            if self.planner.drafting:
                row.catch_up(self.drafter, place)
        self._held[place] = row
        return Progress(row, [token], [text], 0, logits[0] if self.record else None)

    def _lap(self, phase: str) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[phase] += self._clock - before

    def _draft(self, rows: list[Row], sampler: Sampler) -> Tree:
        return self.planner.draft(rows, sampler)

    def _replay(self, rows: list[Row], settings: Settings, design: Design) -> Verdict | None:
        if not self.graphs or not self.graphs.works:
            return None
        for spare in range(len(rows), bucket(len(rows))):
            self._held.pop(spare, None)
        return self.graphs.run(rows, settings, design)

    def _step(self, rows: list[Row], settings: Settings) -> list[Progress]:
        design = self.planner.plan(rows, settings)
        self._clock = time.perf_counter()
        drafter = self.drafter if design.shape.depth else None
        if drafter:
            for place, row in enumerate(rows):
                row.catch_up(drafter, place)
        verdict = replayed = self._replay(rows, settings, design)
        if verdict is None:
            sampler = self._sampler(rows, settings)
            tree = self._draft(rows, sampler)
            self._lap("draft")
            scored = self.backend.score(tree.tokens, tree.mask, self._taps)
            self._lap("score")
            verdict = accept(tree, scored, self.rule, sampler)
        results = verdict.summary.tolist()[: len(rows)]  # the step's one read by the host
        self._lap("graph" if replayed else "accept")

        self.planner.record(rows, [tokens[: lengths[0] - 1] for _, tokens, lengths in results])
        progress = [self._emit(rows, place, result, verdict, settings) for place, result in enumerate(results)]
        counts = [len(step.tokens) for step in progress]
        if replayed:
            assert self.graphs
            self.graphs.advance(counts, drafted=drafter is not None)
        else:
            self.backend.commit([result[0][:count] for result, count in zip(results, counts, strict=True)])
        self._lap("commit")
        if drafter and not replayed:
            drafter.observe(verdict.summary[:, 1], verdict.states, counts)
            self._lap("draft")
        elif self.drafter and not drafter:
            for row, states, count in zip(rows, verdict.states.clone(), counts, strict=False):
                row.unread.append(states[:count])
        return progress

    def _emit(self, rows: list[Row], place: int, result: Any, verdict: Verdict, settings: Settings) -> Progress:
        row, (path, tokens, (accepted, *_)) = rows[place], result
        texts = []
        for token in tokens[: min(accepted, self.backend.room(place))]:
            texts.append(row.append(token, settings.eos_ids))
            if row.finish_reason:
                break
        count = len(texts)
        row.steps += 1
        if self.record:
            row.states.append(verdict.states[place, :count].clone())
        recorded = verdict.logits[place, path[:count]] if self.record else None
        return Progress(row, tokens[:count], texts, min(count, accepted - 1), recorded, len(path), len(rows))
