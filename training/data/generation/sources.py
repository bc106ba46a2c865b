"""What goes into each round of writing: the target's own prompts, or the user's rows."""

import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from drafthead.targets.chat.answers import Answers
from drafthead.targets.chat.messages import Message
from drafthead.targets.chat.template import Template
from drafthead.targets.vision.images import EncodedPrompt
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.pages import page_prompts
from drafthead.training.data.generation.prompts import write_prompts
from drafthead.training.data.generation.turns import (
    ANSWER_CUT,
    Window,
    dropping_long_images,
    fitted,
    given_texts,
    history,
    template_for,
    turn_ends,
)
from drafthead.training.data.generation.writers import Writer, within
from drafthead.training.data.options import DataRecipe
from drafthead.training.data.readers.rows import DataRow
from drafthead.training.data.row_index import RowIndex
from drafthead.training.data.store import Example
from drafthead.utils.errors import DraftheadError

REFUSED_ANSWER = "conversations cut: the chat template refuses an answer of the target's"


class Rounds(ABC):
    """A source of examples, which gives them one round at a time."""

    count: float = math.inf  # of the rounds that there are

    def __init__(self, writer: Writer, data: DataRecipe, size: int) -> None:
        assert data.max_new_tokens
        self.writer = writer
        self.teacher = writer.teacher
        self.data = data
        self.size = size
        self.limit = data.max_new_tokens

    @abstractmethod
    def held_out(self, rng: random.Random, deadline: float) -> list[EncodedPrompt]:
        """Returns prompts that are never trained on."""

    @abstractmethod
    def write(self, index: int, rng: random.Random, deadline: float) -> list[Example]: ...

    def answered(
        self,
        writer: Writer,
        prompts: Sequence[EncodedPrompt],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        """Does the writer's `answer`, or has the teacher itself answer if there are images."""
        teacher = self.teacher
        if not any(prompt.images for prompt in prompts):
            return writer.answer([one.tokens for one in prompts], limit, temperature, rng, deadline)
        assert isinstance(teacher, LocalTeacher)
        cut = (fitted(prompt, teacher.max_length - limit, teacher.counts) for prompt in prompts)
        kept = {index: prompt for index, prompt in enumerate(cut) if prompt}
        examples = teacher.answer_with_images([*kept.values()], limit, temperature, rng, deadline)
        return {index: examples[place] for place, index in enumerate(kept) if place in examples}

    def _answer(
        self, prompts: Sequence[EncodedPrompt], rng: random.Random, deadline: float
    ) -> dict[int, Example]:
        temperature = self.data.temperature
        examples = self.answered(self.writer, prompts, self.limit, temperature, rng, deadline)
        ended = self.teacher.target.eos_ids
        self.teacher.counts[ANSWER_CUT] += sum(
            int(example.tokens[-1]) not in ended for example in examples.values()
        )
        return examples


class OwnPrompts(Rounds):
    """Rounds in which the target answers prompts that it has written itself, perhaps as pages."""

    def _prompts(self, count: int, rng: random.Random, deadline: float) -> list[EncodedPrompt]:
        target = self.teacher.target
        # Most of the time is for the answers.
        proceed = partial(self.writer.proceed, rng=rng, deadline=within(0.4, deadline))
        if self.data.pages:
            return page_prompts(template_for(target, self.data), proceed, count, rng)
        return list(map(EncodedPrompt, write_prompts(target, proceed, count, rng)))

    def held_out(self, rng: random.Random, deadline: float) -> list[EncodedPrompt]:
        return self._prompts(self.data.held_out, rng, deadline)

    def write(self, index: int, rng: random.Random, deadline: float) -> list[Example]:
        prompts = self._prompts(self.size, rng, deadline)
        if deadline < math.inf:  # they come by task, and it would always cut off the same tasks
            rng.shuffle(prompts)
        return list(self._answer(prompts, rng, deadline).values())


def row_prompt(row: DataRow, template: Template) -> EncodedPrompt:
    """Returns the prompt of the row's first turn."""
    try:
        if row.text is not None:
            return EncodedPrompt(template.target.tokenize(row.text))
        return template.prompt(history(row, []), row.tools)
    except DraftheadError as error:
        raise type(error)(f"{row.place}: {error}") from error


@dataclass
class _Talk:
    row: DataRow
    answers: list[Message] = field(default_factory=list)  # the target's, so far


class UserRows(Rounds):
    """Rounds that go through the user's rows."""

    def __init__(
        self, writer: Writer, data: DataRecipe, size: int, rows: RowIndex, seed: int
    ) -> None:
        super().__init__(writer, data, size)
        self.rows = rows
        self.template = template_for(self.teacher.target, data)
        self.answers = Answers(self.template)
        self._held_out, self._order = rows.split(data.held_out, seed)
        self.count = math.ceil(len(self._order) / size)

    def held_out(self, rng: random.Random, deadline: float) -> list[EncodedPrompt]:
        firsts = []
        for row in self.rows.read(self._held_out):
            with dropping_long_images(self.teacher.counts):
                firsts.append((row, *row_prompt(row, self.template)))
        # τ is about the target's own continuation, so a text gives its beginning as a prompt.
        return [
            EncodedPrompt(ids if row.text is None else ids[: min(128, len(ids) // 2 + 1)], images)
            for row, ids, images in firsts
            if ids
        ]

    def write(self, index: int, rng: random.Random, deadline: float) -> list[Example]:
        teacher = self.teacher
        rows = self.rows.read(self._order[index * self.size : (index + 1) * self.size])
        kept = [row for row in rows if row.text is not None or self.data.answers == "data"]
        texts = [
            text
            for row in kept
            for text in given_texts(row, self.template, teacher.max_length, teacher.counts)
        ]
        asked = [row for row in rows if row.text is None and self.data.answers == "target"]
        return self._rewrite(asked, rng, deadline) + teacher.read(
            [t for t in texts if t.tokens[t.start :]], deadline
        )

    def _rewrite(self, rows: list[DataRow], rng: random.Random, deadline: float) -> list[Example]:
        """Has the target answer all rows turn by turn, each after its own earlier answers."""
        talks = [_Talk(row) for row in rows]
        examples: list[Example] = []
        while talks and (not examples or time.monotonic() < deadline):
            prompts = [self._prompt(talk) for talk in talks]
            talks = [talk for talk, prompt in zip(talks, prompts, strict=True) if prompt]
            written = self._answer([prompt for prompt in prompts if prompt], rng, deadline)
            examples += written.values()
            unfinished = []
            for index, example in written.items():
                talk = talks[index]
                if len(talk.answers) + 1 < len(turn_ends(talk.row)):
                    talk.answers.append(
                        self.answers.message(example.tokens[example.start :].tolist())
                    )
                    unfinished.append(talk)
            talks = unfinished
        return examples

    def _prompt(self, talk: _Talk) -> EncodedPrompt | None:
        """Returns the next turn's prompt, or nothing if the template refuses an earlier answer."""
        messages = Window(self.teacher.target, self.teacher.max_length).recent(
            history(talk.row, talk.answers)
        )
        try:
            prompt = self.template.render(messages, talk.row.tools)
        except DraftheadError:
            self.teacher.counts[REFUSED_ANSWER] += 1
            return None
        self.teacher.counts.update(prompt.changes)
        with dropping_long_images(self.teacher.counts):
            return self.template.encoded(prompt)
        return None
