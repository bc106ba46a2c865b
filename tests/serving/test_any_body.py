"""Any body gives an answer or a clear refusal."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from drafthead.serving.protocol import ChatBody, CompletionBody

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {"properties": {"a": {"enum": [1, "b"]}, "b": {"minimum": 1}}, "required": ["a"]}
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]}
ANTHROPIC = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, USE]},
        {"role": "user", "content": [RESULT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low"},
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [{"text": "a"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
BODIES = [
    (MESSAGES, ANTHROPIC),
    (MESSAGES + "/count_tokens", ANTHROPIC),
    (
        RESPONSES,
        {
            "input": ITEMS,
            "instructions": "a",
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "reasoning": {"effort": "low"},
            "stream": True,
        },
    ),
    ("/tokenize", {"prompt": "a", "add_special": True}),
    ("/detokenize", {"tokens": [1]}),
    (TEXT, {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 1, "stop": ["b"], "stream": True}),
    (TEXT, {"prompt": "é", "temperature": 1, "top_k": 3, "seed": 1, "logit_bias": {"1": 2}}),
    (
        TEXT,
        {
            "prompt": "a",
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        },
    ),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "<end>"}]}]}),
    (
        CHAT,
        {
            "messages": [
                {"role": "assistant", "content": "a", "tool_calls": [CALL]},
                {"role": "tool", "content": {"a": 1}, "tool_call_id": "1"},
            ]
        },
    ),
    (
        CHAT,
        {
            "messages": [{"role": "system", "content": "a"}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
            "tool_choice": "required",
        },
    ),
]
WORDS = [
    *("role", "content", "type", "text", "name", "function", "arguments", "tool_calls", "refusal"),
    *("function_call", "images", "user", "assistant", "tool", "none", "<end>", "", "{", "$ref"),
    *("const", "oneOf", "format", "required", "patternProperties", "discriminator", "multipleOf"),
    *("tool_use", "tool_result", "thinking", "reasoning", "input", "properties", "anyOf", "items"),
]
words = st.sampled_from(WORDS) | st.text(max_size=4)
numbers = st.integers(-2, 3) | st.floats() | st.sampled_from([2**31, 2**64, -(10**400), 1e-320])
values = st.recursive(
    st.none() | st.booleans() | numbers | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


@st.composite
def requests(draw):
    """A sound body, with values replaced or added at any depth."""
    path, body = json.loads(json.dumps(draw(st.sampled_from(BODIES))))
    fields = st.sampled_from([*(CompletionBody if path == TEXT else ChatBody).model_fields])
    for _ in range(draw(st.integers(1, 2))):
        place = draw(st.just(body) | st.sampled_from([*containers(body)]))
        if isinstance(place, list):
            place[-1:] = [draw(values)]
        else:
            keys = st.sampled_from([*place, "type"]) | (fields if place is body else words)
            place[draw(keys)] = draw(numbers | values)
    return path, json.dumps(body).encode()


@pytest.fixture(scope="module")
def served(scripted):
    return scripted(tiny.CHAT_TEMPLATE, max_tokens=8)


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_the_bodies_are_sound(served, path, body):
    assert served.http.post(path, json=body).status_code == 200


@settings(max_examples=400)
@given(requests() | st.tuples(st.sampled_from([path for path, _ in BODIES]), st.binary(max_size=8)))
def test_any_body_gives_an_answer_or_a_clear_refusal(served, request_):
    path, body = request_
    response = served.http.post(path, content=body)
    if response.status_code == 200:
        assert response.text and "server_error" not in response.text
    else:
        error = response.json()["error"]
        assert response.status_code in (400, 404) and error["message"] and error["code"]
    served.wait_until(lambda: served.metric("choices_in_hand") == 0)
