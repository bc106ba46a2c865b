"""The model families that have a `DecoderSpec`, each with its reader."""

from collections.abc import Callable
from typing import Any

from torch import nn

from drafthead.targets.models.gemma import read_gemma3, read_gemma4
from drafthead.targets.models.lfm2 import read_lfm2
from drafthead.targets.models.llama import read_llama
from drafthead.targets.models.parts import Names, Unsupported, module_names
from drafthead.targets.models.qwen import read_qwen3_5, read_qwen3_moe
from drafthead.targets.models.rotary import length_threshold
from drafthead.targets.models.spec import DecoderSpec

# By the model type of transformers' text decoder. Each takes that, and the name of each module.
READERS: dict[str, Callable[[Any, Names], DecoderSpec]] = {
    "gemma3_text": read_gemma3,
    "gemma4_text": read_gemma4,
    "gemma4_unified_text": read_gemma4,
    "lfm2": read_lfm2,
    "llama": read_llama,
    "ministral": read_llama,
    "mistral": read_llama,
    "phi3": read_llama,
    "qwen2": read_llama,
    "qwen3": read_llama,
    "qwen3_5_moe_text": read_qwen3_5,
    "qwen3_5_text": read_qwen3_5,
    "qwen3_moe": read_qwen3_moe,
    "smollm3": read_llama,
}


def read_spec(decoder: Any, root: nn.Module) -> DecoderSpec | None:
    """Describes a transformers decoder, under the names that its weights have in `root`."""
    reader = READERS.get(decoder.config.model_type)
    if reader is None or length_threshold(decoder.config):
        return None
    try:
        return reader(decoder, module_names(root))
    except Unsupported:
        return None
