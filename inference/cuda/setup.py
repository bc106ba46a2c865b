"""Readies an engine for a GPU. Each fast part is checked there, and left out if it fails."""

from dataclasses import replace

import torch
from torch import Tensor

from drafthead.inference.batch import EngineConfig
from drafthead.inference.core.kv_cache_manager import FEWEST_SLOTS, dense_caches, wanted_slots
from drafthead.inference.cuda.head_kernels import remove_kernels, use_kernels
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.head_drafter import HeadDrafter
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.hf import in_one_piece
from drafthead.targets.backends.select import logit_error, tolerance
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kernels.select import PLAIN, Kernels, has_triton, passes
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.kv_cache.paged import PAGE, PagedAttention, PagePool, pages_for
from drafthead.targets.target import Target

# The rest is for activations and graphs, and for whatever else the program keeps on the device.
_POOL_SHARE = 0.5  # of the memory that is free once the weights are loaded
_DENSE_SHARE = 0.2  # less, as a dense cache grows past what it needs, and is there twice meanwhile
_DRAFT_SLOTS = 128  # about what a request needs past its text
_TRIAL_TEXT = [0, 1, 1, 0, 1]
_TRIAL_SETTINGS = [
    SamplingParams(),
    SamplingParams(temperature=0.7, top_k=5, seed=-1),
    SamplingParams(temperature=1.3, top_p=0.8, seed=2),
    SamplingParams(temperature=1, top_k=40, top_p=0.9, min_p=0.05, seed=3),
]


def _sampling_error(target: Target) -> float:
    """The largest of: the share of other draws, of misplaced probability, and the noise's error."""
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
    noise_error = (fused.forecast(logits, None, 1) - plain.forecast(logits, None, 1)).abs().max()
    return float(torch.stack([other_draws, misplaced, noise_error]).max())


def _trial(backend: TreeBackend, drafter: Drafter | None) -> list[Tensor]:
    """The target's logits for a short text, and a head's for two levels of a draft."""
    tokens = torch.tensor([_TRIAL_TEXT], device=backend.target.device)
    output = backend.prefill(0, _TRIAL_TEXT[:-1], 0, drafter.taps if drafter else ())
    mask = causal(1, 1, tokens.device)
    logits = [output.logits, backend.verify([0], tokens[:, -1:], mask, ()).logits]
    if drafter:
        drafter.prefill(0, _TRIAL_TEXT, output.hidden_states)
        logits.append(drafter.begin([0], tokens[:, -1]))
        if drafter.max_depth != 1:
            logits.append(drafter.extend(tokens[:, :1], tokens[:, :1], mask))
    return logits


def _trial_error(got: list[Tensor], expected: list[Tensor]) -> float:
    errors = [logit_error(ours, theirs) for ours, theirs in zip(got, expected, strict=True)]
    return float(torch.tensor(errors).max())  # NaN if any is


def _speed_up_head(backend: TreeBackend, drafter: Drafter, kernels: Kernels) -> None:
    assert isinstance(drafter, HeadDrafter)
    remove_kernels(drafter.head)
    expected = _trial(backend.fresh(), drafter.fresh())

    def error() -> float:
        use_kernels(drafter.head, kernels)
        return _trial_error(_trial(backend.fresh(), drafter.fresh()), expected)

    if not passes("Triton in the head's layers", error, tolerance(backend.target)):
        remove_kernels(drafter.head)


def _page_bytes(
    backend: TreeBackend, drafter: Drafter | None, attend: PagedAttention
) -> int | None:
    """For target and head together, from a trial on a small pool. None if that goes wrong."""
    pool = PagePool(2, backend.target.device, attend)
    expected = _trial(backend.fresh(), drafter.fresh() if drafter else None)
    paged = backend.on_pages(pool)
    paged_drafter = drafter.fresh() if drafter else None
    if isinstance(paged_drafter, HeadDrafter):
        paged_drafter.share_pages(paged.cache)

    def error() -> float:
        return _trial_error(_trial(paged, paged_drafter), expected)

    if not passes("the paged KV cache", error, tolerance(backend.target)):
        return None
    return pool.nbytes // (pool.num_pages + 1)


def _affordable_slots(target: Target, slot_bytes: int, share: float) -> int:
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(target.device)
    return max(int(free_bytes * share) // slot_bytes, FEWEST_SLOTS)


def useful_slots(max_batch_size: int, max_length: int) -> int:
    """A pool is no larger than this, unless the user sets its size."""
    return max_batch_size * pages_for(max_length + _DRAFT_SLOTS) * PAGE


def _pool(backend: TreeBackend, drafter: Drafter | None, most_slots: int) -> PagePool | None:
    """It also gives a head its kernels."""
    if not isinstance(backend.forward, GpuLlamaForward):
        return None
    kernels = backend.forward.kernels
    head_drafter = drafter if isinstance(drafter, HeadDrafter) else None
    if head_drafter and kernels != PLAIN:
        _speed_up_head(backend, head_drafter, kernels)
    # It copies whole tables, so a dense cache is faster.
    if kernels.attend_pages is PLAIN.attend_pages:
        return None
    page_bytes = _page_bytes(backend, head_drafter, kernels.attend_pages)
    if page_bytes is None:
        return None
    target = backend.target
    slots = wanted_slots() or min(
        _affordable_slots(target, page_bytes // PAGE, _POOL_SHARE), most_slots
    )
    return PagePool(pages_for(slots), target.device, kernels.attend_pages)


def _dense_slots(backend: TreeBackend, drafter: Drafter | None) -> int:
    backend = backend.fresh()
    drafter = drafter.fresh() if drafter else None
    _trial(backend, drafter)
    slot_bytes = sum(cache.slot_bytes for cache in dense_caches(backend, drafter))
    return wanted_slots() or _affordable_slots(backend.target, slot_bytes, _DENSE_SHARE)


@torch.inference_mode()
def prepare(
    backend: Backend, drafter: Drafter | None, config: EngineConfig, max_length: int | None = None
) -> EngineConfig:
    """Adds the head's kernels, a pool of pages and fused sampling, where they work.

    No request will be longer than `max_length`, which is by default the target's context.
    """
    target = backend.target
    if has_triton() and passes("the Triton kernel sample", lambda: _sampling_error(target), 0.01):
        config = replace(config, fused_sampling=True)
    if not isinstance(backend, TreeBackend) or not in_one_piece(target):
        return config
    most_slots = useful_slots(config.max_batch_size, max_length or target.context)
    if pool := _pool(backend, drafter, most_slots):
        return replace(config, pool=pool)
    return replace(config, dense_slots=_dense_slots(backend, drafter))
