"""Answers from a server. The mock decodes with transformers, and misbehaves on request."""

import json
import math
import os
import random
import socket
import subprocess
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import tiny
from drafthead import DraftheadError
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.generation.servers import Servers
from drafthead.training.data.generation.writers import DISAGREES, NOT_SERVED
from drafthead.training.data.options import ServerRecipe
from drafthead.training.data.store import Shard

pytestmark = pytest.mark.filterwarnings("ignore:.*trying again")


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, value, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.headers.append(str(self.headers))
        self.reply(200, {"data": [{"id": "served-name"}]})

    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        mock.seen.append((self.path, self.headers["Authorization"], body))
        mock.headers.append(str(self.headers))
        fault = mock.faults.pop(0) if mock.faults else None
        if fault == "hang":
            mock.over.wait()
        elif fault == "garbage":
            self.reply(200, b"<html>")
        elif fault == "cut":
            self.reply(200, b'{"choi', **{"Content-Length": 99})
        elif isinstance(fault, dict):
            self.reply(200, fault)
        elif fault == "moved":
            self.reply(307, {}, Location=f"{mock.url}/elsewhere")
        elif fault == "later":
            self.reply(503, {}, Retry_After=formatdate(time.time() + 40, usegmt=True))
        elif isinstance(fault, int):
            self.reply(
                fault, {"error": "said the server"}, **{"Retry_After": 7} if fault == 429 else {}
            )
        elif fault != "drop":
            self.reply(*mock.answer(body))

    def log_message(self, *_):
        pass


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(
        "openai._base_client.time", SimpleNamespace(**vars(time) | {"sleep": taken.append})
    )
    return taken


@pytest.fixture
def mock(chat_model, pauses):
    server, lock = ThreadingHTTPServer(("127.0.0.1", 0), Handler), threading.Lock()
    server.target, server.seen, server.faults, server.over = (
        load_target(chat_model),
        [],
        [],
        threading.Event(),
    )
    server.headers = []
    server.url = f"http://127.0.0.1:{server.server_port}"

    def answer(body):
        with lock:
            tokens = tiny.reference(server.target.model, body["prompt"], body["max_tokens"])
        return 200, {"choices": [{"text": "", "token_ids": tokens, "finish_reason": "length"}]}

    server.answer = answer
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.over.set()
    server.shutdown()
    server.server_close()


def connect(mock, **keys):
    return Servers.for_answers(
        ServerRecipe((mock.url,), **keys), Template(mock.target), "the/target"
    )


def ask(server, *prompts):
    return server.answer(prompts, 5, 0, random.Random(0), math.inf)


def examples(out):
    shards = [Shard(path) for path in sorted(out.glob("checkpoints/data/round-*"))]
    return [shard.read(index).tokens.tolist() for shard in shards for index in range(len(shard))]


def test_a_server_gives_the_targets_own_examples_and_an_outage_loses_no_round(
    mock, train, chat_model, jsonl
):
    rows = jsonl({"turns": [f"q{index}", "more"]} for index in range(9))
    words = [
        "--target",
        chat_model,
        "--data",
        rows,
        "train.max_steps=1",
        "data.batch_size=1",
        "data.max_new_tokens=4",
    ]
    remote = [f"data.server.url={mock.url}", "data.server.retries=1"]
    mock.faults = [None] * 9 + [503] * 8
    assert "keeps failing (503" in train(
        "remote", *words, *remote, "data.server.concurrency=1", status=1
    )
    mock.faults, mock.seen = [], []
    assert examples(train("remote", *words, *remote)) == examples(train("local", *words))
    # The probe, and the second round's turns.
    assert len({str(body["prompt"]) for *_, body in mock.seen}) == 1 + 8
    assert {(path, key, body["model"]) for path, key, body in mock.seen} == {
        ("/v1/completions", "Bearer none", "served-name")
    }

    mock.answer = lambda body: (200, {"choices": [{"text": "other"}]})
    train("another model", *words, *remote)
    assert f"{DISAGREES} (16 times)" in train.errors


def test_passing_faults_are_tried_again_with_longer_and_longer_pauses(mock, pauses):
    server = connect(mock, timeout=2)
    mock.faults = [429, 500, "drop", "garbage", "cut", "hang"]
    assert ask(server, [1, 2]) == {0: tiny.reference(mock.target.model, [1, 2], 5)}
    assert pauses[0] == 7 and pauses[1:5] == sorted(pauses[1:5]) and pauses[5] > 5 * pauses[1]


def test_a_refusal_is_final_and_a_key_is_sent_only_from_its_own_variable(mock, monkeypatch, pauses):
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID":
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Team: private")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/private")
    mock.faults = [401]
    with pytest.raises(DraftheadError, match=r"401 .*said the server.*DRAFTHEAD_SERVER_KEY"):
        connect(mock)
    monkeypatch.setenv("DRAFTHEAD_SERVER_KEY", "made-up")
    connect(mock)
    assert ([key for _, key, _ in mock.seen], pauses) == (["Bearer none", "Bearer made-up"], [])
    assert "private" not in str([mock.headers, mock.seen])
    assert os.environ["OPENAI_API_KEY"] == "private"
    with pytest.raises(DraftheadError, match="must be like"):
        ServerRecipe(("localhost:8000",))


