"""Times ways of decoding against each other. They take turns prompt by prompt, so that noise hits all alike."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, product
from typing import Any

import torch
from tqdm import tqdm

from drafthead.evaluation.replay import tau
from drafthead.inference.loop import Loop
from drafthead.inference.rows import Request
from drafthead.inference.settings import Settings
from drafthead.targets.target import Target

ALL = "all"
_WARM_UP_TOKENS = 8


@dataclass
class Run:
    tokens: list[int]
    first_seconds: float  # to the first token
    decode_seconds: float  # from the first token to the last
    counts: list[int] = field(default_factory=list)  # tokens from each target pass after the prompt's
    prompt_length: int = 0
    positions: int = 0  # that the target computed in those passes
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # each token's text, and whether it was drafted


Contender = Callable[[Request], Run]


def loop_contender(loop: Loop, settings: Settings) -> Contender:
    def run(request: Request) -> Run:
        loop.forget()  # a cached prefix would flatter the time to the first token
        started = time.perf_counter()
        steps, times = zip(*((step, time.perf_counter()) for step in loop.run([request], settings, 1)), strict=True)
        return Run(
            [token for step in steps for token in step.tokens],
            times[0] - started,
            times[-1] - times[0],
            [len(step.tokens) for step in steps[1:]],
            len(request.prompt),
            sum(step.nodes for step in steps),
            [(text, place < step.drafted) for step in steps for place, text in enumerate(step.texts)],
        )

    return run


class _Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        """Nothing is buffered."""


def transformers_contender(target: Target, settings: Settings, **extra: Any) -> Contender:
    sampling = {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
    options = {"do_sample": True, **sampling} if settings.temperature else {"do_sample": False}

    @torch.inference_mode()
    def run(request: Request) -> Run:
        prompt, watch = torch.tensor([request.prompt], device=target.device), _Stopwatch()
        started = time.perf_counter()
        output = target.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_new_tokens,
            streamer=watch,
            use_cache=True,
            return_dict_in_generate=False,
            tokenizer=target.tokenizer if settings.stop else None,
            **options | extra,
        )
        tokens, first = output[0, prompt.shape[1] :].tolist(), watch.times[1]
        return Run(tokens, first - started, watch.times[-1] - first, watch.counts[2:], len(request.prompt))

    return run


def race(contenders: Mapping[str, Contender], requests: Sequence[Request]) -> dict[str, list[Run]]:
    names, by_length = list(contenders), sorted(requests, key=lambda request: len(request.prompt))
    for contender, request in product(contenders.values(), [by_length[0], by_length[-1]]):
        contender(Request(0, request.prompt, min(_WARM_UP_TOKENS, request.max_new_tokens)))
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for number, request in enumerate(tqdm(requests, desc="benchmark", unit="prompt", disable=None, leave=False)):
        for name in names[number % len(names) :] + names[: number % len(names)]:  # none always goes first
            runs[name].append(contenders[name](request))
    return runs


def tau_by_position(runs: Sequence[Run]) -> dict[str, float]:
    """By the length of the text at each pass, rounded up to a power of two. Heads may fade on long texts."""
    groups: dict[int, list[int]] = defaultdict(list)
    for run in runs:
        for length, count in zip(accumulate(run.counts, initial=run.prompt_length), run.counts, strict=False):
            groups[max(128, 1 << length.bit_length())].append(count)
    return {str(limit): tau(sum(counts), len(counts)) for limit, counts in sorted(groups.items())}


def measure(runs: Sequence[Run]) -> dict[str, Any]:
    counts, seconds = [count for run in runs for count in run.counts], sum(run.decode_seconds for run in runs)
    return {
        "tau": tau(sum(counts), len(counts)),
        # Entry d - 1 is the share of passes in which at least d drafted tokens were accepted.
        "acceptance_by_depth": [
            sum(c > depth for c in counts) / len(counts) for depth in range(1, max(counts, default=1))
        ],
        "tau_by_position": tau_by_position(runs),
        "tokens": sum(counts),
        "positions_per_token": sum(run.positions for run in runs) / max(sum(counts), 1) or None,
        "tokens_per_second": sum(counts) / seconds if counts else None,
        "first_token_seconds": sum(run.first_seconds for run in runs) / len(runs),
    }


def compare(runs: Sequence[Run], baseline: Sequence[Run], comparable: bool) -> dict[str, Any]:
    """`comparable` says whether the two should give the same tokens."""
    speeds = [measure(side)["tokens_per_second"] for side in (runs, baseline)]
    equal = sum(a.tokens == b.tokens for a, b in zip(runs, baseline, strict=True))
    return {"speed_up": speeds[0] / speeds[1] if all(speeds) else None, "equal": equal if comparable else None}


def contenders(loop: Loop, settings: Settings) -> dict[str, Callable[[], Contender]]:
    """What a drafting loop can be compared with, by name."""
    return {
        "plain": lambda: loop_contender(loop.like(drafter=None, lookup=False), settings),
        "head-only": lambda: loop_contender(loop.like(lookup=False), settings),
        "lookup-only": lambda: loop_contender(loop.like(drafter=None, lookup=True, rank_scores=None), settings),
        "transformers": lambda: transformers_contender(loop.target, settings),
        "transformers-lookup": lambda: transformers_contender(loop.target, settings, prompt_lookup_num_tokens=10),
    }


def by_task(
    runs: Mapping[str, Sequence[Run]], tasks: Sequence[str], baselines: Mapping[str, bool]
) -> dict[str, dict[str, Any]]:
    """Figures for each task and for all. `baselines` says of each whether its tokens are comparable."""
    groups = {task: [i for i, other in enumerate(tasks) if other == task] for task in tasks if task != ALL}
    results = {}
    for task, members in (groups | {ALL: list(range(len(tasks)))}).items():
        part = {name: [all_runs[i] for i in members] for name, all_runs in runs.items()}
        figures = {name: measure(mine) for name, mine in part.items()}
        for name in part.keys() - baselines.keys():
            figures[name]["against"] = {
                other: compare(part[name], part[other], same) for other, same in baselines.items()
            }
        results[task] = {"prompts": len(members), **figures}
    return results
