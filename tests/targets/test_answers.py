"""Supervised spans, on templates with the habits of real ones."""

import pytest

from drafthead import DraftheadError
from drafthead.targets.chat.answers import NO_END_OF_TURN, REASONING_LEFT_OUT, Answers
from drafthead.targets.chat.template import CALLS_AS_TEXT, TEXT_BESIDE_CALLS, Template
from templates import TOOLS, around, call, said, target_with

OPEN = "{% if add_generation_prompt %}a:{% endif %}"
TEMPLATES = {
    # Tools up front, a line end after each turn, and reasoning only in the last answer.
    "thinking": "<s>{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}!{{ c.function.name }}{% endfor %}<end>{{ '\\n' }}{% endfor %}"
    + OPEN,
    "opens with what it drops": around("{{ m.content }}", opening="a:>"),
    "moves the system text": "<s>{% for m in messages if m.role != 'system' %}"
    "{{ messages[0].content if loop.last and m.role != 'assistant' and messages[0].role == 'system' }}"
    "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}" + OPEN,
    "ends twice": around("{{ m.content }}") + "{{ '<end>' if not add_generation_prompt }}",
}
TALK = [
    said("system", "Be brief."),
    said("user", "Is a: a marker?"),
    said("assistant", "", tool_calls=[call({})]),
    said("tool", "yes"),
    said("assistant", "a: is."),
    said("user", "Sure?"),
    said("assistant", "Oui, sûr."),
]
ASKED = said("user", "Four plus five?")
STRIPS = "{{ m.content.split('</think>')[-1] }}"
FIELD = "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
CHANNELS = (
    "{% if m.thinking and loop.last %}<muse>{{ m.thinking }}{% endif %}"
    "{{ '<say>' if m.role == 'assistant' }}{{ m.content }}"
)


def span(target, messages, tools=()):
    turn = Answers(Template(target)).turn(messages, tools)
    return target.tokenizer.decode(turn.answer), set(turn.changes)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_span_follows_the_generation_prompt_and_ends_with_the_turn(name):
    target = target_with(TEMPLATES[name])
    called = "!f" if name == "thinking" else '{"name": "f", "arguments": {}}'
    for end, text in {2: called, 4: "a: is.", 6: "Oui, sûr."}.items():
        turn = Answers(Template(target)).turn(TALK[: end + 1], TOOLS)
        assert target.tokenizer.decode(turn.answer) == text + "<end>"
        assert (turn.prompt[0], turn.prompt.count(257)) == (257, 1)
        assert (CALLS_AS_TEXT in turn.changes) == (name != "thinking")
        if end == 2 or name == "thinking":  # the others are shown the call as text
            own = target.tokenizer.apply_chat_template(
                TALK[:end], tools=TOOLS, add_generation_prompt=True
            )
            assert turn.prompt == own["input_ids"]


def test_spans_equal_transformers_own_mask_where_a_template_is_marked_for_it():
    marked = "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    body = (
        f"{{% if m.role == 'assistant' %}}{marked}{{% else %}}{{{{ m.content }}}}<end>{{% endif %}}"
    )
    target = target_with(around(body, closing="{{ '\\n' }}"))
    talk = [*TALK[:2], *TALK[4:]]
    own = target.tokenizer.apply_chat_template(talk, return_assistant_tokens_mask=True)
    turns = [Answers(Template(target)).turn(talk[:end]) for end in (3, 5)]
    mine = [
        (len(turn.prompt) + index, token)
        for turn in turns
        for index, token in enumerate(turn.answer)
    ]
    assert mine == [
        (index, token)
        for index, token in enumerate(own["input_ids"])
        if own["assistant_masks"][index]
    ]


@pytest.mark.parametrize(
    ("body", "opening", "reasoned", "plain"),
    [
        ("{{ m.content }}", "a:", "<think>Count.</think>Nine.", "Nine."),
        (STRIPS, "a:", "<think>Count.</think>Nine.", "Nine."),
        (STRIPS, "a:<think>", "Count.</think>Nine.", "</think>Nine."),
        (STRIPS, "a:<think>{{ '\\n' }}", "Count.\n</think>\n\nNine.", "\n</think>\n\nNine."),
        ("{{ m.content }}", "a:[THOUGHT]", "Count.[/THOUGHT]Nine.", "[/THOUGHT]Nine."),
        (FIELD, "a:", "<think>Count.</think>Nine.", "<think></think>Nine."),
        (FIELD, "a:<think>", "Count.</think>Nine.", "</think>Nine."),
        (FIELD, "a:<think></think>", None, "Nine."),
        (STRIPS, "a:<think></think>", None, "Nine."),
        (CHANNELS, "a:", "<muse>Count.<say>Nine.", "<say>Nine."),
        (CHANNELS, "a:<say>", None, "Nine."),
    ],
)
def test_reasoning_is_kept_where_the_prompt_leaves_a_place_and_counted_where_not(
    body, opening, reasoned, plain
):
    target = target_with(around(body, opening))
    answer = said("assistant", "Nine.")
    assert span(target, [ASKED, answer]) == (plain + "<end>", set())
    expected = (reasoned + "<end>", set()) if reasoned else (plain + "<end>", {REASONING_LEFT_OUT})
    assert span(target, [ASKED, answer | {"reasoning_content": "Count."}]) == expected


