"""A target for the CPU kernel, whose matrices stay in their files until they are packed."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format
from drafthead.targets.loading.matrices import (
    FloatMatrix,
    StoredEmbedding,
    StoredLinear,
    StoredMatrix,
    StoredModule,
)
from drafthead.targets.loading.watch import FileWatch
from drafthead.targets.models.spec import DecoderSpec
from drafthead.targets.target import Target, WeightSample
from drafthead.utils.errors import DraftheadError

Weights = Mapping[str, StoredMatrix | Tensor]  # by their names in transformers


@dataclass(frozen=True)
class Description:
    """What transformers has made of a model's config."""

    name: str
    spec: DecoderSpec
    context: int
    quantization: Format | None


class MappedTarget(Target):
    """Decodes from packed copies alone, so that it does not depend on its files while it does.

    `model` is the family's own forward in float32, on stored modules. That is exact and takes no
    memory, but is slow. It serves the probe.
    """

    spec: DecoderSpec
    dtype = torch.float32
    device = torch.device("cpu")
    in_one_piece = True

    def __init__(
        self,
        description: Description,
        weights: Weights,
        files: FileWatch,
        tokenizer: Any,
        generation_config: Any,
        load_model: Callable[[], Any],
    ) -> None:
        super().__init__(tokenizer, description.name)
        spec = description.spec
        assert spec.embedding and spec.lm_head
        self.description = description
        self.weights = weights
        self.files = files
        self.generation_config = generation_config
        self._load_model = load_model
        self._embedding_name = spec.embedding
        self._lm_head_name = spec.lm_head
        self.spec = spec
        self.quantization = description.quantization
        self.context = description.context
        self.hidden_size = spec.hidden_size
        self.num_layers = len(spec.layers)
        self.vocab_size = self._matrix(spec.lm_head).outputs

    @classmethod
    def of(
        cls, model: Any, tokenizer: Any, name: str, quantization: Format | None, files: FileWatch
    ) -> Self:
        """Makes the target of a model whose matrices are stored modules."""
        described = HFTarget(model, tokenizer, name)
        assert described.spec
        weights = dict(model.named_parameters(remove_duplicate=False))
        for prefix, module in model.named_modules():
            if isinstance(module, StoredModule):
                weights[f"{prefix}.weight"] = module.matrix
        description = Description(name, described.spec, described.context, quantization)
        return cls(description, weights, files, tokenizer, model.generation_config, lambda: model)

    @cached_property
    def model(self) -> Any:
        self.files.check()
        model = self._load_model()
        model.generation_config = self.generation_config
        return model

    def _matrix(self, name: str) -> StoredMatrix:
        self.files.check()
        matrix = self.weights[f"{name}.weight"]
        assert isinstance(matrix, StoredMatrix)
        return matrix

    @cached_property
    def nbytes(self) -> int:
        return sum(self._matrix(name).nbytes for name in self.spec.matrices)

    @property
    def precision(self) -> str:
        matrices = [one for one in self.weights.values() if isinstance(one, StoredMatrix)]
        widened = sorted({matrix.widened_from for matrix in matrices if matrix.widened_from})
        remark = f" (with its {' and '.join(widened)} tensors as int8)" if widened else ""
        return super().precision + remark

    @cached_property
    def _original_embedding(self) -> StoredMatrix:
        matrix = self._matrix(self._embedding_name)
        return matrix.in_memory() if self.files.paths else matrix

    def embed(self, tokens: Tensor) -> Tensor:
        if not self.quantization:
            return self.packed(self._embedding_name).rows(tokens)
        # Heads read the rows that they were trained on.
        return self._original_embedding.original(tokens.flatten()).view(*tokens.shape, -1)

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self._matrix(self._lm_head_name).original(tokens)

    def sample_weights(self) -> WeightSample:
        names = [self._lm_head_name, *self.spec.layers[-1].matrices[:3]]
        matrices = [self._matrix(name) for name in names]
        rows = [self.output_rows(torch.tensor([self.vocab_size // 2]))]
        rows += [matrix.original(slice(1)) for matrix in matrices[1:]]
        blocks = torch.cat([row[:, :BLOCK_SIZE] for row in rows])
        error = float(blocks.abs().max()) * max(matrix.error for matrix in matrices)
        return WeightSample(blocks[:, :4].flatten().tolist(), error)

    def vector(self, name: str) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        assert isinstance(weight, Tensor)
        return weight

    def _pack(self, name: str) -> Matrix:
        bias = self.weights.get(f"{name}.bias")
        assert not isinstance(bias, StoredMatrix)
        return Matrix(self._matrix(name).read(), bias)

    def as_hf(self) -> Target:
        self.files.check()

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
        return HFTarget(model, self.tokenizer, self.name).made_from(self)


def copy_with(model: Any, replacements: Mapping[nn.Module, nn.Module]) -> Any:
    """Copies a model with other modules in place of some, whose weights are so not copied."""
    already_copied = {id(old): new for old, new in replacements.items()}
    return copy.deepcopy(model, already_copied).eval()


def matrix_format(quantization: Format | None, is_table: bool) -> Format | None:
    """Keeps eight bits in the embedding and the lm_head, where four cost the most accuracy."""
    return "int8" if quantization and is_table else quantization


def map_target(target: Target, quantization: Format | None, files: FileWatch) -> MappedTarget:
    """Makes a target that shares the matrices of `target`, which is left as it is."""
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
        matrix = stored(module.weight, matrix_format(quantization, is_table=module in tables))
        if isinstance(module, nn.Linear):
            replacements[module] = StoredLinear(matrix, module.bias)
        else:
            replacements[module] = StoredEmbedding(matrix)

    mapped = copy_with(model, replacements).requires_grad_(False)
    mapped.config.dtype = torch.float32
    for weight in mapped.parameters():
        if weight.ndim == 1:
            weight.data = weight.data.float()
    return MappedTarget.of(mapped, target.tokenizer, target.name, quantization, files).made_from(
        target
    )
