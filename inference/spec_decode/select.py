"""Chooses where a head runs: in a kernel, if it drafts there as its own `forward` does."""

from functools import cache

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.embedding import TokenTables
from drafthead.inference.spec_decode.cpp_heads import CppStep, cpp_step_for
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.head_drafter import AutoregressiveStep, drafter_for
from drafthead.inference.spec_decode.shortlist import ShortlistDrafter, shortlist_of
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.select import logit_error, tolerance
from drafthead.targets.kernels.cpu.matrix import available
from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.kernels.select import REFERENCE
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.utils.fallbacks import failure_of

# The `logit_error` against the head's own forward that rounding explains.
_EXACT_TOLERANCE = 1e-4
_SHARED_TOLERANCE = 0.01  # a quantized lm_head rounds its input, which magnifies any difference
_QUANTIZED_TOLERANCE = 0.1


@torch.inference_mode()
def sample_draft(drafter: Drafter, target: TokenTables) -> Tensor:
    """Returns the logits of two levels of a draft, behind a random prompt."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(target.vocab_size, (8,), generator=generator).to(target.device)
    states = torch.randn(1, 5, len(drafter.taps) * target.hidden_size, generator=generator)
    sequence = KVSequence.alone(len(tokens) + (drafter.max_depth or 0))
    drafter.prefill(sequence, tokens[:6].tolist(), states.to(target.device, target.dtype))
    levels = [drafter.begin(HostBatch([sequence]), tokens[5:6])]
    if drafter.max_depth != 1:
        siblings = torch.eye(2, dtype=torch.bool, device=target.device)[None]
        levels.append(drafter.extend(levels[0], tokens[None, 6:], tokens.new_zeros(1, 2), siblings))
    return torch.cat([level.logits for level in levels], 1)


@torch.no_grad()
def head_drafter(head: Head, target: TokenTables, quantized: bool = False) -> Drafter:
    """Makes the fastest drafter for a bound head.

    With `quantized` its weights in the kernel are int8, unless that moves its logits far.
    """
    reference = torch_drafter(head, target)
    is_float32_on_cpu = target.device.type == "cpu" and target.dtype == torch.float32
    make_step = cpp_step_for(head) if is_float32_on_cpu and available() else None
    if make_step is None:
        return reference
    expected = sample_draft(reference, target)

    @cache
    def step(format: Format | None) -> CppStep:
        return make_step(head, target, format)

    def error(format: Format | None) -> float:
        return logit_error(sample_draft(drafter_for(head, step(format)), target), expected)

    rounds = head.shared_lm_head and head.shared_lm_head.quantized
    allowed = _SHARED_TOLERANCE if rounds else _EXACT_TOLERANCE
    if not target.fallbacks.passes("the CPU kernel for the head", lambda: error(None), allowed):
        return reference
    is_close = quantized and not failure_of(lambda: error("int8"), _QUANTIZED_TOLERANCE)
    chosen = step("int8" if is_close else None)
    shortlist = shortlist_of(head)
    if shortlist is None:
        return drafter_for(head, chosen)
    assert (
        isinstance(target, MappedTarget) and target.sizes and isinstance(chosen, AutoregressiveStep)
    )
    # Missing a share of the tokens loses about as much as a level that costs that share of a pass.
    lm_head_share = target.vocab_size * target.hidden_size / target.sizes.active
    return ShortlistDrafter(head, chosen, chosen.among(shortlist), shortlist, lm_head_share)


def try_kernels(drafter: Drafter, backend: Backend) -> None:
    """Gives a head the GPU kernels of the target, if it drafts the same with them."""
    if backend.kernels == REFERENCE:
        return
    target = backend.target
    drafter.use_kernels(REFERENCE)
    expected = sample_draft(drafter, target)

    def error() -> float:
        drafter.use_kernels(backend.kernels)
        return logit_error(sample_draft(drafter, target), expected)

    if not target.fallbacks.passes("Triton in the head's layers", error, tolerance(target)):
        drafter.use_kernels(REFERENCE)
