"""Checks and times single decode steps, for check.py."""

import copy
import statistics
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import DeviceType, profile

from drafthead.benchmarks.gpu import bench as benches
from drafthead.benchmarks.gpu.bench import GREEDY, TOP_P, Bench, random_prompts
from drafthead.benchmarks.gpu.machine import bandwidth
from drafthead.benchmarks.gpu.report import Report
from drafthead.evaluation.methods import transformers_method
from drafthead.evaluation.stock import Stock
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.capture import count_waits
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.select import logit_error, reference_logits, tolerance
from drafthead.targets.hf_target import HFTarget
from drafthead.targets.kernels.attention import without_cudnn
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.target import Target


class Sizes(NamedTuple):
    context: int
    long_context: int
    batches: tuple[int, ...]
    num_steps: int


SIZES = {"cuda": Sizes(1024, 8192, (1, 8, 32), 20), "cpu": Sizes(16, 64, (2,), 2)}


def _changed_share(logits: Tensor, expected: Tensor) -> float:
    return float((logits.argmax(-1) != expected.argmax(-1)).float().mean())


@torch.inference_mode()
def _check_logits(report: Report, bench: Bench, prompt: list[int]) -> None:
    """Checks the logits of two branches of 16 nodes, which take turns in the tree's slots."""
    target = bench.target
    device = target.device
    (tokens,) = random_prompts(target, [33])
    tokens.reverse()  # unlike the prompt's beginning
    parents = [0, 0, *range(31)]
    paths = [[0, *range(1, 33, 2)], [0, *range(2, 33, 2)]]
    texts = [prompt + [tokens[node] for node in path] for path in paths]

    def stock_logits(stock: Target) -> Tensor:
        return torch.cat([reference_logits(stock, text)[len(prompt) :] for text in texts])

    theirs = stock_logits(target)
    expected = stock_logits(HFTarget(copy.deepcopy(target.model).float(), None, "float32"))
    core = bench.core(nodes=32, capture=None)
    report.record("engine", core.summary)
    backend = core.backend
    drafter = core.drafter
    cached, drafter_cached = (KVSequence.alone(len(prompt) + 64) for _ in range(2))
    output = backend.prefill(cached, prompt, drafter.taps)
    tree = Tree(torch.tensor([tokens], device=device), torch.tensor([parents], device=device))
    logits = backend.verify(HostBatch([cached]), tree.tokens, tree.mask, ()).logits[0]
    ours = torch.cat([logits[path] for path in paths])

    errors = {"ours": logit_error(ours, expected), "transformers": logit_error(theirs, expected)}
    report.record("logit_error_from_float32", errors)
    changed = {
        "ours": _changed_share(ours, expected),
        "transformers": _changed_share(theirs, expected),
    }
    report.record("share_of_changed_tokens", changed)
    report.require(
        "tree logits err from float32 at most 1.5 times as much as transformers' do",
        errors["ours"] <= 1.5 * errors["transformers"],
    )

    drafter.prefill(drafter_cached, [*prompt, tokens[0]], output.hidden_states)
    draft_logits = drafter.begin(HostBatch([drafter_cached]), tree.tokens[:, 0]).logits
    report.require("draft logits are finite", bool(draft_logits.isfinite().all()))


@torch.inference_mode()
def _check_replay(report: Report, bench: Bench, prompt: list[int]) -> None:
    """Checks the replays' hidden states on their own text, since rounding may change a draft."""
    target = bench.target
    taps = (target.num_layers,)
    request = Request(0, tuple(prompt), SamplingParams(33), taps)
    core = bench.core(nodes=8)
    outputs = list(core.run([request]))
    captured = core.runner.captured
    tokens = outputs[-1].completion.token_ids
    states = torch.cat([output.hidden_states for output in outputs[1:]])
    text = prompt + tokens[:-1]
    eager = bench.backend.prefill(KVSequence.alone(len(text)), text, taps).hidden_states[0]
    pairs = zip(states, eager[len(prompt) :], strict=True)
    error = float(torch.tensor([logit_error(ours, theirs) for ours, theirs in pairs]).max())
    report.record("worst_hidden_state_error", error)
    report.require("steps give the hidden states of an eager prefill", error <= tolerance(target))
    report.require_on_gpu("those steps were replays of a graph", lambda: captured)

    *_, last = bench.core(nodes=8, capture=None).run([request])
    pairs = zip(tokens, last.completion.token_ids, strict=True)
    report.record("share_of_tokens_as_in_eager_steps", statistics.fmean(a == b for a, b in pairs))


