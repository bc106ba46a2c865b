"""A target without its layers, for training on hidden states that a server computes."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.loading.file_tensors import bare_name
from drafthead.targets.loading.stored_files import is_adapter
from drafthead.targets.models.parts import module_names
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location, hub_problem

_SINGLE = "model.safetensors"
_OLD_NAMES = {"lm_head.weight": "embed_out.weight"}  # which transformers renames at load
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class TablesOnlyTarget(HFTarget):
    """Holds the embedding, the final norm and the lm_head. Its other weights are only shapes."""

    sampled_weights = ()

    def __init__(self, meta_target: Target) -> None:
        super().__init__(meta_target.model, meta_target.tokenizer, meta_target.name)
        self.device = meta_target.device
        self.revision = meta_target.revision
        self.stored_at = meta_target.stored_at
        if is_adapter(self):
            raise DraftheadError(
                f"{self.name} is an adapter. Merge it into its model, and give that to the server "
                "and to --target."
            )
        self._lm_head: nn.Module = self.model.get_output_embeddings()
        norms = [
            module
            for module in self.decoder.children()
            if "Norm" in type(module).__name__
            and all(weight.shape == (self.hidden_size,) for weight in module.parameters())
        ]
        if not norms:
            raise DraftheadError(f"{self.name} has no final norm, so it needs a local teacher.")
        self._norm: nn.Module = norms[-1]
        self._tables = nn.ModuleList([self.embedding, self._norm, self._lm_head])

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._tables.parameters())

    def load_tables(self) -> None:
        """Reads those weights, and downloads no shard but the ones that hold them."""
        names = module_names(self.model)
        aliases: dict[nn.Parameter, list[str]] = {}  # tied weights have two names
        for module in self._tables:
            for name, weight in module.named_parameters(names[module]):
                aliases.setdefault(weight, []).append(name)
        parsed = Location.parse(self.name)
        location = Location(parsed.repository, parsed.subfolder, self.revision, parsed.local)
        try:
            shards = _shards_by_tensor(location)
            for weight, wanted in aliases.items():
                weight.data = self._read(location, shards, wanted, weight).to(
                    self.device, self.dtype, copy=True
                )
        except DraftheadError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise DraftheadError(f"cannot load {self.name}: {hub_problem(error)}") from error
        self._tables.to(self.device).eval()

    def _read(
        self, location: Location, shards: dict[str, str], names: list[str], like: Tensor
    ) -> Tensor:
        prefix = f"{self.model.base_model_prefix}."
        keys = {bare_name(key.removeprefix(prefix)): key for key in shards}
        found = [keys.get(bare_name(name.removeprefix(prefix))) for name in names]
        found += [keys.get(_OLD_NAMES.get(name, "")) for name in names]
        key = next(filter(None, found), None)
        if key is None:
            raise DraftheadError(f"cannot load {self.name}: its files lack {names[0]}.")
        with safe_open(_existing(location, shards[key]), "pt") as file:
            stored: Tensor = file.get_tensor(key)
        if stored.dtype not in _FLOATS or stored.shape != like.shape:
            raise DraftheadError(
                f"{key} of {self.name} is quantized, or does not fit its config. Give the original "
                "model as --target. The server may still run this one."
            )
        return stored

    @torch.no_grad()
    def final_state(self, residual: Tensor) -> Tensor:
        """Applies the final norm to the last layer's output."""
        state: Tensor = self._norm(residual.to(self.device, self.dtype))
        return state

    @torch.no_grad()
    def logits(self, residual: Tensor) -> Tensor:
        """Turns the last layer's output into logits, scaled and capped as the family does it."""
        logits: Tensor = self._lm_head(self.final_state(residual)).float()
        logits *= getattr(self.config, "logit_scale", None) or 1
        logits /= getattr(self.config, "logits_scaling", None) or 1
        cap = getattr(self.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits


def _existing(location: Location, name: str) -> Path:
    if path := location.file(name):
        return path
    raise DraftheadError(f"cannot load {location}: it has no file {name}.")


def _shards_by_tensor(location: Location) -> dict[str, str]:
    if index := location.optional_file(f"{_SINGLE}.index.json"):
        return dict(json.loads(index.read_bytes())["weight_map"])
    with safe_open(_existing(location, _SINGLE), "pt") as file:
        return dict.fromkeys(file.keys(), _SINGLE)
