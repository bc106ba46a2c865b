"""`Teacher`: all that training asks of the target, wherever that runs."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from drafthead.targets.backends.base import Taps
from drafthead.targets.target import Target
from drafthead.training.data.generation.turns import Text, fit_prompt
from drafthead.training.data.store import Example

TEACHER_TOP = 32  # the target's distribution is kept as this many likeliest tokens
_ROWS_AT_ONCE = 128  # of logits in float32


def top_logprobs(pieces: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the ids and logprobs of the likeliest tokens, from pieces of logits [tokens, vocab]."""
    tops = [
        rows.float().log_softmax(-1).topk(min(TEACHER_TOP, rows.shape[-1]))
        for piece in pieces
        for rows in piece.split(_ROWS_AT_ONCE)
    ]
    return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])


def example_of(text: Text, top_ids: Tensor, top_logprobs: Tensor, states: list[Tensor]) -> Example:
    # bfloat16, because a residual stream can exceed float16's range.
    kept = torch.cat(states).to("cpu", torch.bfloat16) if states else None
    tops = top_ids.cpu().int(), top_logprobs.cpu().half()
    return Example(torch.tensor(text.tokens), text.start, *tops, kept, text.images is not None)


class Teacher(ABC):
    """Has the target make examples, and compute their hidden states.

    Work stops at a deadline on `time.monotonic`, and what is done by then is kept.
    """

    supports_trees: bool  # whether the engine will verify trees on this target
    summary: str

    def __init__(self, target: Target, taps: tuple[int, ...], max_length: int) -> None:
        self.target = target
        self.taps = taps  # those that new examples keep, which may be none
        self.max_length = max_length
        self.on_tokens: Callable[[int], object] = lambda count: None
        self.counts: Counter[str] = Counter()  # what was dropped or cut, by reason

    def fit(self, prompt: list[int], limit: int) -> list[int]:
        """Cuts the start off a prompt that would leave no room for `limit` tokens."""
        return fit_prompt(prompt, self.max_length - limit, self.counts)

    @abstractmethod
    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        """Samples a continuation of each start, up to its own limit and without EOS."""

    @abstractmethod
    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        """Answers the prompts, and returns the examples by the index of their prompt.

        A prompt that the deadline leaves unread gives nothing.
        """

    @abstractmethod
    def read(self, texts: Sequence[Text], deadline: float) -> list[Example]:
        """Makes examples of texts as they stand, with the target's logprobs for each answer.

        The deadline may leave out the last ones.
        """

    @abstractmethod
    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        """Returns [tokens, taps * hidden] for each text."""

    @abstractmethod
    def prefetch(self, texts: Iterable[list[int]]) -> None:
        """Says which texts `hidden_states` will get next, in case that work can start now."""

    @abstractmethod
    def stop_generating(self) -> None:
        """Frees what only generating needs."""

    @abstractmethod
    def close(self) -> None: ...
