import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import openai
import pytest

from drafthead.inference.loading import load_core
from drafthead.serving.access import Access
from drafthead.serving.app import make_server


class Served:
    """A server on a free port of 127.0.0.1, with OpenAI's own client."""

    key = "sesame"

    def __init__(self, core, port):
        self.core = core
        self.model = core.target.name
        self.port = port
        http = openai.DefaultHttpxClient(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30
        )
        http.headers["Authorization"] = f"Bearer {self.key}"
        self.http = http
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=self.key,
            max_retries=0,
            timeout=30,
            http_client=http,
        )

    def chat(self, content="Hello", **options):
        messages = options.pop("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def open(self, body):
        """Sends a request for a completion, and returns its socket unread."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body)
        head = f"Host: localhost\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(
            (float(line.split()[-1]) for line in lines if line.startswith(f"drafthead_{name} ")), 0
        )

    @staticmethod
    def wait_until(condition, seconds=30):
        for _ in range(100 * seconds):
            if condition():
                return
            time.sleep(0.01)
        pytest.fail(f"waited for {seconds} seconds")


@contextmanager
def _serving(core, learning=None, access=None):
    access = access or Access([Served.key, "another key"])
    server = make_server(core, access, max_tokens=12, learning=learning)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 15)  # soon full
        served = Served(core, listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        served.server = server
        served.thread = thread
        yield served
        served.client.close()
        server.should_exit = True
        thread.join(30)
        assert not thread.is_alive()


@pytest.fixture(scope="module")
def served(chat_model):
    with _serving(
        load_core("lookup", chat_model, device="cpu", tree_nodes=4).with_config(prefill_chunk=16)
    ) as served:
        yield served


@pytest.fixture(scope="module")
def serve():
    with ExitStack() as stack:
        yield lambda *parts, **named: stack.enter_context(_serving(*parts, **named))
