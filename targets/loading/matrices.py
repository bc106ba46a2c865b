"""Weight matrices as a checkpoint stores them, and modules that compute with them in float32."""

from abc import ABC, abstractmethod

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
    def __init__(self, data: Tensor, inputs: int, format: Format | None) -> None:
        self.data = nn.Parameter(data.detach(), requires_grad=False)
        self.outputs = len(data)
        self.inputs = inputs
        self.format = format  # that the target computes with; None for the stored floats

    @property
    def nbytes(self) -> int:
        """Of the kernel's copy."""
        if self.format is None:
            return self.data.nbytes
        return self.outputs * self.inputs // BLOCK_SIZE * BLOCK_BYTES[self.format]

    @abstractmethod
    def original(self, rows: Rows) -> Tensor:
        """In float32, before any quantization of ours."""

    @abstractmethod
    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        """What the target computes with."""

    def dequantized(self, rows: Rows = ALL_ROWS) -> Tensor:
        """`read`, in float32."""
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
