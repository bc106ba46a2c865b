"""Predictions, earlier answers, the drafts in a stream, and the page that shows them."""

import re

import pytest

import tiny
from drafthead.inference.loading import load_core

TEXT = "Pack my box with five dozen liquor jugs; <b>quick</b> zephyrs vex daft Jim."
LENGTH = {"max_tokens": len(TEXT)}


@pytest.fixture(scope="module")
def server(scripted):
    served = scripted(tiny.byte_tokenizer().chat_template)
    served.says(TEXT)
    return served


def passes(server, **options):
    """Returns the tokens of each chunk."""
    chunks = server.chat(stream=True, stream_options={"include_drafts": True}, **LENGTH, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    for choice in choices:
        assert "".join(token["content"] for token in choice.tokens) == (choice.delta.content or "")
    assert "".join(choice.delta.content for choice in choices) == TEXT
    return [choice.tokens for choice in choices]


def test_a_prediction_is_drafted_and_counted(server):
    prediction = {"type": "content", "content": TEXT + "0123"}
    answer = server.chat(prediction=prediction, n=2, **LENGTH)
    details = answer.usage.completion_tokens_details
    assert [choice.message.content for choice in answer.choices] == [TEXT, TEXT]
    assert details.accepted_prediction_tokens == answer.usage.completion_tokens == 2 * len(TEXT)
    assert details.rejected_prediction_tokens == 8
    assert len(passes(server, prediction=prediction)) < len(passes(server)) / 4


def test_a_prediction_does_not_get_past_a_schema(served):
    schema = {"enum": ["The quick brown fox jumps over the lazy dog"]}
    answer = served.chat(
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        prediction={"type": "content", "content": '"The quick brown cat jumps over the lazy dog"'},
    )
    assert answer.choices[0].message.content == f'"{schema["enum"][0]}"'


@pytest.mark.parametrize("length", [3000, 300_000])
def test_a_prediction_beyond_the_context_is_refused(server, length):
    body = {"prompt": "a", "prediction": {"type": "content", "content": "a" * length}}
    response = server.http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prediction")


@pytest.mark.parametrize("name", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_only_a_client_that_names_its_scope_gets_its_answers_as_drafts(server, name):
    def count(value, key=server.key):
        headers = {"Authorization": f"Bearer {key}"}
        return len(passes(server, extra_body={name: value}, extra_headers=headers))

    first = count("a")
    assert count("a") < first / 4
    others = [count("b"), count("a", "another key"), count(None), count(None), count(""), count("")]
    assert others == [first] * 6


def test_the_owner_can_share_answers_without_a_name(serve, chat_model):
    served = serve(load_core("lookup", chat_model, tree_nodes=8, share_answers=True))
    steps = []
    for _ in range(2):
        served.complete("a", max_tokens=40, presence_penalty=2, extra_body={"ignore_eos": True})
        steps.append(served.metric("decode_steps_total") - sum(steps))
    assert steps[1] <= 6 < steps[0] / 2


def test_a_stream_tells_of_drafts_as_the_metrics_count_them_and_only_on_request(server):
    names = "decode_steps_total", "accepted_tokens_total"
    before = list(map(server.metric, names))
    chunks = passes(server, prediction={"type": "content", "content": TEXT[:40]})
    steps, accepted = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    assert len(chunks) == 1 + steps
    assert sum(token["drafted"] for tokens in chunks for token in tokens) == accepted > 25
    assert not any(tokens[-1]["drafted"] for tokens in chunks[:-1])
    assert not any(chunk.choices[0].model_extra for chunk in server.chat(stream=True, **LENGTH))


def test_the_page_needs_no_key_and_names_no_other_host(server):
    page = server.http.get("/", headers={"Authorization": ""})
    assert (page.status_code, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    policy = dict(one.split(" ", 1) for one in page.headers["content-security-policy"].split("; "))
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert re.fullmatch(r"'sha256-[\w+/]{43}='", policy["script-src"])
    assert not re.search(r"https?:|innerHTML", page.text)
    assert server.http.get("/", headers={"Origin": "http://other.example"}).status_code == 403
