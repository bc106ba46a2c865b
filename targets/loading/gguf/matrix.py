"""A matrix in one of GGUF's types."""

import gguf
import torch
from torch import Tensor

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, Quantized, quantize
from drafthead.targets.loading.gguf.header import StoredTensor, dequantize
from drafthead.targets.loading.matrices import ALL_ROWS, Rows, StoredMatrix

_FORMATS: dict[gguf.GGMLQuantizationType, Format] = {
    gguf.GGMLQuantizationType.Q8_0: "int8",
    gguf.GGMLQuantizationType.Q4_0: "int4",
}
_QUANTIZATION_ERROR = {"int8": 1 / 127, "int4": 1.01 / 8}  # 1% is for the scale
_SCALE_BYTES = 2
_ROWS_AT_ONCE = 64


class GgufMatrix(StoredMatrix):
    """A matrix that stays in its file. `order` is the file's row for each of ours."""

    def __init__(self, tensor: StoredTensor, order: Tensor | None) -> None:
        self.type = tensor.type
        # Files keep a few matrices in a type of higher precision, which the kernel does not have.
        format = _FORMATS.get(self.type, "int8")
        super().__init__(torch.from_numpy(tensor.data), tensor.shape[1], format)
        self.widened_from = None if self.type in _FORMATS else self.type.name
        self.error = _QUANTIZATION_ERROR[format]
        self._order = order

    def _bytes(self, rows: Rows) -> Tensor:
        ids = torch.arange(self.outputs)[rows] if isinstance(rows, slice) else rows
        return self.data.index_select(0, ids if self._order is None else self._order[ids])

    def original(self, rows: Rows) -> Tensor:
        if self.widened_from:
            return torch.from_numpy(dequantize(self._bytes(rows).numpy(), self.type))
        return self._unpack(rows).dequantize()

    def read(self, rows: Rows = ALL_ROWS) -> Quantized:
        assert self.format
        ids = torch.arange(self.outputs)[rows]
        values = torch.empty(len(ids), self.inputs, dtype=torch.int8)
        scales = torch.empty(len(ids), self.inputs // BLOCK_SIZE, dtype=torch.float16)
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            some = self._convert(ids[part]) if self.widened_from else self._unpack(ids[part])
            values[part] = some.values
            scales[part] = some.scales
        return Quantized(self.format, values, scales)

    def _convert(self, rows: Rows) -> Quantized:
        return quantize(self.original(rows), "int8")

    def _unpack(self, rows: Rows) -> Quantized:
        """Splits each block into its float16 scale and the values behind it."""
        assert self.format
        data = self._bytes(rows)
        blocks = data.view(len(data), self.inputs // BLOCK_SIZE, -1)
        scales = blocks.view(torch.float16)[..., 0].contiguous()
        values = blocks[..., _SCALE_BYTES:]
        if self.format == "int4":
            # Byte i holds value i in its low half and value i + 16 in its high half, each plus 8.
            values = torch.cat([values & 15, values >> 4], -1).sub_(8)
        return Quantized(self.format, values.flatten(1).view(torch.int8), scales)
