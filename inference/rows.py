"""A request, and its state while it occupies a row of the batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from drafthead.inference.results import FinishReason
from drafthead.inference.text import Transcript


@dataclass(frozen=True)
class Request:
    index: int
    prompt: list[int]
    max_new_tokens: int  # at least 1, and within the context
    seed: int = 0


@dataclass
class Row:
    request: Request
    transcript: Transcript
    tokens: list[int]  # prompt and output; the target has read all but the last
    steps: int = 0
    finish_reason: FinishReason | None = None
    states: list[Tensor] = field(default_factory=list)  # if recorded: pieces of [len(tokens) - 1, taps * hidden]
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
