"""The decoding loop: draft, score, accept, commit, over a batch whose finished rows make room for waiting ones."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead.heads.layers import select
from drafthead.inference.acceptance import Rule, longest_path, match, ratio
from drafthead.inference.drafters import Drafter
from drafthead.inference.growth import Shape, grow_tree, sample_chain
from drafthead.inference.pacing import Pacer, default_nodes
from drafthead.inference.rows import Request, Row
from drafthead.inference.sampling import Sampler
from drafthead.inference.settings import Settings
from drafthead.inference.text import Transcript
from drafthead.inference.tree import Tree
from drafthead.targets.scorers import Scorer


@dataclass(frozen=True)
class Progress:
    """What one target pass gave one row."""

    row: Row
    tokens: list[int]
    texts: list[str]  # for each token, the text that it made final
    drafted: int  # how many of the tokens, from the first, were drafts
    logits: Tensor | None  # if recording: [tokens, vocabulary], the raw logits that each token was chosen from


class Loop:
    """Rows in flight occupy the first rows of the caches. `record` names taps to keep for training."""

    def __init__(
        self,
        scorer: Scorer,
        drafter: Drafter | None = None,
        tree_nodes: int | None = None,
        rule: Rule = match,
        record: tuple[int, ...] = (),
        rank_scores: Tensor | None = None,
    ) -> None:
        self.scorer, self.target, self.drafter = scorer, scorer.target, drafter
        self.tree_nodes, self.rule, self.record, self.rank_scores = tree_nodes, rule, record, rank_scores
        self._taps = drafter.taps if drafter else record
        self._held: dict[int, Row] = {}  # whose text each row of the caches holds, finished or not
        self._runs, self._pacer = 0, Pacer()

    def forget(self) -> None:
        """The next prompts reuse nothing."""
        self._held.clear()

    def run(self, requests: Iterable[Request], settings: Settings, batch_size: int) -> Generator[Progress, None, None]:
        self._runs, self._pacer = self._runs + 1, Pacer()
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
            row = Row(request, Transcript(self.target.decode, settings.stop), list(request.prompt))
            rows[free : free + 1] = [row]
            return [self._prefill(free, row, self._reusable(free, row), settings)]
        for place in reversed(range(len(rows))):
            if rows[place].finish_reason:
                last = rows.pop()
                if place < len(rows):
                    self._move(len(rows), place)
                    rows[place] = last
        for place, row in enumerate(rows):
            if len(row.tokens) - 1 == self.scorer.reread_at:
                row.steps += 1
                return [self._prefill(place, row, 0, settings)]
        return self._step(rows, settings) if rows else []

    def _move(self, source: int, place: int) -> None:
        self._held[place] = self._held.pop(source)
        self.scorer.move(source, place)
        if self.drafter:
            self.drafter.move(source, place)

    def _reusable(self, place: int, row: Row) -> int:
        if place not in self._held:
            return 0
        # One fewer than is shared, since a head's slot also depends on the next token.
        pairs = zip(self._held[place].tokens, row.tokens, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) - 1
        return self.scorer.reusable(place, max(shared, 0), len(row.tokens))

    def _sampler(self, rows: list[Row], settings: Settings) -> Sampler:
        return Sampler(settings, rows, self.target.vocab_size, self.target.device)

    def _prefill(self, place: int, row: Row, reused: int, settings: Settings) -> Progress:
        logits, states = self.scorer.prefill(place, row.tokens, reused, self._taps)
        sampler = self._sampler([row], settings)
        token = int(sampler.draw(sampler.process(logits), 0))
        text = row.append(token, settings.eos_ids)
        if self.record:
            row.states = [torch.cat(self._held[place].states)[:reused], states[0]] if reused else [states[0]]
        if self.drafter:
            self.drafter.prefill(place, row.tokens, states)
        self._held[place] = row
        return Progress(row, [token], [text], 0, logits[0] if self.record else None)

    def _branches(self, greedy: bool) -> bool:
        return self.scorer.trees and (greedy or self.rule is not ratio)

    def nodes(self, rows: int, greedy: bool) -> int:
        """The size of each row's tree."""
        if self.drafter is None:
            return 1
        return self.tree_nodes or default_nodes(rows, self._branches(greedy), self.target.device)

    def _draft(self, rows: list[Row], sampler: Sampler) -> Tree:
        device = self.target.device
        roots = torch.tensor([row.tokens[-1] for row in rows], device=device)
        nodes = 1 if self._pacer.resting and not self.tree_nodes else self.nodes(len(rows), sampler.greedy)
        if self.drafter is None or nodes == 1:
            return Tree.chain(roots[:, None])
        if self.rule is ratio and not sampler.greedy:
            return sample_chain(self.drafter, roots, nodes, sampler)
        return grow_tree(
            self.drafter, roots, Shape.of(nodes, self._branches(sampler.greedy), device, self.rank_scores), sampler
        )

    def _step(self, rows: list[Row], settings: Settings) -> list[Progress]:
        sampler = self._sampler(rows, settings)
        tree = self._draft(rows, sampler)
        logits, states = self.scorer.score(tree.tokens, tree.mask, self._taps)
        path, emitted, length = longest_path(tree, *self.rule(tree, sampler.process(logits, tree), sampler))
        states = select(states, path)

        progress, paths = [], []
        # The step's one read by the host.
        results = torch.stack([path, emitted, length[:, None].expand_as(path)], 1).tolist()
        for place, (row, (nodes, tokens, (accepted, *_))) in enumerate(zip(rows, results, strict=True)):
            texts = []
            for token in tokens[: min(accepted, self.scorer.room(place))]:
                texts.append(row.append(token, settings.eos_ids))
                if row.finish_reason:
                    break
            count = len(texts)
            row.steps += 1
            paths.append(nodes[:count])
            if self.record:
                row.states.append(states[place, :count].clone())
            recorded = logits[place, nodes[:count]] if self.record else None
            progress.append(Progress(row, tokens[:count], texts, min(count, accepted - 1), recorded))

        self.scorer.commit(paths)
        self._pacer.record([len(nodes) for nodes in paths], drafted=tree.tokens.shape[1] > 1)
        if self.drafter:
            self.drafter.observe(emitted, states, [len(nodes) for nodes in paths])
        return progress
