"""Runs llama.cpp's server on loopback as a baseline, timed by its own clock and so without HTTP."""

import json
import subprocess
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from drafthead.benchmarks.serving.http_server import HttpServer


def add_llama_options(parser: ArgumentParser) -> None:
    """Adds the flags that find what `make -C interop llama-tools gguf` builds."""
    add = parser.add_argument
    add("--work", type=Path, default=Path("interop/.work"), help="WORK of interop/Makefile")
    add("--gguf", default="smollm2-135m-f16.gguf", help="the target in f16, under --work")


class LlamaServer(HttpServer):
    """Starts the llama-server under `work`, with `slots` of 2,048 tokens each."""

    def __init__(
        self, stack: ExitStack, work: Path, model: Path, threads: int, *options: str, slots: int = 1
    ) -> None:
        command = [work / "llama.cpp/bin/llama-server", "--model", model, "--threads", threads]
        sizes = ["--parallel", slots, "--ctx-size", 2048 * slots, "--cache-ram", 0]
        super().__init__(stack, *command, *sizes, *options)

    def complete(
        self, prompt: list[int], max_new_tokens: int, ignore_eos: bool = False
    ) -> dict[str, Any]:
        """Continues a prompt greedily, without a cached prefix."""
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


def gguf_file(arguments: Namespace, kind: str = "f16") -> Path:
    """Returns the target's file in a type such as q8_0, which llama-quantize makes if need be."""
    f16 = arguments.work / arguments.gguf
    if kind == "f16":
        return f16
    path = f16.with_name(f"{f16.stem.removesuffix('-f16')}-{kind}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        command = [arguments.work / "llama.cpp/bin/llama-quantize", f16, partial, kind]
        subprocess.run(command, check=True, capture_output=True)
        partial.replace(path)
    return path