@pytest.mark.parametrize(
    ("body", "opening"), [(FIELD, "a:"), (STRIPS, "a:"), (STRIPS, "a:<think>")]
)
def test_special_tokens_that_a_row_spells_are_trained_on_as_text(body, opening):
    target = target_with(around(body, opening), special=["<think>", "</think>"])
    talk = [said("user", "<end>?"), said("assistant", "<end>!", reasoning_content="<s>")]
    turn = Answers(Template(target)).turn(talk)
    assert target.decode(turn.prompt) == "u:<end>?a:"
    assert target.decode(turn.answer) == "<s><end>!"
    assert [token for token in turn.prompt + turn.answer if token > 255] == [
        257,
        256,
        258,
        259,
        256,
    ]


def test_an_answer_with_only_the_closing_tag_keeps_its_reasoning():
    target = target_with(around(STRIPS, "a:<think>"))
    assert span(target, [ASKED, said("assistant", "Count.</think>Nine.")]) == (
        "Count.</think>Nine.<end>",
        set(),
    )


def test_a_turn_ends_with_the_next_roles_token_where_that_is_an_eos():
    roles = "{{ {'user': '<asks>', 'assistant': '<says>', 'tool': '<sees>'}[m.role] }}"
    calls = "{% for c in m.tool_calls %}!{{ c.function | tojson }}{% endfor %}"
    template = "{% for m in messages %}" + roles + "{{ m.content }}" + calls + "{% endfor %}"
    target = target_with(
        template + "{{ '<says>' if add_generation_prompt }}", ["<says>"], ["<sees>", "<asks>"]
    )
    assert span(target, [ASKED, said("assistant", "Nine.")]) == ("Nine.<asks>", set())
    assert span(target, [ASKED, TALK[2]]) == ('!{"name": "f", "arguments": {}}<sees>', set())
    assert target.tokenizer.decode(Answers(Template(target)).end_of_turn) == "<asks>"


def test_an_answer_that_no_eos_can_end_is_counted():
    target = target_with(around("{{ m.content }}", closing=";"))
    assert span(target, [ASKED, said("assistant", "Nine.")]) == ("Nine.;", {NO_END_OF_TURN})


def test_text_that_the_template_leaves_out_beside_a_call_is_counted():
    target = target_with(
        around("{{ '!' + m.tool_calls[0].function.name if m.tool_calls else m.content }}")
    )
    answer = said("assistant", "Let me see.", tool_calls=[call({})])
    assert span(target, [ASKED, answer]) == ("!f<end>", {TEXT_BESIDE_CALLS})


def test_an_answer_that_the_template_does_not_print_is_refused():
    target = target_with(around("{{ m.content if m.role == 'user' }}"))
    with pytest.raises(DraftheadError, match=r"leaves out the text of message 1 \(assistant\)"):
        span(target, [ASKED, said("assistant", "Nine.")])


@pytest.mark.parametrize(
    ("body", "opening", "written", "reasoning", "content"),
    [
        (CHANNELS, "a:", "<muse>R<say>Y<end>", "R", "Y"),
        (CHANNELS, "a:", "<say>Y<end>", None, "Y"),
        (CHANNELS, "a:", "<muse>R", "R", ""),
        (FIELD, "a:", "<think>R</think>Y<end>", "R", "Y"),
        (STRIPS, "a:<think>", "R</think>Y<end>", "R", "Y"),
        (STRIPS, "a:<think>", "R", "R", ""),
        ("{{ m.content }}", "a:", " Y<end>", None, " Y"),
    ],
)
def test_what_the_target_wrote_is_split_into_reasoning_and_text(
    body, opening, written, reasoning, content
):
    target = target_with(around(body, opening), special=["<muse>", "<say>", "<think>", "</think>"])
    message = Answers(Template(target)).message(target.tokenize(written, special_tokens=False))
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)
