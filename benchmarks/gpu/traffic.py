"""Runs many requests through an engine that has been warmed up, for check.py."""

import random
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from drafthead.benchmarks.gpu import bench
from drafthead.benchmarks.gpu.bench import GREEDY, TOP_P
from drafthead.benchmarks.gpu.decoding import SIZES
from drafthead.benchmarks.gpu.report import Report
from drafthead.heads.checkpoint import save_head
from drafthead.heads.kinds import new_head
from drafthead.inference import loading
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import warm_up
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.select import choose_backend

_CONSUMER_CARD = 23e9  # bytes that a card of 24 GB has free


def _run_requests(report: Report, core: EngineCore, settings: list[SamplingParams]) -> float:
    """Runs two batches' worth of mixed lengths, and returns their tokens a second."""
    sizes = SIZES[report.device.type]
    rng = random.Random(0)
    lengths = [rng.randint(1, sizes.context) for _ in range(2 * max(sizes.batches) - 1)]
    requests = []
    for id, prompt in enumerate(bench.random_prompts(core.target, [sizes.long_context, *lengths])):
        limit = rng.randint(1, 10 * sizes.num_steps)
        params = replace(settings[id % len(settings)], max_new_tokens=limit, seed=id)
        requests.append(Request(id, tuple(prompt), params))

    graphs = core.runner.graphs
    captured = graphs and {*graphs.steps, *graphs.prefills.graphs}
    first_token_seconds = {}
    counts: Counter[int] = Counter()
    started = time.perf_counter()
    for output in core.run(requests):
        first_token_seconds.setdefault(output.request_id, time.perf_counter() - started)
        counts[output.request_id] += len(output.tokens)
    rate = counts.total() / (time.perf_counter() - started)
    # All requests arrive at once, so this includes their wait.
    report.record("median_seconds_to_first_token", statistics.median(first_token_seconds.values()))
    report.record("kv_cache_tokens", core.kv_cache_manager.max_length)
    if report.on_gpu:
        report.record("peak_memory_gb", torch.cuda.max_memory_allocated() / 1e9)
    wanted = {request.id: request.params.max_new_tokens for request in requests}
    report.require("every request ends with all its tokens", counts == wanted)
    report.require("no block is lost", not core.kv_cache_manager.pool.num_held)
    report.require_on_gpu("steps are captured", lambda: core.runner.captured)
    report.require_on_gpu(
        "nothing is captured after the warm-up",
        lambda: {*graphs.steps, *graphs.prefills.graphs} == captured,
    )
    return rate


def traffic(report: Report) -> None:
    sizes = SIZES[report.device.type]
    parts = bench.Bench(bench.stage_target(report.device), max(sizes.batches), sizes.context)
    core = parts.core(8, prefill_chunk=PREFILL_CHUNK)
    for _ in range(2):  # each graph is checked twice
        warm_up(core)
    settings = [GREEDY, TOP_P, SamplingParams(temperature=1, top_k=40), replace(TOP_P, top_p=0.5)]
    report.record("tokens_per_second_forced", _run_requests(report, core, settings))


def load(report: Report) -> None:
    """Loads and runs the server's default engine, in the memory of a consumer card."""
    ballast = torch.empty(0)
    if report.on_gpu:
        excess = max(int(torch.cuda.mem_get_info()[0] - _CONSUMER_CARD), 0)
        ballast = torch.empty(excess, dtype=torch.uint8, device=report.device)
    target = bench.stage_target(report.device)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(loading, "load_backend", lambda *_: choose_backend(target)),
    ):
        head = new_head("eagle3", target, bench.DRAFT_VOCAB_SIZE)
        save_head(head, Path(folder), {}, target.dtype)
        del head
        started = time.perf_counter()
        core = loading.load_core(folder)
    loaded = time.perf_counter()
    warm_up(core)
    report.record("load_seconds", loaded - started)
    report.record("warm_up_seconds", time.perf_counter() - loaded)
    report.record("engine", core.summary)
    heaviest = replace(TOP_P, repetition_penalty=1.1, logprobs=20)
    report.record("tokens_per_second", _run_requests(report, core, [GREEDY, TOP_P, heaviest]))
    if report.on_gpu:
        report.record("graphs", len(core.runner.graphs.steps))
        report.record("peak_memory_gb", (torch.cuda.max_memory_reserved() - ballast.nbytes) / 1e9)
    report.require_on_gpu(
        "the memory never runs out", lambda: not torch.cuda.memory_stats()["num_ooms"]
    )
