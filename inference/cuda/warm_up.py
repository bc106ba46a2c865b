"""Before a paged engine serves: allocates its buffers, and captures and checks its graphs."""

import torch

from drafthead.inference.batch import Batch
from drafthead.inference.core.model_runner import Runner
from drafthead.inference.cuda.prefill_graphs import CapturedPrefill
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kv_cache.paged import PagedKVCache

_PARAMS = SamplingParams(
    max_new_tokens=2, temperature=0.8, top_k=8, top_p=0.9, repetition_penalty=1.1
)
_REQUEST = Request(0, (0,), _PARAMS)


@torch.inference_mode()
def warm_up(runner: Runner) -> None:
    backend = runner.backend
    assert isinstance(backend, TreeBackend)
    assert isinstance(backend.forward, GpuLlamaForward)
    assert isinstance(backend.cache, PagedKVCache)
    taps = tuple(sorted(set(runner.drafter.taps if runner.drafter else ())))
    batch = Batch("prefill", (_REQUEST,))
    try:
        (result,) = runner.run(batch)
        if result.error:
            raise result.error
        runner.commit(batch, [1])
        if runner.graphs:
            runner.graphs.capture_all(runner.states[_REQUEST.id], runner.planner, taps)
    finally:
        runner.clear()
    has_failed = runner.graphs and not runner.graphs.works
    if runner.config.capture and not has_failed:
        backend.prefill_forward = CapturedPrefill(
            backend.forward, backend.cache, taps, runner.config.capture
        )
