"""Picks the fastest back end that is exact on a target, by comparing each with plain forwards."""

import logging
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.backends import cpp as llama_cpu
from drafthead.targets.backends import llama
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.hf import HFForward, HFModel, layer_windows
from drafthead.targets.backends.hf_recurrent import ChainBackend
from drafthead.targets.backends.llama import LlamaForward, PackedOperators
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import Forward, TreeBackend
from drafthead.targets.kernels.cpu.linear import can_pack
from drafthead.targets.kernels.select import checked_kernels
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.target import Target, model_lock
from drafthead.utils.errors import DraftheadError, first_line

_PROMPT_LENGTH = 4
_TEXT_LENGTH = 8
_logger = logging.getLogger("drafthead")


class _Candidate(NamedTuple):
    name: str
    build: Callable[[], Backend]
    expected_to_pass: bool = False


def tolerance(target: Target) -> float:
    """The `logit_error` that rounding alone explains."""
    if target.quantization:
        return 0.2  # the kernel rounds activations to int8, which gives about 0.05
    exact = target.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return 3e-4 if exact else 0.1


def logit_error(got: Tensor, expected: Tensor) -> float:
    """Root mean square difference, relative to the spread of the logits."""
    got = _centered(got)
    expected = _centered(expected)
    return float((got - expected).norm() / expected.norm().clamp(min=1e-12))


def _centered(logits: Tensor) -> Tensor:
    """A shift of all of a token's logits changes no probability."""
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


def plain_logits(target: Target, tokens: list[int]) -> Tensor:
    """[tokens, vocabulary] from the model's own forward, with nothing of ours in it."""
    input_ids = torch.tensor([tokens], device=target.device)
    with model_lock(target.model):
        logits: Tensor = target.model(input_ids=input_ids, use_cache=False).logits
    return logits[0].to(target.device)


def _probe(backend: Backend, text: list[int], decoy: int) -> Tensor:
    """The logits of `text` from the prompt's end on, by way of rejected nodes and a commit."""
    device = backend.target.device
    first = backend.prefill(0, text[:_PROMPT_LENGTH], 0, ()).logits[0]
    a, b, c, d = text[_PROMPT_LENGTH:]
    if backend.supports_trees:
        # Unused slots before the nodes expose models that go by slot and not by position, as ALiBi
        # does.
        # Our own forwards need few, and a large model's KV cache for them is hundreds of megabytes.
        wanted = 1024 if isinstance(getattr(backend, "forward", None), HFForward) else 64
        gap = min(wanted, max(backend.target.context - 2 * _TEXT_LENGTH, 0))
        nodes = [a, decoy, b, decoy]
        path = [0, 2]
        tree = torch.tensor(
            [[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]], device=device
        )
        mask = torch.nn.functional.pad(tree.bool(), (gap, 0))
    else:
        gap = 0
        nodes = [a, b, decoy, decoy]
        path = [0, 1]
        mask = causal(1, 4, device)
    second = backend.verify([0], torch.tensor([nodes], device=device), mask, ()).logits[0, path]
    backend.commit([0], [[gap + node for node in path]])
    third = backend.verify(
        [0], torch.tensor([[c, d]], device=device), causal(1, 2, device), ()
    ).logits[0]
    return torch.cat([first, second, third])


def _why_no_trees(target: Target) -> str | None:
    """As far as the config tells."""
    try:
        layer_windows(target.config)
    except KeyError as kind:
        return f"its {kind.args[0]} layers cannot branch"
    return "the model is stateful" if getattr(target.model, "_is_stateful", False) else None


def _kernel(target: Target) -> _Candidate:
    return _Candidate(
        "the CPU kernel", lambda: TreeBackend(target, llama_cpu.CpuLlamaForward(target)), True
    )


def _llama(target: Target, forward: Callable[[], Forward]) -> _Candidate:
    return _Candidate("the Llama forward", lambda: TreeBackend(target, forward()), True)


def _candidates(target: Target) -> Iterator[_Candidate]:
    """Fastest first."""
    if isinstance(target, MappedTarget):
        yield _kernel(target)
        if not target.quantization:
            yield from _candidates(target.stock())
        return
    model = cache(lambda: HFModel(target))
    reason = _why_no_trees(target)
    if reason is None:
        reason = "a tree pass fails the probe"
        if llama.fits(target) and target.device.type == "cuda":
            yield _llama(target, lambda: GpuLlamaForward(target, checked_kernels(target)))
        elif llama.fits(target) and can_pack(target.output_weight):
            if llama_cpu.fits(target):
                yield _kernel(target)
            yield _llama(target, lambda: LlamaForward(target, PackedOperators(target)))
        yield _Candidate(
            "a tree in the stock forward", lambda: TreeBackend(target, HFForward(model()))
        )
    yield _Candidate("a chain on a cropped cache", lambda: ChainBackend(model(), False, reason))
    yield _Candidate("a chain on a copied cache", lambda: ChainBackend(model(), True, reason))


def _measure(backend: Backend, text: list[int], decoy: int, expected: Tensor) -> float:
    forward = getattr(backend, "forward", None)
    if isinstance(forward, HFForward):
        forward.reported_length = 1 << 20
    error = logit_error(_probe(backend, text, decoy), expected)
    if isinstance(forward, HFForward):
        forward.reported_length = 0
    return error


@torch.inference_mode()
def choose_backend(target: Target) -> Backend:
    generator = torch.Generator().manual_seed(0)
    draws = torch.randperm(max(target.vocab_size, _TEXT_LENGTH + 1), generator=generator)
    decoy, *text = (draws[: _TEXT_LENGTH + 1] % min(target.vocab_size, 4096)).tolist()
    expected = plain_logits(target, text)[_PROMPT_LENGTH - 1 :]
    failure = ""
    for candidate in _candidates(target):
        try:
            backend = candidate.build()
            error = _measure(backend, text, decoy, expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:  # an unknown family may fail in any way
            failure = f"{type(problem).__name__}: {first_line(problem)}"
        else:
            if error <= tolerance(target):
                return backend.fresh()
            failure = f"its logits differ from a plain forward's by {error:.2%}"
        if target.quantization:
            raise DraftheadError(
                f"{candidate.name} cannot run {target.name} in {target.quantization} ({failure})."
            )
        level = logging.WARNING if candidate.expected_to_pass else logging.INFO
        _logger.log(level, "%s is not used for %s (%s)", candidate.name, target.name, failure)
    if getattr(target.model, "is_loaded_in_8bit", False):
        failure += "; 8-bit bitsandbytes rounds a token by the others in its forward, so use 4 bits or the original"
    raise DraftheadError(
        f"{target.name} cannot verify drafts exactly, neither as trees nor as chains ({failure})."
    )
