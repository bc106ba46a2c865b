"""Measures τ on unseen requests against minutes of one kind of traffic to `serve --learn`.

One client sends a request after another, and then rests. The folder's head is copied after each
rest. At the end, each copy is replayed with trees of 8 nodes on prompts that were never sent.
`learning_plot.py` draws the results. Server and learner take their threads from OMP_NUM_THREADS.
"""

import math
import random
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from shutil import copy
from typing import Any

import torch

from drafthead.benchmarks.serving.http_server import CHAT, DRAFTHEAD, HttpServer
from drafthead.benchmarks.serving.traffic import Chat, read_chats
from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head
from drafthead.heads.names import SHIPPED
from drafthead.heads.source import CONFIG, WEIGHTS
from drafthead.inference.loading import load_core, stored_drafter
from drafthead.targets.chat.template import Template
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.online.folder import is_trained
from drafthead.utils.files import write_json

Point = dict[str, Any]
COUNTS = ("generated_tokens_total", "learner_steps", "head_swaps_total")


def run_traffic(arguments: Namespace, chats: Iterator[Chat], scratch: Path) -> list[Point]:
    """Sends the traffic, and leaves each point's head in a folder named by its number of swaps."""
    points: list[Point] = []

    def mark(minutes: float, metrics: dict[str, float]) -> None:
        points.append({"minutes": round(minutes, 2)} | {key: int(metrics[key]) for key in COUNTS})
        folder = scratch / str(points[-1]["head_swaps_total"])
        if not folder.exists():
            folder.mkdir()
            for name in CONFIG, WEIGHTS:
                copy(scratch / "live" / name, folder)

    with ExitStack() as stack:
        target = ["--target", arguments.target] if arguments.target else []
        start = ["--head", arguments.head, *target, "--learn", scratch / "live"]
        server = HttpServer(stack, *DRAFTHEAD, *start)
        server.wait_for_learner()
        before = server.metrics()
        mark(0, before)
        began = time.monotonic()
        for number in range(1, round(60 * arguments.minutes / arguments.period) + 1):
            started = time.monotonic()
            end = began + number * arguments.period
            while time.monotonic() < end - arguments.idle * arguments.period:
                chat = next(chats, None)
                if chat is None:
                    raise SystemExit(f"error: {arguments.prompts} has too few prompts.")
                server.stream(CHAT, messages=chat, max_tokens=arguments.max_new_tokens)
            time.sleep((time.monotonic() - started) * arguments.idle / (1 - arguments.idle))
            now = server.metrics()
            if not now["learner_up"]:
                raise SystemExit(f"error: the learner has ended:\n{server.log}")
            mark((time.monotonic() - began) / 60, now)
            accepted = now["accepted_tokens_total"] - before["accepted_tokens_total"]
            steps = now["decode_steps_total"] - before["decode_steps_total"]
            points[-1]["served_tau"] = 1 + accepted / max(steps, 1)  # with the tuner's trees
            before = now
            print(points[-1], flush=True)
    return points


def add_unseen_tau(
    points: list[Point], arguments: Namespace, chats: list[Chat], scratch: Path
) -> None:
    first = load_head(scratch / "0")
    core = load_core(None, first.target_name)
    target = core.target
    teacher = LocalTeacher(core.backend, first.head.config.taps, 16, target.context)
    prompts = [Template(target).encode(chat) for chat in chats]
    examples = teacher.answer(prompts, arguments.max_new_tokens, 0, random.Random(0), math.inf)
    answers = [Answer(e.tokens, e.start, e.states.to(target.dtype)) for e in examples.values()]
    branching = core.backend.supports_trees
    taus = {}
    for point in points:
        name = str(point["head_swaps_total"])
        if name not in taus:
            stored = load_head(scratch / name)
            drafter = stored_drafter(stored, target) if is_trained(stored.provenance) else None
            taus[name] = {
                "tau": replay(drafter, target, answers, branching, lookup=True),
                "tau_head_alone": drafter and replay(drafter, target, answers, branching),
            }
        point |= taus[name]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompts", required=True, help="any file that train --data takes; none is sent twice")
    add("--head", default=SHIPPED, help="to start from; lookup, with --target, starts from nothing")
    add("--target")
    add("--minutes", type=float, default=20)
    add("--period", type=float, default=60, help="seconds of traffic and rest")
    add("--idle", type=float, default=0.2, help="the rest's share of a period")
    add("--unseen", type=int, default=40, help="prompts that τ is measured on")
    add("--max-new-tokens", type=int, default=160)
    add("--out", type=Path, required=True, help="a JSON file")
    arguments = parser.parse_args()
    chats = read_chats(arguments.prompts)
    result = {key: value for key, value in vars(arguments).items() if key != "out"}
    result |= {"prompts": Path(arguments.prompts).name, "threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as scratch:
        points = run_traffic(arguments, iter(chats[arguments.unseen :]), Path(scratch))
        add_unseen_tau(points, arguments, chats[: arguments.unseen], Path(scratch))
    write_json(arguments.out, result | {"points": points})
    for point in points[0], points[-1]:
        print(point)
    print(f"τ is {points[-1]['tau'] / points[0]['tau']:.3f}× what it was")


if __name__ == "__main__":
    main()
