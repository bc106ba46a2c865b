"""Supervised spans, on templates with the habits of real ones."""

import pytest
from tokenizers import processors

import tiny
from drafthead.targets.loading import load_target
from drafthead.targets.template import Template

OPEN = "{% if add_generation_prompt %}a:{% endif %}"
TEMPLATES = {
    # Tools up front, a line end after each turn, and reasoning only in the last answer.
    "thinking": "<s>{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}!{{ c.function.name }}{% endfor %}<end>{{ '\\n' }}{% endfor %}" + OPEN,
    "opens with what it drops": "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}",
    "moves the system text": "<s>{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
    "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}" + OPEN,
    "ends twice": "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{{ 'a:' if add_generation_prompt else '<end>' }}",
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is a:<end> a marker?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
    {"role": "tool", "content": "yes"},
    {"role": "assistant", "content": "a:<end> is.", "reasoning_content": "Hm"},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Oui, sûr."},
]


def target_with(template):
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    return load_target(tiny.make_model(vocab_size=258, eos_token_id=256), tokenizer=tokenizer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_span_follows_the_generation_prompt_and_ends_with_the_turn(name):
    target = target_with(TEMPLATES[name])
    spans = {2: '{"name": "f", "arguments": {}}', 4: "a:<end> is.", 6: "Oui, sûr."}
    spans |= {2: "!f", 4: "(Hm)a:<end> is."} if name == "thinking" else {}
    for end, span in spans.items():
        prompt, answer = Template(target).answer(TALK[: end + 1], TOOLS)
        assert target.tokenizer.decode(answer) == span + "<end>"
        assert (prompt[0], prompt.count(257)) == (257, 1)
        if end == 2 or name == "thinking":  # the others are shown the call as text
            own = target.tokenizer.apply_chat_template(TALK[:end], tools=TOOLS, add_generation_prompt=True)
            assert prompt == own["input_ids"]


def test_spans_equal_transformers_own_mask_where_a_template_is_marked_for_it():
    marked = "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    body = f"{{% if m.role == 'assistant' %}}{marked}{{% else %}}{{{{ m.content }}}}<end>{{% endif %}}"
    target = target_with("<s>{% for m in messages %}{{ m.role[0] }}:" + body + "{{ '\\n' }}{% endfor %}" + OPEN)
    talk = [*TALK[:2], *TALK[4:]]
    own = target.tokenizer.apply_chat_template(talk, return_assistant_tokens_mask=True)
    pairs = [Template(target).answer(talk[:end]) for end in (3, 5)]
    mine = [(len(prompt) + index, token) for prompt, answer in pairs for index, token in enumerate(answer)]
    assert mine == [(index, token) for index, token in enumerate(own["input_ids"]) if own["assistant_masks"][index]]


def test_options_reach_the_template():
    target = target_with("{{ messages[0].content }}{{ '!' if loud }}")
    assert Template(target, {"loud": True}).render(TALK[:1]) == "Be brief.!"
