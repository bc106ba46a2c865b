"""A target whose weights are those of a transformers model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.targets.kernels.cpu.matrix import Matrix
from drafthead.targets.loading.stored_modules import StoredModule
from drafthead.targets.models.families import read_spec
from drafthead.targets.models.parts import module_names, named_rows, named_weight
from drafthead.targets.models.rotary import rope_settings
from drafthead.targets.models.spec import DecoderSpec
from drafthead.targets.models.windows import usable_context
from drafthead.targets.target import Target, WeightSample

_UNLIMITED = 1 << 20


class HFTarget(Target):
    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        super().__init__(tokenizer, name)
        self.model = model
        self.generation_config = getattr(model, "generation_config", None)
        self.dtype = model.dtype
        self.device = model.device
        self.hidden_size = self.config.hidden_size
        self.vocab_size = self.output_weight.shape[0]
        self.num_layers = len(self.layers)
        self.context = usable_context(self.decoder, self.config, _context_length(self.config), name)

    @cached_property
    def spec(self) -> DecoderSpec | None:  # type: ignore[override]
        """The description of its layers, if its family has a reader and its modules are plain."""
        spec = read_spec(self.decoder, self.model)
        if spec is None:
            return None
        names = module_names(self.model)
        lm_head = self.model.get_output_embeddings()
        modules = dict(self.model.named_modules())
        # Routers and stacked experts have modules of their own family, and embeddings may scale.
        linears = {modules.get(name) for name in {*spec.matrices} - {*spec.routers, *spec.tables}}
        for module in filter(None, [lm_head, *linears]):
            if type(module) is not nn.Linear and not isinstance(module, StoredModule):
                return None
        if not isinstance(self.embedding, nn.Embedding | StoredModule):
            return None
        tied = lm_head.weight is self.embedding.weight and lm_head.bias is None
        return replace(
            spec,
            embedding=names[self.embedding],
            lm_head=names[self.embedding if tied else lm_head],
        )

    def vector(self, name: str) -> Tensor:
        return named_weight(self.model, name)[0].detach()

    def _pack(self, name: str, rows: slice) -> Matrix:
        return Matrix(*named_rows(self.model, name, rows))

    @property
    def in_one_piece(self) -> bool:  # type: ignore[override]
        return all(
            type(weight) is nn.Parameter and weight.device == self.device
            for weight in self.model.parameters()
        )

    @property
    def sampled_weights(self) -> tuple[str, ...]:
        """The names of those that `sample_weights` reads, beside the lm_head."""
        last = self.layers[-1]
        weights = last.named_parameters(module_names(self.model)[last])
        return tuple(name for name, weight in weights if weight.ndim > 1)[:3]

    def sample_weights(self) -> WeightSample:
        matrices = map(self.model.get_parameter, self.sampled_weights)
        rows = [self.output_weight[self.vocab_size // 2], *(one.flatten() for one in matrices)]
        return WeightSample([value for row in rows for value in row[:4].tolist()], 0)

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def embed(self, tokens: Tensor) -> Tensor:
        # Through the module, since some families scale what they look up.
        with torch.no_grad():
            embedded: Tensor = self.embedding(tokens)
        return embedded

    def output_rows(self, tokens: Tensor) -> Tensor:
        return self.output_weight.detach()[tokens.to(self.output_weight.device)]


def _context_length(config: Any) -> int:
    """Returns the most tokens of a prompt and its answer together.

    Scaled RoPE may reach further than `max_position_embeddings` says.
    """
    stated = (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "max_seq_len", None)
        or _UNLIMITED
    )
    reach = [
        (settings.get("original_max_position_embeddings") or stated) * (settings.get("factor") or 1)
        for settings in rope_settings(config)
        if settings.get("rope_type") in ("dynamic", "yarn")
    ]
    return int(max([stated, *reach]))
