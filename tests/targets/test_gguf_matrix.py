"""Matrices in each of GGUF's types, against what the gguf package makes of their bytes."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from drafthead.targets.kernels.cpu import build
from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.kernels.cpu.quantize import Quantized
from drafthead.targets.loading import matrices
from drafthead.targets.loading.gguf.header import StoredTensor
from drafthead.targets.loading.gguf.matrix import GgufMatrix
from drafthead.tests.random_blocks import random_blocks

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")

NATIVE = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]
WIDENED_EXACTLY = ["IQ4_NL", "MXFP4", "TQ1_0", "TQ2_0"]
ROUNDED = ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_XS", "IQ3_S", "IQ2_XXS"]
SHAPE = 100, 512


@pytest.mark.parametrize("name", NATIVE + WIDENED_EXACTLY + ROUNDED)
def test_rows_are_packed_in_pieces_and_in_order_with_the_files_values(name, monkeypatch):
    monkeypatch.setattr(matrices, "_WEIGHTS_AT_ONCE", 1)
    torch.manual_seed(0)
    kind = Type[name]
    data = random_blocks(kind, *SHAPE).numpy()
    order = torch.randperm(SHAPE[0])
    matrix = GgufMatrix(StoredTensor(kind, SHAPE, data), order)
    assert matrix.widened_from == (None if name in NATIVE else name)
    assert matrix.nbytes == (data.nbytes if name in NATIVE else 100 * 512 // 32 * 34)
    expected = gguf.dequantize(data, kind)[order]
    assert torch.equal(matrix.original(torch.tensor([7, 3])), torch.from_numpy(expected[[7, 3]]))
    if name in ROUNDED:
        expected = gguf.dequantize(gguf.quantize(expected, Type.Q8_0), Type.Q8_0)
    assert torch.equal(matrix.dequantized(), torch.from_numpy(expected))
    rows = matrix.packed(slice(9, 98)).rows(torch.arange(89))
    assert torch.equal(rows, torch.from_numpy(expected[9:98]))


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q4_0", "Q4_1", "Q5_1", "MXFP4"])
def test_the_stated_error_bounds_a_types_rounding_closely(name):
    torch.manual_seed(0)
    weight = torch.randn(SHAPE)
    data = gguf.quantize(weight.numpy(), Type[name]).view("uint8")
    matrix = GgufMatrix(StoredTensor(Type[name], SHAPE, data), None)
    errors = (matrix.original(slice(None)) - weight).view(-1, 32).abs().amax(1)
    worst = (errors / weight.view(-1, 32).abs().amax(1)).max()
    assert matrix.error / 4 < worst <= matrix.error


def test_bytes_that_do_not_fit_never_reach_the_kernel():
    rows = Quantized("Q4_K", torch.zeros(32, 144, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="whole Q6_K blocks"):
        Quantized("Q6_K", rows.data)
    with pytest.raises(RuntimeError, match="256 inputs in Q4_K"):
        Matrix(rows, outputs=64).append(Quantized("int4", rows.data))
    with pytest.raises(RuntimeError, match="32 rows do not fit behind 32"):
        Matrix(rows, outputs=63).append(rows)
