"""A matrix in any of GGUF's types. Those that the kernel lacks are widened to int8."""

import math
from collections.abc import Callable

import gguf
import torch
from torch import Tensor

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, BlockFormat, Quantized, quantize
from drafthead.targets.loading.gguf.header import StoredTensor, dequantize
from drafthead.targets.loading.matrices import ALL_ROWS, Rows, StoredMatrix

_NATIVE: dict[str, BlockFormat] = {
    "Q8_0": "int8",
    "Q4_0": "int4",
    "Q5_0": "Q5_0",
    "Q4_K": "Q4_K",
    "Q5_K": "Q5_K",
    "Q6_K": "Q6_K",
}
# Types whose weights are small whole numbers times one scale, and that scale in a block's bytes.
_OWN_SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ4_NL": lambda blocks: blocks[..., :2].view(torch.float16),
    "TQ1_0": lambda blocks: blocks[..., -2:].view(torch.float16),
    "TQ2_0": lambda blocks: blocks[..., -2:].view(torch.float16),
    "MXFP4": lambda blocks: torch.exp2(blocks[..., :1] - 128.0).half(),
}


def _error(kind: gguf.GGMLQuantizationType) -> float:
    """Bounds a type's rounding, relative to the largest weight of a block.

    Plain blocks are off by one step at most. Other quantizers search for scales, and clip more.
    """
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    bits: int = math.ceil(8 * nbytes / weights) - 1  # less those of the scales
    step = 1.01 * 2.0 ** (1 - bits)  # 1% is for the scale
    return step if kind.name in ("Q8_0", "Q5_0", "Q4_0") else 2 * step


class GgufMatrix(StoredMatrix):
    """A matrix that stays in its file. `order` is the file's row for each of ours."""

    format: BlockFormat

    def __init__(self, tensor: StoredTensor, order: Tensor | None) -> None:
        self.type = tensor.type
        name = tensor.type.name
        super().__init__(torch.from_numpy(tensor.data), tensor.shape[1], _NATIVE.get(name, "int8"))
        self.widened_from = None if name in _NATIVE else name
        self.error = _error(self.type)
        self._order = order

    def _bytes(self, rows: Rows) -> Tensor:
        return self.data[rows if self._order is None else self._order[rows]].contiguous()

    def original(self, rows: Rows) -> Tensor:
        if self.widened_from:
            return torch.from_numpy(dequantize(self._bytes(rows).numpy(), self.type))
        return self.dequantized(rows)

    def read(self, rows: Rows = ALL_ROWS) -> Quantized:
        if not self.widened_from:
            return Quantized(self.format, self._bytes(rows))
        weight = self.original(rows)
        if self.widened_from not in _OWN_SCALES:
            return quantize(weight, "int8")
        weights, nbytes = gguf.GGML_QUANT_SIZES[self.type]
        scales = _OWN_SCALES[self.widened_from](self._bytes(rows).unflatten(1, (-1, nbytes)))
        scales = scales.repeat_interleave(weights // BLOCK_SIZE, 1)
        values = (weight.unflatten(1, (-1, BLOCK_SIZE)) / scales).nan_to_num_(0, 0, 0)
        return Quantized.of_blocks("int8", scales, values.to(torch.int8))
