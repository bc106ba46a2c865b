"""Readies an engine for a GPU. Each fast part is checked there, and left out if it fails."""

from dataclasses import replace

import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.capacity import kv_cache_tokens
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.inference.cuda.prefill_graphs import LENGTHS
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.select import sample_draft
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.select import logit_error, tolerance
from drafthead.targets.kernels.select import REFERENCE, has_triton
from drafthead.targets.target import Target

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


def _speed_up_head(backend: Backend, drafter: Drafter) -> None:
    """Gives a head the target's kernels, if it drafts the same with them."""
    target = backend.target
    drafter.use_kernels(REFERENCE)
    expected = sample_draft(drafter, target)

    def error() -> float:
        drafter.use_kernels(backend.kernels)
        return logit_error(sample_draft(drafter, target), expected)

    if not target.fallbacks.passes("Triton in the head's layers", error, tolerance(target)):
        drafter.use_kernels(REFERENCE)


@torch.inference_mode()
def prepare(
    backend: Backend, drafter: Drafter | None, config: EngineConfig, max_length: int | None = None
) -> EngineConfig:
    """Adds graphs, the head's kernels and fused sampling where they work, and sizes the KV cache.

    No request will be longer than `max_length`, which is by default the target's context.
    """
    target = backend.target
    fused = has_triton(target.device) and target.fallbacks.passes(
        "the Triton kernel sample", lambda: _sampling_error(target), 0.01
    )
    if drafter and backend.kernels != REFERENCE:
        _speed_up_head(backend, drafter)
    return replace(
        config,
        capture=config.capture or cuda_capture(target.device),
        fused_sampling=fused,
        kv_cache_tokens=kv_cache_tokens(backend, drafter, config, max_length),
    )


@torch.inference_mode()
def warm_up(core: EngineCore) -> None:
    """Captures an idle core's usual graphs now, so that no request has to wait for that."""
    graphs = core.runner.graphs
    if graphs is None:
        return
    longest = min(core.target.context, core.kv_cache_manager.max_length) - 2
    taps = tuple(sorted(set(core.drafter.taps if core.drafter else ())))
    try:
        group = core.add([Request(0, (0,), SamplingParams(max_new_tokens=2))])
        core.step()
        if error := group.outputs[0].error:
            raise error
        graphs.capture_all(core.scheduler.running[0], taps)
        for length in reversed(LENGTHS):
            core.clear()
            list(core.run([Request(0, (0,) * min(length, longest), SamplingParams(1))]))
    finally:
        core.clear()
