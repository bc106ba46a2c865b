"""Puts the GPU's kernels into a frozen head, wherever it uses the modules of heads/layers.py."""

from collections.abc import Callable

from torch import Tensor, nn

from drafthead.heads.layers import GatedMLP, Norm, Rotary
from drafthead.targets.backends.torch_weights import joined
from drafthead.targets.kernels.reference import Rope
from drafthead.targets.kernels.select import Kernels


def _norm(module: Norm, kernels: Kernels) -> Callable[..., Tensor]:
    return lambda x: kernels.add_norm(x, None, module.weight, module.epsilon)[1]


def _rotary(module: Rotary, kernels: Kernels) -> Callable[..., Tensor]:
    _, frequencies = module.frequencies.chunk(2)
    settings = Rope(frequencies, module.scale)
    return lambda x, positions: kernels.rope(
        x.transpose(1, 2), positions, settings, None
    ).transpose(1, 2)


def _mlp(module: GatedMLP, kernels: Kernels) -> Callable[..., Tensor]:
    gate_up = joined([module.gate_proj, module.up_proj])
    return lambda x: module.down_proj(kernels.silu_mul(gate_up(x)))


def use_kernels(head: nn.Module, kernels: Kernels | None) -> None:
    """Puts kernels in, or with None takes them out. Subclasses may differ, and are left alone."""
    for module in head.modules():
        if kernels is None:
            if type(module) in (Norm, Rotary, GatedMLP):
                vars(module).pop("forward", None)
        elif type(module) is Norm:
            vars(module)["forward"] = _norm(module, kernels)
        elif type(module) is Rotary and not module.is_partial:
            vars(module)["forward"] = _rotary(module, kernels)
        elif type(module) is GatedMLP:
            vars(module)["forward"] = _mlp(module, kernels)
