"""Measures the server's speed, each time against a baseline that takes turns with it.

`make -C interop llama-tools gguf` builds llama-server. All answers are greedy and streamed, and a
speed is the answers' tokens over the client's whole time, prefill included.
"""

import json
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

from drafthead.benchmarks.cpu.llama_server import LlamaServer, add_llama_options, gguf_file
from drafthead.benchmarks.serving.http_server import CHAT, DRAFTHEAD, TEXT, HttpServer, Reply
from drafthead.benchmarks.serving.traffic import Chat, read_chats
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.utils.files import write_json

Figures = dict[str, Any]
PREFIX = 1000  # tokens
SUFFIX = 16
NUM_CHATS = 8
NUM_TURNS = 10
TURN_CHARACTERS = 300  # at most, so that a whole chat fits one of llama-server's slots
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
BASELINES = ["llama", "transformers", "transformers-batching"]
SCHEMA = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "maxLength": 40},
        "summary": {"type": "string", "maxLength": 120},
        "difficulty": {"enum": ["easy", "medium", "hard"]},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
        "needs_calculation": {"type": "boolean"},
    },
    "required": ["topic", "summary", "difficulty", "keywords", "needs_calculation"],
    "additionalProperties": False,
}
ASK_FOR_JSON = f"Describe the user's request as JSON with the keys {', '.join(SCHEMA['required'])}."


def speed(replies: list[Reply], seconds: float | None = None) -> float:
    tokens = sum(reply.usage["completion_tokens"] for reply in replies)
    return tokens / (seconds or sum(reply.seconds for reply in replies))


def compared(ours: list[Reply], baseline: list[Reply]) -> Figures:
    return {
        "tokens_per_second": speed(ours),
        "baseline_tokens_per_second": speed(baseline),
        "ratio": speed(ours) / speed(baseline),
        "equal_texts": sum(a.text == b.text for a, b in zip(ours, baseline, strict=True)),
        "requests": len(ours),
    }


