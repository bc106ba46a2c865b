"""The Responses API and Anthropic's, against the chat request that each should amount to."""

import json
from unittest import mock

import pytest

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "{{ m.tool_call_id }}<end>{% endfor %}{% if add_generation_prompt %}a:"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}
OSLO = {"city": "Oslo"}
CALL = "<tool_call>\n" + json.dumps({"name": "weather", "arguments": OSLO}) + "\n</tool_call>"
SAID = f"<think>Hm.</think>I will look.\n{CALL}\n{CALL}<end>"
HI = [{"role": "user", "content": "Hi"}]
SETTINGS = {"temperature": 0.5, "top_p": 0.9, "seed": 3}
CONVERSATION = SETTINGS | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi<end>"},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "content": "I will look.",
            "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": OSLO}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        {"role": "user", "content": "So?"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "max_tokens": 2,
    "user": "Ada",
    "reasoning_effort": "none",
}


@pytest.fixture(scope="module")
def served(scripted):
    return scripted(TEMPLATE, added=["<think>", "</think>", "<tool_call>", "</tool_call>"])


def same_request(served, path, body):
    ours, expected = (served.prompt_of(*one)[0] for one in [(body, path), (CONVERSATION, CHAT)])
    assert ours.params.grammar.matcher is expected.params.grammar.matcher
    assert ours == expected and ours.prompt.count(256) == 5
    return ours


def test_a_response_is_asked_for_as_the_same_chat(served):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi<end>"}]},
        {"type": "reasoning", "id": "a", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "I will look.", "annotations": []}],
        },
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": json.dumps(OSLO)},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        {"role": "user", "content": "So?"},
    ]
    body = {"input": items, "instructions": "Be brief.", "max_output_tokens": 2, "user": "Ada"}
    body |= {"tools": [{"type": "function"} | FUNCTION], "reasoning": {"effort": "none"}}
    same_request(served, RESPONSES, body | SETTINGS | {"store": False, "include": []})


def test_a_message_is_asked_for_and_counted_as_the_same_chat(served):
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "a"},
        {"type": "text", "text": "I will look.", "citations": None},
        {"type": "tool_use", "id": "1", "name": "weather", "input": OSLO},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Rain", "is_error": False}
    body = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "Hi<end>"},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
        ],
        "tools": [ANTHROPIC_TOOL],
    }
    more = {"max_tokens": 2, "metadata": {"user_id": "Ada"}}
    request = same_request(served, MESSAGES, body | SETTINGS | more)
    counted = served.http.post(f"{MESSAGES}/count_tokens", json=body).json()
    assert counted == {"input_tokens": len(request.prompt)}


def test_openais_client_reads_a_response_whole_and_streamed(served):
    def described(response):
        thought, _, *calls = response.output
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        return thought.content[0].text, response.output_text, calls, response.status

    served.says(SAID)
    options = {"model": served.model, "input": "Hi", "tools": [{"type": "function"} | FUNCTION]}
    whole = served.client.responses.create(**options)
    assert described(whole) == ("Hm.", "I will look.", [("weather", OSLO)] * 2, "completed")
    assert whole.usage.output_tokens == len(served.script)
    with served.client.responses.stream(**options) as stream:
        events = list(stream)
        assert described(stream.get_final_response()) == described(whole)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    snapshots = {event.type: event.snapshot for event in events if hasattr(event, "snapshot")}
    assert [*snapshots.values()] == ["I will look.", json.dumps(OSLO)]
    type(whole).model_validate(whole.to_dict())

    cut = served.client.responses.create(**options, max_output_tokens=8)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def events_of(response):
    events = []
    for text in response.text.strip().split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def test_a_streamed_message_adds_up_to_the_whole_one(served):
    served.says(SAID)
    body = {"messages": HI, "tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive"}}
    whole = served.http.post(MESSAGES, json=body).json()
    use = {"type": "tool_use", "id": mock.ANY, "name": "weather", "input": OSLO}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    expected = [thought, {"type": "text", "text": "I will look."}, use, use]
    assert (whole["content"], whole["stop_reason"]) == (expected, "tool_use")

    start, *middle, delta, stop = events_of(
        served.http.post(MESSAGES, json=body | {"stream": True})
    )
    blocks = start["message"]["content"]
    for event in middle:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        block = blocks[event["index"]]
        assert block is blocks[-1]
        for key, text in event.get("delta", {}).items():
            if key != "type":
                block[key] = block.get(key, "") + text
        if event["type"] == "content_block_stop" and "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    assert (blocks, delta["delta"]["stop_reason"], stop["type"]) == (
        expected,
        "tool_use",
        "message_stop",
    )
    usage = delta["usage"]
    assert usage["output_tokens"] == len(served.script) and usage["cache_read_input_tokens"] > 0
    total = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert total == start["message"]["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop"),
    [
        ({}, "one two", "end_turn", None),
        ({"max_tokens": 2}, "on", "max_tokens", None),
        ({"stop_sequences": ["x", " t"]}, "one", "stop_sequence", " t"),
    ],
)
def test_a_message_says_why_it_has_ended(served, fields, text, reason, stop):
    served.says("one two<end>")
    message = served.http.post(MESSAGES, json={"messages": HI} | fields).json()
    found = (message["content"][0]["text"], message["stop_reason"], message["stop_sequence"])
    assert found == (text, reason, stop)


