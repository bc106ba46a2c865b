"""Weight matrices as a checkpoint stores them, and modules that compute with them in float32."""

import copy
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn

from drafthead.targets.kernels.cpu.quantize import (
    BLOCK_BYTES,
    BLOCK_SIZE,
    Format,
    Quantized,
    quantize,
)

Rows = Tensor | slice
ALL_ROWS = slice(None)

# Bounds the float32 copy that a product makes, and keeps it in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 19


class StoredMatrix(ABC):
    """A matrix whose `data` may be a view of its file."""

    error = (
        0.0  # how far a stored weight may be from the original's, relative to its block's largest
    )
    widened_from: str | None = None  # the file's type, if the kernel lacks that and takes int8

    def __init__(self, data: Tensor, inputs: int, format: Format | None) -> None:
        self.data = nn.Parameter(data.detach(), requires_grad=False)
        self.outputs = len(data)
        self.inputs = inputs
        self.format = format  # that the target computes with; None for the stored floats

    @property
    def nbytes(self) -> int:
        """The size of the kernel's copy."""
        if self.format is None:
            return self.data.nbytes
        return self.outputs * self.inputs // BLOCK_SIZE * BLOCK_BYTES[self.format]

    def in_memory(self) -> Self:
        """Returns a copy that no longer reads its file."""
        twin = copy.copy(self)
        twin.data = nn.Parameter(self.data.clone(), requires_grad=False)
        return twin

    @abstractmethod
    def original(self, rows: Rows) -> Tensor:
        """Returns some rows in float32, before any quantization of ours."""

    @abstractmethod
    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        """Returns some rows as the target computes with them."""

    def dequantized(self, rows: Rows = ALL_ROWS) -> Tensor:
        """Returns what `read` does, in float32."""
        weight = self.read(rows)
        return weight.dequantize() if isinstance(weight, Quantized) else weight.float()


class FloatMatrix(StoredMatrix):
    def __init__(self, weight: Tensor, format: Format | None) -> None:
        super().__init__(weight, weight.shape[1], format)

    def original(self, rows: Rows) -> Tensor:
        return self.data[rows].float()

    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        weight = self.data[rows]
        return quantize(weight, self.format) if self.format else weight


class StoredModule(nn.Module):
    def __init__(self, matrix: StoredMatrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.weight = matrix.data  # keeps the order of the model's parameters, and its ties


class StoredEmbedding(StoredModule):
    def forward(self, tokens: Tensor) -> Tensor:
        return self.matrix.dequantized(tokens.flatten()).view(*tokens.shape, -1)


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
