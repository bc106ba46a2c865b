"""DeepSeek-V3's multi-token prediction module, on a decoder layer of the target's own type."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from drafthead.heads.base import AutoregressiveHead
from drafthead.heads.config import HeadConfig, require_final_tap
from drafthead.heads.layers import Attend, Norm, select
from drafthead.heads.options import MtpOptions
from drafthead.targets.target import Target

# Engines serve MTP for these only in vLLM's MiMo layout.
LLAMA_LIKE = ("llama", "mistral", "qwen2")


class _Module(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        # Imported late, since it needs transformers and other kinds' loaders import this module.
        from drafthead.targets.models.block import FamilyBlock

        super().__init__()
        hidden = config.target.hidden_size
        shape = config.layer
        self.enorm = Norm(hidden, shape.norm_epsilon)
        self.hnorm = Norm(hidden, shape.norm_epsilon)
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.block = FamilyBlock(config.block)  # with the final norm


class Mtp(AutoregressiveHead):
    Options = MtpOptions

    train_defaults: ClassVar = {"depth_decay": 0.6}  # FastMTP's weights

    @classmethod
    def configure(cls, config: HeadConfig, target: Target) -> HeadConfig:
        from drafthead.targets.models.block import family_config

        shape = config.layer
        llama = {
            "model_type": "llama",
            "hidden_size": target.hidden_size,
            "intermediate_size": shape.intermediate_size,
            "num_attention_heads": shape.num_heads,
            "num_key_value_heads": shape.num_kv_heads,
            "head_dim": shape.head_dim,
            "max_position_embeddings": shape.max_positions,
            "rms_norm_eps": shape.norm_epsilon,
            "rope_parameters": shape.rope_parameters,
        }
        options = dict(config.options)
        if options["zero_first_embedding"] is None:
            options["zero_first_embedding"] = target.config.model_type in LLAMA_LIKE
        return replace(config, block=family_config(target) or llama, options=options)

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        require_final_tap(config)
        self.options.check_layers(self.options.modules)
        self.layers = nn.ModuleList(_Module(config) for _ in range(self.options.modules))
        self.cascade = self.options.modules > 1
        self.max_depth = self.options.modules if self.cascade else None

    def forward(
        self,
        embedded: Tensor,
        state: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None,
        depth: int,
    ) -> Tensor:
        index = depth if self.cascade else 0
        module = self.layers[index]
        assert isinstance(module, _Module)
        if self.options.zero_first_embedding:
            embedded = embedded * (positions != 0)[..., None]
        x = module.eh_proj(torch.cat([module.enorm(embedded), module.hnorm(state)], -1))
        if keep is None:
            return module.block.run(x, positions, lambda *qkv: attend(index, *qkv))
        keys, values = module.block.keys_values(x, positions)
        return module.block.run(
            select(x, keep), select(positions, keep), lambda q, k, v: attend(index, q, keys, values)
        )
