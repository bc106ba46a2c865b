"""Decides how many tokens the KV cache holds, and how many recurrent states."""

import os
from collections.abc import Callable
from functools import partial

import torch

from drafthead.inference.config import EngineConfig
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend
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
_HASH_BYTES = 256  # for each token, which even a model that caches nothing by token needs
_RECORDED_TAPS = 3  # hidden states that a request may keep of each token, whatever the windows
_IDLE_WINDOWS = 8  # texts that have ended, whose windows are kept even beside a full batch
_STATES_SHARE = 0.5  # of the cache's memory, the most that recurrent states take
_RUNNING_STATES = 2  # a running request's: the committed one, and the next or a draft's records
_MOST_CPU_PLACES = 256
_SNAPSHOTS = 16  # or two for each request of a batch, if that is more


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


def window_of(model: Backend | Drafter, backend: Backend) -> int:
    """Returns the window behind which a model's blocks are released, or 0 if they never are."""
    # Past a RoPE threshold, a prompt is not read in chunks.
    return 0 if backend.rope_threshold or model.window >= backend.target.context else model.window


def window_tokens(window: int, config: EngineConfig) -> int:
    """Returns the most tokens that layers with a window keep, however large the cache is."""
    return (config.max_batch_size + _IDLE_WINDOWS) * (window + PREFILL_CHUNK)


def state_counts(backend: Backend, config: EngineConfig) -> tuple[int, int]:
    """Returns how many recurrent requests may run at once (0 is any number), and how many snapshots."""
    if not backend.state_bytes:
        return 0, config.max_batch_size
    device = backend.target.device
    count = int(_affordable_bytes(device, 0) * _STATES_SHARE // backend.state_bytes)
    places = max(min(count // (_RUNNING_STATES + 1), config.max_batch_size), 1)
    snapshots = max(min(count - _RUNNING_STATES * places, max(2 * places, _SNAPSHOTS)), 1)
    if device.type == "cpu":  # places take no memory until a call asks for a larger batch
        places = max(min((count - snapshots) // _RUNNING_STATES, _MOST_CPU_PLACES), places)
    return places, snapshots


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
    room = _affordable_bytes(target.device, step_bytes)
    places, snapshots = state_counts(backend, config)
    num_states = _RUNNING_STATES * min(places, config.max_batch_size) + snapshots
    room -= min(num_states * backend.state_bytes, room * _STATES_SHARE)
    models: list[tuple[Backend | Drafter, Callable[[int], int]]] = [
        (backend, backend.bytes_per_token)
    ]
    if drafter:
        models.append((drafter, partial(drafter.bytes_per_token, target)))
    token_bytes = lasting_bytes = windows_bytes = 0
    for model, bytes_beyond in models:
        window = window_of(model, backend)
        whole = bytes_beyond(0)
        lasting = bytes_beyond(window) if window else whole
        token_bytes += whole
        lasting_bytes += lasting
        windows_bytes += (whole - lasting) * window_tokens(window, config)
    lasting_bytes = max(lasting_bytes, _RECORDED_TAPS * target.hidden_size * target.dtype.itemsize)
    # Either all layers keep every token, or those with windows are full before the others are.
    tokens = int(
        max(room // max(token_bytes, _HASH_BYTES), (room - windows_bytes) // lasting_bytes)
    )
    if target.device.type != "cpu":
        tokens = min(tokens, config.max_batch_size * (max_length or target.context))
    return max(tokens, MIN_KV_TOKENS)
