"""int8 and int4 weights with a scale for each 32 inputs: GGUF's Q8_0 and Q4_0, bit for bit."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from drafthead.utils.errors import DraftheadError

Format = Literal["int8", "int4"]
FORMATS: tuple[Format, ...] = ("int8", "int4")
BLOCK_SIZE = 32
BLOCK_BYTES = {"int8": 34, "int4": 18}  # with the scale

# Few enough that the float32 temporaries stay in the processor's cache.
_BLOCKS_AT_ONCE = 4096
# The largest float32 below one half. Adding it and truncating is C's roundf.
_ALMOST_HALF = 0.5 - 2**-25


@dataclass(frozen=True)
class Quantized:
    """A matrix whose entries are `values` times the scale of their block."""

    format: Format
    values: Tensor  # int8 [outputs, inputs]; from -8 to 7 in int4
    scales: Tensor  # float16 [outputs, inputs // 32]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> Tensor:
        """Returns the matrix in float32, which holds every product exactly."""
        blocks = self.values.float().unflatten(-1, (-1, BLOCK_SIZE))
        scaled: Tensor = blocks.mul_(self.scales.float()[..., None])
        return scaled.flatten(-2)


def quantize(weight: Tensor, format: Format) -> Quantized:
    """Quantizes a weight [outputs, inputs] of any float type, without copying it whole."""
    outputs, inputs = weight.shape
    if inputs % BLOCK_SIZE:
        raise DraftheadError(f"{format} needs a multiple of {BLOCK_SIZE} inputs, not {inputs}.")
    quantize_blocks = {"int8": _int8_blocks, "int4": _int4_blocks}[format]
    blocks = weight.detach().reshape(-1, BLOCK_SIZE)
    values = torch.empty(blocks.shape, dtype=torch.int8)
    scales = torch.empty(len(blocks), 1, dtype=torch.float16)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        values[part], scales[part] = quantize_blocks(blocks[part].float())
    if not scales.isfinite().all():
        raise DraftheadError(f"a weight is NaN, infinite or too large for {format}.")
    return Quantized(
        format, values.view(outputs, inputs), scales.view(outputs, inputs // BLOCK_SIZE)
    )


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
    unsigned = scaled.add_(8.5).to(torch.int8).clamp_(max=15)
    return unsigned.sub_(8), scales


def _extremes(blocks: Tensor) -> Tensor:
    """Finds each block's first entry of the largest magnitude. Only ties need the slow argmax."""
    highest = blocks.amax(1, keepdim=True)
    lowest = blocks.amin(1, keepdim=True)
    extremes = torch.where(highest > -lowest, highest, lowest)
    tied = (highest == -lowest).flatten().nonzero().flatten()
    tied_blocks = blocks[tied]
    extremes[tied] = tied_blocks.gather(1, tied_blocks.abs().argmax(1, keepdim=True))
    return extremes