def test_both_take_a_schema_and_a_forced_call(served):
    served.says("")
    schema = {"const": OSLO}
    form = {"type": "json_schema", "schema": schema}
    off = {"model": served.model, "input": "Hi", "reasoning": {"effort": "none"}}
    response = served.client.responses.create(**off, text={"format": form | {"name": "a"}})
    message = served.http.post(MESSAGES, json={"messages": HI, "output_config": {"format": form}})
    assert response.output_text == message.json()["content"][0]["text"] == json.dumps(OSLO)

    named = {"type": "function", "name": "f"}
    response = served.client.responses.create(**off, tools=[named], tool_choice=named)
    forced = {
        "tools": [{"name": "f", "input_schema": schema}],
        "tool_choice": named | {"type": "tool"},
    }
    (use,) = served.http.post(MESSAGES, json={"messages": HI} | forced).json()["content"]
    assert (response.output[0].arguments, use["input"]) == ("{}", OSLO)


IMAGE = {"type": "image", "source": {"type": "base64", "data": "aGk="}}
RESULT = {"type": "tool_result", "tool_use_id": "1"}
OUTPUT = {"type": "function_call_output", "call_id": "1"}


@pytest.mark.parametrize(
    ("path", "item", "named"),
    [
        (MESSAGES, {"role": "user", "content": [IMAGE]}, "image"),
        (MESSAGES, {"role": "user", "content": [RESULT | {"content": ["a", IMAGE]}]}, "image"),
        (MESSAGES, {"role": "user", "content": [RESULT | {"text": "a"}]}, "has text"),
        (MESSAGES, {"role": "user", "content": [RESULT], "images": ["aGk="]}, "has images"),
        (RESPONSES, {"role": "user", "content": [{"type": "input_file"}]}, "input_file"),
        (RESPONSES, OUTPUT | {"output": [{"type": "input_file"}]}, "input_file"),
        (RESPONSES, {"role": "user", "content": "a", "images": ["aGk="]}, "has images"),
    ],
)
def test_what_is_not_text_is_refused(served, path, item, named):
    field = "input" if path == RESPONSES else "messages"
    response = served.http.post(path, json={field: [item]})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field) and named in error["message"]


def test_errors_have_each_apis_shape_also_in_a_stream(served, monkeypatch):
    refusal = served.http.post(MESSAGES, headers={"Authorization": ""}).json()
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "authentication_error")
    assert "at least one message" in served.http.post(MESSAGES, json={"messages": []}).text
    monkeypatch.setattr(served.core.backend, "verify", mock.Mock(side_effect=MemoryError))
    *_, last = events_of(served.http.post(MESSAGES, json={"messages": HI, "stream": True}))
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    *_, last = served.client.responses.create(model=served.model, input="Hi", stream=True)
    assert last.type == "response.failed" and "MemoryError" in last.response.error.message
