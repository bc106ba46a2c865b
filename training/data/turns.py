"""The turns of a row: what the target is asked at each, and which tokens are supervised."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from drafthead._errors import DraftheadError
from drafthead.targets.template import Template
from drafthead.training.data.options import DataRecipe
from drafthead.training.data.rows import BrokenRow, DataRow, Message

PROMPT_CUT, ANSWER_CUT = "prompts cut: over data.max_length", "answers cut: over data.max_new_tokens"
UNWRITTEN = -1  # stands for a token of the target's


class Text(NamedTuple):
    tokens: list[int]
    start: int  # of the supervised tokens, which run to the end


def turn_ends(row: DataRow) -> list[int]:
    """For each place where the assistant speaks, or is about to, the number of messages before it."""
    roles = pairwise([*(message["role"] for message in row.messages), "assistant"])
    return [end for end, (role, then) in enumerate(roles, 1) if role == "user" or (role, then) == ("tool", "assistant")]


def _answered(row: DataRow, end: int) -> bool:
    return end < len(row.messages) and row.messages[end]["role"] == "assistant"


def history(row: DataRow, answers: Sequence[str]) -> list[Message]:
    """The conversation up to turn `len(answers)`, with `answers` in place of the row's own.

    An answer that a tool replies to stays the row's own: the reply would make no sense after another.
    """
    ends = turn_ends(row)
    messages = row.messages[: ends[0]]
    for answer, (end, following) in zip(answers, pairwise(ends), strict=False):
        between = row.messages[end:following]
        if not any(message["role"] == "tool" for message in between):
            between = [{"role": "assistant", "content": answer}, *(m for m in between if m["role"] != "assistant")]
        messages = messages + between
    return messages


def own_turns(row: DataRow) -> list[int]:
    """The `turn_ends` up to the first that the row leaves unanswered: what follows refers to an answer it lacks."""
    ends = turn_ends(row)
    return ends[: next((turn + 1 for turn, end in enumerate(ends) if not _answered(row, end)), len(ends))]


def fit_prompt(prompt: list[int], room: int, counts: Counter[str]) -> list[int]:
    counts[PROMPT_CUT] += len(prompt) > max(room, 1)
    return prompt[-max(room, 1) :]


def given_texts(row: DataRow, template: Template, max_length: int, counts: Counter[str]) -> list[Text]:
    """Plain text in pieces, or each of the row's own answers behind its prompt."""
    if row.text is not None:
        tokens = template.target.tokenize(row.text)
        counts["rows dropped: under three tokens"] += len(tokens) < 3
        return [Text(tokens[i : i + max_length], 1) for i in range(0, len(tokens) - 2, max_length)]
    texts = []
    for end in (end for end in own_turns(row) if _answered(row, end)):
        prompt, answer = template.answer(row.messages[: end + 1], row.tools)
        prompt = fit_prompt(prompt, max(max_length - len(answer), max_length // 2), counts)
        counts["answers cut: over data.max_length"] += len(prompt) + len(answer) > max_length
        texts.append(Text((prompt + answer)[:max_length], len(prompt)))
    counts["rows dropped: no answer"] += not texts
    return texts


def planned_texts(row: DataRow, template: Template, data: DataRecipe, counts: Counter[str]) -> list[Text]:
    """The row's examples as far as they are known. An answer yet to be written is `UNWRITTEN`, at its longest."""
    assert data.max_length and data.max_new_tokens
    if row.text is not None or data.answers == "data":
        return given_texts(row, template, data.max_length, counts)
    texts, limit = [], data.max_new_tokens
    for turn in range(len(turn_ends(row))):
        prompt = template.prompt(history(row, [""] * turn), row.tools) + [UNWRITTEN] * limit * turn
        prompt = fit_prompt(prompt, data.max_length - limit, counts)
        texts.append(Text(prompt + [UNWRITTEN] * limit, len(prompt)))
    return texts


def check_row(row: DataRow, template: Template, rewritten: bool) -> None:
    """Renders the longest conversation that the row will make, so that a refusal comes before the weights load."""
    if row.text is not None:
        return
    try:
        if rewritten:
            template.render(history(row, ["..."] * (len(turn_ends(row)) - 1)), row.tools)
        else:
            end = own_turns(row)[-1]
            template.render(row.messages[: end + _answered(row, end)], row.tools, opened=not _answered(row, end))
    except DraftheadError as error:
        raise BrokenRow(str(error), "refused by the chat template") from error
