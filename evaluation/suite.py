"""All that `drafthead bench` measures, as one result for the reports and the JSON file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from drafthead.evaluation import bench
from drafthead.evaluation.sweep import sweep_point
from drafthead.inference import Engine
from drafthead.inference.loop import Loop
from drafthead.inference.rows import Request
from drafthead.inference.sampling.acceptance import match
from drafthead.inference.settings import Settings


@torch.inference_mode()
def _pass_seconds(loop: Loop, settings: Settings, requests: Sequence[Request]) -> dict[int, float]:
    """Measured afresh, behind the prompt of median length."""
    middle = sorted(requests, key=lambda request: len(request.prompt))[len(requests) // 2]
    loop = loop.like(drafter=None, lookup=False)
    (step,) = loop.run([replace(middle, max_new_tokens=1)], settings, 1)
    return loop.planner.measure([step.row]).passes


def run_suite(
    engine: Engine,
    settings: Settings,
    tasks: Sequence[str],
    requests: Sequence[Request],
    against: Sequence[str],
    batch_sizes: Sequence[int] = (),
    others: Mapping[str, bench.Contender] | None = None,
) -> dict[str, Any]:
    """`against` names built-in baselines, and `others` brings more."""
    loop, greedy = engine._loop, settings.temperature == 0
    assert loop.drafter
    available, drafted = bench.contenders(loop, settings), bench.loop_contender(loop, settings)
    phases: list[dict[str, float]] = []

    def profiled(request: Request) -> bench.Run:
        loop.seconds.clear()
        run = drafted(request)
        phases.append(dict(loop.seconds))
        return run

    baselines = {name: available[name]() for name in against} | dict(others or {})
    runs = bench.race({"drafted": profiled, **baselines}, requests)
    spent: Counter[str] = Counter()
    for seconds in phases[-len(requests) :]:  # without the warm-up
        spent.update(seconds)
    steps = sum(len(run.counts) for run in runs["drafted"])
    # Only our own loops draw the same samples from a seed.
    ours = {"plain", "head-only", "lookup-only"} if loop.rule is match else set()
    firsts = {task: tasks.index(task) for task in tasks}
    result = {
        "format_version": 1,
        "engine": engine.summary,
        "lossy": engine._lossy,
        "tree_nodes": loop.tree_nodes,
        "temperature": settings.temperature,
        "max_new_tokens": max(request.max_new_tokens for request in requests),
        "threads": torch.get_num_threads(),
        "added_bytes": loop.drafter.memory(),
        "target_bytes": loop.target.model.get_memory_footprint(),
        "tasks": bench.by_task(runs, tasks, {name: greedy or name in ours for name in baselines}),
        "step_phases": {phase: seconds / steps for phase, seconds in spent.items()},
        "pass_seconds": _pass_seconds(loop, settings, requests),
        "samples": [
            {"task": task, "prompt": loop.target.decode(requests[i].prompt), "answer": runs["drafted"][i].pieces}
            for task, i in firsts.items()
        ],
        "sweep": [sweep_point(loop, settings, requests, size) for size in batch_sizes],
    }
    loop.forget()  # other loops have written to its drafter's cache
    return result