def exact(report: Report) -> None:
    context = SIZES[report.device.type].context
    bench = Bench(benches.stage_target(report.device), 1, context)
    (prompt,) = random_prompts(bench.target, [context])
    _check_logits(report, bench, prompt)
    _check_replay(report, bench, prompt)


class _Case(NamedTuple):
    core: EngineCore
    batch: int
    context: int
    params: SamplingParams

    @property
    def name(self) -> str:
        nodes = self.core.config.tree_nodes or 1
        sampling = "top-p" if self.params.temperature else "greedy"
        logprobs = " with logprobs" if self.params.logprobs else ""
        return f"batch {self.batch}, nodes {nodes}, context {self.context}, {sampling}{logprobs}"


def _time_case(report: Report, case: _Case, floor: float) -> dict[str, float]:
    seconds = case.core.runner.seconds
    with benches.decoding(*case) as step:
        seconds.clear()
        timed = benches.time_steps(step, SIZES[report.device.type].num_steps)
        report.require_on_gpu("every step is captured", lambda: "verify" not in seconds)
        report.require_on_gpu("every step reads the device once", lambda: count_waits(step) == 1)
    forced = min(case.core.config.tree_nodes or 1, benches.FORCED_DEPTH + 1)
    report.require("acceptance is as forced", timed.tokens == forced)
    return {
        "ms": 1000 * timed.seconds,
        "floor_ms": 1000 * floor,
        "forced_acceptance_length": timed.tokens,
    }


def _profile_case(case: _Case, ms: float) -> dict[str, float]:
    """Counts a step's kernels and copies on the GPU, and the part of `ms` that they do not take."""
    with benches.decoding(*case) as step, profile(acc_events=True) as profiler:
        step()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    device_ms = sum(event.time_range.elapsed_us() for event in events) / 1000
    # A CPU has no such events, and a container may not let the profiler see them.
    return {"host_ms": ms - device_ms, "launches": len(events)} if events else {}


def _transformers_ms(target: Target, sizes: Sizes) -> dict[str, float]:
    """Times a token of `generate` at batch 1, also without cuDNN, which plans each new length."""
    (prompt,) = random_prompts(target, [sizes.context])
    request = Request(0, tuple(prompt), SamplingParams(sizes.num_steps + 1))
    generate = transformers_method(Stock(target))

    def measure() -> float:
        generate(request.capped(2))
        return 1000 * generate(request).decode_seconds / sizes.num_steps

    times = {"with_cudnn": measure()}
    with without_cudnn(target.device):
        times["without_cudnn"] = measure()
    return {"ms": min(times.values()), **times}


def steps(report: Report) -> None:
    sizes = SIZES[report.device.type]
    rate = bandwidth(report.device)
    bench = Bench(benches.stage_target(report.device), max(sizes.batches), sizes.context)
    report.record("transformers", _transformers_ms(bench.target, sizes))
    _, small, large = cores = [bench.core(nodes) for nodes in (1, 8, 32)]
    cases = [
        *(_Case(*one) for one in product(cores, sizes.batches, [sizes.context], [GREEDY, TOP_P])),
        _Case(small, max(sizes.batches), sizes.context, replace(TOP_P, logprobs=5)),
        _Case(large, 1, sizes.long_context, GREEDY),
    ]
    timings = []
    for case in cases:
        timings.append(_time_case(report, case, bench.bytes_read(case.batch, case.context) / rate))
        report.record(case.name, timings[-1])
    # Once the profiler has run it stays attached, and slows every launch. So it comes last.
    for case, figures in zip(cases, timings, strict=True):
        report.record(case.name, figures | _profile_case(case, figures["ms"]))
