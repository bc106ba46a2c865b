"""Who writes the training answers: the teacher itself, or something faster that it only reads."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from drafthead.inference.request import SamplingParams
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.teacher import Teacher
from drafthead.training.data.generation.turns import Text
from drafthead.training.data.store import Example

if TYPE_CHECKING:
    from drafthead.training.data.generation.servers import Servers

DISAGREES = "answers unlike the target's own: is the server running another model?"
NOT_SERVED = "answers written in the trainer: the server refused them or cut them off"


def within(share: float, deadline: float) -> float:
    """Returns the moment at which this share of the time until the deadline has passed."""
    now = time.monotonic()
    return now + share * (deadline - now) if deadline < math.inf else deadline


class Writer:
    """Has the teacher write everything."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher

    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        """Continues the openings of prompts."""
        return self.teacher.proceed(starts, rng, deadline)

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        return self.teacher.answer(prompts, limit, temperature, rng, deadline)

    def stop_generating(self) -> None:
        self.teacher.stop_generating()

    def _read(
        self, prompts: Sequence[list[int]], answers: dict[int, list[int]], deadline: float
    ) -> dict[int, Example]:
        texts = [Text(prompts[i] + answer, len(prompts[i])) for i, answer in answers.items()]
        return dict(zip(answers, self.teacher.read(texts, deadline), strict=False))


class ServerWriter(Writer):
    """Takes the answers from servers that run the target."""

    def __init__(self, teacher: Teacher, servers: Servers) -> None:
        super().__init__(teacher)
        self._servers = servers

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        teacher = self.teacher
        prompts = [teacher.fit(prompt, limit) for prompt in prompts]
        answers = self._servers.answer(prompts, limit, temperature, rng, deadline)
        served = {index: answer for index, answer in answers.items() if answer}
        examples = self._read(prompts, served, math.inf)
        if not temperature:
            for example in examples.values():
                agreeing = example.top_ids[:, 0] == example.tokens[example.start :]
                teacher.counts[DISAGREES] += bool(agreeing.float().mean() < 0.75)

        refused = [index for index, answer in answers.items() if answer is None]
        if refused:
            teacher.counts[NOT_SERVED] += len(refused)
            asked = [prompts[index] for index in refused]
            own = teacher.answer(asked, limit, temperature, rng, deadline)
            examples |= {refused[place]: example for place, example in own.items()}
        return dict(sorted(examples.items()))


class ModelWriter(Writer):
    """Takes prompts and answers from a smaller model with the same tokenizer."""

    def __init__(self, teacher: Teacher, small: LocalTeacher) -> None:
        super().__init__(teacher)
        self._small = small

    def stop_generating(self) -> None:
        self._small.stop_generating()
        super().stop_generating()

    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        return self._small.proceed(starts, rng, deadline)

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        prompts = [self.teacher.fit(prompt, limit) for prompt in prompts]
        asked = [(prompt, SamplingParams(limit, temperature)) for prompt in prompts]
        answers = self._small.sample(asked, rng, within(0.4, deadline))
        return self._read(prompts, {i: one for i, one in enumerate(answers) if one}, deadline)
