"""The model families that have a `DecoderSpec`, each with its reader."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from drafthead.targets.models.llama import read_llama
from drafthead.targets.models.spec import DecoderSpec

# Takes transformers' decoder and the name of each module. None is a variant that no spec describes.
Reader = Callable[[Any, Mapping[nn.Module, str]], DecoderSpec | None]
READERS: dict[str, Reader] = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], read_llama)


def module_names(root: nn.Module) -> dict[nn.Module, str]:
    return {module: name for name, module in root.named_modules()}


def read_spec(decoder: Any, root: nn.Module) -> DecoderSpec | None:
    """Describes a transformers decoder, under the names that its weights have in `root`."""
    reader = READERS.get(decoder.config.model_type)
    return reader(decoder, module_names(root)) if reader else None
