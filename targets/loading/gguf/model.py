"""Builds a transformers model on the tensors of a GGUF file, and a target on that model."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from drafthead.targets.loading.gguf.config import generation_config, model_config, weight_format
from drafthead.targets.loading.gguf.header import read_header
from drafthead.targets.loading.gguf.matrix import GgufMatrix
from drafthead.targets.loading.gguf.tensors import ROPE_DIVISORS, read_weights
from drafthead.targets.loading.gguf.tokenizer import build_tokenizer
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.stored_modules import stored_module
from drafthead.targets.loading.watch import FileWatch
from drafthead.utils.errors import DraftheadError


def read_gguf(path: Path, name: str, tokenizer: PreTrainedTokenizerBase | None) -> MappedTarget:
    """Returns the file's target, whose matrices stay mapped. `tokenizer` replaces the file's."""
    try:
        files = FileWatch([path])
        header = read_header(path)
        format = weight_format(header)
        config = model_config(header)
        model = _build_model(config, read_weights(header, config))
        model.generation_config.update(**generation_config(header))
        if tokenizer is None:
            tokenizer = build_tokenizer(header)
    except (ValueError, StrictDataclassError) as error:
        raise DraftheadError(f"cannot load {name}: {error}") from error
    return MappedTarget.of(model, tokenizer, name, format, files)


def _build_model(
    config: dict[str, Any], weights: dict[str, GgufMatrix | Tensor]
) -> PreTrainedModel:
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.float32
        )
    for name, module in list(model.named_modules()):
        weight = weights.get(f"{name}.weight")
        bias = weights.get(f"{name}.bias")
        assert not isinstance(bias, GgufMatrix)
        if isinstance(weight, Tensor):
            module.weight = nn.Parameter(weight)
        elif weight is not None:
            model.set_submodule(name, stored_module(module, weight, bias))
    if ROPE_DIVISORS in weights:
        model.get_decoder().rotary_emb.inv_freq /= weights[ROPE_DIVISORS]
    return model.eval().requires_grad_(False)
