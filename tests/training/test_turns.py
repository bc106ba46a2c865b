"""Which answers of a row are learned, and behind what."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from drafthead.targets.chat.answers import Answers
from drafthead.targets.chat.template import TOOLS_LEFT_OUT, Template
from drafthead.training.data.generation.sources import UserRows
from drafthead.training.data.generation.turns import MAX_TURNS, MERGED, check_row, given_texts
from drafthead.training.data.generation.writers import Writer
from drafthead.training.data.options import DataRecipe
from drafthead.training.data.readers.records import BrokenRow
from drafthead.training.data.readers.rows import DataRow
from templates import TOOLS, around, said, target_with

PLAIN = around("{{ m.content }}")
ALTERNATING = around(
    "{{ raise_exception('alternate') if (m.role == 'user') == (loop.index0 is odd) }}{{ m.content }}"
)
ROLES = {"u": "user", "a": "assistant", "s": "system"}


def row_of(letters, **more):
    return DataRow(
        "here", [said(ROLES[letter], str(index)) for index, letter in enumerate(letters)], **more
    )


def learned(template, row):
    target = target_with(template)
    counts = Counter()
    check_row(row, Template(target), rewritten=False)
    texts = given_texts(row, Template(target), 200, counts)
    return [target.decode(text.tokens[text.start :]) for text in texts], +counts


@pytest.mark.parametrize(
    ("letters", "answers"),
    [("uauuaua", "146"), ("uaaua", "124"), ("usaua", "24"), ("auau", "2"), ("uua", "2")],
)
def test_every_answer_is_learned_where_roles_do_not_alternate(letters, answers):
    assert learned(PLAIN, row_of(letters)) == (list(answers), {})


def test_neighbours_are_joined_for_a_template_that_needs_roles_to_alternate():
    assert learned(ALTERNATING, row_of("uauuaua")) == (["1", "4", "6"], {MERGED: 1})
    assert learned(ALTERNATING, row_of("uaa")) == (["1\n\n2"], {MERGED: 1})


def test_tools_that_the_template_does_not_print_are_counted():
    assert learned(PLAIN, row_of("ua", tools=TOOLS)) == (["1"], {TOOLS_LEFT_OUT: 1})


def test_a_long_conversation_is_rendered_in_windows_with_the_same_result(monkeypatch):
    template = Template(target_with(PLAIN))
    row = row_of("s" + "ua" * 60)
    turns = [Answers(template).turn(row.messages[:end]) for end in range(3, 122, 2)]
    render = template.render
    sizes = []
    monkeypatch.setattr(
        template, "render", lambda talk, *a, **k: sizes.append(len(talk)) or render(talk, *a, **k)
    )
    texts = given_texts(row, template, 40, Counter())
    assert [text.tokens for text in texts] == [(turn.prompt + turn.answer)[-40:] for turn in turns]
    assert max(sizes) < 40


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_conversation_has_a_limit_of_turns(rewritten):
    with pytest.raises(BrokenRow, match="1,001 turns, and the limit is 1,000"):
        check_row(row_of("ua" * (MAX_TURNS + 1)), Template(target_with(PLAIN)), rewritten)


def test_a_later_turn_sees_the_targets_answer_without_its_reasoning():
    body = "{{ '<muse>' + m.thinking if m.thinking and loop.last }}"
    body += "{{ '<say>' if m.role == 'assistant' }}{{ m.content }}"
    target = target_with(around(body), special=["<muse>", "<say>"])
    written = target.tokenize("<muse>R<say>Y<end>", special_tokens=False)

    def answer(prompts, *_):
        return {
            i: SimpleNamespace(tokens=torch.tensor(p + written), start=len(p))
            for i, p in enumerate(prompts)
        }

    teacher = SimpleNamespace(
        target=target, max_length=100, counts=Counter(), answer=answer, read=lambda *_: []
    )
    row_index = SimpleNamespace(split=lambda *_: ([], [0]), read=lambda _: [row_of("uaua")])
    rounds = UserRows(Writer(teacher), DataRecipe(max_new_tokens=8), 1, row_index, 0)
    second = rounds.write(0, random.Random(0), math.inf)[1]
    assert (
        target.tokenizer.decode(second.tokens[: second.start])
        == "<s>u:0<end>a:<say>Y<end>u:2<end>a:"
    )
