"""Times single pieces of work on a device."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from drafthead.targets.backends.base import Backend
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_REPEATS = 4


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


@torch.inference_mode()
def pass_seconds(backend: Backend, prompt: Sequence[int]) -> dict[int, float]:
    """Times a target pass behind a prompt, by the number of nodes.

    Sizes take turns, and the best counts.
    """
    target = backend.target
    # Each pass commits one token, since a recurrent state cannot be left as it was.
    longest = target.context - len(_SIZES) * _REPEATS
    best = dict.fromkeys(_SIZES, math.inf)
    sequence = KVSequence.alone(len(prompt) + len(_SIZES) * _REPEATS + max(_SIZES))
    batch = HostBatch([sequence])
    backend.prefill(sequence, list(prompt[: max(longest, 1)]), ())
    for _ in range(_REPEATS):
        for nodes in _SIZES:
            tokens = torch.zeros(1, nodes, dtype=torch.long, device=target.device)
            verify = partial(backend.verify, batch, tokens, causal(1, nodes, target.device), ())
            best[nodes] = min(best[nodes], seconds(verify, target.device))
            backend.commit(batch, [[0]])
    return best
