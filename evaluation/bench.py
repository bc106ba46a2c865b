"""Turns timed runs into a benchmark's figures."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from drafthead.evaluation.methods import Run
from drafthead.evaluation.replay import tau

ALL = "all"
FEWEST_PROMPTS = 4  # for an interval


def tau_by_position(runs: Sequence[Run]) -> dict[str, float]:
    """Groups τ by the length of the text at each pass, rounded up to a power of two.

    Heads may fade on long texts.
    """
    groups: dict[int, list[int]] = defaultdict(list)
    for run in runs:
        for length, count in zip(
            accumulate(run.counts, initial=run.prompt_length), run.counts, strict=False
        ):
            groups[max(128, 1 << length.bit_length())].append(count)
    return {str(limit): tau(sum(counts), len(counts)) for limit, counts in sorted(groups.items())}


def _decode_speed(runs: Sequence[Run]) -> float | None:
    tokens = sum(sum(run.counts) for run in runs)
    return tokens / sum(run.decode_seconds for run in runs) if tokens else None


def _request_speed(runs: Sequence[Run]) -> float | None:
    """Returns the speed with the prefill, by tokens, since sampled answers may differ in length."""
    return sum(len(run.tokens) for run in runs) / sum(
        run.first_seconds + run.decode_seconds for run in runs
    )


def measure(runs: Sequence[Run]) -> dict[str, Any]:
    counts = [count for run in runs for count in run.counts]
    depths = range(1, max(counts, default=1))
    return {
        "tau": tau(sum(counts), len(counts)),
        # Entry d - 1 is the share of passes in which at least d drafted tokens were accepted.
        "acceptance_by_depth": [
            sum(count > depth for count in counts) / len(counts) for depth in depths
        ],
        "tau_by_position": tau_by_position(runs),
        "tokens": sum(counts),
        "positions_per_token": sum(run.positions for run in runs) / max(sum(counts), 1) or None,
        "tokens_per_second": _decode_speed(runs),
        "first_token_seconds": statistics.fmean(run.first_seconds for run in runs),
        "request_seconds": statistics.fmean(run.first_seconds + run.decode_seconds for run in runs),
    }


Speed = Callable[[Sequence[Run]], float | None]


def _ratio(speed: Speed, runs: Sequence[Run], baseline: Sequence[Run]) -> float | None:
    ours = speed(runs)
    theirs = speed(baseline)
    return ours / theirs if ours and theirs else None


def _interval(speed: Speed, runs: Sequence[Run], baseline: Sequence[Run]) -> list[float] | None:
    """Returns a 95% interval, from a jackknife over the prompts on the log of the ratio."""
    count = len(runs)
    ratio = _ratio(speed, runs, baseline)
    if count < FEWEST_PROMPTS or ratio is None:
        return None
    logs = []
    for left_out in range(count):
        ours = [*runs[:left_out], *runs[left_out + 1 :]]
        theirs = [*baseline[:left_out], *baseline[left_out + 1 :]]
        without = _ratio(speed, ours, theirs)
        if without is None:
            return None
        logs.append(math.log(without))
    standard_error = statistics.pstdev(logs) * math.sqrt(count - 1)
    student = 1.96 + 2.3 / (count - 1) + 4 / (count - 1) ** 2  # within 1% of Student's quantile
    margin = math.exp(student * standard_error)
    return [ratio / margin, ratio * margin]


def compare(runs: Sequence[Run], baseline: Sequence[Run], comparable: bool) -> dict[str, Any]:
    """Compares two methods' runs. `comparable` says whether they should give the same tokens."""
    equal = sum(ours.tokens == theirs.tokens for ours, theirs in zip(runs, baseline, strict=True))
    return {
        "speed_up": _ratio(_decode_speed, runs, baseline),
        "interval": _interval(_decode_speed, runs, baseline),
        "request_speed_up": _ratio(_request_speed, runs, baseline),
        "request_interval": _interval(_request_speed, runs, baseline),
        "equal": equal if comparable else None,
    }


def by_task(
    runs: Mapping[str, Sequence[Run]], tasks: Sequence[str], baselines: Mapping[str, bool]
) -> dict[str, dict[str, Any]]:
    """Figures for each task and for all.

    `baselines` says of each whether its tokens are comparable.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for index, task in enumerate(tasks):
        if task != ALL:
            groups[task].append(index)
    groups[ALL] = list(range(len(tasks)))

    results = {}
    for task, members in groups.items():
        part = {name: [all_runs[index] for index in members] for name, all_runs in runs.items()}
        figures = {name: measure(own_runs) for name, own_runs in part.items()}
        for name in part.keys() - baselines.keys():
            figures[name]["against"] = {
                other: compare(part[name], part[other], comparable)
                for other, comparable in baselines.items()
            }
        results[task] = {"prompts": len(members), **figures}
    return results
