"""Weights in GGUF's block formats. int8 and int4 are its Q8_0 and Q4_0, bit for bit."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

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

# Few enough that the float32 temporaries stay in the processor's cache.
_BLOCKS_AT_ONCE = 4096
# The largest float32 below one half. Adding it and truncating is C's roundf.
_ALMOST_HALF = 0.5 - 2**-25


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


def quantize(weight: Tensor, format: Format) -> Quantized:
    """Quantizes a weight [outputs, inputs] of any float type, without copying it whole."""
    outputs, inputs = weight.shape
    if inputs % BLOCK_SIZE:
        raise DraftheadError(f"{format} needs a multiple of {BLOCK_SIZE} inputs, not {inputs}.")
    quantize_blocks = {"int8": _int8_blocks, "int4": _int4_blocks}[format]
    blocks = weight.detach().reshape(-1, BLOCK_SIZE)
    values = torch.empty(len(blocks), row_bytes(format, BLOCK_SIZE) - 2, dtype=torch.int8)
    scales = torch.empty(len(blocks), 1, dtype=torch.float16)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        values[part], scales[part] = quantize_blocks(blocks[part].float())
    rows = outputs, inputs // BLOCK_SIZE
    return Quantized.of_blocks(format, scales.unflatten(0, rows), values.unflatten(0, rows))


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _int8_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(1, keepdim=True) / 127
    scaled = blocks * _inverse(scales)
    scaled.add_(blocks.sign(), alpha=_ALMOST_HALF)
    return scaled.to(torch.int8), scales


def _int4_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = _extremes(blocks) / -8
    scaled = blocks * _inverse(scales)
    low, high = scaled.add_(8.5).to(torch.int8).clamp_(max=15).chunk(2, 1)
    return low | high << 4, scales


def _extremes(blocks: Tensor) -> Tensor:
    """Finds each block's first entry of the largest magnitude. Only ties need the slow argmax."""
    highest = blocks.amax(1, keepdim=True)
    lowest = blocks.amin(1, keepdim=True)
    extremes = torch.where(highest > -lowest, highest, lowest)
    tied = (highest == -lowest).flatten().nonzero().flatten()
    tied_blocks = blocks[tied]
    extremes[tied] = tied_blocks.gather(1, tied_blocks.abs().argmax(1, keepdim=True))
    return extremes
