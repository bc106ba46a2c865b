"""The stages of check.py that decode."""

import copy
import random
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.profiler import DeviceType, profile

from drafthead.benchmarks.gpu.bench import (
    FORCED_DEPTH,
    GREEDY,
    TOP_P,
    Bench,
    decoding,
    random_prompts,
    stage_target,
    time_steps,
)
from drafthead.benchmarks.gpu.machine import bandwidth
from drafthead.benchmarks.gpu.report import Report
from drafthead.evaluation.contenders import transformers_contender
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.select import logit_error, plain_logits, tolerance
from drafthead.targets.target import Target


class Sizes(NamedTuple):
    context: int
    long_context: int
    batches: tuple[int, ...]
    num_steps: int
    num_requests: int


def _sizes(report: Report) -> Sizes:
    if report.on_gpu:
        return Sizes(
            context=1024,
            long_context=8192,
            batches=(1, 8, 32),
            num_steps=20,
            num_requests=64,
        )
    return Sizes(context=16, long_context=64, batches=(2,), num_steps=2, num_requests=6)


def _changed_share(logits: Tensor, expected: Tensor) -> float:
    return float((logits.argmax(-1) != expected.argmax(-1)).float().mean())


@torch.inference_mode()
def _check_logits(report: Report, bench: Bench, prompt: list[int]) -> None:
    """Of two branches of 16 nodes, which take turns in the tree's slots."""
    target = bench.target
    device = target.device
    (tokens,) = random_prompts(target, [33])
    tokens.reverse()  # unlike the prompt's beginning
    parents = [0, 0, *range(31)]
    paths = [[0, *range(1, 33, 2)], [0, *range(2, 33, 2)]]
    texts = [prompt + [tokens[node] for node in path] for path in paths]

    def stock_logits(stock: Target) -> Tensor:
        return torch.cat([plain_logits(stock, text)[len(prompt) :] for text in texts])

    theirs = stock_logits(target)
    expected = stock_logits(Target(copy.deepcopy(target.model).float(), None, "float32"))
    core = bench.core(nodes=32, max_batch_size=1, capture=None)
    report.record("engine", core.summary)
    backend = core.backend
    drafter = core.drafter
    output = backend.prefill(0, prompt, 0, drafter.taps)
    tree = Tree(torch.tensor([tokens], device=device), torch.tensor([parents], device=device))
    logits = backend.verify([0], tree.tokens, tree.mask, ()).logits[0]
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

    drafter.prefill(0, [*prompt, tokens[0]], output.hidden_states)
    draft_logits = drafter.begin([0], tree.tokens[:, 0])
    report.require("draft logits are finite", bool(draft_logits.isfinite().all()))


@torch.inference_mode()
def _check_replay(report: Report, bench: Bench, prompt: list[int]) -> None:
    """Rounding may change a draft, so the hidden states are compared on the replays' own text."""
    target = bench.target
    taps = (target.num_layers,)
    request = Request(0, tuple(prompt), SamplingParams(33), taps)
    core = bench.core(nodes=8, max_batch_size=1)
    outputs = list(core.run([request]))
    captured = core.runner.captured
    del core
    tokens = outputs[-1].completion.token_ids
    states = torch.cat([output.hidden_states for output in outputs[1:]])
    eager = bench.backend.fresh().prefill(0, prompt + tokens[:-1], 0, taps).hidden_states[0]
    pairs = zip(states, eager[len(prompt) :], strict=True)
    error = float(torch.tensor([logit_error(ours, theirs) for ours, theirs in pairs]).max())
    report.record("worst_hidden_state_error", error)
    report.require("steps give the hidden states of an eager prefill", error <= tolerance(target))
    report.require_on_gpu("those steps were replays of a graph", lambda: captured)

    *_, last = bench.core(nodes=8, max_batch_size=1, capture=None).run([request])
    pairs = zip(tokens, last.completion.token_ids, strict=True)
    report.record("share_of_tokens_as_in_eager_steps", statistics.fmean(a == b for a, b in pairs))


def exact(report: Report) -> None:
    bench = Bench(stage_target(report.device))
    (prompt,) = random_prompts(bench.target, [_sizes(report).context])
    _check_logits(report, bench, prompt)
    _check_replay(report, bench, prompt)


