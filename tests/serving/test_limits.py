"""Refusals, limits, closed connections, failures, and the command's start and end."""

import http.client
import json
import math
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from unittest import mock

import openai
import pytest

import tiny
from drafthead.cli import serve as command
from drafthead.inference.core.engine_core import EngineCore
from drafthead.serving import app, connections, health, places, requests

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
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
        (CHAT, HELLO | {"reasoning_effort": "some"}, 400, "reasoning_effort"),
        (CHAT, HELLO | {"repeat_penalty": 1.1}, 400, "Did you mean repetition_penalty?"),
        (CHAT, HELLO | {"temprature": 1}, 400, "Did you mean temperature?"),
        (CHAT, HELLO | {"options": {"seed": 1}}, 400, "fields of the request"),
        (CHAT, HELLO | {"prediction": "a"}, 400, 'must be {"type": "content"'),
        (CHAT, HELLO | {"tool_choice": "any"}, 400, 'tool_choice must be "none", "auto"'),
        (CHAT, HELLO | {"tools": ["a"]}, 400, "tools.0 must be an object"),
        (CHAT, HELLO | {"continue_final_message": True}, 400, "final message of the assistant"),
        (RESPONSES, {"input": "a", "tools": TOOLS}, 400, "with no key function"),
        (
            RESPONSES,
            {"input": "a", "max_output_tokens": 0},
            400,
            "max_output_tokens must be at least 1.",
        ),
        ("/tokenize", HELLO | {"content": "a"}, 400, "only one"),
        ("/chat/completions", HELLO, 404, f"The path is {CHAT},"),
        (f"/v1{MESSAGES}", HELLO, 404, f"The path is {MESSAGES},"),
        ("/v1/tokenize", HELLO, 404, "The path is /tokenize,"),
        (RESPONSES, {}, 400, "input is missing"),
        (RESPONSES, {"input": "a", "max_tokens": 1}, 400, "Did you mean max_output_tokens?"),
        (RESPONSES, {"input": "a", "previous_response_id": "b"}, 400, "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        (
            RESPONSES,
            {"input": "a", "tools": [{"type": "web_search"}]},
            400,
            "web_search is not supported",
        ),
        ("/tokenize", {}, 400, "give one of"),
        ("/tokenize", {"content": "word " * 500_000}, 400, "no room"),
        ("/detokenize", {"tokens": [257]}, 400, "token ids outside"),
        (CHAT, HELLO | {"n": 65}, 400, "64"),
        (CHAT, HELLO | {"top_p": 2}, 400, "top_p"),
        (CHAT, HELLO | {"stop": ["x" * 257]}, 400, "256"),
        (CHAT, HELLO | {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, HELLO | {"max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        (CHAT, HELLO | {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, HELLO | {"logit_bias": {"257": 1}}, 400, "logit_bias"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "no tools"),
        (
            CHAT,
            HELLO | {"tools": TOOLS, "tool_choice": TOOLS[0] | {"function": {"name": "other"}}},
            400,
            "not among the tools",
        ),
        (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, 400, "roles system, developer"),
        (CHAT, {"messages": [{"role": "user", "content": {"text": "a"}}]}, 400, "list of parts"),
        (CHAT, HELLO | {"stream_options": {"includeusage": True}}, 400, "includeusage"),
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
            "a data: URL",
        ),
        (CHAT, {"messages": [HELLO["messages"][0] | {"images": ["aGk="]}]}, 400, "has images"),
        (CHAT, {"messages": [{"role": "user", "content": ["a"] * 300_000}]}, 400, "200,000"),
        (CHAT, HELLO | {"tools": TOOLS * 2, "tool_choice": "required"}, 400, "same name"),
        (CHAT, HELLO | {"add_generation_prompt": False}, 400, "continue_final_message"),
        (TEXT, {"prompt": "a", "best_of": 2}, 400, "best_of is not supported. It may only be 1"),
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
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert named in error["message"] and error["code"]
    assert error["param"] or error["code"] in ("invalid_json", "request_too_large", "not_found")
    assert served.metric("choices_in_hand") == 0


@pytest.mark.parametrize("length", [256, 100_000])
def test_a_full_context_has_the_code_and_the_words_that_clients_look_for(served, length):
    messages = {"messages": [{"role": "user", "content": "a" * length}]}
    bodies = {CHAT: messages, MESSAGES: messages, RESPONSES: {"input": "a" * length}}
    for path, body in (bodies | {TEXT: {"prompt": "a" * length}}).items():
        error = served.http.post(path, json=body).json()["error"]
        assert (error["code"], [error["param"]]) == ("context_length_exceeded", [*body])
        assert "prompt is too long" in error["message"]


def test_each_request_and_refusal_is_logged_without_its_text(served, caplog):
    with caplog.at_level("INFO", "drafthead.requests"):
        served.chat("private", max_tokens=2)
        served.wait_until(lambda: caplog.messages)
        for fields in {"top_p": 2}, {"private": 1}, {"messages": [{"role": "private"}]}:
            served.http.post(CHAT, json=HELLO | fields)
        served.http.get("/a%0Ab")
    finished, *refusals = caplog.messages
    assert finished.startswith(f"POST {CHAT}: finished in ") and finished.endswith("2 of answer")
    assert refusals == [
        f"POST {CHAT}: 400 invalid_value in top_p",
        f"POST {CHAT}: 400 unsupported_parameter",
        f"POST {CHAT}: 400 invalid_value in messages",
        r"GET /a\nb: 404 not_found",
    ]


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, HELLO | {"logprobs": True, "top_logprobs": 4}), (TEXT, {"prompt": "a", "logprobs": 4})],
)
def test_the_logprobs_that_answers_could_have_are_limited(served, monkeypatch, path, body):
    monkeypatch.setattr(requests, "MAX_LOGPROBS", 100)
    fits, too_many = (
        served.http.post(path, json=body | {"n": 2, "max_tokens": k}) for k in (10, 11)
    )
    assert (fits.status_code, too_many.status_code) == (200, 400)
    assert "110 logprobs" in too_many.text


