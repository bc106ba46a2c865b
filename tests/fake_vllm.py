"""A stand-in for `vllm serve` with `extract_hidden_states`, which runs transformers' own forward."""

import fcntl
import json
import shlex
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import save_file

_IDS = count()


class _Handler(BaseHTTPRequestHandler):
    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(200, {"data": [self.server.listed]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(body)
        fault = server.fault(len(server.seen))
        if isinstance(fault, int):
            return self.reply(fault, {"error": "said the server"})
        choice, tensors = server.compute(body)
        if fault == "other tokens":
            tensors["token_ids"] += 1
        path = server.folder / f"cmpl-{next(_IDS)}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        # As in vLLM, the reply comes first, and a lock covers the time until the file is there.
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            named = None if fault == "no states" else {"hidden_states_path": str(path)}
            self.reply(200, {"choices": [choice], "kv_transfer_params": named})
            if fault == "cut":
                path.write_bytes(b"\x10\0\0")
            elif fault != "unwritten":
                save_file(tensors, path)

    def log_message(self, *_):
        pass


class FakeVllm(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, model, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = model
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.listed = {"id": "served", "root": str(name), "max_model_len": 10_000}
        self.seen = []
        self.fault = lambda number: None
        self._lock = threading.Lock()

    def start_as(self, printed):
        """Takes its taps and its folder from the command in a run's output."""
        (line,) = {line for line in printed.splitlines() if "vllm serve" in line}
        words = shlex.split(line)
        speculative, transfer = (
            json.loads(words[words.index(f"--{name}-config") + 1])
            for name in ("speculative", "kv-transfer")
        )
        self.listed["max_model_len"] = int(words[words.index("--max-model-len") + 1])
        assert speculative["method"] == "extract_hidden_states"
        self.taps = speculative["draft_model_config"]["hf_config"][
            "eagle_aux_hidden_state_layer_ids"
        ]
        self.folder = Path(transfer["kv_connector_extra_config"]["shared_storage_path"])

    def compute(self, body):
        assert body["kv_transfer_params"]["include_output_tokens"]
        tokens = list(body["prompt"])
        generator = torch.Generator().manual_seed(body["seed"])
        last = []
        with (
            self._lock,
            self.model.get_decoder().norm.register_forward_pre_hook(
                lambda _, inputs: last.append(inputs[0])
            ),
        ):
            for _ in range(body["max_tokens"]):
                output = self.model(torch.tensor([tokens]), output_hidden_states=True)
                logits = output.logits[0, -1]
                if body["temperature"]:
                    probabilities = (logits / body["temperature"]).softmax(-1)
                    tokens.append(int(probabilities.multinomial(1, generator=generator)))
                else:
                    tokens.append(int(logits.argmax()))
                if tokens[-1] == self.model.config.eos_token_id:
                    break
        by_id = [*output.hidden_states[:-1], last[-1]]
        tensors = {
            "hidden_states": torch.stack([by_id[tap][0] for tap in self.taps], 1),
            "token_ids": torch.tensor(tokens[:-1]),
        }
        if len(tokens) + 1 > self.listed["max_model_len"]:  # vLLM then skips what records them
            tensors["hidden_states"].zero_()
        values, ids = logits.log_softmax(-1).topk(body.get("logprobs", 0))
        top = {
            f"token_id:{id}": value for id, value in zip(ids.tolist(), values.tolist(), strict=True)
        }
        answer = tokens[len(body["prompt"]) :]
        return {"text": "", "token_ids": answer, "logprobs": {"top_logprobs": [top]}}, tensors


@contextmanager
def running(model, name):
    with FakeVllm(model, name) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
