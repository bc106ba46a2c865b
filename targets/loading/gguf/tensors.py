"""Reads a GGUF file's tensors under the names that a transformers checkpoint gives them.

It undoes what llama.cpp's converter has done to them, and needs only a `DecoderSpec` for that.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, Quantized, quantize
from drafthead.targets.loading.gguf.architectures import architecture_of
from drafthead.targets.loading.gguf.header import Header, StoredTensor, dequantize
from drafthead.targets.loading.gguf.matrix import GgufMatrix
from drafthead.targets.loading.mapped import matrix_format
from drafthead.targets.loading.matrices import (
    ALL_ROWS,
    FloatMatrix,
    JoinedMatrix,
    Rows,
    StoredMatrix,
)
from drafthead.targets.models.spec import DecoderSpec, DeltaNetSpec, LayerSpec
from drafthead.utils.errors import DraftheadError

Shape = Sequence[int]
Weight = StoredMatrix | Tensor

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?")
_EVERY = slice(None)


class _Reordered(StoredMatrix):
    """Picks its rows and columns from another matrix. That cuts up blocks, so they are made anew."""

    format: Format | None

    def __init__(
        self, matrix: StoredMatrix, format: Format | None, rows: Tensor | None, columns: Rows
    ) -> None:
        super().__init__(matrix.data, matrix.inputs, format)
        self.error = matrix.error
        self._matrix = matrix
        self._rows = rows
        self._columns = columns

    def original(self, rows: Rows) -> Tensor:
        own = rows if self._rows is None else self._rows[rows]
        return self._matrix.original(own)[:, self._columns]

    def read(self, rows: Rows = ALL_ROWS) -> Tensor | Quantized:
        weight = self.original(rows)
        return quantize(weight, self.format) if self.format else weight


class TensorReader:
    """Takes tensors one by one, and refuses any that do not fit.

    A file of floats gives floats, or `format`. In any other file all matrices are quantized.
    """

    def __init__(self, header: Header, spec: DecoderSpec, format: Format | None = None) -> None:
        self.unused = dict(header.tensors)
        self._header = header
        self._architecture = architecture_of(header)
        self._spec = spec
        self._format = format
        self._is_quantized = any(one.type.name not in _FLOATS for one in header.tensors.values())
        self._matrix_names = set(spec.matrices)
        self._matrices: list[StoredMatrix] = []
        self._sizes: Counter[str | None] = Counter()  # the weights in the layers, by format

    def read_all(self, shapes: Mapping[str, Shape]) -> dict[str, Weight]:
        return {name: self.read(name, shape) for name, shape in shapes.items()}

    def read(self, name: str, shape: Shape, block: int | None = None) -> Weight:
        """Returns a mapped matrix or a float32 tensor. `block` stands in for the name's own layer.

        A matrix's name ends in ".weight", even that of stacked experts.
        """
        found = _NAME.fullmatch(name)
        assert found
        index, module, suffix = found.groups("")
        theirs = self._architecture.names[module] + suffix
        layer = self._spec.layers[int(index)] if index else None
        if layer:
            theirs = f"blk.{index if block is None else block}.{theirs}"
        name = name.removesuffix(suffix)
        if layer and layer.experts and "gate_up_exps" in theirs and theirs not in self.unused:
            return self._join_experts(name, theirs, layer.experts.num_experts, shape)

        tensor = self._take(theirs, shape)
        order = self._row_order(name, layer, shape[0]) if layer else None
        net = layer.delta_net if layer else None
        if name in self._spec.routers:
            return FloatMatrix(_floats(tensor).view(*shape), None)
        if name in self._matrix_names and suffix == ".weight":
            columns = _value_order(net, net.value_dim) if net and name == net.out else None
            return self._matrix(name, tensor, order, columns)
        vector = _floats(tensor).view(*shape)[_EVERY if order is None else order]
        if net and name == net.a_log:
            return vector.neg().log()
        is_offset = name.endswith("norm") and not (net and name == net.norm)
        return vector - self._spec.norm_offset if is_offset else vector

    def floats(self, theirs: str, *shape: int) -> Tensor:
        """Returns a tensor as the file has it, by its name there."""
        return _floats(self._take(theirs, shape)).view(*shape)

    @property
    def quantization(self) -> str | None:
        """The format that most of the weights in the layers have."""
        if not self._is_quantized:
            return self._format
        return self._sizes.most_common(1)[0][0] or "int8"

    @property
    def precision(self) -> str | None:
        """The formats in words, for a summary."""
        if not self._is_quantized:
            return self._format
        native = {one.format for one in self._matrices if one.format and not one.widened_from}
        widened = sorted({one.widened_from for one in self._matrices if one.widened_from})
        words = " and ".join(sorted(native)) or "int8"
        return f"{words} (with {' and '.join(widened)} tensors as int8)" if widened else words

    def _take(self, theirs: str, shape: Shape) -> StoredTensor:
        tensor = self._header.tensor(theirs)
        del self.unused[theirs]
        # Files drop dimensions of size one, and a record of ours has stacked experts as one matrix.
        if (len(tensor.data), tensor.shape[-1]) != (math.prod(shape[:-1]), shape[-1]):
            raise DraftheadError(
                f"{theirs} has the shape {list(tensor.shape)}, and not {list(shape)}."
            )
        if dequantize(tensor.data[:1], tensor.type).dtype != "float32":
            raise DraftheadError(f"{theirs} holds whole numbers, and not weights.")
        return replace(tensor, shape=(len(tensor.data), shape[-1]))

    def _row_order(self, name: str, layer: LayerSpec, rows: int) -> Tensor | None:
        """Returns the file's row for each of ours, where they differ."""
        if (attention := layer.attention) and self._architecture.interleaved_rope:
            if name in attention.inputs[:2]:  # our RoPE pairs channel i with i + head_dim / 2
                return torch.arange(rows).view(-1, attention.head_dim // 2, 2).mT.flatten()
        elif net := layer.delta_net:
            qkv, z, b, a = net.inputs
            sizes = dict.fromkeys([qkv, z, net.conv.name], net.value_dim)
            sizes |= dict.fromkeys([b, a, net.a_log, net.dt_bias], 1)
            if name in sizes and (values := _value_order(net, sizes[name])) is not None:
                first = rows - len(values)  # queries and keys come before
                return torch.cat([torch.arange(first), first + values])
        return None

    def _matrix(
        self, name: str, tensor: StoredTensor, order: Tensor | None, columns: Tensor | None = None
    ) -> StoredMatrix:
        matrix: StoredMatrix
        format = matrix_format(self._spec, name, self._format)
        is_in_blocks = tensor.shape[1] % BLOCK_SIZE == 0
        if self._is_quantized and is_in_blocks:
            matrix = GgufMatrix(tensor, order)
            if columns is not None:
                matrix = _Reordered(matrix, "int8", None, columns)
                matrix.widened_from = None if tensor.type.name == "Q8_0" else tensor.type.name
        else:
            format = format if is_in_blocks else None
            weight = torch.from_numpy(tensor.data).view(_FLOATS[tensor.type.name])
            matrix = FloatMatrix(weight, format)
            if order is not None or columns is not None:
                matrix = _Reordered(matrix, format, order, _EVERY if columns is None else columns)
        self._matrices.append(matrix)
        if name not in self._spec.tables:
            self._sizes[matrix.format] += matrix.outputs * matrix.inputs
        return matrix

    def _join_experts(self, name: str, theirs: str, count: int, shape: Shape) -> StoredMatrix:
        """Puts each expert's up projection below its gate, where the file holds them apart."""
        width = math.prod(shape[:-1]) // count // 2
        own = (width, shape[-1])
        halves = [self._take(theirs.replace("gate_up", x), (count, *own)) for x in ("gate", "up")]
        parts = [
            StoredTensor(half.type, own, half.data[start : start + width])
            for start in range(0, count * width, width)
            for half in halves
        ]
        return JoinedMatrix([self._matrix(name, part, None) for part in parts])


def _floats(tensor: StoredTensor) -> Tensor:
    return torch.from_numpy(dequantize(tensor.data, tensor.type))


def _value_order(net: DeltaNetSpec, size: int) -> Tensor | None:
    """Returns the file's place for each of a value head's `size` channels, where they differ.

    There the value heads go through the key heads in turn. Here neighbours share one.
    """
    if net.num_value_heads == net.num_key_heads:
        return None
    places = torch.arange(net.num_value_heads * size).view(-1, net.num_key_heads, size)
    return places.transpose(0, 1).flatten()
