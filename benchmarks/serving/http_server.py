"""Runs an OpenAI-compatible server in a process of its own, on loopback, and is its client."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from typing import Any, NamedTuple

import psutil

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
DRAFTHEAD = [sys.executable, "-m", "drafthead", "serve"]
_PATIENCE = 300  # seconds, for any one read


class Reply(NamedTuple):
    text: str
    usage: dict[str, Any]
    first_seconds: float  # until the first chunk
    seconds: float


def chunks(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[5:])


def text_of(choice: dict[str, Any]) -> str:
    message = choice.get("delta") or choice.get("message") or {}
    return choice.get("text") or message.get("content") or ""


class HttpServer:
    """Starts a command that takes --host and --port. The process ends with `stack`."""

    def __init__(self, stack: ExitStack, *command: object) -> None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = stack.enter_context(tempfile.NamedTemporaryFile("a+"))  # noqa: SIM115
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]
        process = psutil.Popen(words, stdout=self._log, stderr=subprocess.STDOUT)
        self.process = stack.enter_context(process)
        stack.callback(self.stop)
        while not self._is_ready():
            if self.process.poll() is not None:
                raise SystemExit(f"error: {' '.join(words)} has ended:\n{self.log}")
            time.sleep(0.1)

    def _is_ready(self) -> bool:
        with suppress(OSError), self.open("/health") as response:
            return response.status == 200
        return False

    def stop(self) -> int:
        if self.process.poll() is None:
            self.process.terminate()
        return self.process.wait(_PATIENCE)

    @property
    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    @contextmanager
    def open(self, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        """Sends a request and yields its response. Leaving closes the connection."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE)) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, route, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def stream(self, route: str, **fields: object) -> Reply:
        """Streams a greedy answer, and times it."""
        body = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        first_seconds = None
        text = ""
        usage = None
        with self.open(route, json.dumps(body | fields).encode()) as response:
            if response.status != 200:
                raise SystemExit(f"error: status {response.status}: {response.read()!r}")
            for chunk in chunks(response):
                if "error" in chunk:
                    raise SystemExit(f"error: {chunk['error']}")
                first_seconds = first_seconds or time.perf_counter() - started
                text += "".join(map(text_of, chunk["choices"]))
                usage = chunk.get("usage") or usage
        assert usage and first_seconds
        return Reply(text, usage, first_seconds, time.perf_counter() - started)

    def metrics(self) -> dict[str, float]:
        """Returns drafthead's metrics, without their prefix."""
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        pairs = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
        return {name.removeprefix("drafthead_"): float(value) for name, value in pairs}

    def wait_for_learner(self) -> psutil.Process:
        while not self.metrics()["learner_up"]:
            if not self.process.children():
                raise SystemExit(f"error: the learner has ended:\n{self.log}")
            time.sleep(0.2)
        (learner,) = self.process.children()
        return learner
