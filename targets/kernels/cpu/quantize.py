"""Weights in GGUF's block formats. int8 and int4 are its Q8_0 and Q4_0, bit for bit."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu.build import built_kernel
from drafthead.utils.errors import DraftheadError

Format = Literal["int8", "int4"]  # what `quantize` makes
FORMATS: tuple[Format, ...] = ("int8", "int4")
BlockFormat = Format | Literal["Q5_0", "Q4_K", "Q5_K", "Q6_K"]  # what the kernel reads
BLOCK_SIZE = 32
# How many weights take how many bytes, in the order of `Storage` in formats.h.
_SIZES = {
    "float32": (1, 4),
    "float16": (1, 2),
    "bfloat16": (1, 2),
    "int8": (32, 34),
    "int4": (32, 18),
    "Q5_0": (32, 22),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}
STORAGES = tuple(_SIZES)

_BLOCKS_AT_ONCE = 1 << 14  # few enough that they stay in the processor's cache in float32


def row_bytes(format: str, inputs: int) -> int:
    weights, nbytes = _SIZES[format]
    return inputs // weights * nbytes


@dataclass(frozen=True)
class Quantized:
    """A matrix as a GGUF file holds it."""

    format: BlockFormat
    data: Tensor  # uint8 [outputs, bytes of a row]

    def __post_init__(self) -> None:
        data = self.data
        is_bytes = data.dtype == torch.uint8 and data.is_cpu and data.is_contiguous()
        if not is_bytes or data.ndim != 2 or data.shape[1] % _SIZES[self.format][1]:
            raise RuntimeError(f"expected contiguous rows of whole {self.format} blocks on the CPU")

    @classmethod
    def of_blocks(cls, format: Format, scales: Tensor, values: Tensor) -> "Quantized":
        """Joins scales [outputs, blocks, 1] with the bytes [outputs, blocks, bytes] behind each."""
        scales = scales.half()
        if not scales.isfinite().all():
            raise DraftheadError(f"a weight is NaN, infinite or too large for {format}.")
        blocks = torch.cat([scales.view(torch.uint8), values.view(torch.uint8)], -1)
        return cls(format, blocks.flatten(1))

    @property
    def shape(self) -> tuple[int, int]:
        weights, nbytes = _SIZES[self.format]
        return len(self.data), self.data.shape[1] // nbytes * weights

    def dequantize(self) -> Tensor:
        """Returns the matrix in float32."""
        weight = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        source = STORAGES.index(self.format), self.data.data_ptr(), *self.shape
        built_kernel().dequantize(*source, weight.data_ptr(), torch.get_num_threads())
        return weight


def quantize(weight: Tensor, format: Format) -> Quantized:
    """Quantizes a weight [outputs, inputs] of any float type, without copying it whole."""
    outputs, inputs = weight.shape
    if inputs % BLOCK_SIZE:
        raise DraftheadError(f"{format} needs a multiple of {BLOCK_SIZE} inputs, not {inputs}.")
    blocks = weight.detach().reshape(-1, BLOCK_SIZE)
    shape = outputs, inputs // BLOCK_SIZE
    scales = torch.empty(*shape, 1, dtype=torch.float32, device="cpu")
    values = scales.new_empty(*shape, row_bytes(format, BLOCK_SIZE) - 2, dtype=torch.uint8)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = blocks[start : start + _BLOCKS_AT_ONCE].to("cpu", torch.float32).contiguous()
        source = STORAGES.index(format), part.data_ptr(), len(part)
        results = (one.flatten(0, 1)[start].data_ptr() for one in (scales, values))
        built_kernel().round_blocks(*source, *results)
    return Quantized.of_blocks(format, scales, values)
