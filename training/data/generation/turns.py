"""The turns of a row: what the target is asked at each, and which tokens are supervised."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from drafthead.targets.chat.answers import Answers
from drafthead.targets.chat.messages import Message, Messages, checked, joined_content, text_of
from drafthead.targets.chat.template import PromptTooLong, Template
from drafthead.targets.target import Target
from drafthead.targets.vision.images import EncodedPrompt, Images
from drafthead.targets.vision.loading import reads_images
from drafthead.training.data.options import DataRecipe
from drafthead.training.data.readers.files import Reader
from drafthead.training.data.readers.images import image_parts
from drafthead.training.data.readers.records import BrokenRow
from drafthead.training.data.readers.rows import DataRow
from drafthead.utils.errors import DraftheadError

PROMPT_CUT = "prompts cut: over data.max_length"
ANSWER_CUT = "answers cut: over data.max_new_tokens"
IMAGES_DROPPED = "prompts dropped: with their images, over data.max_length"
MERGED = "rows with messages joined: the chat template needs roles to alternate"
UNWRITTEN = -1  # stands for a token of the target's
MAX_TURNS = 1000  # of one row. Each is an example, with a context of its own

_STAND_IN: Message = {"role": "assistant", "content": "..."}
_SHORT = 16  # messages, which are rendered whole without being measured


class Text(NamedTuple):
    tokens: list[int]
    start: int  # of the supervised tokens, which run to the end
    images: Images | None = None  # of the prompt


def turn_ends(row: DataRow) -> list[int]:
    """Returns the number of messages before each answer that the target is to write."""
    roles = pairwise([*(message["role"] for message in row.messages), "assistant"])
    return [
        end
        for end, (role, then) in enumerate(roles, 1)
        if role == "user" or (role, then) == ("tool", "assistant")
    ]


def _answer_places(messages: Messages) -> list[int]:
    """Returns the indices of the assistant's messages, but for any before the user's first."""
    roles = [message["role"] for message in messages]
    return [
        index for index in range(roles.index("user"), len(roles)) if roles[index] == "assistant"
    ]


def history(row: DataRow, answers: Messages) -> list[Message]:
    """Returns the conversation up to turn `len(answers)`, with `answers` for the row's own.

    An answer that a tool replies to stays the row's own: the reply would make no sense after
    another.
    """
    ends = turn_ends(row)
    messages: list[Message] = list(row.messages[: ends[0]])
    for answer, (end, following) in zip(answers, pairwise(ends), strict=False):
        between = row.messages[end:following]
        if any(message["role"] == "tool" for message in between):
            messages += between
        else:
            messages += [
                answer,
                *(message for message in between if message["role"] != "assistant"),
            ]
    return messages


class Window:
    """Drops early turns before rendering, since only a prompt's last `size` tokens are kept."""

    def __init__(self, target: Target, size: int) -> None:
        self.target = target
        self.size = size
        self._lengths: dict[str, int] = {}

    def recent(self, messages: Messages) -> Messages:
        """Returns any system message, and the latest turns that together exceed the size."""
        if len(messages) <= _SHORT or any(image_parts(messages)):
            return messages
        length = 0
        for index in range(len(messages) - 2, 1, -1):
            length += self._least_tokens(messages[index])
            if length > self.size and messages[index]["role"] == "user":
                system = messages[:1] if messages[0]["role"] == "system" else []
                return [*system, *messages[index:]]
        return messages

    def _least_tokens(self, message: Message) -> int:
        """Counts a message's tokens, without reasoning and other text that a template may strip."""
        text = (
            "" if message.get("tool_calls") else text_of(message).rpartition("</think>")[2].strip()
        )
        if text not in self._lengths:
            self._lengths[text] = len(self.target.tokenize(text, special_tokens=False))
        return self._lengths[text]


def accepted(row: DataRow, template: Template) -> tuple[Messages, bool]:
    """Returns messages that the template takes, and whether some of one role had to be joined."""
    joined = _joined(row.messages)
    if len(joined) == len(row.messages):
        return row.messages, False
    try:
        template.render(row.messages, row.tools, opened=row.messages[-1]["role"] != "assistant")
    except DraftheadError:
        return joined, True
    return row.messages, False


def _joined(messages: Messages) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        before = result[-1] if result else {}
        if before.get("role") != message["role"] or message["role"] == "tool":
            result.append(message)
            continue
        both = {**before, **message}
        for key in "content", "reasoning_content":
            if key == "content" and any(image_parts([before, message])):
                both[key] = joined_content(*checked([before]), "\n\n", *checked([message]))
            elif before.get(key):
                both[key] = "\n\n".join(filter(None, [before[key], message.get(key)]))
        if before.get("tool_calls"):
            both["tool_calls"] = [*before["tool_calls"], *message.get("tool_calls", [])]
        result[-1] = both
    return result


def fit_prompt(prompt: list[int], room: int, counts: Counter[str]) -> list[int]:
    counts[PROMPT_CUT] += len(prompt) > max(room, 1)
    return prompt[-max(room, 1) :]


