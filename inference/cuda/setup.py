"""Readies an engine for a GPU. Each fast part is checked there, and left out if it fails."""

import gc
import math
from dataclasses import replace

import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.capacity import MIN_KV_TOKENS, kv_cache_tokens, requested_kv_tokens
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.inference.cuda.prefill_graphs import LENGTHS
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.select import try_kernels
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend
from drafthead.targets.kernels.select import has_triton
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

_TRIAL_SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0.7, top_k=5, seed=-1),
    SamplingParams(temperature=1.3, top_p=0.8, seed=2),
    SamplingParams(temperature=1, top_k=40, top_p=0.9, min_p=0.05, seed=3),
]


def _sampling_error(target: Target) -> float:
    """Returns the worst of the share of other draws, of misplaced probability and of the noise."""
    size = target.vocab_size
    device = target.device
    states = [SamplingState(Request(0, (0,), params), size, device) for params in _TRIAL_SETTINGS]
    logits = 4 * torch.randn(len(states), 2, size, generator=torch.Generator().manual_seed(0))
    logits = logits.to(device, target.dtype)
    tree = Tree.chain(torch.zeros(len(states), 2, dtype=torch.long, device=device))
    fused = Sampler(states, size, device, fused=True)
    plain = Sampler(states, size, device)
    other_draws = (fused.sample(logits, tree) != plain.sample(logits, tree)).float().mean()
    misplaced = (
        (fused.process(logits).softmax(-1) - plain.process(logits).softmax(-1)).abs().sum(-1).max()
    )
    noise_error = (
        (fused.draft_logits(logits, None, 1) - plain.draft_logits(logits, None, 1)).abs().max()
    )
    return float(torch.stack([other_draws, misplaced, noise_error]).max())


def _prefilled(core: EngineCore, length: int, params: SamplingParams) -> Sequence:
    """Starts a request of up to `length` tokens in an idle core, and runs its prefill."""
    length = min(length, core.target.context - 2, core.kv_cache_manager.max_length - 2)
    group = core.add([Request(0, (0,) * length, params)])
    while not (core.scheduler.running and core.scheduler.running[0].is_prefilled):
        core.step()
        if error := group.outputs.pop().error:
            raise error
    return core.scheduler.running[0]


def _peak_step_bytes(backend: Backend, drafter: Drafter | None, config: EngineConfig) -> float:
    """Measures the memory that the largest prefill or decode step takes, on a small KV cache."""
    device = backend.target.device
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    config = replace(config, capture=lambda work: work, kv_cache_tokens=PREFILL_CHUNK)
    core = EngineCore(backend, drafter, config)
    try:
        sequence = _prefilled(core, PREFILL_CHUNK, SamplingParams(prompt_logprobs=True))
        if core.runner.graphs:
            core.runner.graphs.run_largest(sequence)
    except torch.OutOfMemoryError:
        return math.inf
    states = core.kv_cache_manager.target_cache.states.values()  # they count as part of the cache
    return torch.cuda.max_memory_allocated(device) - before - sum(one.nbytes for one in states)


def _allocated(
    backend: Backend, drafter: Drafter | None, config: EngineConfig
) -> EngineCore | None:
    """Makes a core and takes its KV cache's memory, or returns None if that is not there."""
    core = EngineCore(backend, drafter, config)
    eager = core.with_config(capture=None)
    try:
        _prefilled(eager, 1, SamplingParams())
    except torch.OutOfMemoryError:
        return None
    eager.clear()
    return core


@torch.inference_mode()
def cuda_core(
    backend: Backend, drafter: Drafter | None, config: EngineConfig, max_length: int | None = None
) -> EngineCore:
    """Makes a core with graphs, the head's kernels and fused sampling, wherever those work.

    No request will be longer than `max_length`, which is by default the target's context.
    """
    target = backend.target
    fused = has_triton(target.device) and target.fallbacks.passes(
        "the Triton kernel sample", lambda: _sampling_error(target), 0.01
    )
    if drafter:
        try_kernels(drafter, backend)
    capture = config.capture or cuda_capture(target.device)
    config = replace(config, capture=capture, fused_sampling=fused)
    tokens = requested = requested_kv_tokens(config)
    if tokens is None:
        step_bytes = _peak_step_bytes(backend, drafter, config)
        gc.collect()  # a core with graphs is a reference cycle
        tokens = kv_cache_tokens(backend, drafter, config, max_length, step_bytes)
    # Another process may have taken the memory since, or this one may be held to a fraction of it.
    while not (core := _allocated(backend, drafter, replace(config, kv_cache_tokens=tokens))):
        if requested or tokens // 2 < MIN_KV_TOKENS:
            advice = "Lower --kv-cache-tokens (in Python, kv_cache_tokens=)"
            raise DraftheadError(
                f"{target.device} has no room for a KV cache of {tokens:,} tokens beside "
                f"{target.name}. {advice if requested else 'Free some of its memory'}."
            )
        gc.collect()
        tokens //= 2
    return core


@torch.inference_mode()
def warm_up(core: EngineCore) -> None:
    """Captures an idle core's usual graphs now, so that no request has to wait for that."""
    graphs = core.runner.graphs
    if graphs is None:
        return
    try:
        graphs.capture_all(_prefilled(core, 1, SamplingParams()))
        for length in reversed(LENGTHS):
            core.clear()
            _prefilled(core, length, SamplingParams())
    finally:
        core.clear()
