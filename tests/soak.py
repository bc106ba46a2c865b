"""Sends mixed requests, slow readers, closed connections and bad bodies to a server that learns.

It takes minutes, so it is a script: python tests/soak.py. The learner is killed on the way. The run
fails on a token that plain decoding would not give, on a hang, and on memory that grows.

The default target is tiny and random. No text has two spellings in its tokens but for <tool_call>, so
equal texts are equal tokens.
"""

import json
import random
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from drafthead.benchmarks.serving.http_server import (
    CHAT,
    DRAFTHEAD,
    TEXT,
    HttpServer,
    chunks,
    text_of,
)
from drafthead.inference import Engine

NUM_WAVES = 20  # with idle time after each
KILLED_AFTER = 12  # waves
WARM_AFTER = 4
MOST_GROWTH = 1.05
KV_CACHE_TOKENS = 2048  # full early on, since cached prefixes take up memory until it is
WORDS = ["river", "seven", "why", "the", "red", "of", "a", "count", "list", "go", "small", "is"]
SYSTEM = "You answer in few words, and you never guess."
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "note": {"type": "string"}},
    "required": ["colour", "note"],
    "additionalProperties": False,
}
OPTIONS: list[dict[str, Any]] = [
    {},
    {},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_p": 0.9, "top_k": 20, "n": 2},
    {"repetition_penalty": 1.2, "presence_penalty": 0.3},
    {"stop": ["e", "xy"]},
    {"logit_bias": {5: 3.0}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PARAMETERS = {"properties": {"colour": SCHEMA["properties"]["colour"]}, "required": ["colour"]}
CALLS = {'{"colour": "red"}', '{"colour": "green"}'}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "paint", "parameters": PARAMETERS}}],
    RESPONSES: [{"type": "function", "name": "paint", "parameters": PARAMETERS}],
    MESSAGES: [{"name": "paint", "input_schema": PARAMETERS}],
}
CALL_TOKEN = 97  # <tool_call>, in the default target
SLOW_SECONDS = 0.02  # that a slow reader waits after each chunk
BAD_BODIES = [
    b"",
    b'{"prompt": "cut sho',
    b"\xff\xfe",
    b"[]",
    b'{"prompt": []}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "n": 1000}',
    b'{"prompt": "a", "temperature": -1}',
    b'{"prompt": "a", "mirostat": 2}',
    b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": 7}}}',
    json.dumps({"prompt": [1] * 200_000}).encode(),
]


class Case(NamedTuple):
    prompt: Any  # messages or token ids
    options: dict[str, Any]  # that the server and `Engine` both take
    max_tokens: int
    extras: dict[str, Any]  # that do not change the text
    closes_after: int | None  # chunks
    route: str
    is_slow: bool
    must_call: bool | None  # None without tools


