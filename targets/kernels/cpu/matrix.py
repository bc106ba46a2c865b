"""The Python side of cpu.cpp: packed matrices. stack.py builds layers of them.

The kernel trusts the addresses that it is given, so every shape and type is checked here.
"""

import logging
import math
import timeit
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import bindings, huge_pages
from drafthead.targets.kernels.cpu.build import built_kernel, library
from drafthead.targets.kernels.cpu.quantize import STORAGES, Quantized, row_bytes

PANEL = 32  # outputs that are stored together


def instruction_set() -> str:
    """Returns the instruction set of this build, such as "avx2" or "avx512-vnni"."""
    return str(built_kernel().instruction_set().decode())


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def as_slice(rows: range | None) -> slice:
    return slice(None) if rows is None else slice(rows.start, rows.stop)


def check_tensor(
    tensor: Tensor, shape: Sequence[float], dtype: torch.dtype = torch.float32
) -> None:
    if (
        tensor.shape != shape
        or tensor.dtype != dtype
        or not (tensor.is_cpu and tensor.is_contiguous())
    ):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise RuntimeError(f"expected contiguous {dtype} {list(shape)} on the CPU, not {found}")


def survives_float16(weight: Tensor) -> bool:
    """Returns whether float16 moves no weight by more than float32's rounding of the largest."""
    return bool((weight.half().float() - weight).abs().max() <= weight.abs().max() * 2**-23)


def storage_dtype(weight: Tensor) -> torch.dtype:
    """Returns the smallest float type that holds `weight`."""
    if weight.dtype in (torch.float16, torch.bfloat16):
        return weight.dtype
    if torch.equal(weight.bfloat16().float(), weight):
        return torch.bfloat16
    return torch.float16 if survives_float16(weight) else torch.float32


class Matrix:
    """`x @ weight.T + bias` without gradients, on a packed copy of the weight.

    Float weights give float32 arithmetic. For quantized ones, each block of 32 of a token's inputs
    is first rounded to int8. If there are more `outputs` than `weight` has, `append` gives the rest.
    """

    def __init__(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, outputs: int | None = None
    ) -> None:
        self._kernel = built_kernel()
        self.outputs = outputs or weight.shape[0]
        self.inputs = weight.shape[1]
        self.quantized = isinstance(weight, Quantized)
        self.format: str
        if isinstance(weight, Quantized):
            self.format = weight.format
            rows = weight.data
        else:
            dtype = storage_dtype(weight.detach())
            self.format = str(dtype).removeprefix("torch.")
            rows = weight.detach().to("cpu", dtype).contiguous()
        padded = math.ceil(self.outputs / PANEL) * PANEL
        self._bias = None
        if bias is not None:
            self._bias = torch.zeros(padded, dtype=torch.float32)
            self._bias[: self.outputs] = bias.detach()
        self._data = huge_pages.zeros(padded * row_bytes(self.format, self.inputs))
        addresses = (self._data.data_ptr(), address(self._bias))
        storage = STORAGES.index(self.format)
        self.struct = bindings.Matrix(*addresses, self.outputs, self.inputs, storage)
        self._filled = 0
        self._pack(rows)

    def append(self, weight: Quantized) -> None:
        """Packs further rows, behind a whole number of panels."""
        if (weight.format, weight.shape[1]) != (self.format, self.inputs):
            raise RuntimeError(f"expected rows of {self.inputs} inputs in {self.format}")
        self._pack(weight.data)

    def _pack(self, rows: Tensor) -> None:
        if self._filled % PANEL or self._filled + len(rows) > self.outputs:
            raise RuntimeError(f"{len(rows)} rows do not fit behind {self._filled}")
        start = self._data.data_ptr() + self._filled * row_bytes(self.format, self.inputs)
        part = bindings.Matrix(start, None, len(rows), self.inputs, self.struct.storage)
        self._kernel.pack(part, rows.data_ptr(), torch.get_num_threads())
        self._filled += len(rows)

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def rows(self, ids: Tensor) -> Tensor:
        """Returns `weight[ids]` in float32."""
        ids = ids.to("cpu", torch.int64).contiguous()
        rows = torch.empty(*ids.shape, self.inputs, dtype=torch.float32)
        threads = torch.get_num_threads()
        if not self._kernel.unpack_rows(
            self.struct, ids.data_ptr(), ids.numel(), rows.data_ptr(), threads
        ):
            raise IndexError(f"an id is out of range for {self.outputs} rows")
        return rows

    def __call__(self, x: Tensor, norm: Tensor | None = None, epsilon: float = 0) -> Tensor:
        """Multiplies x. With a `norm` [parts, width], each part first goes through an RMS norm."""
        x = x.contiguous()
        batch = x.shape[:-1]
        check_tensor(x, (*batch, self.inputs))
        norm_width = 0
        if norm is not None:
            norm_width = norm.shape[-1]
            check_tensor(norm, (self.inputs / norm_width, norm_width))
        y = x.new_empty((*batch, self.outputs))
        threads = torch.get_num_threads()
        arguments = (
            address(norm),
            norm_width,
            epsilon,
            x.data_ptr(),
            batch.numel(),
            y.data_ptr(),
            threads,
        )
        if not self._kernel.linear(self.struct, *arguments):
            raise MemoryError("the CPU kernel cannot allocate its workspace")
        return y


def _best_seconds(product: Callable[[Tensor], Tensor], x: Tensor) -> float:
    return min(timeit.repeat(lambda: product(x), number=1, repeat=10))


def _keeps_up_with_torch() -> bool:
    """Times a small tree, on weights that are too many for the processor's nearer caches."""
    weight = torch.ones(4096, 2048, dtype=torch.float32)
    x = torch.ones(4, 2048, dtype=torch.float32)
    own = _best_seconds(Matrix(weight.bfloat16()), x)
    return own <= _best_seconds(lambda x: torch.nn.functional.linear(x, weight), x)


@cache
def available() -> bool:
    """Returns whether the kernel is built, and is faster here than torch's operators.

    With AVX2 or AVX-512 it is known to be, so there a busy moment cannot rule it out.
    """
    if library() is None:
        return False
    if instruction_set().startswith("avx") or _keeps_up_with_torch():
        return True
    logging.getLogger("drafthead").info("the CPU kernel is off: torch's operators are faster here")
    return False
