"""llama.cpp's server as a baseline, on loopback.

Its own clock gives its times, so HTTP costs it nothing.
"""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

_OPENER = build_opener(ProxyHandler({}))


class LlamaServer:
    """`work` is the WORK of interop/Makefile. The process ends with `stack`."""

    def __init__(
        self, stack: ExitStack, work: Path, model: Path, threads: int, *options: str
    ) -> None:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.command = [str(work / "llama.cpp/bin/llama-server"), "--model", str(model), *options]
        self.command += f"--host 127.0.0.1 --port {port} --threads {threads}".split()
        self.command += ["--parallel", "1", "--ctx-size", "2048", "--cache-ram", "0"]
        process = subprocess.Popen(
            self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.process = stack.enter_context(process)
        stack.callback(process.terminate)

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with suppress(OSError), _OPENER.open(f"{self.url}/health"):
                return
            time.sleep(0.1)
        raise SystemExit(
            f"error: {' '.join(self.command)} ended with status {self.process.returncode}"
        )

    def complete(
        self, prompt: list[int], max_new_tokens: int, ignore_eos: bool = False
    ) -> dict[str, Any]:
        """Greedy, and without a cached prefix."""
        body = {
            "prompt": prompt,
            "n_predict": max_new_tokens,
            "ignore_eos": ignore_eos,
            "temperature": 0,
            "top_k": 1,
            "samplers": ["top_k"],
            "cache_prompt": False,
            "return_tokens": True,
        }
        with _OPENER.open(f"{self.url}/completion", json.dumps(body).encode()) as response:
            return json.load(response)


def gguf_file(work: Path, f16: Path, kind: str) -> Path:
    """`f16` in another type, such as q8_0, as llama-quantize makes it by default.

    It is kept beside `f16`.
    """
    if kind == "f16":
        return f16
    path = f16.with_name(f"{f16.stem.removesuffix('-f16')}-{kind}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        subprocess.run(
            [work / "llama.cpp/bin/llama-quantize", f16, partial, kind],
            check=True,
            capture_output=True,
        )
        partial.replace(path)
    return path
