"""Turns the weights that a `DecoderSpec` names into products and norms, for the torch forward."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.linear import Linear, can_pack, pack
from drafthead.targets.kernels.select import Kernels
from drafthead.targets.models.parts import named_weight
from drafthead.targets.target import Target

AddNorm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]  # gives a sum, and its norm


def _as_one(weights: list[Tensor]) -> Tensor | None:
    """Returns the joined matrix, if these already lie one after the other in the same storage."""
    first = weights[0]
    offset = first.storage_offset()
    for weight in weights:
        same_storage = weight.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not same_storage or weight.storage_offset() != offset or not weight.is_contiguous():
            return None
        offset += weight.numel()
    return first.detach().as_strided((sum(map(len, weights)), first.shape[1]), first.stride())


@torch.inference_mode(False)
@torch.no_grad()
def joined(linears: list[nn.Linear]) -> Linear:
    """Makes one product of several, whose weights become views of the joined one."""
    weights: list[Tensor] = [linear.weight for linear in linears]
    weight = _as_one(weights)
    if weight is None:
        weight = torch.cat(weights)
        for old, part in zip(weights, weight.split([len(old) for old in weights]), strict=True):
            old.data = part
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return partial(nn.functional.linear, weight=weight, bias=bias)


class Weights:
    def __init__(self, target: Target, kernels: Kernels) -> None:
        assert target.spec
        self.target = target
        self.kernels = kernels
        self.epsilon = target.spec.norm_epsilon
        self._norm_offset = target.spec.norm_offset

    def tensor(self, name: str) -> Tensor:
        return named_weight(self.target.model, name)[0].detach()

    def linear(self, *names: str) -> Linear:
        """Makes one product of some matrices that share their input."""
        modules = [self.target.model.get_submodule(name) for name in names]
        weights = [module.weight for module in modules]
        biases = [getattr(module, "bias", None) for module in modules]
        if can_pack(weights[0]):
            bias = None if biases[0] is None else torch.cat([module.bias for module in modules])
            return pack(torch.cat(weights), bias)
        if len(names) == 1:
            return partial(nn.functional.linear, weight=weights[0], bias=biases[0])
        # A model that the caller still holds is never changed, and a joined copy would double it.
        if self.target.watch:
            return lambda x: torch.cat([module(x) for module in modules], -1)
        return joined(modules)

    def norm_weight(self, name: str) -> Tensor:
        """Returns a norm's factors. With an offset they are float32, as 1 + w would lose w's bits."""
        weight = self.tensor(name)
        return weight.float() + self._norm_offset if self._norm_offset else weight

    def add_norm(self, name: str) -> AddNorm:
        weight = self.norm_weight(name)

        def add_norm(x: Tensor, delta: Tensor | None) -> tuple[Tensor, Tensor]:
            total, normed = self.kernels.add_norm(x, delta, weight, self.epsilon)
            return total, normed.to(x.dtype)

        return add_norm

    def norm(self, name: str | None) -> Callable[[Tensor], Tensor]:
        """Makes a norm, or without a name a function that changes nothing."""
        if name is None:
            return lambda x: x
        add_norm = self.add_norm(name)
        return lambda x: add_norm(x, None)[1]

    def plain_norm(self, x: Tensor) -> Tensor:
        """Returns an RMS norm without weights, in float32."""
        return nn.functional.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon)