class Bench:
    def __init__(self, stack: ExitStack, arguments: Namespace) -> None:
        self.arguments = arguments
        self.model = load_head(arguments.head).target_name
        self._chats: Iterator[Chat] = iter(read_chats(arguments.prompts))
        self._warm_up = self.chats(2)
        self.server = self.start(stack, *DRAFTHEAD, "--head", arguments.head)

    def chats(self, count: int) -> list[Chat]:
        """Returns chats that no server has seen."""
        chats = list(islice(self._chats, count))
        if len(chats) < count:
            raise SystemExit(f"error: {self.arguments.prompts} has too few prompts.")
        return chats

    def ask(self, server: HttpServer, chat: Chat, **fields: object) -> Reply:
        limit = {"max_tokens": self.arguments.max_new_tokens}
        return server.stream(CHAT, model=self.model, messages=chat, **limit | fields)

    def start(self, stack: ExitStack, *command: object) -> HttpServer:
        return self.warm(HttpServer(stack, *command))

    def warm(self, server: HttpServer) -> HttpServer:
        for chat in self._warm_up:
            self.ask(server, chat, max_tokens=16)
        return server

    def in_turns(self, ours: Callable[[Chat], Reply], baseline: Callable[[Chat], Reply]) -> Figures:
        """Compares two ways to answer, in turns. The first pair is a warm-up."""
        pairs = [(ours(chat), baseline(chat)) for chat in self.chats(1 + self.arguments.requests)]
        return compared([pair[0] for pair in pairs[1:]], [pair[1] for pair in pairs[1:]])

    def engine(self, stack: ExitStack) -> Figures:
        """Times one client against `Engine` in the process."""
        engine = Engine.from_pretrained(self.arguments.head)
        for chat in self._warm_up:
            engine.generate([chat], 16, temperature=0)

        def generate(chat: Chat) -> Reply:
            started = time.perf_counter()
            (completion,) = engine.generate([chat], self.arguments.max_new_tokens, temperature=0)
            usage = {"completion_tokens": len(completion.token_ids)}
            return Reply(completion.text, usage, 0, time.perf_counter() - started)

        return self.in_turns(lambda chat: self.ask(self.server, chat), generate)

    def _baseline(self, stack: ExitStack, name: str, clients: int) -> HttpServer:
        if name == "llama":
            work = self.arguments.work
            model = gguf_file(self.arguments)
            return self.warm(
                LlamaServer(stack, work, model, torch.get_num_threads(), slots=clients)
            )
        command = [Path(sys.executable).with_name("transformers"), "serve", self.model]
        command += ["--device", "cpu", "--dtype", "float32"]
        if name == "transformers-batching":
            command += ["--continuous-batching", "--cb-block-size", 32, "--cb-num-blocks", 512]
            command += ["--cb-max-batch-tokens", 512]
        return self.start(stack, *command)

    def _together(self, server: HttpServer, chats: list[Chat], clients: int) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(lambda chat: self.ask(server, chat), chats))
        return speed(replies, time.perf_counter() - started)

    def clients(self, stack: ExitStack) -> Figures:
        """Measures the tokens a second of several clients together."""
        figures: Figures = {}
        for name in self.arguments.against:
            # Without batching, transformers answers one request at a time, whatever the clients.
            for clients in [1] if name == "transformers" else self.arguments.clients:
                is_quick = name == "llama"
                chats = self.chats(max(self.arguments.requests if is_quick else 2, clients))
                with ExitStack() as own:
                    theirs = self._together(self._baseline(own, name, clients), chats, clients)
                ours = self._together(self.server, chats, clients)
                figures[f"{name}, {clients} clients"] = {
                    "tokens_per_second": ours,
                    "baseline_tokens_per_second": theirs,
                    "ratio": ours / theirs,
                    "requests": len(chats),
                }
        return figures

    def turns(self, stack: ExitStack) -> Figures:
        """Times long chats that take turns, against a llama-server with a slot for each.

        Each server goes on from its own answers, so the numbers of tokens differ a little.
        """
        questions = (chat[-1] for chat in read_chats(self.arguments.prompts))
        short = [one for one in questions if len(one["content"]) <= TURN_CHARACTERS]
        count = NUM_CHATS * self.arguments.turns
        if len(short) < count:
            raise SystemExit(
                f"error: {self.arguments.prompts} has fewer than {count} short prompts."
            )
        servers = self.server, self._baseline(stack, "llama", NUM_CHATS)
        chats: list[list[Chat]] = [[[] for _ in range(NUM_CHATS)] for _ in servers]
        ours, theirs = replies = [], []
        for index, question in enumerate(short[-count:]):
            for server, own_chats, own_replies in zip(servers, chats, replies, strict=True):
                slot = index % NUM_CHATS
                chat = own_chats[slot]
                # Left to choose, llama-server lets chats that begin alike evict each other.
                own_replies.append(self.ask(server, [*chat, question], id_slot=slot))
                chat += [question, {"role": "assistant", "content": own_replies[-1].text}]
        figures: Figures = {}
        for prefix, own in ("", ours), ("baseline_", theirs):
            usages = [reply.usage for reply in own]
            figures |= {
                f"{prefix}seconds": sum(reply.seconds for reply in own),
                f"{prefix}tokens": sum(usage["completion_tokens"] for usage in usages),
                f"{prefix}prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
                f"{prefix}cached_tokens": sum(
                    usage["prompt_tokens_details"]["cached_tokens"] for usage in usages
                ),
            }
        return figures | {"ratio": figures["baseline_seconds"] / figures["seconds"]}

    def tools(self, stack: ExitStack) -> Figures:
        """Times text that could open a tool call, against the same prompt as a plain completion."""
        ours = []
        baseline = []
        limit = self.arguments.max_new_tokens
        for chat in self.chats(1 + self.arguments.requests):
            body = json.dumps({"messages": chat, "tools": TOOLS}).encode()
            with self.server.open("/tokenize", body) as response:
                prompt = json.load(response)["tokens"]
            self.server.stream(TEXT, prompt=prompt, max_tokens=1)  # so that both find it cached
            watched = self.ask(self.server, chat, tools=TOOLS)
            free = self.server.stream(TEXT, prompt=prompt, max_tokens=limit)
            if watched.text == free.text.strip():  # and so it was no call
                ours.append(watched)
                baseline.append(free._replace(text=watched.text))
        return compared(ours[1:], baseline[1:])

    def prefix(self, stack: ExitStack) -> Figures:
        """Times the first token behind a prefix that is new, and behind the same prefix again."""
        cold = []
        warm = []
        for seed in range(self.arguments.rounds):
            generator = torch.Generator().manual_seed(seed)
            tokens = torch.randint(100, 20000, [PREFIX + 2 * SUFFIX], generator=generator).tolist()
            for replies, suffix in (cold, tokens[PREFIX:-SUFFIX]), (warm, tokens[-SUFFIX:]):
                replies.append(
                    self.server.stream(TEXT, prompt=tokens[:PREFIX] + suffix, max_tokens=1)
                )
        cold_seconds = median(reply.first_seconds for reply in cold)
        warm_seconds = median(reply.first_seconds for reply in warm)
        return {
            "seconds": warm_seconds,
            "baseline_seconds": cold_seconds,
            "ratio": cold_seconds / warm_seconds,
            "cached_tokens": [
                reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in cold + warm
            ],
        }

    def json(self, stack: ExitStack) -> Figures:
        """Times answers under a schema, against a server that decodes plainly under the same."""
        plain = self.start(stack, *DRAFTHEAD, "--head", "none", "--target", self.model)
        response_format = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}

        def ask(server: HttpServer, chat: Chat) -> Reply:
            messages = [{"role": "system", "content": ASK_FOR_JSON}, chat[-1]]
            return self.ask(server, messages, response_format=response_format)

        return self.in_turns(lambda chat: ask(self.server, chat), lambda chat: ask(plain, chat))

    def learning(self, stack: ExitStack) -> Figures:
        """Times --learn against its absence. Each burst follows idle time in which the learner ran."""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = self.start(stack, *DRAFTHEAD, "--head", self.arguments.head, "--learn", folder)
        learner = server.wait_for_learner()
        while not server.metrics()["learner_steps"]:
            self._together(server, self.chats(16), 16)
            time.sleep(4)
        for chat in self.chats(2):  # the tuner has only seen batches
            self.ask(server, chat)
        before = server.metrics()
        ours = []
        baseline = []
        for _ in range(self.arguments.rounds):
            chats = self.chats(self.arguments.requests)
            time.sleep(2)
            ours += [self.ask(server, chat) for chat in chats]
            # Or the learner would take the baseline's turn for idle time.
            for process in server.process, learner:
                process.suspend()
            try:
                time.sleep(2)
                baseline += [self.ask(self.server, chat) for chat in chats]
            finally:
                for process in learner, server.process:
                    process.resume()
        after = server.metrics()
        names = "learner_steps", "recorded_choices_total", "head_swaps_total"
        return compared(ours, baseline) | {name: after[name] - before[name] for name in names}


def main() -> None:
    parts = ["engine", "clients", "turns", "tools", "prefix", "json", "learning"]
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", required=True, help="any file that train --data takes, of 300 rows or more")
    add("--head", default="smollm2-135m")
    add("--only", nargs="+", choices=parts, default=parts)
    add("--against", nargs="+", choices=BASELINES, default=BASELINES)
    add("--clients", nargs="+", type=int, default=[1, 4, 16])
    add("--requests", type=int, default=8, help="for a figure, or for a round of learning")
    add("--rounds", type=int, default=3, help="of prefix and of learning")
    add("--turns", type=int, default=NUM_TURNS, help=f"of each of {NUM_CHATS} chats")
    add("--max-new-tokens", type=int, default=96)
    add_llama_options(parser)
    add("--out", type=Path, default=Path("runs/serving-speed.json"))
    arguments = parser.parse_args()
    result: Figures = {"threads": torch.get_num_threads()}
    with ExitStack() as stack:
        bench = Bench(stack, arguments)
        for part in arguments.only:
            with ExitStack() as own:
                result[part] = getattr(bench, part)(own)
            print(part, result[part], flush=True)
            write_json(arguments.out, result)


if __name__ == "__main__":
    main()
