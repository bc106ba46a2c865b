import gguf
import numpy as np
import pytest
import torch

from drafthead import DraftheadError
from drafthead.targets.kernels.cpu import build
from drafthead.targets.kernels.cpu.quantize import FORMATS, quantize

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")

GGUF_TYPES = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}


def awkward_weight():
    """Several chunks long, with zero blocks, tied extremes, and values on and beside a rounding
    tie.
    """
    torch.manual_seed(0)
    weight = torch.randn(6000, 96) * torch.logspace(-9, 3, 6000)[:, None]
    weight[0] = 0
    weight[1:200] = torch.randint(-16, 17, (199, 96)) / 2
    weight[200:400] = torch.randint(-254, 255, (200, 96)) / 2
    weight[200:400, ::32] = 127
    weight[200, 1:3] = torch.tensor([0.5 - 2**-25, -0.5 + 2**-25])
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_blocks_equal_those_of_the_gguf_package(format, dtype):
    weight = awkward_weight().to(dtype)
    expected = gguf.quantize(weight.float().numpy(), GGUF_TYPES[format])
    quantized = quantize(weight, format)
    assert np.array_equal(quantized.data, expected)
    assert torch.equal(weight, awkward_weight().to(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_what_no_block_can_hold_is_refused(format):
    with pytest.raises(DraftheadError, match="multiple of 32 inputs, not 48"):
        quantize(torch.ones(2, 48), format)
    for value in float("nan"), float("inf"), -1e8:
        weight = torch.ones(2, 64)
        weight[1, 40] = value
        with pytest.raises(DraftheadError, match="NaN, infinite or too large"):
            quantize(weight, format)
