"""Weight matrices as a checkpoint stores them."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.matrix import PANEL, Matrix
from drafthead.targets.kernels.cpu.quantize import (
    BlockFormat,
    Format,
    Quantized,
    quantize,
    row_bytes,
)

Rows = Tensor | slice
ALL_ROWS = slice(None)
_WEIGHTS_AT_ONCE = 1 << 22


class StoredMatrix(ABC):
    """A matrix whose `data` may be a view of its file."""

    # How far a stored weight may be from the original's, relative to its block's largest.
    error = 0.0
    widened_from: str | None = None  # the file's type, if the kernel lacks that and takes int8

    def __init__(self, data: Tensor, inputs: int, format: BlockFormat | None) -> None:
        self.data = nn.Parameter(data.detach(), requires_grad=False)
        self.outputs = len(data)
        self.inputs = inputs
        self.format = format  # that the target computes with; None for the stored floats

    @property
    def nbytes(self) -> int:
        """The size of the kernel's copy."""
        if self.format is None:
            return self.data.nbytes
        return self.outputs * row_bytes(self.format, self.inputs)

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

    def packed(self, rows: slice = ALL_ROWS, bias: Tensor | None = None) -> Matrix:
        """Makes the kernel's copy of some rows. Quantized ones are read a piece at a time."""
        if self.format is None:
            return Matrix(self.read(rows), bias)
        start, stop, _ = rows.indices(self.outputs)
        step = max(1, _WEIGHTS_AT_ONCE // self.inputs // PANEL) * PANEL
        pieces = (self.read(slice(row, min(row + step, stop))) for row in range(start, stop, step))
        matrix = Matrix(next(pieces), bias, stop - start)
        for piece in pieces:
            assert isinstance(piece, Quantized)
            matrix.append(piece)
        return matrix


class FloatMatrix(StoredMatrix):
    format: Format | None

    def __init__(self, weight: Tensor, format: Format | None) -> None:
        """Takes stacked experts too, as one tall matrix."""
        super().__init__(weight.flatten(0, -2), weight.shape[-1], format)

    def original(self, rows: Rows) -> Tensor:
        return self.data[rows].float()

    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        weight = self.data[rows]
        return quantize(weight, self.format) if self.format else weight


class JoinedMatrix(StoredMatrix):
    """Matrices of one shape, each below the one before. `data` is only the first one's."""

    def __init__(self, parts: list[StoredMatrix]) -> None:
        super().__init__(parts[0].data, parts[0].inputs, parts[0].format)
        self._parts = parts
        self._height = parts[0].outputs
        self.outputs = len(parts) * self._height
        self.error = max(part.error for part in parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def _pieces(self, rows: Rows) -> list[tuple[StoredMatrix, slice]]:
        assert isinstance(rows, slice)
        start, stop, _ = rows.indices(self.outputs)
        height = self._height
        return [
            (self._parts[index], slice(max(start - index * height, 0), stop - index * height))
            for index in range(start // height, (stop - 1) // height + 1)
        ]

    def original(self, rows: Rows) -> Tensor:
        return torch.cat([part.original(own) for part, own in self._pieces(rows)])

    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        """Takes only rows that lie in one part."""
        ((part, own),) = self._pieces(rows)
        return part.read(own)

    def dequantized(self, rows: Rows = ALL_ROWS) -> Tensor:
        return torch.cat([part.dequantized(own) for part, own in self._pieces(rows)])
