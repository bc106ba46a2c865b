"""Builds a transformers model on the tensors of a GGUF file, and a target on that model."""

import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerBase

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.kernels.cpu.stack import supports
from drafthead.targets.loading.gguf.architectures import ROPE_DIVISORS
from drafthead.targets.loading.gguf.config import generation_config, model_config
from drafthead.targets.loading.gguf.header import Header, read_parts
from drafthead.targets.loading.gguf.keys import Keys
from drafthead.targets.loading.gguf.tensors import TensorReader, Weight
from drafthead.targets.loading.gguf.tokenizer import build_tokenizer
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.matrices import StoredMatrix
from drafthead.targets.loading.stored_modules import part_of, replace_part, stored_module
from drafthead.targets.loading.watch import FileWatch
from drafthead.targets.models.spec import DecoderSpec
from drafthead.utils.errors import DraftheadError


def read_gguf(
    paths: list[Path], name: str, tokenizer: PreTrainedTokenizerBase | None, format: Format | None
) -> MappedTarget:
    """Returns the target in a file's parts, whose matrices stay mapped.

    `tokenizer` replaces the file's, and `format` quantizes a file of floats.
    """
    try:
        files = FileWatch(paths)
        header = read_parts(paths)
        model = _empty_model(model_config(header))
        spec = HFTarget(model, None, name).spec
        if not spec or not supports(spec):
            raise DraftheadError("the CPU kernel does not run layers of its sizes.")
        reader = TensorReader(header, spec, format)
        _fill(model, spec, reader.read_all(_shapes(model, spec)))
        if ROPE_DIVISORS in reader.unused and model.config.model_type == "llama":
            frequencies = model.model.rotary_emb.inv_freq
            frequencies /= reader.floats(ROPE_DIVISORS, len(frequencies))
        if stray := [one for one in reader.unused if not _may_be_unused(one, header, spec)]:
            raise DraftheadError(
                f"it has the tensor {min(stray):.80}, which a {model.config.model_type} model "
                "does not use."
            )
        if format not in (None, reader.quantization):
            raise DraftheadError(f"it is already in {reader.quantization}, not {format}.")
        model.generation_config.update(**generation_config(header))
        if tokenizer is None:
            tokenizer = build_tokenizer(header)
    except (ValueError, StrictDataclassError) as error:
        raise DraftheadError(f"cannot load {name}: {error}") from error
    return MappedTarget.of(model, tokenizer, name, reader.quantization, files, reader.precision)


def _empty_model(config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.float32
        )
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # with real frequencies
    return model.eval().requires_grad_(False)


def _shapes(model: Any, spec: DecoderSpec) -> dict[str, torch.Size]:
    """Lists the weights by their names in a `MappedTarget`."""
    matrices = set(spec.matrices)
    return {
        f"{name}.weight" if name in matrices else name: weight.shape
        for name, weight in model.state_dict().items()
        if name != "lm_head.weight" or spec.lm_head == "lm_head"
    }


def _fill(model: Any, spec: DecoderSpec, weights: dict[str, Weight]) -> None:
    tensors = {name: one for name, one in weights.items() if isinstance(one, Tensor)}
    sources = {name: name for name in spec.matrices} | {"lm_head": spec.lm_head}
    for name, source in sources.items():
        matrix = weights[f"{source}.weight"]
        assert isinstance(matrix, StoredMatrix)
        if name in spec.routers:
            tensors[f"{name}.weight"] = matrix.data
        else:
            bias = tensors.pop(f"{name}.bias", None)
            replace_part(model, name, stored_module(part_of(model, name), matrix, bias))
    model.load_state_dict(tensors, strict=False, assign=True)


def _may_be_unused(name: str, header: Header, spec: DecoderSpec) -> bool:
    """Knows MTP modules, and what Gemma 4's files keep for layers that read another's keys."""
    keys = Keys(header)
    found = re.match(r"blk\.(\d+)\.(attn_[kv][._])?", name)
    if not found:
        return name == ROPE_DIVISORS and keys.prefix == "gemma4"  # its config holds them
    attention = spec.attentions.get(int(found[1]))
    reads_others = attention is not None and attention.kv_from is not None
    is_mtp = len(spec.layers) <= int(found[1]) < keys.get("block_count", int)
    return is_mtp or bool(found[2] and reads_others)