def test_requests_in_flight_reach_the_limit_and_never_pass_it(mock):
    server, full, flying, counts = (
        connect(mock, concurrency=3),
        threading.Barrier(3, timeout=60),
        [],
        [],
    )

    def answer(body):
        flying.append(body)
        counts.append(len(flying))
        full.wait()
        time.sleep(0.01)
        flying.pop()
        return 200, {"choices": [{"text": "", "token_ids": body["prompt"]}]}

    mock.answer = answer
    assert ask(server, *([index] for index in range(9))) == {index: [index] for index in range(9)}
    assert max(counts) == 3


def test_every_sampling_setting_that_a_server_could_take_from_the_model_is_sent_neutral(mock):
    ask(connect(mock), [1])
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert (
        mock.seen[-1][2].items()
        >= (neutral | {"frequency_penalty": 0, "presence_penalty": 0}).items()
    )


def test_what_the_server_refuses_or_withholds_is_written_by_the_target(
    mock, train, chat_model, jsonl
):
    rows = jsonl({"prompt": f"q{index}"} for index in range(5))
    words = ["--target", chat_model, "--data", rows, "train.max_steps=1", "data.max_new_tokens=4"]
    local = examples(train("local", *words))
    mock.faults = [None, 400, {"choices": [{"text": "fr", "finish_reason": "content_filter"}]}]
    assert examples(train("remote", *words, f"data.server.url={mock.url}")) == local
    assert f"{NOT_SERVED} (2 times)" in train.errors


def test_an_aborted_answer_is_asked_for_again_and_retry_after_may_be_a_date(mock, pauses):
    server = connect(mock)
    mock.faults = [
        "later",
        {"choices": [{"text": "fr", "finish_reason": "abort"}]},
        {"error": {"code": 503}},
    ]
    assert ask(server, [1, 2]) == {0: tiny.reference(mock.target.model, [1, 2], 5)}
    assert len(pauses) == 3
    assert 10 < pauses[0] <= 40


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"error": {"message": "out of credit"}}, "out of credit"),
        ({"choices": [{"text": None}]}, "has no text"),
    ],
)
def test_a_failure_inside_a_200_is_reported_at_once(mock, pauses, reply, cause):
    server = connect(mock)
    mock.faults = [reply]
    with pytest.raises(DraftheadError, match=cause):
        ask(server, [1])
    assert pauses == []


def test_prompts_follow_no_redirect(mock):
    mock.faults = ["moved"]
    with pytest.raises(DraftheadError, match="refused a request: 307"):
        connect(mock)
    assert [path for path, *_ in mock.seen] == ["/v1/completions"]


def test_a_query_stays_behind_the_path(mock):
    Servers.for_answers(
        ServerRecipe((f"{mock.url}/openai/v1/?api-version=1",)), Template(mock.target), ""
    )
    assert mock.seen[-1][0] == "/openai/v1/completions?api-version=1"


@pytest.mark.parametrize("status", [422, 500])
@pytest.mark.parametrize("unknown", ["return_token_ids", "presence_penalty"])
def test_a_server_that_takes_only_text_gets_text_and_a_stop_ends_the_turn(mock, status, unknown):
    def answer(body):
        standard = isinstance(body["prompt"], str) and unknown not in body
        return (
            (200, {"choices": [{"text": "né", "finish_reason": "stop"}]})
            if standard
            else (status, {})
        )

    mock.answer = answer
    assert ask(connect(mock), Template(mock.target).encode("q")) == {
        0: mock.target.tokenize("né<end>")
    }
    assert mock.seen[-1][2]["prompt"] == "u:q<end>a:"
    # Such a server would read this text as a marker, so it is left to the target.
    assert ask(connect(mock), Template(mock.target).encode("q<end>")) == {0: None}


@pytest.mark.skipif(
    "TRANSFORMERS_SERVE" not in os.environ,
    reason="set it to a command such as `transformers serve`",
)
def test_transformers_serve_writes_what_the_target_does(train, jsonl):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = [
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        "float32",
        "--device",
        "cpu",
    ]
    rows = jsonl(
        {"turns": [f"Name a river in {land}.", "And a city?"]} for land in ("Spain", "Peru", "Chad")
    )
    words = ["--target", model, "--data", rows, "train.max_steps=1", "data.max_new_tokens=24"]
    with subprocess.Popen([*os.environ["TRANSFORMERS_SERVE"].split(), *options]) as process:
        try:
            keys = [f"data.server.url=http://127.0.0.1:{port}/v1", f"data.server.model={model}"]
            # Its retries wait for the server to start.
            remote = examples(train("remote", *words, *keys))
        finally:
            process.terminate()
    assert len(remote) == 4 and remote == examples(train("local", *words))
