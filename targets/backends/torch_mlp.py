"""The MLPs of the torch forward, dense and as routed experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from drafthead.targets.backends.torch_weights import Weights
from drafthead.targets.kernels.select import Kernels
from drafthead.targets.models.spec import Activation, ExpertsSpec, MlpSpec
from drafthead.targets.target import Target

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": partial(nn.functional.gelu, approximate="tanh"),
}
_COPY_COST = 3  # a copied expert is read, written and read again


def _gating(activation: Activation, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    def gated(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    return kernels.silu_mul if activation == "silu" else gated


def dense_mlp(spec: MlpSpec, weights: Weights) -> Callable[[Tensor], Tensor]:
    gate_up = weights.linear(*spec.gate_up)
    gating = _gating(spec.activation, weights.kernels)
    down = weights.linear(spec.down)
    return lambda x: down(gating(gate_up(x)))


def groups_on_device(target: Target) -> bool:
    """Returns whether torch has a grouped product that does not read the groups' sizes on the host."""
    if target.device.type != "cuda" or target.dtype != torch.bfloat16:
        return False
    return torch.cuda.get_device_capability(target.device)[0] in (9, 10)


class Experts:
    """The private methods take x [tokens, hidden] and its experts [tokens, top_k].

    They return each choice's output, [tokens, top_k, hidden].
    """

    def __init__(self, spec: ExpertsSpec, weights: Weights) -> None:
        self._spec = spec
        self._gate_up = weights.tensor(*spec.mlp.gate_up).mT  # [experts, inputs, outputs]
        self._down = weights.tensor(spec.mlp.down).mT
        self._gating = _gating(spec.mlp.activation, weights.kernels)
        self._groups_on_device = groups_on_device(weights.target)
        self._router = weights.linear(spec.router)
        self._shared_gate = weights.linear(spec.shared_gate) if spec.shared_gate else None
        self._scales = weights.tensor(spec.expert_scales) if spec.expert_scales else None
        self._norm = weights.norm(spec.norm)
        self._router_norm = weights.norm(spec.router_norm)
        self._routed_norm = weights.norm(spec.routed_norm)
        self._dense_norm = weights.norm(spec.dense_norm)

    def __call__(self, x: Tensor, dense: Tensor | None, is_captured: bool) -> Tensor:
        """Takes the layer's state, and the output of its dense MLP if it has one."""
        spec = self._spec
        normed = self._norm(x)
        routed = self._router_norm(x) * x.shape[-1] ** -0.5 if spec.router_norm else normed
        shares, chosen = self._router(routed).flatten(0, 1).float().softmax(-1).topk(spec.top_k)
        if spec.normalize:
            shares = shares / shares.sum(-1, keepdim=True)
        if self._scales is not None:
            shares = shares * self._scales[chosen]
        run = self._grouped
        if is_captured and not self._groups_on_device:
            run = self._copied if _COPY_COST * chosen.numel() < spec.num_experts else self._all
        outputs = run(normed.flatten(0, 1), chosen)
        total = self._routed_norm((shares.to(x.dtype)[:, None] @ outputs).view_as(x))
        if dense is None:
            return total
        dense = self._dense_norm(dense)
        return total + (dense * self._shared_gate(routed).sigmoid() if self._shared_gate else dense)

    def _copied(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Copies out the weights of each choice, which suits a few tokens."""
        inner = self._gating(x[:, None, None] @ self._gate_up.mT[chosen].mT)
        return (inner @ self._down.mT[chosen].mT)[:, :, 0]

    def _all(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Runs every expert, for a step that would read most of their weights anyway."""
        inner = self._gating(x.expand(len(self._gate_up), -1, -1).bmm(self._gate_up))
        return inner.bmm(self._down)[chosen, torch.arange(len(x), device=x.device)[:, None]]

    def _grouped(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Sorts the choices, so that each expert runs once and on its own tokens."""
        experts, order = chosen.flatten().sort()
        x = x[order // chosen.shape[1]]
        if self._groups_on_device:
            numbers = torch.arange(len(self._gate_up), device=x.device)
            ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
            inner = self._gating(nn.functional.grouped_mm(x, self._gate_up, offs=ends))
            y = nn.functional.grouped_mm(inner, self._down, offs=ends)
        else:
            used, counts = (
                part.tolist() for part in experts.unique_consecutive(return_counts=True)
            )
            groups = zip(used, x.split(counts), strict=True)
            y = torch.cat([self._gating(x @ self._gate_up[i]) @ self._down[i] for i, x in groups])
        return torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1)
