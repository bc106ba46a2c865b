"""Picks the fastest back end that is exact on a target, by comparing each with plain forwards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.cpp import CppBackend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.kernels.cpu.linear import can_pack
from drafthead.targets.kernels.cpu.stack import supports
from drafthead.targets.kernels.select import choose_kernels, exact_float32
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.models.windows import layer_types
from drafthead.targets.target import Target, model_lock
from drafthead.utils.errors import DraftheadError
from drafthead.utils.fallbacks import failure_of

_PROMPT_LENGTH = 4
_NUM_DECODED = 4
_TEXTS_FOR_EXPERTS = 4  # of which one must pass, since rounding can send a token to another expert
# A prompt reaches past a window if that costs no more multiplications than these, some seconds' worth.
_CPU_PROBE_WORK = 2e11
_ACCELERATOR_PROBE_WORK = 1e14
_LONGEST_WINDOW = 2048  # since a plain forward may hold all of its attention's scores
# Unused slots before a tree's nodes expose a model that goes by slot and not by position, as ALiBi
# does. Our own forwards need few, and a large model's KV cache for many is hundreds of megabytes.
_OWN_GAP = 64
_STOCK_GAP = 1024


class _Candidate(NamedTuple):
    name: str
    build: Callable[[], Backend]
    is_own: bool = False  # a forward of ours, which is expected to pass
    build_for_probe: Callable[[], Backend] | None = None  # where the probe is to try a variant


def tolerance(target: Target) -> float:
    """Returns the `logit_error` that rounding alone explains."""
    if target.quantization:
        return 0.2  # the kernel rounds activations to int8, which gives about 0.05
    return 3e-4 if target.dtype == torch.float32 and exact_float32(target.device) else 0.1


def logit_error(got: Tensor, expected: Tensor) -> float:
    """Returns the root mean square difference, relative to the spread of the logits."""
    got = _centered(got)
    expected = _centered(expected)
    return float((got - expected).norm() / expected.norm().clamp(min=1e-12))


def _centered(logits: Tensor) -> Tensor:
    """Takes out the mean of each token's logits, since a shift changes no probability."""
    logits = logits.float()
    return logits - logits.mean(-1, keepdim=True)


@contextmanager
def _without_speed_advice() -> Iterator[None]:
    """Keeps transformers from warning that its own forward is slow, where that only judges ours."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def reference_logits(target: Target, tokens: list[int], **options: int) -> Tensor:
    """Returns [tokens, vocabulary] from the model's own forward, with nothing of ours in it."""
    input_ids = torch.tensor([tokens], device=target.device)
    with model_lock(target.model), _without_speed_advice():
        logits: Tensor = target.model(input_ids=input_ids, use_cache=False, **options).logits
    return logits[0].to(target.device)


def _prompt_length(target: Target) -> int:
    """Returns the length of the probe's prompt: past the longest window that is affordable."""
    spec = target.spec
    if spec is None:
        return _PROMPT_LENGTH
    width = 0  # of all the matrices that a token passes
    for layer in spec.layers:
        width += layer.mixer.input_width + layer.mixer.output_width
        width += 3 * layer.mlp.width if layer.mlp else 0
        width += 3 * layer.experts.mlp.width * layer.experts.top_k if layer.experts else 0
    work = _CPU_PROBE_WORK if target.device.type == "cpu" else _ACCELERATOR_PROBE_WORK
    longest = min(work / (width * spec.hidden_size), target.context - 2 * _NUM_DECODED)
    windows = [group.window or 0 for group in spec.kv_groups]
    lengths = [window + window // 4 for window in windows if window <= _LONGEST_WINDOW]
    return max([_PROMPT_LENGTH, *(length for length in lengths if length <= longest)])


def _probe(backend: Backend, text: list[int], decoy: int, gap: int) -> Tensor:
    """Returns the logits of `text` from the prompt's end on, past rejected nodes and a commit."""
    device = backend.target.device
    a, b, c, d = text[-_NUM_DECODED:]
    if backend.supports_trees:
        gap = min(gap, max(backend.target.context - 2 * len(text), 0))
        nodes = [a, decoy, b, decoy]
        path = [0, 2]
        tree = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]
        mask = torch.nn.functional.pad(torch.tensor([tree], device=device).bool(), (gap, 0))
    else:
        gap = 0
        nodes = [a, b, decoy, decoy]
        path = [0, 1]
        mask = causal(1, 4, device)
    sequence = KVSequence.alone(gap + len(text))
    batch = HostBatch([sequence])
    first = backend.prefill(sequence, text[:-_NUM_DECODED], ()).logits[0]
    second = backend.verify(batch, torch.tensor([nodes], device=device), mask, ()).logits[0, path]
    backend.commit(batch, [[gap + node for node in path]])
    third = backend.verify(batch, torch.tensor([[c, d]], device=device), causal(1, 2, device), ())
    return torch.cat([first, second, third.logits[0]])


