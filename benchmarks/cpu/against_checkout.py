"""Times this checkout against another one, in turns, each in a process of its own.

    python benchmarks/cpu/against_checkout.py OTHER --prompts question.jsonl --every 10

OTHER is a folder that holds the other checkout under the name `drafthead`. Both are driven through
`Engine` alone, so any release will do.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADS = {"drafted": "smollm2-135m", "plain": None}
ROUNDS = 3
CHAT_TURNS = 3


def decode(engine, prompts: list[list[int]]) -> dict:
    """Times the prefill, and then decoding for as long as the batch is full."""
    no_eos = {"eos_token_id": []} if len(prompts) > 1 else {}
    started = time.perf_counter()
    seen, tokens, full, outputs, done = set(), 0, None, {}, None
    for chunk in engine.stream(prompts, 128, temperature=0, **no_eos):
        now = time.perf_counter()
        tokens += full is not None and done is None
        seen.add(chunk.index)
        if full is None and len(seen) == len(prompts):
            full = now
        if chunk.completion:
            outputs[chunk.index] = chunk.completion.token_ids
            done = done or now
    return {
        "tokens": tokens,
        "decode": done - full,
        "whole": now - started,
        "outputs": sorted(outputs.items()),
    }


def chats(engine, prompts: list[list[int]]) -> dict:
    """Continues several texts in turn, and reports the last turn of each."""
    for turn in range(CHAT_TURNS):
        last = []
        for text in prompts:
            started = time.perf_counter()
            chunks = engine.stream([text], 32, temperature=0)
            first = next(chunks)
            seconds = time.perf_counter() - started
            done = [first, *chunks][-1].completion
            last.append(f"{done.cached_tokens}/{done.prompt_tokens} cached, {seconds:.2f} s")
            text += [*done.token_ids, *range(100 + turn, 112 + turn)]
    return {"last": last}


def serve() -> None:
    from drafthead.inference import Engine

    engines = {
        name: Engine.from_pretrained(head, TARGET, device="cpu") for name, head in HEADS.items()
    }
    for line in sys.stdin:
        job, name, prompts = json.loads(line)
        print(
            json.dumps({"decode": decode, "chats": chats}[job](engines[name], prompts)), flush=True
        )


class Checkout:
    def __init__(self, folder: Path | None) -> None:
        variables = os.environ | ({"PYTHONPATH": str(folder.resolve())} if folder else {})
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables,
            text=True,
        )

    def ask(self, *job: object) -> dict:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def compare(checkouts: list[Checkout], name: str, batches: list[list[list[int]]]) -> str:
    totals = [defaultdict(float) for _ in checkouts]
    equal = 0
    for number, batch in enumerate(batches):
        outputs = []
        for side in (0, 1) if number % 2 else (1, 0):
            result = checkouts[side].ask("decode", name, batch)
            outputs.append(result.pop("outputs"))
            for key, value in result.items():
                totals[side][key] += value
        equal += sum(ours == theirs for ours, theirs in zip(*outputs, strict=True))
    ours, theirs = (total["tokens"] / total["decode"] for total in totals)
    return (
        f"{name}, batch {len(batches[0])}: decoding {ours:.1f} against {theirs:.1f} tokens/s, "
        f"{ours / theirs:.3f}×; with the prefill {totals[1]['whole'] / totals[0]['whole']:.3f}×; "
        f"{equal} of {sum(map(len, batches))} outputs equal"
    )


def main() -> None:
    from drafthead.cli.options import Workload, add_prompt_options
    from drafthead.targets.loading.auto import open_target

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 16])
    add_prompt_options(parser)
    arguments = parser.parse_args()
    _, requests = Workload(arguments).requests(open_target(TARGET, device="cpu"), 128)
    prompts = [list(request.prompt) for request in requests]
    checkouts = [Checkout(None), Checkout(arguments.other)]
    for name in HEADS:
        compare(checkouts, name, [[prompts[0][::-1]]])  # to warm up
        for size in arguments.batch_sizes:
            # Each batch has prompts of every task. Large ones are few, and so are run several times.
            count = max(len(prompts) // size, 1)
            rounds = range(1, ROUNDS + 1) if size > 1 else [0]
            # Another first token keeps a round from reusing what an earlier one has cached.
            batches = [
                [prompt[skipped:] for prompt in prompts[start::count][:size]]
                for skipped in rounds
                for start in range(count)
            ]
            print(compare(checkouts, name, batches), flush=True)
    longest = [prompt[ROUNDS + 1 :][:500] for prompt in sorted(prompts, key=len)[-3:]]
    for label, checkout in zip(("this", "the other"), checkouts, strict=True):
        print(
            f"three chats in turn, {label} checkout:",
            *checkout.ask("chats", "drafted", longest)["last"],
            sep="\n  ",
        )


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