class _Reads(TorchFunctionMode):
    """Counts the calls that bring a GPU tensor's values to the host."""

    _NAMES = ("tolist", "item", "cpu", "__int__", "__float__", "__bool__", "__index__")

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(
        self,
        function: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        if getattr(function, "__name__", "") in self._NAMES and args[0].is_cuda:
            self.count += 1
        return function(*args, **kwargs or {})


def _profiled_step(core: EngineCore) -> tuple[int, float]:
    """The kernels and copies on the GPU, and the milliseconds that they take."""
    with profile(acc_events=True) as profiler:
        core.step()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return len(events), sum(event.time_range.elapsed_us() for event in events) / 1000


def _measure_step(
    report: Report, core: EngineCore, batch: int, context: int, params: SamplingParams, floor: float
) -> None:
    with decoding(core, batch, context, params):
        step = time_steps(core, _sizes(report).num_steps)
        before = core.runner.seconds["graph"]
        with _Reads() as reads:
            core.step()
        replayed = core.runner.seconds["graph"] > before
        launches, device_ms = _profiled_step(core)
    ms = 1000 * step.seconds
    figures = {"ms": ms, "floor_ms": 1000 * floor, "forced_acceptance_length": step.tokens}
    if launches:  # a CPU has none, and a container may not let the profiler see them
        figures |= {"host_ms": ms - device_ms, "launches": launches}
    nodes = core.config.tree_nodes
    sampling = "top-p" if params.temperature else "greedy"
    if params.logprobs:
        sampling += " with logprobs"
    report.record(f"batch {batch}, nodes {nodes}, context {context}, {sampling}", figures)
    report.require("acceptance is as forced", step.tokens == min(nodes, FORCED_DEPTH + 1))
    report.require_on_gpu("every step is captured", lambda: replayed)
    report.require_on_gpu("every step reads the device once", lambda: reads.count == 1)


def _transformers_ms(target: Target, sizes: Sizes) -> dict[str, float]:
    """For a token of `generate` at batch 1. cuDNN makes a plan for each new length."""
    (prompt,) = random_prompts(target, [sizes.context])
    request = Request(0, tuple(prompt), SamplingParams(sizes.num_steps + 1))
    generate = transformers_contender(target)

    def measure() -> float:
        generate(request.capped(2))
        return 1000 * generate(request).decode_seconds / sizes.num_steps

    with_cudnn = measure()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        without_cudnn = measure()
    return {
        "ms": min(with_cudnn, without_cudnn),
        "with_cudnn": with_cudnn,
        "without_cudnn": without_cudnn,
    }


def steps(report: Report) -> None:
    sizes = _sizes(report)
    rate = bandwidth(report.device)
    bench = Bench(stage_target(report.device))
    report.record("transformers", _transformers_ms(bench.target, sizes))
    for nodes in 1, 8, 32:
        cases = list(product(sizes.batches, [sizes.context], [GREEDY, TOP_P]))
        if nodes == 8:
            cases.append((max(sizes.batches), sizes.context, replace(TOP_P, logprobs=5)))
        if nodes == 32:
            cases.append((1, sizes.long_context, GREEDY))
        core = bench.core(nodes, max(sizes.batches))
        for batch, context, params in cases:
            floor = bench.bytes_read(batch, context) / rate
            _measure_step(report, core, batch, context, params, floor)


def _mixed_requests(target: Target, sizes: Sizes) -> list[Request]:
    rng = random.Random(0)
    lengths = [rng.randint(1, sizes.context) for _ in range(sizes.num_requests - 1)]
    settings = [GREEDY, TOP_P, SamplingParams(temperature=1, top_k=40), replace(TOP_P, top_p=0.5)]
    requests = []
    for id, prompt in enumerate(random_prompts(target, [sizes.long_context, *lengths])):
        limit = rng.randint(1, 10 * sizes.num_steps)
        params = replace(settings[id % len(settings)], max_new_tokens=limit, seed=id)
        requests.append(Request(id, tuple(prompt), params))
    return requests


def traffic(report: Report) -> None:
    sizes = _sizes(report)
    started = time.perf_counter()
    bench = Bench(stage_target(report.device))
    core = bench.core(8, max(sizes.batches), prefill_chunk=PREFILL_CHUNK, copy_prefixes=True)
    report.record("load_seconds", time.perf_counter() - started)

    requests = _mixed_requests(bench.target, sizes)
    first_token_seconds = {}
    counts: dict[int, int] = defaultdict(int)
    started = time.perf_counter()
    for output in core.run(requests):
        first_token_seconds.setdefault(output.request_id, time.perf_counter() - started)
        counts[output.request_id] += len(output.tokens)
    report.record(
        "tokens_per_second_forced",
        sum(counts.values()) / (time.perf_counter() - started),
    )
    # All requests arrive at once, so this includes their wait.
    report.record("median_seconds_to_first_token", statistics.median(first_token_seconds.values()))
    if report.on_gpu:
        report.record("peak_memory_gb", torch.cuda.max_memory_allocated() / 1e9)
    wanted = {request.id: request.params.max_new_tokens for request in requests}
    report.require("every request ends with all its tokens", counts == wanted)
    report.require_on_gpu("steps are captured", lambda: core.runner.captured)
    report.require_on_gpu(
        "nothing is captured after the warm-up",
        lambda: core.runner.graphs.num_late_captures == 0,
    )
    in_use = core.runner.room.num_pages_in_use
    core.clear()  # gives back the pages of cached prefixes
    pool = core.config.pool
    report.record("kv_cache_tokens", core.runner.room.max_length)
    report.require("no page is lost", in_use == 0 and pool.num_free == pool.num_pages)
