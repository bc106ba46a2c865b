"""Refusals, limits, closed connections, failures, and the command's start and end."""

import http.client
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import openai
import pytest

import tiny
from drafthead.cli import serve as command
from drafthead.inference.core.engine_core import EngineCore
from drafthead.serving import app

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": "rest"}}]
LONG = {"prompt": [1], "max_tokens": 200, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        (CHAT, b"{", 400, "not JSON"),
        (CHAT, b"[]", 400, "JSON object"),
        (CHAT, b"[" * 9999, 400, "not JSON"),
        (TEXT, b'{"prompt": "\\ud800"}', 400, "not JSON"),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400, "not JSON"),
        (TEXT, b'{"prompt": "a", "temperature": 1e999}', 400, "temperature"),
        (CHAT, {}, 400, "messages"),
        (CHAT, HELLO | {"model": "another"}, 404, "only the model"),
        (CHAT, HELLO | {"reasoning_effort": "low"}, 400, "reasoning_effort"),
        (CHAT, HELLO | {"n": 65}, 400, "64"),
        (CHAT, HELLO | {"top_p": 2}, 400, "top_p"),
        (CHAT, HELLO | {"stop": ["x" * 257]}, 400, "256"),
        (CHAT, HELLO | {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        (CHAT, HELLO | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, HELLO | {"logit_bias": {"257": 1}}, 400, "logit_bias"),
        (CHAT, HELLO | {"tools": TOOLS}, 400, "response_template"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "no tools"),
        (
            CHAT,
            HELLO | {"tools": TOOLS, "tool_choice": TOOLS[0] | {"function": {"name": "other"}}},
            400,
            "not among the tools",
        ),
        (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, 400, "roles system, developer"),
        (CHAT, {"messages": [{"role": "user", "content": {"text": "a"}}]}, 400, "list of text"),
        (CHAT, HELLO | {"stream_options": {"includeusage": True}}, 400, "includeusage"),
        (CHAT, HELLO | {"chat_template_kwargs": {"tokenize": True}}, 400, "tokenize"),
        (
            CHAT,
            HELLO | {"response_format": {"type": "json_object"}, "ignore_eos": True},
            400,
            "EOS",
        ),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "image_url",
        ),
        (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of is not supported, unless it is 1"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": [1, "a"]}, 400, "prompt"),
        (TEXT, {"prompt": [-1]}, 400, "token ids outside"),
        (TEXT, {"prompt": [1] * 256}, 400, "no room"),
        (TEXT, {"prompt": "word " * 500_000}, 400, "no room"),
        (TEXT, {"prompt": ["a", "b"], "n": 33}, 400, "64"),
        (TEXT, {"prompt": [1] * 400, "n": 64, "echo": True, "logprobs": 20}, 400, "500,000"),
        (TEXT, {"prompt": "a" * (4 << 20)}, 413, "4,194,304"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_is_refused_by_name_in_openais_shape(served, path, body, status, named):
    response = served.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert named in response.json()["error"]["message"]
    assert served.metric("choices_in_hand") == 0


def test_a_body_of_unstated_length_has_the_same_limit(served):
    assert served.http.post(TEXT, content=(b" " * (1 << 20) for _ in range(5))).status_code == 413


@pytest.mark.parametrize(
    "header", [b"", b"Bearer sesam", b"Basic sesame", "Bearer sésame".encode()]
)
def test_only_health_is_open_without_the_key(served, header):
    headers = {"Authorization": header}
    assert [served.http.post(path, headers=headers).status_code for path in (CHAT, TEXT)] == [
        401,
        401,
    ]
    paths = ["/v1/models", "/metrics", "/health"]
    assert [served.http.get(path, headers=headers).status_code for path in paths] == [401, 401, 200]


@contextmanager
def held(core):
    """The engine's steps wait until the block ends. Yields an event: whether one is waiting."""
    waiting = threading.Event()
    released = threading.Event()

    def step():
        waiting.set()
        released.wait(30)
        return EngineCore.step(core)

    with mock.patch.object(core, "step", step):
        try:
            yield waiting
        finally:
            released.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_aborts_its_request(served, stream):
    aborted = 'requests_total{outcome="aborted"}'
    num_aborted = served.metric(aborted)
    num_tokens = served.metric("generated_tokens_total")
    with held(served.core) as waiting:
        with closing(
            http.client.HTTPConnection("127.0.0.1", served.port, timeout=30)
        ) as connection:
            body = json.dumps(LONG | {"stream": stream, "n": 20})
            connection.request("POST", TEXT, body, {"Authorization": f"Bearer {served.key}"})
            assert waiting.wait(30)
        served.wait_until(lambda: served.metric(aborted) == num_aborted + 1)
    served.wait_until(lambda: tiny.is_idle(served.core))
    assert served.metric("generated_tokens_total") <= num_tokens + 1
    assert served.metric("choices_in_hand") == 0


def test_a_full_queue_refuses_at_once_and_then_drains(served, monkeypatch):
    monkeypatch.setattr(app, "MAX_QUEUE", 3)
    with ThreadPoolExecutor() as pool, held(served.core) as waiting:
        first = pool.submit(served.chat, n=3)
        assert waiting.wait(30)
        with pytest.raises(openai.RateLimitError):
            served.chat()
    assert len(first.result().choices) == len(served.chat(n=3).choices) == 3


@pytest.mark.parametrize("part", ["prefill", "verify"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_is_reported_and_logged_without_the_prompt(
    served, monkeypatch, caplog, part, stream
):
    prompt = "a private matter"
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="MemoryError"):
        patch.setattr(served.core.backend, part, mock.Mock(side_effect=MemoryError(prompt)))
        list(served.chat(prompt, stream=stream))
    assert "MemoryError" in caplog.text and prompt not in caplog.text
    assert served.chat().usage.completion_tokens == 12


def test_sigterm_finishes_the_request_in_hand(served, cli, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    assert "cannot listen" in cli("serve", "--port", port)[2]
    core = served.core.with_config()
    monkeypatch.setattr(command, "_listen", lambda host, port: listener)
    monkeypatch.setattr(command, "load_engine_core", lambda arguments: core)

    def ask():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            with held(core) as waiting:
                connection.request("POST", TEXT, json.dumps(LONG | {"max_tokens": 30}))
                waiting.wait(30)
                signal.raise_signal(signal.SIGTERM)
                served.wait_until(lambda: listener.fileno() == -1)
            return json.load(connection.getresponse())

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask)
        status, _, remarks = cli("serve")
    assert (status, answer.result()["usage"]["completion_tokens"]) == (0, 30)
    assert f"http://127.0.0.1:{port}/v1" in remarks
