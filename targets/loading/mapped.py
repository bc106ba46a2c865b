"""A target whose model reads each matrix from the checkpoint when it needs it."""

import copy
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format
from drafthead.targets.loading.matrices import (
    FloatMatrix,
    StoredEmbedding,
    StoredLinear,
    StoredMatrix,
    StoredModule,
)
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError


class MappedTarget(Target):
    """`model` is the family's own forward in float32, on stored modules.

    That is exact and takes no memory, but is slow. It serves the probe, while the kernel decodes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        name: str,
        quantization: Format | None,
    ) -> None:
        super().__init__(model, tokenizer, name)
        self.dtype = torch.float32
        self.quantization = quantization
        self._embedding: StoredMatrix = model.get_input_embeddings().matrix
        self._lm_head: StoredMatrix = model.get_output_embeddings().matrix

    @property
    def matrices(self) -> set[StoredMatrix]:
        return {
            module.matrix for module in self.model.modules() if isinstance(module, StoredModule)
        }

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def embed(self, tokens: Tensor) -> Tensor:
        # Heads read the rows that they were trained on, which also spares quantizing them.
        rows = self._embedding.original(tokens.flatten())
        return rows.view(*tokens.shape, self._embedding.inputs)

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self._lm_head.original(tokens)

    def stock(self) -> Target:
        @cache  # so that tied weights stay tied
        def dequantized(matrix: StoredMatrix) -> nn.Parameter:
            return nn.Parameter(matrix.dequantized(), requires_grad=False)

        replacements: dict[nn.Module, nn.Module] = {}
        for module in self.model.modules():
            if not isinstance(module, StoredModule):
                continue
            matrix = module.matrix
            plain: nn.Module
            if isinstance(module, StoredLinear):
                plain = nn.Linear(matrix.inputs, matrix.outputs, device="meta")
                plain.register_parameter("bias", module.bias)
            else:
                plain = nn.Embedding(matrix.outputs, matrix.inputs, device="meta")
            plain.weight = dequantized(matrix)
            replacements[module] = plain
        model = copy_with(self.model, replacements)
        return Target(model, self.tokenizer, self.name).made_from(self)


def copy_with(
    model: PreTrainedModel, replacements: Mapping[nn.Module, nn.Module]
) -> PreTrainedModel:
    """A copy that has other modules in place of some, whose weights are therefore not copied."""
    already_copied = {id(old): new for old, new in replacements.items()}
    return copy.deepcopy(model, already_copied).eval()


def map_target(target: Target, quantization: Format | None) -> MappedTarget:
    """Shares the matrices of `target`, which is of the Llama shape and is left as it is."""
    model = target.model
    tables = {target.embedding, model.get_output_embeddings()}

    @cache  # so that tied weights stay tied
    def stored(weight: Tensor, format: Format | None) -> StoredMatrix:
        return FloatMatrix(weight, format)

    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            continue
        inputs = module.weight.shape[1]
        if quantization and inputs % BLOCK_SIZE:
            raise DraftheadError(
                f"cannot quantize {target.name}: {name} has {inputs} inputs, "
                f"and {quantization} needs a multiple of {BLOCK_SIZE}."
            )
        # Four bits cost the most accuracy in the embedding and the lm_head, so they keep eight.
        format = "int8" if quantization and module in tables else quantization
        matrix = stored(module.weight, format)
        if isinstance(module, nn.Linear):
            replacements[module] = StoredLinear(matrix, module.bias)
        else:
            replacements[module] = StoredEmbedding(matrix)

    mapped = copy_with(model, replacements).requires_grad_(False)
    mapped.config.dtype = torch.float32
    for weight in mapped.parameters():
        if weight.ndim == 1:
            weight.data = weight.data.float()
    return MappedTarget(mapped, target.tokenizer, target.name, quantization).made_from(target)
