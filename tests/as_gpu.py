"""The GPU path on a CPU: Triton in its interpreter, and a recording of operators for a
CUDA graph.
"""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import tiny
from drafthead.inference.spec_decode import select
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.kernels.cpu import linear, stack
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.select import has_triton
from drafthead.targets.kernels.triton import launch as gpu
from drafthead.targets.loading.pretrained import load_target

aten = torch.ops.aten
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not has_triton(torch.device("cpu")),
    reason="needs Triton's interpreter",
)
HEADS = {
    "eagle3": {},
    "eagle": {"sliding_window": 3},
    "medusa": {},
    "dflash": {"previous_token_rank": 4, "sliding_window": 5, "causal_layers": "sliding"},
    "dflash2": {},
    "dspark": {},
    "mtp": {"modules": 2},
}


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operators on the same memory, without the Python
    around them.
    """

    HOST = (
        aten._local_scalar_dense.default,
        aten.item.default,
        aten.nonzero.default,
        aten.lift_fresh.default,
    )

    def __init__(self, work):
        super().__init__()
        self.calls = []
        self._launch = gpu.launch
        with mock.patch.object(gpu, "launch", self._record_launch), self:
            self.result = work()

    def _record_launch(self, *args, **kwargs):
        with _disable_current_modes():
            self.calls.append((self._launch, args, kwargs, self._launch(*args, **kwargs)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in self.HOST, f"{operator} involves the host"
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def __call__(self):
        for operator, args, kwargs, outputs in self.calls:
            for old, new in zip(
                tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result


def no_cpu_shortcuts(monkeypatch):
    monkeypatch.setattr(linear, "_works", lambda packer: False)
    for module in cpu, stack, select:
        monkeypatch.setattr(module, "available", lambda: False)
    for module in "sampling.sampler", "spec_decode.rejection":
        monkeypatch.setattr(f"drafthead.inference.{module}.may_look", lambda x: False)


def parts(model, kind, kernels):
    """A back end, and a drafter with a random head of that kind."""
    target = load_target(model)
    backend = TorchBackend(target, kernels)
    if kind is None:
        return backend, None
    head = tiny.random_head(model, kind, 6, **HEADS[kind]).freeze(model.dtype)
    return backend, torch_drafter(head, target)
