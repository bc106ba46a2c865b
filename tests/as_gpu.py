"""The GPU path on a CPU: Triton's interpreter, and a recording of operators for a CUDA graph."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import tiny
from drafthead.inference.spec_decode import select
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.kernels.cpu import linear, matrix, stack
from drafthead.targets.kernels.select import REFERENCE, has_triton
from drafthead.targets.kernels.triton import launch
from drafthead.targets.loading.pretrained import load_target

aten = torch.ops.aten
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not has_triton(torch.device("cpu")),
    reason="needs Triton's interpreter",
)
HEADS = {
    "eagle3": {},
    "eagle": {"sliding_window": 3},
    "medusa": {},
    "dflash": {
        "block_size": 4,
        "previous_token_rank": 4,
        "sliding_window": 5,
        "causal_layers": "sliding",
    },
    "dflash2": {},
    "dspark": {},
    "mtp": {"modules": 2},
}


class Recording(TorchDispatchMode):
    """Replays the same operators on the same memory, without the Python around them."""

    HOST = (
        aten._local_scalar_dense.default,
        aten.item.default,
        aten.nonzero.default,
        aten.lift_fresh.default,
    )

    def __init__(self, work):
        super().__init__()
        self.calls = []
        self._launch = launch.launch
        with mock.patch.object(launch, "launch", self._record_launch), self:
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
    for module in matrix, stack, select:
        monkeypatch.setattr(module, "available", lambda: False)
    for module in "sampling.sampler", "spec_decode.rejection":
        monkeypatch.setattr(f"drafthead.inference.{module}.may_look", lambda x: False)


def small(family="llama", **changes):
    """Makes a target with so few tokens that a random head is often right."""
    sizes = {"vocab_size": 8, "max_position_embeddings": 512}
    if "layer_types" not in tiny.FAMILIES[family][2]:
        sizes["num_hidden_layers"] = 2
    model = tiny.make_model(family, **sizes | changes)
    model.config._experts_implementation = "eager"  # the default asks for a GPU's bandwidth
    return model


def random_drafter(model, kind, target):
    """Makes a drafter with a random head of a kind, or with None no drafter."""
    if kind is None:
        return None
    return torch_drafter(
        tiny.random_head(model, kind, 6, **HEADS[kind]).freeze(model.dtype), target
    )


def parts(model, kind, kernels=REFERENCE):
    """Makes the torch back end and a drafter, both on some kernels."""
    backend = TorchBackend(load_target(model), kernels)
    drafter = random_drafter(model, kind, backend.target)
    if drafter:
        drafter.use_kernels(kernels)
    return backend, drafter


def references(model, prompts, count):
    return [tiny.reference(model, prompt, count) for prompt in prompts]
