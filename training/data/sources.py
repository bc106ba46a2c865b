"""What goes into each round of writing: the target's own prompts, or the user's rows."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from drafthead._errors import DraftheadError
from drafthead.targets.target import Target
from drafthead.training.data.rows import DataRow
from drafthead.training.data.self_prompts import write_prompts
from drafthead.training.data.writer import Writer


class Work(NamedTuple):
    prompts: list[list[int]]  # for the target to answer
    texts: list[list[int]]  # for it to read


class Source(ABC):
    @abstractmethod
    def held_out(self, count: int, rng: random.Random, deadline: float) -> list[list[int]]:
        """Prompts that are never trained on."""

    @abstractmethod
    def round(self, index: int, count: int, rng: random.Random, deadline: float) -> Work | None:
        """None once the source has run dry."""


class OwnPrompts(Source):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def held_out(self, count: int, rng: random.Random, deadline: float) -> list[list[int]]:
        deadline -= (deadline - time.monotonic()) * 0.6 if deadline < float("inf") else 0  # most is for the answers
        return write_prompts(self.writer.target, lambda starts: self.writer.proceed(starts, rng, deadline), count, rng)

    def round(self, index: int, count: int, rng: random.Random, deadline: float) -> Work:
        return Work(self.held_out(count, rng, deadline), [])


def row_prompts(row: DataRow, target: Target) -> list[list[int]]:
    """A prompt for each place in a conversation where the assistant speaks, or is about to."""
    try:
        return [target.tokenize(row.text)] if row.text is not None else _turns(row, target)
    except DraftheadError as error:
        raise DraftheadError(f"{row.place}: {error}") from error


def _turns(row: DataRow, target: Target) -> list[list[int]]:
    roles, turns = [message["role"] for message in row.messages], []
    for end, (role, following) in enumerate(pairwise([*roles, "assistant"]), 1):
        if role == "user" or (role == "tool" and following == "assistant"):
            turns.append(row.messages[:end])
        if role == following == "user":  # what comes next refers to an answer that the row does not have
            break
    if not target.has_template:
        return [target.tokenize("\n\n".join(message["content"] for message in turn)) for turn in turns]
    return [target.encode(turn) for turn in turns]


class UserRows(Source):
    def __init__(self, rows: Sequence[DataRow], target: Target, held_out: int, max_length: int, seed: int) -> None:
        self.target, self.max_length = target, max_length
        shuffled = random.Random(seed).sample(list(rows), len(rows))
        spare = min(held_out, max(1, len(rows) // 10))
        # A single row cannot be spared, so it serves for both.
        self._held_out, self._train = shuffled[:spare], shuffled[spare:] or shuffled

    def _prompts(self, row: DataRow) -> list[list[int]]:
        return [tokens for tokens in row_prompts(row, self.target) if tokens]

    def held_out(self, count: int, rng: random.Random, deadline: float) -> list[list[int]]:
        # τ is about the target's own continuation, so a text gives its beginning as a prompt.
        firsts = [(row, tokens) for row in self._held_out for tokens in self._prompts(row)[:1]]
        return [tokens if row.text is None else tokens[: min(128, len(tokens) // 2 + 1)] for row, tokens in firsts]

    def round(self, index: int, count: int, rng: random.Random, deadline: float) -> Work | None:
        rows, work, size = self._train[index * count : (index + 1) * count], Work([], []), self.max_length
        for row in rows:
            for tokens in self._prompts(row):
                if row.text is None:
                    work.prompts.append(tokens)
                else:
                    work.texts.extend(tokens[i : i + size] for i in range(0, len(tokens) - 2, size))
        return work if rows else None
