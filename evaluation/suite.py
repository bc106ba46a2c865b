"""All that `drafthead bench` measures, as one result for the reports and the JSON file."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from drafthead.evaluation import bench
from drafthead.evaluation.methods import Method, Run, baselines, core_method, run_interleaved
from drafthead.evaluation.sweep import sweep_point
from drafthead.evaluation.timing import pass_seconds
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request

_OWN_BASELINES = ("plain", "head-only", "lookup-only")


def _added_bytes(core: EngineCore, requests: Sequence[Request]) -> int:
    """Returns the size of the drafter's weights, and of its cache for the longest request."""
    longest = max(len(request.prompt) + request.params.max_new_tokens for request in requests)
    drafter = core.drafter
    return drafter.nbytes + longest * drafter.bytes_per_token(core.target) if drafter else 0


def run_suite(
    core: EngineCore,
    tasks: Sequence[str],
    requests: Sequence[Request],
    against: Sequence[str],
    batch_sizes: Sequence[int] = (),
    others: Mapping[str, Method] | None = None,
) -> dict[str, Any]:
    """Runs the benchmark. `against` names built-in baselines, and `others` brings more."""
    drafted = core_method(core)
    phases: list[dict[str, float]] = []

    def profiled(request: Request) -> Run:
        core.runner.seconds.clear()
        run = drafted(request)
        phases.append(dict(core.runner.seconds))
        return run

    rivals = baselines(core, against) | dict(others or {})
    runs = run_interleaved({"drafted": profiled, **rivals}, requests)
    spent: Counter[str] = Counter()
    for seconds in phases[-len(requests) :]:  # without the warm-up
        spent.update(seconds)
    steps = sum(len(run.counts) for run in runs["drafted"])

    temperature = requests[0].params.temperature
    # Only our own engine draws the same samples from a seed.
    same_samples = _OWN_BASELINES if core.config.acceptance == "match" else ()
    comparable = {name: temperature == 0 or name in same_samples for name in rivals}
    median = sorted(requests, key=lambda request: len(request.prompt))[len(requests) // 2]
    firsts = {task: tasks.index(task) for task in tasks}
    return {
        "format_version": 2,
        "engine": core.summary,
        "drafter": core.drafter.name if core.drafter else "prompt lookup",
        "lossy": core.lossy,
        "tree_nodes": core.config.tree_nodes,
        "temperature": temperature,
        "max_new_tokens": max(request.params.max_new_tokens for request in requests),
        "threads": torch.get_num_threads(),
        "added_bytes": _added_bytes(core, requests),
        "target_bytes": core.target.nbytes,
        "tasks": bench.by_task(runs, tasks, comparable),
        "step_phases": {phase: seconds / steps for phase, seconds in spent.items()},
        "pass_seconds": pass_seconds(core.backend, median.prompt),
        "samples": [
            {
                "task": task,
                "prompt": core.target.decode(requests[i].prompt),
                "answer": runs["drafted"][i].pieces,
            }
            for task, i in firsts.items()
        ],
        "sweep": [sweep_point(core, requests, size) for size in batch_sizes],
    }
