"""What OpenAI's own client sees, against transformers and the engine in the process."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core

ASCII = dict.fromkeys(range(94, 257), -100)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "paint",
            "parameters": {
                "$defs": {"colour": {"enum": ["red", "blue"]}},
                "properties": {"with": {"$ref": "#/$defs/colour"}},
                "required": ["with"],
                "additionalProperties": False,
            },
        },
    },
    {"type": "function", "function": {"name": "rest"}},
]


@pytest.fixture(scope="module")
def engine(chat_model):
    return Engine.from_pretrained(None, chat_model, device="cpu")


def test_a_chat_gives_the_text_of_transformers_streamed_or_whole(served):
    target = served.core.target
    prompt = target.tokenizer.encode("u:Hello<end>a:")
    expected = tiny.reference(target.model, prompt, 20)
    whole = served.chat(
        [{"type": "text", "text": "Hello"}], max_completion_tokens=20, stop=None, store=True
    )
    assert whole.choices[0].message.content == target.decode(expected)
    assert (whole.choices[0].message.role, whole.choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 20)

    *chunks, last = served.chat(max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == target.decode(
        expected
    )
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        "length"
    ]
    assert (last.choices, last.usage.total_tokens) == ([], len(prompt) + 20)
    assert [model.id for model in served.client.models.list()] == [served.model]
    assert served.client.models.retrieve(served.model).id == served.model


def test_a_developer_message_is_the_system_message_of_a_template_without_that_role(served):
    def answer(role):
        messages = [{"role": role, "content": "Be brief."}, {"role": "user", "content": "Hello"}]
        return served.chat(messages=messages).choices[0].message.content

    assert answer("developer") == answer("system") != answer("user")


def test_sampling_settings_reach_the_engine_and_each_prompt_has_its_n_choices(served, engine):
    options = {
        "temperature": 0.9,
        "top_p": 0.8,
        "presence_penalty": 1,
        "frequency_penalty": 0.5,
        "stop": ["a", "e"],
    }
    extras = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.3}
    prompts = [[5, 6, 7], [9]]
    answer = served.complete(
        prompts, n=2, seed=4, max_tokens=30, logit_bias=ASCII, extra_body=extras, **options
    )
    twice = [prompt for prompt in prompts for _ in range(2)]
    expected = engine.generate(twice, 30, seed=[4, 5, 4, 5], logit_bias=ASCII, **options, **extras)
    assert [(one.text, one.finish_reason) for one in answer.choices] == [
        (one.text, one.finish_reason) for one in expected
    ]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert "stop" in {choice.finish_reason for choice in answer.choices}
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        4,
        sum(map(len, tiny.ids(expected))),
    )


def test_ignore_eos_and_the_default_limit(served):
    assert served.complete([1], logit_bias={256: 100}).usage.completion_tokens == 1
    assert (
        served.complete(
            [1], logit_bias={256: 100}, extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 12
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_transformers_does(served, max_tokens):
    target = served.core.target
    text = "é, and more than one chunk of text"
    (choice,) = served.complete(
        text, echo=True, logprobs=2, max_tokens=max_tokens, logit_bias=ASCII
    ).choices
    prompt = target.tokenizer.encode(text)
    expected = target.model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    found = choice.logprobs
    assert choice.text[: len(text)] == text and len(choice.text) == len(text) + max_tokens
    assert found.tokens == ["bytes:\\xc3", "bytes:\\xa9", *choice.text[1:]]
    assert found.text_offset[2:] == list(range(1, len(choice.text)))
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    chosen = expected.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0]
    assert found.token_logprobs[1 : len(prompt)] == pytest.approx(chosen.tolist(), abs=1e-4)
    best = [max(top.values()) for top in found.top_logprobs[1 : len(prompt)]]
    assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("stop", [None, ["<think>!", "a!"]])
def test_offsets_lead_to_their_tokens_in_the_text(serve, stop):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>"])
    model = tiny.make_model(vocab_size=258, eos_token_id=256, num_hidden_layers=1)
    served = serve(load_core(None, model, tokenizer=tokenizer))
    tokens = tokenizer.encode("aé<think><end>")
    options = {"logit_bias": dict.fromkeys(tokens, 100), "extra_body": {"ignore_eos": True}}
    (choice,) = served.complete(
        tokens[2:] + tokens,
        echo=True,
        logprobs=0,
        max_tokens=60,
        temperature=5,
        seed=0,
        stop=stop,
        **options,
    ).choices
    places = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    found = [(token, offset) for token, offset in places if token in ("a", "<think>")]
    assert found == [(match[0], match.start()) for match in re.finditer("a|<think>", choice.text)]
    assert len(found) > 10


def test_the_final_message_can_be_continued(parsing):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "One is"}]
    settings = {"max_tokens": 3, "logit_bias": {220: 100}, "presence_penalty": 200}  # a space first
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    chat = parsing.chat(messages=messages, extra_body=flags, **settings)
    text = parsing.complete("u:Hi<end>a:One is", **settings)
    assert chat.choices[0].message.content == text.choices[0].text
    assert chat.usage.prompt_tokens == text.usage.prompt_tokens and text.choices[0].text[0] == " "


def test_a_chats_logprobs_carry_the_bytes_of_its_text(served, engine):
    (choice,) = served.chat(logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        == choice.message.content
    )
    (expected,) = engine.generate("Hello", 12, logprobs=3)
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [top.logprob for top in entries[5].top_logprobs] == pytest.approx(
        [*expected.top_logprobs[5].values()], abs=1e-4
    )


class Answer(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    sure: bool


def test_the_clients_own_parser_reads_an_answer_under_its_schema(served):
    messages = [{"role": "user", "content": "Hello"}]
    parse = served.client.chat.completions.parse
    answer = parse(model=served.model, messages=messages, response_format=Answer, max_tokens=60)
    assert isinstance(answer.choices[0].message.parsed, Answer)
    assert served.metric("acceptance_length") > 1


def forced_calls(served, tools, tool_choice):
    answer = served.chat(
        "Hi", tools=tools, tool_choice=tool_choice, max_tokens=60, n=6, temperature=5, seed=0
    )
    assert answer.usage.prompt_tokens > len(json.dumps([tool["function"] for tool in tools]))
    assert {(choice.finish_reason, choice.message.content) for choice in answer.choices} == {
        ("tool_calls", None)
    }
    calls = [call.function for choice in answer.choices for call in choice.message.tool_calls]
    return {(call.name, call.arguments) for call in calls}


def test_a_named_call_fits_its_function(parsing):
    calls = forced_calls(parsing, TOOLS, {"type": "function", "function": {"name": "paint"}})
    assert calls == {("paint", '{"with": "red"}'), ("paint", '{"with": "blue"}')}


def test_a_required_call_is_of_any_tool_even_if_the_template_prints_none(served):
    tools = [TOOLS[1], {"type": "function", "function": {"name": "run"}}]
    assert forced_calls(served, tools, "required") == {("rest", "{}"), ("run", "{}")}


def test_a_forced_call_that_is_cut_short_is_no_call(served):
    (choice,) = served.chat("Hi", tools=TOOLS[1:], tool_choice="required", max_tokens=5).choices
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.content) == (
        "length",
        None,
        '{"nam',
    )


def test_mixed_requests_get_what_they_would_alone(served):
    def ask(index):
        if index % 4 == 3:
            with pytest.raises(openai.BadRequestError):
                served.complete([999])
            return None
        options = {"response_format": {"type": "json_object"}} if index % 4 == 2 else {}
        answer = served.chat(
            f"a beginning that all of them share, {index}",
            temperature=index % 3,
            seed=index,
            **options,
        )
        return answer.choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(24)))
    assert together == [ask(index) for index in range(24)]


@pytest.fixture(scope="module")
def parsing(serve):
    """Its tokenizer has a response template, whose marks are special tokens."""
    tokenizer = tiny.byte_tokenizer("{{ tools or '' }}" + tiny.CHAT_TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>", "<call>", "</call>"], special_tokens=True)
    call = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    tokenizer.response_template = {
        "start_anchor": "a:",
        "fields": {
            "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
            "tool_calls": call | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<end>", "content": "text"},
        },
    }
    model = tiny.make_model(
        vocab_size=261, eos_token_id=256, max_position_embeddings=512, num_hidden_layers=1
    )
    return serve(load_core(None, model, tokenizer=tokenizer))


REST = '<call>{"name": "rest", "arguments": {"for": 2}}</call>'


@pytest.mark.parametrize(
    ("said", "options", "reasoning", "content", "num_calls", "finish_reason"),
    [
        (
            f"<think>\nHm.\n</think>\n\nWell, é.\n{REST}\n{REST}",
            {},
            "Hm.",
            "Well, é.",
            2,
            "tool_calls",
        ),
        (REST + REST, {"parallel_tool_calls": False}, None, "", 1, "tool_calls"),
        ("<think>a</think>one two", {"stop": " tw"}, "a", "one", 0, "stop"),
        ("<think>a</think><call>{no}</call>!", {}, "a", "<call>{no}</call>!", 0, "stop"),
        (REST, {"max_tokens": 4}, None, '<call>{"n', 0, "length"),
        (REST.replace("arguments", "parameters"), {}, None, "", 1, "tool_calls"),
        (REST.replace("arguments", "with"), {}, None, REST.replace("arguments", "with"), 0, "stop"),
        (REST, {"tool_choice": "none"}, None, REST, 0, "stop"),
    ],
)
def test_reasoning_and_calls_are_parsed(
    parsing, monkeypatch, said, options, reasoning, content, num_calls, finish_reason
):
    script = iter(parsing.core.target.tokenizer.encode(said + "<end>"))
    monkeypatch.setattr(
        "drafthead.inference.sampling.sampler.Sampler.draw",
        lambda *_: torch.tensor([[next(script)]]),
    )
    (choice,) = parsing.chat(**{"tools": TOOLS[1:], "max_tokens": 200} | options).choices
    message = choice.message
    assert (getattr(message, "reasoning_content", None), message.content or "") == (
        reasoning,
        content,
    )
    calls = [
        (call.function.name, json.loads(call.function.arguments))
        for call in message.tool_calls or []
    ]
    assert (calls, choice.finish_reason) == ([("rest", {"for": 2})] * num_calls, finish_reason)


def test_the_client_puts_a_streamed_call_together_and_can_send_it_back(parsing):
    messages = [{"role": "user", "content": "Hi"}]
    options = {
        "model": parsing.model,
        "tools": TOOLS[1:],
        "tool_choice": "required",
        "max_tokens": 60,
    }
    with parsing.client.chat.completions.stream(messages=messages, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("rest", "{}")
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    with pytest.warns(UserWarning, match="tool calls written as JSON text"):
        assert (
            parsing.chat(messages=messages, tools=TOOLS[1:], max_tokens=2).usage.completion_tokens
            == 2
        )
