"""Shows rows as the target sees them, with their supervised spans marked, and their totals."""

import re
from collections import Counter
from collections.abc import Iterator

from drafthead.targets.chat.template import Template
from drafthead.targets.target import Target
from drafthead.training.data.generation.turns import (
    Text,
    accepted,
    checking_reader,
    dropping_long_images,
    given_texts,
    history,
    planned_texts,
    template_for,
)
from drafthead.training.data.options import DataRecipe
from drafthead.training.data.readers.files import tally, with_progress
from drafthead.training.data.readers.rows import DataRow
from drafthead.utils.console import printable
from drafthead.utils.errors import DraftheadError

_REPEATED = re.compile(r"(<[^<>]{1,30}>)\1{7,}")  # as an image's placeholder is


def _texts(row: DataRow, template: Template, data: DataRecipe, counts: Counter[str]) -> list[Text]:
    """Returns a row's examples, with its own answers where it has them."""
    assert data.max_length
    if row.text is not None or data.answers == "data":
        return given_texts(row, template, data.max_length, counts)
    planned_texts(row, template, data, counts)
    try:
        texts = given_texts(row, template, data.max_length, Counter())
    except DraftheadError:  # they are only for show, since the target will write others
        texts = []
    if not texts or row.messages[-1]["role"] != "assistant":
        messages = accepted(row, template)[0] if texts else history(row, [])
        with dropping_long_images(Counter()):
            prompt = template.prompt(messages, row.tools).tokens
            texts.append(Text(prompt, len(prompt)))
    return texts


def _marked(texts: list[Text], target: Target, color: bool) -> str:
    """Spells out the examples with their answers marked, and no turn repeated."""

    def spelled(tokens: list[int]) -> str:
        text = target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return printable(_REPEATED.sub(lambda run: f"{run[1]}×{run[0].count(run[1])}", text))

    opening, closing = ("\x1b[32m", "\x1b[0m") if color else ("⟦", "⟧")
    parts: list[str] = []
    before: list[int] = []
    for tokens, start, _ in texts:
        shared = len(before) if tokens[: len(before)] == before and len(before) <= start else 0
        parts += ["\n--\n" * bool(before and not shared), spelled(tokens[shared:start])]
        parts += [opening, spelled(tokens[start:]) or "(the target's answer)", closing]
        before = tokens
    return "".join(parts)


def _counted(texts: list[Text]) -> Counter[str]:
    tokens = sum(len(text.tokens) for text in texts)
    context = sum(text.start for text in texts)
    return Counter(examples=len(texts), tokens=tokens, supervised=tokens - context)


def _line(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())


def preview(target: Target, data: DataRecipe, shown: int, color: bool) -> Iterator[str]:
    """Yields the first rows of each source and then the totals, as text that is safe to print."""
    given = data
    limits = target.device.type == "cpu", target.context
    data = given.limited(*limits)
    template = template_for(target, data)
    reader = checking_reader(target, data)
    totals = Counter(rows=0)
    longest = 0
    for source in data.sources:
        for number, row in enumerate(with_progress(reader.rows(source))):
            if row.has_images:
                data = given.for_images().limited(*limits)
            texts = _texts(row, template, data, reader.counts)
            totals.update(_counted(texts), rows=1)
            longest = max([longest, *(len(text.tokens) for text in texts)])
            if number < shown:
                yield f"== {printable(row.place)} ({_line(_counted(texts))})\n{_marked(texts, target, color)}\n"
    yield f"{_line(totals)}, longest example: {longest:,} (data.max_length is {data.max_length})"
    if +reader.counts:
        yield tally(reader.counts)
    if data.answers == "target":
        yield "In training, the target generates every answer anew; data.answers=data keeps the data's own."
        yield "Rows of plain text are learned as they stand. To have them answered, put them in a prompt column."
