"""What OpenAI's own client sees, against transformers and the engine in the process."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core

ASCII = dict.fromkeys(range(94, 257), -100)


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
    assert [model.id for model in served.client.models.list()] == [Path(served.model).name]
    assert served.client.models.retrieve(served.model).id == Path(served.model).name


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


@pytest.mark.parametrize(
    "flags", [{}, {"continue_final_message": True, "add_generation_prompt": False}]
)
def test_a_final_message_of_the_assistant_is_continued(served, flags):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "One is"}]
    settings = {"max_tokens": 3, "logit_bias": {220: 100}, "presence_penalty": 200}  # a space first
    chat = served.chat(messages=messages, extra_body=flags, **settings)
    text = served.complete("u:Hi<end>a:One is", **settings)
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


def test_a_new_turn_can_follow_the_assistants(served):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "One"}]
    _, prompt = served.prompt_of({"messages": messages, "add_generation_prompt": True})
    assert prompt == "u:Hi<end>a:One<end>a:"


@pytest.mark.parametrize("limit", [{}, {"max_tokens": -1}])
def test_only_the_context_limits_an_answer_by_default(served, serve, limit):
    own = serve(served.core.with_config(), max_tokens=None)
    usage = own.complete([1] * 200, extra_body={"ignore_eos": True} | limit).usage
    assert usage.total_tokens == 256


def test_fields_that_cannot_change_an_answer_are_ignored(served):
    fields = {
        "keep_alive": "5m",
        "cache_prompt": True,
        "options": {},
        "prompt_cache_retention": "24h",
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False, "tokenize": True},
        "prediction": {"type": "content", "content": [{"type": "text", "text": "a"}]},
    }
    assert served.chat(extra_body=fields).choices == served.chat().choices


def test_a_model_has_a_short_id_and_any_names_that_it_is_given(served, serve, chat_model):
    def status(server, name):
        return server.http.post("/v1/completions", json={"prompt": "a", "model": name}).status_code

    short = Path(chat_model).name
    assert served.chat().model == served.client.models.list().data[0].id == short
    named = serve(served.core.with_config(), names=["tiny:1m", "other"])
    assert named.chat().model == "tiny:1m"
    names = [short, f"./{short}", "tiny:1m", "other"]
    assert [status(served, name) for name in names] == [200, 200, 404, 404]
    assert [status(named, name) for name in names] == [200] * 4


def test_text_becomes_tokens_and_back(served):
    def post(path, **body):
        return served.http.post(path, json=body).json()

    tokenizer = served.core.target.tokenizer
    tokens = tokenizer.encode("é<end>")
    expected = {"tokens": tokens, "count": 3, "max_model_len": 256}
    assert post("/tokenize", content="é<end>") == post("/tokenize", prompt="é<end>") == expected
    assert post("/detokenize", tokens=tokens) == {"content": "é<end>", "prompt": "é<end>"}
    chat = post("/tokenize", messages=[{"role": "user", "content": "<end>"}])["tokens"]
    assert (tokenizer.decode(chat), chat.count(256)) == ("u:<end><end>a:", 1)
    assert served.metric("choices_in_hand") == 0
