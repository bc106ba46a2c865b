"""Random weights in GGUF's types, including those that the gguf package cannot write."""

import gguf
import torch

# Where a block's float16 factors begin, if not at its start.
_FACTORS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q4_1": (0, 2), "Q5_1": (0, 2)}
_FACTORS |= dict.fromkeys(["Q3_K", "Q6_K", "TQ1_0", "TQ2_0"], (-2,))


def random_blocks(kind, outputs, inputs, fills=None):
    """Returns bytes with small factors. The others are random, or `fills` [outputs, 1]."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (outputs, inputs // weights, nbytes), dtype=torch.uint8)
    if fills is not None:
        blocks[:] = fills[..., None]
    for start in _FACTORS.get(kind.name, (0,)):
        factors = torch.randn(*blocks.shape[:2], 1) * (2e-5 if weights > 32 else 2e-3)
        blocks[..., [start, start + 1]] = factors.half().view(torch.uint8)
    if kind.name == "MXFP4":  # its scale is an exponent alone
        blocks[..., 0] = torch.randint(110, 130, blocks.shape[:2])
    return blocks.flatten(1)
