"""Modules that compute with stored matrices in float32, so that a family's own forward can."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from drafthead.targets.loading.matrices import StoredMatrix

# Bounds the float32 copy that a product makes, and keeps it in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 19


class StoredModule(nn.Module):
    def __init__(self, matrix: StoredMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.weight = matrix.data  # keeps the order of the model's parameters, and its ties

    @abstractmethod
    def plain(self, weight: nn.Parameter) -> nn.Module | nn.Parameter:
        """Makes what it stands for, from its matrix in float32."""


class _ScaledEmbedding(nn.Embedding):
    scale: float

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale


class StoredEmbedding(StoredModule):
    def __init__(self, matrix: StoredMatrix, scale: float) -> None:
        super().__init__(matrix)
        self.scale = scale

    def forward(self, tokens: Tensor) -> Tensor:
        return self.matrix.dequantized(tokens.flatten()).view(*tokens.shape, -1) * self.scale

    def plain(self, weight: nn.Parameter) -> nn.Module:
        shape = (self.matrix.outputs, self.matrix.inputs)
        embedding = nn.Embedding(*shape, device="meta")
        if self.scale != 1:
            embedding = _ScaledEmbedding(*shape, device="meta")
            embedding.scale = self.scale
        embedding.weight = weight
        return embedding


class StoredLinear(StoredModule):
    def __init__(self, matrix: StoredMatrix, bias: Tensor | None) -> None:
        super().__init__(matrix)
        self.in_features = matrix.inputs
        self.out_features = matrix.outputs
        self.bias = (
            None if bias is None else nn.Parameter(bias.detach().float(), requires_grad=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        step = max(1, _WEIGHTS_AT_ONCE // self.in_features)
        # Allocated first: small results between the large temporaries would fragment the heap.
        product = x.new_empty(*x.shape[:-1], self.out_features)
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            product[..., rows] = nn.functional.linear(x, self.matrix.dequantized(rows))
        return product if self.bias is None else product + self.bias

    def plain(self, weight: nn.Parameter) -> nn.Module:
        linear = nn.Linear(self.in_features, self.out_features, device="meta")
        linear.weight = weight
        linear.register_parameter("bias", self.bias)
        return linear


class StoredExperts(StoredModule):
    """Stands for a tensor [experts, outputs, inputs], which transformers' eager forward indexes."""

    def __init__(self, matrix: StoredMatrix, num_experts: int) -> None:
        super().__init__(matrix)
        self._height = matrix.outputs // num_experts

    def __getitem__(self, expert: Tensor | int) -> Tensor:
        first = int(expert) * self._height
        return self.matrix.dequantized(slice(first, first + self._height))

    def plain(self, weight: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(weight.unflatten(0, (-1, self._height)), requires_grad=False)


def stored_module(
    original: nn.Module | Tensor, matrix: StoredMatrix, bias: Tensor | None
) -> StoredModule:
    """Makes the stand-in for a linear layer, an embedding or a tensor of stacked experts."""
    if isinstance(original, Tensor):
        return StoredExperts(matrix, len(original))
    if isinstance(original, nn.Embedding):
        return StoredEmbedding(matrix, getattr(original, "scalar_embed_scale", 1))
    return StoredLinear(matrix, bias)


def part_of(model: nn.Module, name: str) -> Any:
    """Returns the module or the tensor of a name."""
    owner, _, last = name.rpartition(".")
    return getattr(model.get_submodule(owner), last)


def replace_part(model: nn.Module, name: str, new: nn.Module | nn.Parameter) -> None:
    """Puts a module or a parameter in the place of either."""
    path, _, last = name.rpartition(".")
    owner: Any = model.get_submodule(path)
    if isinstance(new, nn.Module) != isinstance(getattr(owner, last), nn.Module):
        delattr(owner, last)
        owner.config._experts_implementation = "eager"
    setattr(owner, last, new)


def copy_with(
    model: Any,
    replacements: Mapping[str, nn.Module | nn.Parameter],
    others: Callable[[str, Tensor], Tensor] = lambda _, weight: weight,
) -> Any:
    """Copies a model with some parts replaced. `others` gives each remaining weight, uncopied."""
    replaced = {name: part_of(model, name) for name in replacements}
    copies: dict[int, Any] = {id(part): part for part in replaced.values()}
    for name, weight in model.state_dict(keep_vars=True).items():
        if name not in replaced and name.rpartition(".")[0] not in replaced:
            new = others(name, weight.detach())
            is_parameter = isinstance(weight, nn.Parameter)
            copies[id(weight)] = nn.Parameter(new, requires_grad=False) if is_parameter else new
    twin = copy.deepcopy(model, copies)
    for name, new_part in replacements.items():
        replace_part(twin, name, new_part)
    return twin.eval()
