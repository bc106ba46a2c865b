"""A target for the CPU kernel, whose matrices stay in their files until they are packed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE, Format
from drafthead.targets.loading.file_tensors import FileTensors
from drafthead.targets.loading.matrices import FloatMatrix, StoredMatrix
from drafthead.targets.loading.stored_modules import StoredModule, copy_with, part_of, stored_module
from drafthead.targets.loading.watch import FileWatch
from drafthead.targets.models.parts import module_names, named_weight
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
    quantization: str | None
    precision: str | None  # in words, where a GGUF file mixes formats
    sampled_weights: tuple[str, ...]
    vectors: tuple[str, ...]  # the names of the weights that are no matrices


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
        cls,
        model: Any,
        tokenizer: Any,
        name: str,
        quantization: str | None,
        files: FileWatch,
        precision: str | None = None,
    ) -> Self:
        """Makes the target of a model whose matrices are stored modules."""
        described = HFTarget(model, tokenizer, name)
        spec = described.spec
        assert spec
        prefixes = (f"{module_names(model)[described.decoder]}.", f"{spec.lm_head}.")
        tensors = model.state_dict(keep_vars=True)
        weights = {name: one for name, one in tensors.items() if name.startswith(prefixes)}
        for matrix in spec.matrices:
            part = part_of(model, matrix)
            is_stored = isinstance(part, StoredModule)
            weights[f"{matrix}.weight"] = (
                part.matrix if is_stored else FloatMatrix(part.weight, None)
            )
        vectors = tuple(name for name, one in weights.items() if isinstance(one, Tensor))
        description = Description(
            name,
            spec,
            described.context,
            quantization,
            precision,
            described.sampled_weights,
            vectors,
        )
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
        return self.description.precision or super().precision

    @property
    def is_from_gguf(self) -> bool:
        return any(path.suffix.lower() == ".gguf" for path in self.files.paths)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight. Stacked experts count as one tall matrix."""
        return {
            name: (one.outputs, one.inputs) if isinstance(one, StoredMatrix) else tuple(one.shape)
            for name, one in self.weights.items()
        }

    @cached_property
    def _original_embedding(self) -> StoredMatrix | None:
        """The rows that heads were trained on, if the packed ones are rounded from these."""
        matrix = self._matrix(self._embedding_name)
        if not (matrix.widened_from or (matrix.format and isinstance(matrix, FloatMatrix))):
            return None
        return matrix.in_memory() if self.files.paths else matrix

    def embed(self, tokens: Tensor) -> Tensor:
        if self.quantization and (original := self._original_embedding):
            rows = original.original(tokens.flatten()).view(*tokens.shape, -1)
        else:
            rows = self.packed(self._embedding_name).rows(tokens)
        scale = self.spec.embedding_scale
        return rows if scale == 1 else rows * scale

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self._matrix(self._lm_head_name).original(tokens)

    def sample_weights(self) -> WeightSample:
        rows = [self.output_rows(torch.tensor([self.vocab_size // 2]))[0]]
        error = self._matrix(self._lm_head_name).error
        for name in self.description.sampled_weights:
            weight = self.weights[name]
            if isinstance(weight, StoredMatrix):
                error = max(error, weight.error)
                weight = weight.original(slice(1))
            rows.append(weight.flatten())
        peak = max(float(row[:BLOCK_SIZE].abs().max()) for row in rows)
        return WeightSample([value for row in rows for value in row[:4].tolist()], peak * error)

    def vector(self, name: str) -> Tensor:
        weight = self.weights.get(f"{name}.weight", self.weights.get(name))
        assert isinstance(weight, Tensor)
        return weight

    def _pack(self, name: str, rows: slice) -> Matrix:
        bias = self.weights.get(f"{name}.bias")
        assert not isinstance(bias, StoredMatrix)
        return self._matrix(name).packed(rows, None if bias is None else bias[rows])

    def as_hf(self) -> Target:
        self.files.check()

        @cache  # so that tied weights stay tied
        def dequantized(matrix: StoredMatrix) -> nn.Parameter:
            return nn.Parameter(matrix.dequantized(), requires_grad=False)

        replacements = {
            name: module.plain(dequantized(module.matrix))
            for name, module in self.model.named_modules()
            if isinstance(module, StoredModule)
        }
        model = copy_with(self.model, replacements)
        return HFTarget(model, self.tokenizer, self.name).made_from(self)


def matrix_format(spec: DecoderSpec, name: str, quantization: Format | None) -> Format | None:
    """Keeps eight bits in embeddings and the lm_head, where four cost the most accuracy."""
    if quantization is None or name in spec.routers:
        return None
    return "int8" if name in spec.tables else quantization


def map_target(target: Target, quantization: Format | None, files: FileWatch) -> MappedTarget:
    """Makes a target that shares the matrices of `target`, which is left as it is."""
    model = target.model
    spec = target.spec
    assert spec
    in_files = FileTensors(files.paths)

    def stored(name: str) -> StoredMatrix:
        weight, _ = named_weight(model, name)
        if quantization and weight.shape[-1] % BLOCK_SIZE:
            raise DraftheadError(
                f"cannot quantize {target.name}: {name} has {weight.shape[-1]} inputs, "
                f"and {quantization} needs a multiple of {BLOCK_SIZE}."
            )
        format = matrix_format(spec, name, quantization)
        # Where transformers has stacked experts, its copy of them can go.
        return (weight.ndim == 3 and in_files.experts(name, format)) or FloatMatrix(weight, format)

    decoder = f"{module_names(model)[target.decoder]}."

    def in_float32(name: str, weight: Tensor) -> Tensor:
        if not name.startswith(decoder):  # a vision tower is loaded apart, if it is needed
            return weight
        # Files keep a few vectors in float32, which loading has rounded to the matrices' dtype.
        exact = in_files.get(name)
        is_same = exact is not None and torch.equal(exact.to(weight.dtype), weight)
        return (exact if exact is not None and is_same else weight).to(torch.float32, copy=True)

    matrices = {name: stored(name) for name in spec.matrices if name not in spec.routers}
    assert spec.lm_head
    matrices[module_names(model)[model.get_output_embeddings()]] = matrices[spec.lm_head]
    replacements = {
        name: stored_module(part_of(model, name), matrix, named_weight(model, name)[1])
        for name, matrix in matrices.items()
    }
    mapped = copy_with(model, replacements, in_float32)
    mapped.config.dtype = torch.float32
    return MappedTarget.of(mapped, target.tokenizer, target.name, quantization, files).made_from(
        target
    )