def test_a_body_of_unstated_length_has_the_same_limit(served):
    assert served.http.post(TEXT, content=(b" " * (1 << 20) for _ in range(5))).status_code == 413


@pytest.mark.parametrize(
    "header", [b"", b"Bearer sesam", b"Basic sesame", "Bearer sésame".encode()]
)
def test_only_health_is_open_without_the_key(served, header):
    headers = {"Authorization": header}
    posts = [
        CHAT,
        TEXT,
        RESPONSES,
        MESSAGES,
        f"{MESSAGES}/count_tokens",
        "/tokenize",
        "/detokenize",
    ]
    assert {served.http.post(path, headers=headers).status_code for path in posts} == {401}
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
@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, LONG | {"n": 20}), (RESPONSES, {"input": "a"}), (MESSAGES, HELLO | {"max_tokens": 99})],
)
def test_a_closed_connection_aborts_its_request(served, stream, path, body):
    aborted = 'requests_total{outcome="aborted"}'
    num_aborted = served.metric(aborted)
    num_tokens = served.metric("generated_tokens_total")
    with held(served.core) as waiting:
        with closing(
            http.client.HTTPConnection("127.0.0.1", served.port, timeout=30)
        ) as connection:
            data = json.dumps(body | {"stream": stream})
            connection.request("POST", path, data, {"Authorization": f"Bearer {served.key}"})
            assert waiting.wait(30)
        served.wait_until(lambda: served.metric(aborted) == num_aborted + 1)
    served.wait_until(lambda: tiny.is_idle(served.core))
    assert served.metric("generated_tokens_total") <= num_tokens + 20  # one prefill pass
    assert served.metric("choices_in_hand") == 0


def test_a_keys_full_queue_refuses_at_once_and_then_drains(served, monkeypatch):
    monkeypatch.setattr(places, "MAX_QUEUE", 3)
    with ThreadPoolExecutor() as pool, held(served.core) as waiting:
        first = pool.submit(served.chat, n=3)
        assert waiting.wait(30)
        with pytest.raises(openai.RateLimitError):
            served.chat()
        other = pool.submit(served.chat, extra_headers={"Authorization": "Bearer another key"})
        served.wait_until(lambda: served.metric("choices_in_hand") == 4)
    assert other.result().choices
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


