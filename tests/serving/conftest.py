import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import openai
import pytest

import tiny
from drafthead.inference.loading import load_core
from drafthead.serving.access import Access
from drafthead.serving.app import make_server
from drafthead.serving.served_model import ServedModel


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

    def says(self, text):
        """Makes the model write a text wherever a grammar lets it, and then go its own way."""
        self.script[:] = self.core.target.tokenizer.encode(text, add_special_tokens=False)

    def prompt_of(self, body, path="/v1/chat/completions"):
        """Returns the engine's request for a body, and the text of its prompt."""
        with mock.patch.object(self.core, "add", wraps=self.core.add) as add:
            response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        request = add.call_args.args[0][0]
        return request, self.core.target.tokenizer.decode(request.prompt)

    def open(self, body, path="/v1/completions"):
        """Sends a request, and returns its socket unread."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body)
        head = f"Host: localhost\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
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
def _serving(core, learning=None, access=None, max_tokens=12, **settings):
    access = access or Access([Served.key, "another key"])
    server = make_server(ServedModel(core, max_tokens, **settings), access, learning)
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


def _follow(core, script):
    """Adds much to the logit of the script's token at each position, in every node of a tree."""
    backend = core.backend
    prefill, verify = backend.prefill, backend.verify

    def favoured(output, rows):
        for row, positions in enumerate(rows):
            for node, position in enumerate(positions):
                if position < len(script):
                    output.logits[row, node, script[position]] += 1000
        return output

    def scripted_verify(batch, tokens, mask, taps):
        running = [one for one in core.scheduler.running if one.is_prefilled]
        depths = (mask.sum(-1) - 1).tolist()
        rows = [[one.num_generated + depth for depth in depths[i]] for i, one in enumerate(running)]
        return favoured(verify(batch, tokens, mask, taps), rows)

    backend.can_prefill_together = lambda counts: False
    backend.prefill = lambda *parts: favoured(prefill(*parts), [[0]])
    backend.verify = scripted_verify


@pytest.fixture(scope="module")
def scripted(serve):
    """Serves a model that `says` what a test wants, and that drafts by lookup."""

    def start(template, special=(), added=(), response_template=None, **settings):
        tokenizer = tiny.byte_tokenizer(template)
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.add_tokens(list(added))
        tokenizer.response_template = response_template
        model = tiny.make_model(
            vocab_size=len(tokenizer),
            eos_token_id=256,
            max_position_embeddings=2048,
            num_hidden_layers=1,
        )
        core = load_core("lookup", model, tokenizer=tokenizer, tree_nodes=6, kv_cache_tokens=8192)
        script = []
        _follow(core, script)
        served = serve(core, **{"max_tokens": 400} | settings)
        served.script = script
        return served

    return start
