"""llama.cpp's server as a baseline, on loopback.

Its own clock gives its times, so HTTP costs it nothing.
"""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from drafthead.benchmarks.serving.http_server import HttpServer


class LlamaServer(HttpServer):
    """`work` is the WORK of interop/Makefile. Each of its `slots` holds 2,048 tokens."""

    def __init__(
        self, stack: ExitStack, work: Path, model: Path, threads: int, *options: str, slots: int = 1
    ) -> None:
        command = [work / "llama.cpp/bin/llama-server", "--model", model, "--threads", threads]
        sizes = ["--parallel", slots, "--ctx-size", 2048 * slots, "--cache-ram", 0]
        super().__init__(stack, *command, *sizes, *options)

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
        with self.open("/completion", json.dumps(body).encode()) as response:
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
