"""Measures plain decoding, prefill, load time and memory against llama.cpp, in each format.

`make -C interop llama-tools gguf` builds what it needs for the default target; for another, give
--gguf the f16 file that llama.cpp's convert_hf_to_gguf.py makes.

Each engine has a process of its own, and they take turns on the same random prompts. Memory is the
peak of the resident memory less mapped files, read from Linux 50 times a second; for
llama.cpp, from the end of its load.
"""

import multiprocessing
import random
import statistics
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import psutil
import torch

from drafthead.benchmarks.cpu.llama_server import LlamaServer, add_llama_options, gguf_file
from drafthead.evaluation.report import table
from drafthead.inference import Engine

# llama.cpp's type, and our `quantize`. In the other types both engines read llama.cpp's file.
FORMATS = {"f16": None, "q8_0": "int8", "q4_0": "int4"}
FILE_TYPES = ["q4_k_m", "q5_k_m", "q6_k"]
WARM_UP = [1000] * 16


@dataclass
class Measures:
    load_seconds: float = 0
    peak_bytes: int = 0
    prefill_rates: list[float] = field(default_factory=list)
    decode_rates: list[float] = field(default_factory=list)

    def watch_memory(self, stack: ExitStack, pid: int) -> None:
        process = psutil.Process(pid)
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                memory = process.memory_info()
                self.peak_bytes = max(self.peak_bytes, memory.rss - memory.shared)

        thread = threading.Thread(target=watch)
        thread.start()
        stack.callback(thread.join)
        stack.callback(done.set)

    def cells(self) -> list[str]:
        return [
            f"{statistics.median(self.decode_rates):.1f}",
            f"{statistics.median(self.prefill_rates):.0f}",
            f"{self.load_seconds:.1f}",
            f"{self.peak_bytes / 1e9:.2f}",
        ]


def serve(connection: Connection, target: str, quantize: str | None) -> None:
    """Sends the seconds that loading took, and then those of each request's prefill and decoding."""
    started = time.perf_counter()
    engine = Engine.from_pretrained(None, target, device="cpu", quantize=quantize)
    connection.send(time.perf_counter() - started)
    for prompt, count in iter(connection.recv, None):
        started = time.perf_counter()
        chunks = engine.stream([prompt], count, temperature=0, eos_token_id=[])
        times = [time.perf_counter() for _ in chunks]
        assert len(times) == count
        connection.send((times[0] - started, times[-1] - times[0]))


def start_ours(stack: ExitStack, arguments: Namespace, kind: str, measures: Measures) -> Connection:
    context = multiprocessing.get_context("spawn")
    connection, theirs = context.Pipe()
    target = arguments.target if kind in FORMATS else str(gguf_file(arguments, kind))
    process = context.Process(target=serve, args=(theirs, target, FORMATS.get(kind)))
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(connection.send, None)
    measures.watch_memory(stack, process.pid)
    measures.load_seconds = connection.recv()
    connection.send((WARM_UP, 2))
    connection.recv()
    return connection


def start_llama(
    stack: ExitStack, arguments: Namespace, kind: str, measures: Measures
) -> LlamaServer:
    model = gguf_file(arguments, kind)
    started = time.perf_counter()
    server = LlamaServer(stack, arguments.work, model, torch.get_num_threads())
    measures.watch_memory(stack, server.process.pid)
    measures.load_seconds = time.perf_counter() - started
    server.complete(WARM_UP, 2)
    return server


def measure_in_turns(arguments: Namespace, kind: str) -> tuple[Measures, Measures]:
    ours = Measures()
    llama = Measures()
    rng = random.Random(0)
    decoded = arguments.new_tokens - 1  # the prefill gives the first
    with ExitStack() as stack:
        connection = start_ours(stack, arguments, kind, ours)
        server = start_llama(stack, arguments, kind, llama)
        for _ in range(arguments.rounds):
            prompt = rng.choices(range(1000, 10000), k=arguments.prompt_tokens)
            connection.send((prompt, arguments.new_tokens))
            prefill_seconds, decode_seconds = connection.recv()
            ours.prefill_rates.append(len(prompt) / prefill_seconds)
            ours.decode_rates.append(decoded / decode_seconds)

            timings = server.complete(prompt, arguments.new_tokens, ignore_eos=True)["timings"]
            assert (timings["prompt_n"], timings["predicted_n"]) == (len(prompt), decoded + 1)
            llama.prefill_rates.append(1000 * len(prompt) / timings["prompt_ms"])
            llama.decode_rates.append(1000 * decoded / timings["predicted_ms"])
    return ours, llama


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add_llama_options(parser)
    parser.add_argument(
        "--formats", nargs="+", choices=[*FORMATS, *FILE_TYPES], default=list(FORMATS)
    )
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=33)
    parser.add_argument("--rounds", type=int, default=2, help="the median is shown")
    arguments = parser.parse_args()
    rows = [["engine", "decoding, tokens/s", "prefill, tokens/s", "load, s", "peak memory, GB"]]
    for kind in arguments.formats:
        ours, llama = measure_in_turns(arguments, kind)
        rows.append([f"drafthead {FORMATS.get(kind, kind) or 'unquantized'}", *ours.cells()])
        rows.append([f"llama.cpp {kind}", *llama.cells()])
    print(table(rows))


if __name__ == "__main__":
    main()