def _own_candidates(target: Target) -> Iterator[_Candidate]:
    if target.spec is None or not target.in_one_piece:
        return
    is_mapped = isinstance(target, MappedTarget)
    if is_mapped or (can_pack(target.output_weight) and supports(target.spec)):
        yield _Candidate("the CPU kernel", partial(CppBackend, target), True)
    if target.device.type == "cuda":
        yield _Candidate(
            "the torch forward", lambda: TorchBackend(target, choose_kernels(target)), True
        )
    elif not is_mapped and can_pack(target.output_weight):
        yield _Candidate("the torch forward", partial(TorchBackend, target), True)


def _stock_candidates(target: Target) -> Iterator[_Candidate]:
    # These import transformers' modelling code, which a quick start does without.
    from drafthead.targets.backends.hf import MASKED_LAYER_TYPES, HFBackend
    from drafthead.targets.backends.hf_model import HFModel
    from drafthead.targets.backends.hf_recurrent import HFRecurrentBackend

    model = cache(lambda: HFModel(target))
    others = [kind for kind in layer_types(target.config) if kind not in MASKED_LAYER_TYPES]
    if others:
        reason = f"its {others[0]} layers cannot branch"
    elif getattr(target.model, "_is_stateful", False):
        reason = "the model is stateful"
    else:
        reason = "a tree pass fails the probe"
        yield _Candidate(
            "a tree in the stock forward",
            lambda: HFBackend(model()),
            build_for_probe=lambda: HFBackend(model(), reported_length=1 << 20),
        )
    yield _Candidate(
        "a chain on a cropped cache", lambda: HFRecurrentBackend(model(), False, reason)
    )
    yield _Candidate("a chain on a copied cache", lambda: HFRecurrentBackend(model(), True, reason))


def _candidates(target: Target) -> Iterator[_Candidate]:
    """Yields the back ends that may run a target, fastest first."""
    yield from _own_candidates(target)
    stock = target.as_hf()
    yield from _stock_candidates(target) if stock is target else _candidates(stock)


def _sample(target: Target, seed: int) -> tuple[list[int], int, Tensor]:
    """Returns a random text for the probe, a token that is not in it, and the plain logits."""
    generator = torch.Generator().manual_seed(seed)
    length = _prompt_length(target) + _NUM_DECODED
    draws = torch.randperm(max(target.vocab_size, length + 1), generator=generator)
    decoy, *text = (draws[: length + 1] % min(target.vocab_size, 4096)).tolist()
    # Every family with a spec takes this option.
    options = {"logits_to_keep": _NUM_DECODED + 1} if target.spec else {}
    return text, decoy, reference_logits(target, text, **options)[-_NUM_DECODED - 1 :]


@torch.inference_mode()
def choose_backend(target: Target) -> Backend:
    """Returns the first candidate whose logits are those of a plain forward."""
    sample = cache(partial(_sample, target))
    sample(0)  # a model whose own forward fails says so itself
    num_texts = _TEXTS_FOR_EXPERTS if target.spec and target.spec.routers else 1

    def error(build: Callable[[], Backend], gap: int) -> float:
        for text, decoy, expected in map(sample, range(num_texts)):
            found = logit_error(_probe(build(), text, decoy, gap), expected)
            if found <= tolerance(target):
                break
        return found

    failure = None
    for name, build, is_own, build_for_probe in _candidates(target):
        build = cache(build)
        gap = _OWN_GAP if is_own else _STOCK_GAP
        failure = failure_of(partial(error, build_for_probe or build, gap), tolerance(target))
        if failure is None:
            return build()
        if target.quantization:
            raise DraftheadError(
                f"{name} cannot run {target.name} in {target.quantization} ({failure})."
            )
        if is_own:
            target.fallbacks.drop(name, failure)
        else:
            logging.getLogger("drafthead").info("%s is not used (%s)", name, failure)
    hint = ""
    if getattr(target.model, "is_loaded_in_8bit", False):
        hint = "; 8-bit bitsandbytes rounds a token by the others in its forward, so use 4 bits or the original"
    raise DraftheadError(
        f"{target.name} cannot verify drafts exactly, neither as trees nor as chains ({failure}{hint})."
    )
