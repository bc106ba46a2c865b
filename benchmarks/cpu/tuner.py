"""Times tuned trees against each task's best fixed size, also just after the machine was busy."""

import subprocess
import sys
import time
from argparse import ArgumentParser

import torch

from drafthead.cli.options import Workload, add_engine_options, add_prompt_options, load_engine_core
from drafthead.evaluation.bench import by_task
from drafthead.evaluation.methods import Method, Run, core_method, run_interleaved
from drafthead.evaluation.prompts import builtin_prompts
from drafthead.evaluation.report import ratio, table
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams

BUSY_SECONDS = 10


def decode_while_busy(core: EngineCore) -> None:
    """Decodes for a while beside a busy loop for every second thread."""
    _, prompt = builtin_prompts(core.target)[0]
    deadline = time.monotonic() + BUSY_SECONDS
    spin = f"import time\nend = time.time() + {BUSY_SECONDS}\nwhile time.time() < end: pass"
    loops = [
        subprocess.Popen([sys.executable, "-c", spin])
        for _ in range(max(torch.get_num_threads() // 2, 1))
    ]
    while time.monotonic() < deadline:
        for _ in core.run([Request(0, tuple(prompt), SamplingParams())]):
            if time.monotonic() > deadline:
                break
    for loop in loops:
        loop.wait()


def after_busy_spells(core: EngineCore, firsts: list[Request]) -> Method:
    method = core_method(core)

    def run(request: Request) -> Run:
        if request in firsts:
            decode_while_busy(core)
        return method(request)

    return run


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_engine_options(parser, max_new_tokens=128)
    add_prompt_options(parser)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 6, 8])
    arguments = parser.parse_args()
    core = load_engine_core(arguments)
    tasks, requests = Workload(arguments).requests(core.target, arguments.max_new_tokens)
    firsts = [requests[tasks.index(task)] for task in set(tasks)]
    tuned = {
        "tuned": core_method(core),
        "tuned, after a busy spell": after_busy_spells(core.with_config(), firsts),
    }
    fixed = {
        f"{size} nodes": core_method(core.with_config(tree_nodes=size)) for size in arguments.sizes
    }
    results = by_task(run_interleaved(tuned | fixed, requests), tasks, dict.fromkeys(fixed, True))

    rows = [["task", "best fixed tree", *tuned, *(f"τ, {name}" for name in ["tuned", *fixed])]]
    for task, figures in results.items():
        speeds = {name: figures[name]["tokens_per_second"] for name in fixed}
        best = max(speeds, key=speeds.get)
        against = [figures[name]["against"][best] for name in tuned]
        ratios = [ratio(one["speed_up"], one["interval"]) for one in against]
        rows.append(
            [task, best, *ratios, *(f"{figures[name]['tau']:.2f}" for name in ["tuned", *fixed])]
        )
    print(table(rows))


if __name__ == "__main__":
    main()
