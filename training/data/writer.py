"""Has the target write examples, keeping the states and probabilities that it computes on the way."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from drafthead.inference.loop import Loop
from drafthead.inference.rows import Request, Row
from drafthead.inference.settings import Settings
from drafthead.targets.backends.reading import read_pieces
from drafthead.targets.backends.tree import Backend
from drafthead.training.data.store import Example
from drafthead.training.data.turns import Text, fit_prompt

TEACHER_TOP = 32  # the target's distribution is kept as this many likeliest tokens


def _top(logits: Tensor) -> tuple[Tensor, Tensor]:
    log_probs, ids = logits.float().log_softmax(-1).topk(min(TEACHER_TOP, logits.shape[-1]))
    return ids.int(), log_probs.half()


class Writer:
    """Work stops at a deadline on `time.monotonic`, and what is written by then is kept. No taps, no states."""

    def __init__(self, backend: Backend, taps: tuple[int, ...], batch_size: int, max_length: int) -> None:
        self.backend, self.target, self.taps = backend.fresh(), backend.target, taps
        self.batch_size, self.max_length = batch_size, max_length
        self.on_tokens: Callable[[int], object] = lambda count: None
        self.counts: Counter[str] = Counter()  # what was dropped or cut, by reason

    def fit(self, prompt: list[int], limit: int) -> list[int]:
        """The end of a prompt that would leave no room for `limit` tokens."""
        return fit_prompt(prompt, self.max_length - limit, self.counts)

    def _request(self, index: int, prompt: list[int], limit: int, seed: int) -> Request:
        return Request(index, self.fit(prompt, limit), limit, seed)

    def _example(self, text: Text, tops: Sequence[tuple[Tensor, Tensor]], states: list[Tensor]) -> Example:
        ids, log_probs = (torch.cat(parts).cpu() for parts in zip(*tops, strict=True))
        # bfloat16, because a residual stream can exceed float16's range.
        kept = torch.cat(states)[: len(text.tokens) - 1].to("cpu", torch.bfloat16) if self.taps else None
        return Example(torch.tensor(text.tokens), text.start, ids, log_probs, kept)

    def proceed(self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float) -> list[list[int]]:
        """Sampled continuations, without EOS."""
        eos, most = self.target.eos_ids, self.max_length // 2
        requests = [
            self._request(i, ids, min(limit, most), rng.getrandbits(62)) for i, (ids, limit) in enumerate(starts)
        ]
        results: list[list[int]] = [[] for _ in starts]
        settings = Settings(temperature=0.85, top_k=60, eos_ids=eos)
        for step in Loop(self.backend).run(requests, settings, self.batch_size):
            results[step.row.request.index] += [token for token in step.tokens if token not in eos]
            self.on_tokens(0)
            if time.monotonic() > deadline:
                break
        return results

    def answer(
        self, prompts: Sequence[list[int]], limit: int, temperature: float, rng: random.Random, deadline: float
    ) -> dict[int, Example]:
        """By the index of the prompt, in order. One that the deadline leaves unread gives nothing."""
        requests = [self._request(index, prompt, limit, rng.getrandbits(62)) for index, prompt in enumerate(prompts)]
        requests.sort(key=lambda request: len(request.prompt))  # attention costs every row as much as the longest
        settings = Settings(temperature=temperature, eos_ids=self.target.eos_ids)
        tops: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        rows: dict[int, Row] = {}
        examples: dict[int, Example] = {}

        def close(index: int) -> None:
            row = rows.pop(index)
            start, chosen = len(row.request.prompt), tops.pop(index)
            end = start + sum(len(ids) for ids, _ in chosen)
            examples[index] = self._example(Text(row.tokens[:end], start), chosen, row.states)

        # The loop hands over its logits only while it records some state.
        for step in Loop(self.backend, record=self.taps or (0,)).run(requests, settings, self.batch_size):
            assert step.logits is not None
            index = step.row.request.index
            rows[index] = step.row
            tops[index].append(_top(step.logits))
            self.on_tokens(len(step.tokens))
            if step.row.finish_reason:
                close(index)
            if time.monotonic() > deadline:
                break
        for index in list(rows):
            close(index)
        return dict(sorted(examples.items()))

    def read(self, texts: Sequence[Text], deadline: float) -> list[Example]:
        """Texts as they stand, with the target's view of each supervised token."""
        examples = []
        for text in texts:
            tops, states = [], []
            for piece in read_pieces(self.backend, text.tokens, text.start, self.taps):
                tops += [_top(part) for part in piece.logits[0].split(128)]
                states.append(piece.states[0])
            examples.append(self._example(text, tops, states))
            self.on_tokens(len(text.tokens) - text.start)
            if time.monotonic() > deadline:
                break
        return examples
