"""CPU matrix products on packed weights, which make a pass's first few tokens nearly free."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.matrix import Matrix, available, storage_dtype, survives_float16

Linear = Callable[[Tensor], Tensor]
Packer = Callable[[Tensor, Tensor | None], Linear]


def _fbgemm_float16(weight: Tensor, bias: Tensor | None) -> Linear:
    """Stores float16, computes in float32."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    # Skips a Python wrapper that costs as much as a small product.
    product = torch.ops.quantized.linear_dynamic_fp16.op
    return lambda x: product(x, packed)


def _onednn_float32(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


@cache
def _works(packer: Packer) -> bool:
    """Tries a packer.

    Our kernel needs a compiler, and torch's two operators are neither a stable API nor built for
    every processor.
    """
    if packer is Matrix:
        return available()
    weight = torch.arange(-96.0, 96.0).view(12, 16) / 64
    x = torch.arange(48.0).view(1, 3, 16) / 7
    try:
        return torch.allclose(
            packer(weight, weight[:, 0].clone())(x), x @ weight.T + weight[:, 0], atol=1e-4
        )
    except (RuntimeError, AttributeError, TypeError):
        return False


def can_pack(weight: Tensor) -> bool:
    suitable = weight.device.type == "cpu" and weight.dtype == torch.float32
    return suitable and any(_works(packer) for packer in (Matrix, _fbgemm_float16, _onednn_float32))


def pack(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """Returns the fastest function that computes `x @ weight.T + bias` to float32 accuracy."""
    weight = weight.detach().contiguous()
    bias = None if bias is None else bias.detach()
    if can_pack(weight):
        if _works(Matrix):
            return Matrix(weight, bias)
        if _works(_fbgemm_float16) and survives_float16(weight):
            return _fbgemm_float16(weight, bias)
        if _works(_onednn_float32):
            return _onednn_float32(weight, bias)
    return lambda x: nn.functional.linear(x, weight, bias)


def packed_bytes(weight: Tensor) -> int:
    """Returns the size of the copy that `pack` makes."""
    if not can_pack(weight):
        return 0
    if _works(Matrix):
        return weight.numel() * storage_dtype(weight).itemsize
    return weight.numel() * (2 if _works(_fbgemm_float16) and survives_float16(weight) else 4)


def _is_transposed(layer: nn.Module) -> bool:
    """Recognises GPT-2's linear layer, by name so that a head need not import transformers."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def packable_layers(model: nn.Module) -> list[Any]:
    return [
        layer
        for layer in model.modules()
        if (type(layer) is nn.Linear or _is_transposed(layer))
        and can_pack(layer.get_parameter("weight"))
    ]


def memory(model: nn.Module) -> int:
    """Counts the bytes of a model's tensors, and of the packed copies of its linear layers."""
    packed = sum(packed_bytes(layer.weight) for layer in packable_layers(model))
    return packed + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def pack_layers(model: nn.Module) -> dict[nn.Module, Linear]:
    """Makes a packed `forward` for each plain linear layer of `model`, which is left as it is."""
    return {
        layer: pack(layer.weight.T if _is_transposed(layer) else layer.weight, layer.bias)
        for layer in packable_layers(model)
    }
