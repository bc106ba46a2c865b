"""The tensors of a GGUF file, as the modules and parameters of a transformers model."""

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format, Quantized, quantize
from drafthead.targets.loading.matrices import (
    ALL_ROWS,
    Rows,
    StoredEmbedding,
    StoredLinear,
    StoredMatrix,
)
from drafthead.utils.errors import DraftheadError

_FORMATS: dict[gguf.GGMLQuantizationType, Format] = {
    gguf.GGMLQuantizationType.Q8_0: "int8",
    gguf.GGMLQuantizationType.Q4_0: "int4",
}
_SCALE_BYTES = 2
_ROWS_AT_ONCE = 64


class GgufMatrix(StoredMatrix):
    """`data` holds the file's bytes, row by row. `order` is the file's row for each of ours."""

    def __init__(self, tensor: gguf.ReaderTensor, order: Tensor | None) -> None:
        self.type = tensor.tensor_type
        # Files keep a few matrices in a type of higher precision, which the kernel does not have.
        format = _FORMATS.get(self.type, "int8")
        super().__init__(torch.from_numpy(tensor.data.view(np.uint8)), int(tensor.shape[0]), format)
        self.converted = self.type not in _FORMATS
        self._order = order

    def _bytes(self, rows: Rows) -> Tensor:
        ids = torch.arange(self.outputs)[rows] if isinstance(rows, slice) else rows
        return self.data.index_select(0, ids if self._order is None else self._order[ids])

    def original(self, rows: Rows) -> Tensor:
        if self.converted:
            return torch.from_numpy(gguf.dequantize(self._bytes(rows).numpy(), self.type))
        return self._unpack(rows).dequantize()

    def read(self, rows: Rows = ALL_ROWS) -> Quantized:
        assert self.format
        ids = torch.arange(self.outputs)[rows]
        values = torch.empty(len(ids), self.inputs, dtype=torch.int8)
        scales = torch.empty(len(ids), self.inputs // BLOCK_SIZE, dtype=torch.float16)
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            some = self._convert(ids[part]) if self.converted else self._unpack(ids[part])
            values[part] = some.values
            scales[part] = some.scales
        return Quantized(self.format, values, scales)

    def _convert(self, rows: Rows) -> Quantized:
        return quantize(self.original(rows), "int8")

    def _unpack(self, rows: Rows) -> Quantized:
        """A block is a float16 scale and then its values."""
        assert self.format
        data = self._bytes(rows)
        blocks = data.view(len(data), self.inputs // BLOCK_SIZE, -1)
        scales = blocks.view(torch.float16)[..., 0].contiguous()
        values = blocks[..., _SCALE_BYTES:]
        if self.format == "int4":
            # Byte i holds value i in its low half and value i + 16 in its high half, each plus 8.
            values = torch.cat([values & 15, values >> 4], -1).sub_(8)
        return Quantized(self.format, values.flatten(1).view(torch.int8), scales)


def fill_model(
    model: PreTrainedModel, architecture: str, tensors: dict[str, gguf.ReaderTensor]
) -> None:
    """Gives a model that was built without weights those of the file, and refuses any mismatch."""
    config = model.config
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    unused = dict(tensors)

    def take(module_name: str, kind: str, like: Tensor) -> gguf.ReaderTensor:
        name = f"{names.get_name(module_name)}.{kind}"
        if name not in unused:
            raise DraftheadError(f"it lacks the tensor {name}.")
        tensor = unused.pop(name)
        shape = tensor.shape[::-1].tolist()
        if shape != list(like.shape):
            raise DraftheadError(f"{name} has the shape {shape}, and not {list(like.shape)}.")
        return tensor

    for name, module in list(model.named_modules()):
        weight = getattr(module, "weight", None)
        if weight is None:
            continue
        if weight.ndim == 1:
            module.weight = nn.Parameter(_vector(take(name, "weight", weight)))
        elif isinstance(module, nn.Embedding):
            matrix = GgufMatrix(take(name, "weight", weight), None)
            model.set_submodule(name, StoredEmbedding(matrix))
        elif name == "lm_head" and config.tie_word_embeddings:
            model.set_submodule(name, StoredLinear(model.get_input_embeddings().matrix, None))
        else:
            interleaved = architecture == "llama" and name.endswith(("q_proj", "k_proj"))
            order = _rotary_order(len(weight), config.head_dim) if interleaved else None
            bias = None
            if module.bias is not None:
                bias = _vector(take(name, "bias", module.bias))
                bias = bias if order is None else bias[order]
            matrix = GgufMatrix(take(name, "weight", weight), order)
            model.set_submodule(name, StoredLinear(matrix, bias))

    # Llama 3's scaling of RoPE is stored as a divisor for each frequency.
    if divisors := unused.pop("rope_freqs.weight", None):
        model.get_decoder().rotary_emb.inv_freq /= _vector(divisors)
    if unused:
        raise DraftheadError(
            f"it has the tensor {min(unused)}, which a {architecture} model does not use."
        )


def _vector(tensor: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def _rotary_order(outputs: int, head_dim: int) -> Tensor:
    """RoPE pairs channel i with i + head_dim / 2. llama.cpp stores the two side by side."""
    return torch.arange(outputs).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
