"""Prompts, on templates with the habits of real ones. The oracle is apply_chat_template."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target
from templates import TOOLS, around, call, said, target_with

PLAIN = around("{{ m.content }}")
CALLS = "{{ m.content }}{% for c in m.tool_calls %}!{{ c.function.name }} BODY{% endfor %}"
WITH_TOOLS = "{{ tools | tojson if tools }}"
PARTS_ONLY = around("{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}")


def stock(target, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return target.tokenizer.apply_chat_template(messages, **options)["input_ids"]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_every_form_of_one_prompt_gives_the_same_tokens():
    target = target_with(PLAIN)
    expected = stock(target, [said("user", "Name a lake.")])
    text = target.tokenizer.decode(expected)
    target.tokenizer.pad_token = "<end>"
    encodings = [
        target.tokenizer(text, add_special_tokens=False),
        target.tokenizer([text], add_special_tokens=False, return_tensors="pt"),
        target.tokenizer(text, add_special_tokens=False, padding="max_length", max_length=40),
    ]
    messages = [said("user", "Name a lake."), [said("user", parts("Name ", "a lake."))]]
    for prompt in ["Name a lake.", expected, *encodings, *messages]:
        assert Template(target).encode(prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt": "a"}, "needs a role or input_ids, and this one has prompt"),
        ({"input_ids": [[1], [2]]}, "holds 2 texts"),
        ([], "empty"),
        ([300], "outside 0..257"),
        (b"text", "not bytes"),
        ([said("user", "a")] * 100_000, "100,000 tokens or messages, which leaves no room"),
        ([{"content": "a"}], "needs a role"),
        ([{"role": "user", "text": "a"}], "message 0 has no content"),
        ([said("user", [{"type": "image_url", "image_url": {}}])], "image 1 of message 0 must be"),
        ([said("user", "a"), said("assistant", "", tool_calls=[{}])], "functions with names"),
        ([said("assistant", "", tool_calls=[{"name": "f", "city": "Ely"}])], "has city"),
        ([said("user", "a", images=["aGk="])], "message 0 has images"),
        ([said("assistant", "a", audio={"id": "1"})], "message 0 has audio"),
        ([said("user", [{"text": "a", "image_url": "b"}])], "text part with image_url"),
        ([said("user", parts("a") * 20_000)], "16,384 text parts"),
        ([said("user", parts("a") * 1_000_000)], "200,000 JSON values"),
    ],
)
def test_what_is_no_prompt_is_refused(prompt, cause):
    with pytest.raises(DraftheadError, match=cause):
        Template(target_with(PLAIN)).encode(prompt)


def test_a_template_that_reads_only_parts_is_given_parts():
    target = target_with(PARTS_ONLY)
    for text in "Name a lake.", "u":  # the second is in the template's own text too
        assert Template(target).encode(text) == stock(target, [said("user", parts(text))])


def test_parts_stay_parts_where_the_template_reads_them():
    target = target_with(
        around("{{ m.content if m.content is string else m.content | join('+', 'text') }}")
    )
    messages = [said("user", parts("a", "b"))]
    assert Template(target).encode(messages) == stock(target, messages)


@pytest.mark.parametrize(
    ("body", "lost"),
    [
        ("{{ m.content if m.role != 'system' }}", r"the text of message 0 \(system\)"),
        ("{{ m.content[:30] }}", "the text of message"),
        ("{{ m.text }}", "the messages' text"),
        (
            "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}",
            "the call to g in message 2",
        ),
    ],
)
def test_what_the_template_loses_is_named(body, lost):
    calls = [call({}), call({}, name="g")]
    messages = [
        said("system", "s" * 40),
        said("user", "a"),
        said("assistant", "", tool_calls=calls),
    ]
    messages = messages if "call" in lost else messages[:2]
    with pytest.raises(DraftheadError, match=f"leaves out {lost}"):
        Template(target_with(around(body))).encode(messages)


def test_a_template_may_change_text_and_strip_old_reasoning():
    target = target_with(
        around("{{ m.content.split('</think>')[-1] | trim | upper | tojson(ensure_ascii=true) }}")
    )
    messages = [said("user", ' é "a"\n'), said("assistant", "<think>b</think>c"), said("user", "d")]
    assert Template(target).encode(messages) == stock(target, messages)


@pytest.mark.parametrize("given", [{"most": 3}, '{"most": 3}'])
@pytest.mark.parametrize(
    "body",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ c.function.arguments }}",
        "{{ '' + c.function.arguments }}",
        "{{ dict(c.function.arguments.items()) | tojson }}",
    ],
)
def test_arguments_reach_the_template_in_the_form_that_it_takes(body, given):
    target = target_with(
        around(CALLS.replace("{{ m.content }}", "{{ '' + m.content }}").replace("BODY", body))
    )
    messages = [
        said("user", "a"),
        said("assistant", None, tool_calls=[call(given)]),
        said("tool", "b"),
    ]
    before = json.dumps(messages)
    text = target.tokenizer.decode(Template(target).encode(messages))
    assert text == '<s>u:a<end>a:!f {"most": 3}<end>t:b<end>a:'
    assert json.dumps(messages) == before


def test_text_arguments_are_kept_as_written_where_the_template_takes_either_form():
    body = "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}"
    target = target_with(WITH_TOOLS + around(CALLS.replace("BODY", body)))
    messages = [
        said("user", "a"),
        said("assistant", None, tool_calls=[call('{"most":3}')]),
        said("tool", "b"),
    ]
    assert Template(target).encode(messages, TOOLS) == stock(target, messages, tools=TOOLS)


def test_a_result_without_content_is_empty():
    target = target_with(around("{{ '' + m.content }}"))
    tokens = Template(target).encode([said("user", "a"), said("tool", None)])
    assert target.tokenizer.decode(tokens) == "<s>u:a<end>t:<end>a:"


def test_call_ids_are_made_up_where_the_template_demands_a_form():
    body = CALLS.replace("BODY", "{{ raise_exception('id') if c.id | length != 9 else c.id }}")
    target = target_with(around(body + "{{ m.tool_call_id }}"))
    calls = said("assistant", "", tool_calls=[call({}, id="first"), call({}, id="second")])
    results = [said("tool", "2", tool_call_id="second"), said("tool", "1", tool_call_id="first")]
    text = target.tokenizer.decode(Template(target).encode([said("user", "a"), calls, *results]))
    assert text == "<s>u:a<end>a:!f call00001!f call00002<end>t:2call00002<end>t:1call00001<end>a:"


def test_calls_and_results_become_text_with_a_warning_where_the_template_knows_none():
    target = target_with(around("{{ m.content if m.role != 'tool' }}"))
    messages = [
        said("user", "a"),
        said("assistant", None, tool_calls=[call("{}")]),
        said("tool", "b"),
    ]
    with pytest.warns(match="JSON text"), pytest.warns(match="written as the user's"):
        text = target.tokenizer.decode(Template(target).encode(messages))
    assert text == '<s>u:a<end>a:{"name": "f", "arguments": {}}<end>u:b<end>a:'


def test_tools_variables_and_an_unfinished_message_take_effect():
    target = target_with(WITH_TOOLS + "{{ '!' if loud }}" + PLAIN)
    messages = [said("user", "a"), said("assistant", '{"kind": "')]
    got = Template(target, {"loud": True}).encode(messages, TOOLS, continue_final_message=True)
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert got == stock(target, messages, tools=TOOLS, loud=True, **options)


@pytest.mark.parametrize(
    ("template", "prompt", "options", "settings", "cause"),
    [
        (PLAIN, "a", None, {"tools": TOOLS}, "does not print tools"),
        (PLAIN, "a", {"loud": True}, {}, "no variable loud"),
        (PLAIN, "a", {"add_generation_prompt": False}, {}, "no variable add_generation_prompt"),
        (PLAIN, "a", None, {"continue_final_message": True}, "needs messages"),
        (PLAIN, [1, 2], None, {"tools": TOOLS}, "tools takes effect .* token ids"),
        (
            PLAIN,
            [1, 2],
            None,
            {"continue_final_message": True},
            "continue_final_message takes effect",
        ),
        (None, "a", {"loud": True}, {}, "chat_template_kwargs takes effect .* has none"),
        (None, [said("user", "a")], None, {}, "has no chat template"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(template, prompt, options, settings, cause):
    with pytest.raises(DraftheadError, match=cause):
        Template(target_with(template), options).encode(prompt, **settings)


@pytest.mark.parametrize("key", ["pixel_values_videos", "input_features"])
@pytest.mark.parametrize("ids", [[1, 2], [[1, 2]], [[1, 2], [3, 4]]])
def test_a_processors_output_is_refused_if_it_holds_video_or_audio(chat_model, key, ids):
    engine = Engine.from_pretrained(None, chat_model, device="cpu")
    with pytest.raises(DraftheadError, match=f"{key} beside its input_ids"):
        engine.generate({"input_ids": torch.tensor(ids), key: torch.zeros(1, 3)})
    assert engine.generate({"input_ids": ids, "token_type_ids": ids, key: None}, 1)


def test_a_field_of_a_message_is_printed_or_refused_unless_it_is_empty_or_a_label():
    template = Template(target_with(around("{{ m.content }}{{ m.plan if m.role != 'user' }}")))
    labelled = said("assistant", "b", plan="c", id="1", images=[], audio=None, cache_control={1: 2})
    tokens = template.encode([labelled, said("assistant", None, refusal="No.")])
    assert template.target.decode(tokens) == "a:bca:No.a:"
    for key in "plan", "notes":
        with pytest.raises(DraftheadError, match=f'leaves out "{key}" of message 1'):
            template.encode([labelled, said("user", "a", **{key: "c"})])


@pytest.mark.parametrize("data", [{"depth": 4}, [4], 4])
def test_a_result_that_is_data_reaches_a_template_that_prints_only_strings(data):
    target = target_with(around("{{ m.content if m.content is string }}"))
    tokens = Template(target).encode([said("user", "a"), said("tool", data)])
    assert target.decode(tokens) == f"u:at:{json.dumps(data)}a:"


@pytest.mark.parametrize(
    ("fields", "role", "printed"),
    [
        ({"function_call": {"name": "f", "arguments": '{"x": 1}'}}, "function", '{"x": 1}'),
        ({"tool_calls": [{"function": {"name": "f", "parameters": {"x": 1}}}]}, "tool", '{"x": 1}'),
        ({"tool_calls": [call('{"x": "cu')]}, "tool", r'{"raw_arguments": "{\"x\": \"cu"}'),
        ({"tool_calls": [call("[1]")]}, "tool", '{"raw_arguments": "[1]"}'),
    ],
)
def test_an_earlier_call_is_printed_in_whatever_form_it_comes(fields, role, printed):
    body = "{{ dict(c.function.arguments.items()) | tojson }}"
    target = target_with(around(CALLS.replace("BODY", body)))
    messages = [said("user", "a"), said("assistant", "", **fields), said(role, "b", name="f")]
    assert target.decode(Template(target).encode(messages)) == f"u:aa:!f {printed}t:ba:"


@pytest.mark.parametrize("template", [PLAIN, None])
def test_an_oversized_prompt_is_refused_before_it_is_tokenized_whole(template, monkeypatch):
    target = target_with(template)
    tokenize = target.tokenize
    lengths = []
    monkeypatch.setattr(
        target, "tokenize", lambda text, **how: lengths.append(len(text)) or tokenize(text, **how)
    )
    with pytest.raises(DraftheadError, match="leaves no room"):
        Template(target).encode("a b " * 1_000_000)
    assert sum(lengths) < 100_000


def test_a_long_prompt_that_fits_is_tokenized_as_one_text():
    model = tiny.make_model(max_position_embeddings=30_001)
    target = load_target(model, tokenizer=tiny.word_tokenizer(48))
    assert Template(target).encode("w11 w12 w13 " * 10_000) == [11, 12, 13] * 10_000


def test_threads_share_a_template():
    target = target_with(PLAIN)
    texts = [f"text {index}" for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(Template(target).encode, texts))
    assert got == [stock(target, [said("user", text)]) for text in texts]
