"""A request, and its state while it occupies a row of the batch."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from drafthead._errors import DraftheadError
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.ngram import NgramIndex
from drafthead.inference.results import FinishReason
from drafthead.inference.settings import check_number
from drafthead.targets.target import Target


@dataclass(frozen=True)
class Request:
    index: int
    prompt: list[int]
    max_new_tokens: int  # at least 1, and within the context
    seed: int = 0


def make_requests(target: Target, prompts: Any, max_new_tokens: int, seed: Any) -> list[Request]:
    check_number("max_new_tokens", max_new_tokens, 1, whole=True)
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if prompts and isinstance(prompts[0], Mapping | Integral):
        prompts = [prompts]
    seed = secrets.randbits(63) if seed is None else seed
    seeds = [int(seed) + index for index in range(len(prompts))] if isinstance(seed, Integral) else seed
    if not isinstance(seeds, Sequence) or len(seeds) != len(prompts) or not all(isinstance(s, Integral) for s in seeds):
        raise DraftheadError(f"seed must be a whole number, or a list of {len(prompts)}: one for each prompt.")
    requests = []
    for index, prompt in enumerate(prompts):
        tokens = target.encode(prompt)
        if len(tokens) >= target.context:
            raise DraftheadError(
                f"{f'prompt {index}' if len(prompts) > 1 else 'the prompt'} has {len(tokens)} tokens, which leaves no "
                f"room for an answer in the context of {target.name} ({target.context} tokens). Shorten it."
            )
        requests.append(Request(index, tokens, min(max_new_tokens, target.context - len(tokens)), int(seeds[index])))
    return requests


@dataclass
class Row:
    request: Request
    transcript: Detokenizer
    tokens: list[int]  # prompt and output; the target has read all but the last
    steps: int = 0
    finish_reason: FinishReason | None = None
    states: list[Tensor] = field(default_factory=list)  # if recorded: pieces of [len(tokens) - 1, taps * hidden]
    unread: list[Tensor] = field(default_factory=list)  # pieces of the newest states, which the drafter has yet to read
    _suffixes: NgramIndex | None = None
    _counts: Tensor | None = None
    _counted: int = 0

    @property
    def emitted(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def append(self, token: int, eos_ids: frozenset[int]) -> str:
        """Emits a token, notes whether it ends the row, and returns the text that has become final."""
        self.tokens.append(token)
        eos, capped = token in eos_ids, self.emitted >= self.request.max_new_tokens
        text = self.transcript.push(None if eos else token, last=eos or capped)
        self.finish_reason = "stop" if eos or self.transcript.stopped else "length" if capped else None
        return text

    @property
    def drafter_length(self) -> int:
        return len(self.tokens) - 1 - sum(len(piece) for piece in self.unread)

    def catch_up(self, drafter: Drafter, place: int) -> None:
        if self.unread:
            drafter.prefill(place, self.tokens, torch.cat(self.unread)[None])
            self.unread = []

    def suffixes(self) -> NgramIndex:
        self._suffixes = self._suffixes or NgramIndex()
        self._suffixes.extend(self.tokens[self._suffixes.size :])
        return self._suffixes

    def counts(self, vocab_size: int, device: torch.device) -> Tensor:
        """[2, vocabulary]: how often each token is in the prompt, and in the output."""
        if self._counts is None:
            self._counts = torch.zeros(2, vocab_size, device=device)
        boundary = len(self.request.prompt)
        fresh = [(i >= boundary) * vocab_size + self.tokens[i] for i in range(self._counted, len(self.tokens))]
        index = torch.tensor(fresh, dtype=torch.long, device=device)
        self._counts.view(-1).index_add_(0, index, self._counts.new_ones(len(fresh)))
        self._counted = len(self.tokens)
        return self._counts