def fitted(prompt: EncodedPrompt, room: int, counts: Counter[str]) -> EncodedPrompt | None:
    """Cuts a prompt of text to fit. One with images is never cut, but dropped."""
    if not prompt.images:
        return EncodedPrompt(fit_prompt(prompt.tokens, room, counts))
    counts[IMAGES_DROPPED] += len(prompt.tokens) > room
    return prompt if len(prompt.tokens) <= room else None


@contextmanager
def dropping_long_images(counts: Counter[str]) -> Iterator[None]:
    """Skips the rest of a block in which a prompt's images alone exceed the context."""
    try:
        yield
    except PromptTooLong:
        counts[IMAGES_DROPPED] += 1


def template_for(target: Target, data: DataRecipe) -> Template:
    return Template(target, data.template, data.processor)


def given_texts(
    row: DataRow, template: Template, max_length: int, counts: Counter[str]
) -> list[Text]:
    """Returns plain text in pieces, or each of the row's own answers after its prompt."""
    if row.text is not None:
        tokens = template.target.tokenize(row.text)
        counts["rows dropped: under three tokens"] += len(tokens) < 3
        return [Text(tokens[i : i + max_length], 1) for i in range(0, len(tokens) - 2, max_length)]
    messages, merged = accepted(row, template)
    if merged:
        counts[MERGED] += 1
    answers = Answers(template)
    window = Window(template.target, max_length)
    texts = []
    with dropping_long_images(counts):
        for place in _answer_places(messages):
            turn = answers.turn(window.recent(messages[: place + 1]), row.tools)
            counts.update(turn.changes)
            room = max(max_length - len(turn.answer), max_length // 2)
            if not (kept := fitted(EncodedPrompt(turn.prompt, turn.images), room, counts)):
                continue
            prompt = kept.tokens
            counts["answers cut: over data.max_length"] += (
                len(prompt) + len(turn.answer) > max_length
            )
            texts.append(Text((prompt + turn.answer)[:max_length], len(prompt), kept.images))
    counts["rows dropped: no answer"] += not _answer_places(messages)
    return texts


def planned_texts(
    row: DataRow, template: Template, data: DataRecipe, counts: Counter[str]
) -> list[Text]:
    """Returns the row's examples as far as they are known.

    An answer yet to be written is `UNWRITTEN`, at its longest.
    """
    assert data.max_length and data.max_new_tokens
    if row.text is not None or data.answers == "data":
        return given_texts(row, template, data.max_length, counts)
    limit = data.max_new_tokens
    room = data.max_length - limit
    texts = []
    with dropping_long_images(counts):
        for turn in range(len(turn_ends(row))):
            prompt = [UNWRITTEN] * min(limit * turn, data.max_length)
            images = None
            if len(prompt) <= room:  # otherwise the earlier answers alone fill it
                rendering = template.render(
                    history(row, [{"role": "assistant", "content": ""}] * turn), row.tools
                )
                counts.update(rendering.changes)
                tokens, images = template.encoded(rendering)
                prompt = tokens + prompt
            if kept := fitted(EncodedPrompt(prompt, images), room, counts):
                texts.append(Text(kept.tokens + [UNWRITTEN] * limit, len(kept.tokens)))
    return texts


def check_row(row: DataRow, template: Template, rewritten: bool) -> None:
    """Renders the row's longest conversation, so that a refusal comes before the weights load."""
    if row.text is not None:
        return
    turns = len(turn_ends(row)) if rewritten else len(_answer_places(row.messages))
    if turns > MAX_TURNS:
        raise BrokenRow(
            f"the conversation has {turns:,} turns, and the limit is {MAX_TURNS:,}.",
            "too many turns",
        )
    for name in template.unused_options():
        warnings.warn(
            f"data.template.{name} is no variable of the target's chat template", stacklevel=1
        )
    try:
        if rewritten:
            template.render(history(row, [_STAND_IN] * (turns - 1)), row.tools)
        else:
            _check_answers(row, template)
    except DraftheadError as error:
        raise BrokenRow(str(error), "refused by the chat template") from error


def checking_reader(
    target: Target, data: DataRecipe, revisions: Mapping[str, str] | None = None
) -> Reader:
    """Returns a reader that refuses the rows that the target cannot take."""
    check = partial(
        check_row, template=template_for(target, data), rewritten=data.answers == "target"
    )
    return Reader(
        data.skip_broken, check, revisions, data.drop_media, reads_images(target), data.image_folder
    )


def _check_answers(row: DataRow, template: Template) -> None:
    template.render(history(row, []), row.tools)  # its prompt, if the row is held out
    messages, _ = accepted(row, template)
    answers = Answers(template)
    places = _answer_places(messages)
    # The last prompt holds all earlier messages, and answers of one shape fit their prompts alike.
    shapes = {(messages[place - 1]["role"], *sorted(messages[place])): place for place in places}
    for place in shapes.values():
        answers.text(messages[: place + 1], row.tools)