def test_health_tells_of_a_step_that_hangs_and_of_steps_that_keep_failing(served, monkeypatch):
    def status():
        return served.http.get("/health").status_code

    with ThreadPoolExecutor() as pool, held(served.core) as waiting, monkeypatch.context() as patch:
        pool.submit(served.chat)
        assert waiting.wait(30) and status() == 200
        patch.setattr(health, "_STEP_SECONDS", 0)
        assert status() == 503

    statuses = []
    with mock.patch.object(served.core, "step", side_effect=MemoryError):
        for _ in range(3):
            assert served.http.post(TEXT, json=LONG).status_code == 500
            statuses.append(status())
    assert served.chat() and [*statuses, status()] == [200, 200, 503, 200]


def test_slow_schemas_hold_up_no_plain_request_and_are_dropped_with_their_clients(served):
    released = threading.Event()
    aborted = 'requests_total{outcome="aborted"}'
    num_aborted = served.metric(aborted)

    def slow(target, eos_ids, response_format):
        if response_format:
            started.append(response_format)
            released.wait(30)

    started = []
    body = {"prompt": "a", "response_format": {"type": "json_object"}}
    with mock.patch.object(requests, "response_grammar", slow):
        clients = [served.open(body) for _ in range(40)]
        served.wait_until(lambda: served.metric("choices_in_hand") == 40)
        assert served.complete("a").choices
        for client in clients:
            client.close()
        served.wait_until(lambda: served.metric(aborted) == num_aborted + 40)
        assert served.metric("choices_in_hand") == 0
        released.set()
        assert served.http.post(TEXT, json=body).status_code == 200
    assert len(started) == app._SLOW_THREADS + 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_holds_neither_the_queue_nor_the_exit(served, serve, monkeypatch, stream):
    monkeypatch.setattr(connections, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(connections, "_HEADER_SECONDS", math.inf)
    monkeypatch.setattr(connections, "_SEND_SECONDS", math.inf)
    own = serve(served.core.with_config())
    with own.open(LONG | {"max_tokens": 40, "n": 16, "logprobs": 20, "stream": stream}):
        own.wait_until(lambda: own.metric("generated_tokens_total") == 640)
        own.wait_until(lambda: own.metric("choices_in_hand") == 0)
        state = own.server.server_state
        own.wait_until(
            lambda: any(c.transport.get_write_buffer_size() for c in [*state.connections])
        )
        own.server.should_exit = True
        own.thread.join(30)
        assert not own.thread.is_alive()


def test_a_client_that_stops_reading_or_never_ends_its_headers_is_dropped(served, monkeypatch):
    monkeypatch.setattr(connections, "_TICK_SECONDS", 0.01)

    def is_open(client):
        ours = [*served.server.server_state.connections]
        return client.getsockname() in [connection.client for connection in ours]

    with (
        mock.patch.object(connections, "_HEADER_SECONDS", math.inf),
        served.open(LONG | {"n": 16, "logprobs": 20, "stream": True}) as client,
    ):
        assert client.recv(1)
        served.wait_until(lambda: not is_open(client))
    for beginning in b"", b"GET /health HTTP/1.1\r\nHost: local":
        client = socket.create_connection(("127.0.0.1", served.port), timeout=30)
        with client, suppress(ConnectionError):  # as good as an end of file
            client.sendall(beginning)
            assert client.recv(1) == b""


def test_sigterm_finishes_the_request_in_flight(served, cli, monkeypatch):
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
        status, _, remarks = cli("serve", "a-model", "--served-model-name", "tiny")
    assert (status, answer.result()["usage"]["completion_tokens"]) == (0, 30)
    assert f"serving tiny at http://127.0.0.1:{port}/v1" in remarks
    assert "loading a-model" in remarks and f"POST {TEXT}: finished" in remarks
