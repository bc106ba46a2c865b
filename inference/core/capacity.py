"""Decides how many tokens the KV cache holds."""

import os

import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import Backend
from drafthead.utils.errors import DraftheadError
from drafthead.utils.limits import memory_limit

KV_TOKENS_VARIABLE = "DRAFTHEAD_KV_TOKENS"
MIN_KV_TOKENS = 256
# Of the whole memory and not the free, so that a run's batches do not depend on other programs.
_CPU_SHARE = 0.25
_MPS_SHARE = 0.1  # less, since only a CPU's cache takes up its memory as it fills
# Of the memory that is free once the weights are loaded. The rest is for steps, and for whatever
# else the program keeps on the device.
_MOST_CUDA_SHARE = 0.5
_LEAST_CUDA_SHARE = 0.25  # a step that then finds no room is split
# A step's memory is held by the graphs, and again by the eager passes beside them. The rest is for
# the graphs' own inputs, results and executables.
_STEPS_SET_ASIDE = 2.5


def requested_kv_tokens(config: EngineConfig) -> int | None:
    """Returns the size that the config or else the environment sets, if either does."""
    wanted = os.environ.get(KV_TOKENS_VARIABLE)
    if config.kv_cache_tokens or not wanted:
        return config.kv_cache_tokens
    if not wanted.isdecimal() or int(wanted) < MIN_KV_TOKENS:
        raise DraftheadError(
            f"{KV_TOKENS_VARIABLE} must be a number from {MIN_KV_TOKENS} up, not {wanted!r}."
        )
    return int(wanted)


def _affordable_bytes(device: torch.device, step_bytes: float) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        spare = free - _STEPS_SET_ASIDE * step_bytes
        return min(max(spare, free * _LEAST_CUDA_SHARE), free * _MOST_CUDA_SHARE)
    return memory_limit() * (_CPU_SHARE if device.type == "cpu" else _MPS_SHARE)


def kv_cache_tokens(
    backend: Backend,
    drafter: Drafter | None,
    config: EngineConfig,
    max_length: int | None = None,
    step_bytes: float = 0,
) -> int:
    """Returns the size that was asked for, or else what the memory affords.

    An accelerator gets no more than a full batch of `max_length` tokens, by default the context.
    `step_bytes` is what the largest step takes on CUDA.
    """
    if requested := requested_kv_tokens(config):
        return requested
    target = backend.target
    token_bytes = backend.bytes_per_token() + (drafter.bytes_per_token(target) if drafter else 0)
    # A purely recurrent model caches nothing by token, but its blocks' hashes take memory too.
    tokens = int(_affordable_bytes(target.device, step_bytes)) // max(token_bytes, 256)
    if target.device.type != "cpu":
        tokens = min(tokens, config.max_batch_size * (max_length or target.context))
    return max(tokens, MIN_KV_TOKENS)