def tiny_target(folder: Path) -> str:
    pieces = [*map(chr, range(ord("!"), ord("~") + 1)), "Ġ", "Ċ"]  # and space and newline
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )
    fast.add_tokens(["<tool_call>"])
    fast.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(fast),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.08,
        bos_token_id=None,
        eos_token_id=len(pieces),
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def random_case(rng: random.Random) -> Case | bytes:
    if rng.random() < 0.1:
        return rng.choice(BAD_BODIES)
    prompt: Any = rng.choices(range(90), k=rng.randint(1, 60))
    logprobs: dict[str, Any] = rng.choice([{"logprobs": 3}, {"logprobs": 0}])
    route = rng.choices([TEXT, CHAT, RESPONSES, MESSAGES], [3, 3, 2, 2])[0]
    if route != TEXT:
        question = {"role": "user", "content": " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))}
        prompt = [{"role": "system", "content": SYSTEM}, question][rng.randint(0, 1) :]
        logprobs = {"logprobs": True, "top_logprobs": 2}
    closes_after = rng.randint(0, 4) if rng.random() < 0.15 else None
    extras = {"stream": closes_after is not None or rng.random() < 0.5}
    options = {"temperature": 0, "seed": rng.getrandbits(31)} | rng.choice(OPTIONS)
    if route in (TEXT, CHAT):
        extras |= logprobs if rng.random() < 0.15 else {}
    else:
        options = {k: v for k, v in options.items() if k not in ("n", "stop", "response_format")}
    max_tokens = rng.randint(1, 64)
    must_call = None
    if route != TEXT and rng.random() < 0.25:
        must_call = rng.random() < 0.3
        max_tokens += 64
        options["logit_bias"] = {CALL_TOKEN: rng.uniform(0, 3)}
    is_slow = extras["stream"] and rng.random() < 0.1
    return Case(prompt, options, max_tokens, extras, closes_after, route, is_slow, must_call)


def body_of(case: Case) -> dict[str, Any]:
    field = {TEXT: "prompt", RESPONSES: "input"}.get(case.route, "messages")
    limit = "max_output_tokens" if case.route == RESPONSES else "max_tokens"
    body = {field: case.prompt, limit: case.max_tokens} | case.options | case.extras
    if case.must_call is not None:
        body["tools"] = TOOLS[case.route]
    if case.must_call:
        body["tool_choice"] = {"type": "any"} if case.route == MESSAGES else "required"
    return body


def pieces_of(route: str, chunk: dict[str, Any]) -> Iterator[tuple[int, str, str]]:
    """Yields what a whole answer or a chunk adds: a choice's index, text, and a call's arguments."""
    if route in (TEXT, CHAT):
        for choice in chunk["choices"]:
            calls = (choice.get("delta") or choice.get("message") or {}).get("tool_calls", ())
            yield (
                choice["index"],
                text_of(choice),
                "".join(c["function"]["arguments"] for c in calls),
            )
    match chunk:
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            yield 0, text, ""
        case {"type": "response.function_call_arguments.delta", "delta": text}:
            yield 0, "", text
        case {"delta": {"partial_json": text}}:
            yield 0, "", text
        case {"output": items}:
            for item in items:
                text = "".join(part["text"] for part in item.get("content", ()))
                yield 0, text, item.get("arguments", "")
        case {"content": blocks}:
            for block in blocks:
                yield (
                    0,
                    block.get("text", ""),
                    json.dumps(block["input"]) if block.get("input") else "",
                )


def send(server: HttpServer, case: Case | bytes) -> list[str]:
    """Sends a case, and returns the text of each choice, with the arguments of its call."""
    if isinstance(case, bytes):
        for route in TEXT, RESPONSES, MESSAGES:
            with server.open(route, case) as response:
                if response.status != 400 or not json.load(response)["error"]["message"]:
                    raise SystemExit(f"FAILED: status {response.status} for {case[:80]!r}")
        return []
    body = body_of(case)
    texts = [""] * body.get("n", 1)
    calls = [""] * len(texts)
    with server.open(case.route, json.dumps(body).encode()) as response:
        if response.status != 200:
            raise SystemExit(f"FAILED: {response.read()!r} for {body}")
        for number, chunk in enumerate(
            chunks(response) if body["stream"] else [json.load(response)]
        ):
            if chunk.get("error") or chunk.get("type") == "response.failed":
                raise SystemExit(f"FAILED: {chunk} for {body}")
            if number == case.closes_after:
                break
            time.sleep(SLOW_SECONDS * case.is_slow)
            for index, text, arguments in pieces_of(case.route, chunk):
                texts[index] += text
                calls[index] += arguments
    if not all(any(valid.startswith(call) for valid in CALLS) for call in calls):
        raise SystemExit(f"FAILED: the arguments {calls} for {body}")
    return [text + call for text, call in zip(texts, calls, strict=True)]


def is_right(engine: Engine, plain: HttpServer, case: Case, texts: list[str]) -> bool:
    """Compares with `Engine`, or for tools, which that lacks, with a server that does not draft."""
    if case.must_call is None:
        options = {key: value for key, value in case.options.items() if key != "n"}
        completions = engine.generate([case.prompt] * len(texts), case.max_tokens, **options)
        expected = [completion.text for completion in completions]
    else:
        expected = send(plain, case._replace(closes_after=None, is_slow=False))
    if case.closes_after is None:
        return texts == expected
    return all(map(str.startswith, expected, texts))


def soak(
    arguments: Namespace, target: str, folder: Path, cases: list[Case | bytes]
) -> tuple[list[list[str]], dict[str, bool]]:
    """Returns the answers, and the checks that need no oracle."""
    answers = []
    megabytes = []
    with ExitStack() as stack:
        options = ["--head", arguments.head, "--target", target, "--learn", folder]
        server = HttpServer(stack, *DRAFTHEAD, *options, "--kv-cache-tokens", KV_CACHE_TOKENS)
        learner = server.wait_for_learner()
        pool = stack.enter_context(ThreadPoolExecutor(arguments.clients))
        for wave in range(NUM_WAVES):
            part = cases[wave * len(cases) // NUM_WAVES : (wave + 1) * len(cases) // NUM_WAVES]
            pending = pool.map(partial(send, server), part)
            if wave == KILLED_AFTER:  # with requests in flight
                learner.kill()
            answers += pending
            time.sleep(arguments.idle if wave < KILLED_AFTER else 0.1)
            metrics = server.metrics()
            megabytes.append(server.process.memory_info().rss / 1e6)
            theirs = learner.memory_info().rss / 1e6 if wave < KILLED_AFTER else 0
            print(
                f"{len(answers)} requests: {metrics['head_swaps_total']:.0f} swaps, "
                f"τ {metrics['acceptance_length']:.2f}, "
                f"server {megabytes[-1]:.0f} MB, learner {theirs:.0f} MB",
                flush=True,
            )
        outcomes = {key: n for key, n in metrics.items() if key.startswith("requests_total")}
        print(outcomes)
        return answers, {
            "heads were swapped in": metrics["head_swaps_total"] > 0,
            "the learner's end is in the log": "the learner has ended" in server.log,
            "no request failed": 'requests_total{outcome="failed"}' not in outcomes,
            "no request is left in hand": metrics["choices_in_hand"] == 0,
            "memory is level": max(megabytes) < MOST_GROWTH * megabytes[WARM_AFTER - 1],
            "SIGTERM ends it with status 0": server.stop() == 0,
        }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--target")
    add("--head", default="lookup")
    add("--requests", type=int, default=2000)
    add("--clients", type=int, default=8)
    add("--idle", type=float, default=3, help="seconds after each of 20 waves")
    arguments = parser.parse_args()
    rng = random.Random(0)
    cases = [random_case(rng) for _ in range(arguments.requests)]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        target = arguments.target or tiny_target(Path(scratch, "target"))
        answers, checks = soak(arguments, target, Path(scratch, "live"), cases)
        engine = Engine.from_pretrained(None, target)
        plain = HttpServer(stack, *DRAFTHEAD, target, "--head", "none")
        counts: Counter[str] = Counter()
        for case, texts in zip(cases, answers, strict=True):
            if isinstance(case, bytes):
                counts["bad bodies"] += 1
                continue
            counts["whole" if case.closes_after is None else "closed early"] += 1
            counts["characters"] += sum(map(len, texts))
            counts[case.route] += 1
            counts["slow readers"] += case.is_slow
            counts["calls"] += case.must_call is not None and texts[0].endswith(tuple(CALLS))
            counts["wrong"] += not is_right(engine, plain, case, texts)
    print(dict(counts))
    checks["every text is that of plain decoding"] = not counts["wrong"]
    checks["tools were called"] = counts["calls"] > 0
    for name, passed in checks.items():
        print(f"{'ok' if passed else 'FAILED':8}{name}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
