"""Makes a `Target` of a hub id, a folder or a model object, through transformers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import GenerationConfig, PreTrainedTokenizerBase

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.loading import checkpoint
from drafthead.targets.loading.adapters import Adapter, unwrapped
from drafthead.targets.loading.watch import ModelWatch
from drafthead.targets.target import Target
from drafthead.utils.device import resolve_device, resolve_dtype
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location, hub_problem


def is_gguf(source: object) -> bool:
    """Returns whether it names a GGUF file: a path, or `owner/name/file.gguf[@revision]`."""
    if not isinstance(source, str | Path) or Path(source).is_dir():
        return False
    name = str(source).lower()
    return name.endswith(".gguf") or ".gguf@" in name


def load_target(
    source: Any,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Target:
    """Loads a model or a PEFT adapter, which is merged, or takes a model that is loaded already."""
    if isinstance(source, torch.nn.Module):
        return _adopt(source, dtype, device, tokenizer, trust_remote_code)
    if is_gguf(source):
        raise DraftheadError(f"this needs the original model, not {source}. Name it with --target.")
    place = resolve_device(device)
    precision = resolve_dtype(dtype, place)
    with _loading(source) as files:
        model = checkpoint.load_model(files.model, precision, trust_remote_code)
        if files.adapter:
            model = files.adapter.merged_into(model)
        if tokenizer is None:
            tokenizer = files.tokenizer(trust_remote_code)
    target = HFTarget(model.to(place).eval().requires_grad_(False), tokenizer, files.name)
    target.revision = files.location.revision
    target.stored_at = None if files.adapter else files.location
    return target


def load_meta_target(
    source: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False
) -> Target:
    """Loads the target's shapes and tokenizer, as they would be on `device`.

    It reads no weights, and cannot be run.
    """
    with _loading(source) as files:
        config = checkpoint.load_config(files.model, trust_remote_code)
        with init_empty_weights(include_buffers=False):  # RoPE's frequencies are buffers
            model = checkpoint.model_class(config).from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code
            )
            if files.adapter:
                files.adapter.resize(model)
        with suppress(OSError):  # a model need not have one
            options = checkpoint.hub_options(files.model)
            model.generation_config = GenerationConfig.from_pretrained(
                files.model.repository, **options
            )
        tokenizer = files.tokenizer(trust_remote_code)
    model.tie_weights()  # making them empty has parted them
    # Every weight is one zero, repeated. Tied weights stay tied.
    zeros = {
        w: torch.nn.Parameter(torch.zeros((), dtype=w.dtype).expand(w.shape), False)
        for w in model.parameters()
    }
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(module, key, zeros[weight])
    target = HFTarget(model, tokenizer, files.name)
    target.device = device
    target.revision = files.location.revision
    target.stored_at = None if files.adapter else files.location
    return target


@dataclass(frozen=True)
class _Files:
    name: str  # loads the same model again: a revision that was asked for is given as its commit
    location: Location
    adapter: Adapter | None

    @property
    def model(self) -> Location:
        return self.adapter.base if self.adapter else self.location

    def tokenizer(self, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
        locations = [self.location, self.adapter.base] if self.adapter else [self.location]
        return checkpoint.load_tokenizer(locations, trust_remote_code)


@contextmanager
def _loading(source: str | os.PathLike[str]) -> Iterator[_Files]:
    asked = Location.parse(source)
    hint = "\nGive a folder or the hub id of a causal language model."
    if str(source).endswith(".safetensors") and not Path(asked.repository).is_dir():
        raise DraftheadError(
            f"{source} is only a part of a model. Give its folder, {os.path.dirname(source) or '.'}"
        )
    if asked.local and not Path(asked.repository).is_dir():
        raise DraftheadError(f"cannot load the model {source}: there is no such folder.{hint}")
    try:
        with checkpoint.warnings_shown():
            location = asked.pinned()
            adapter = Adapter.find(location)
            if adapter and adapter.base.local and not Path(adapter.base.repository).is_dir():
                raise DraftheadError(
                    f"the adapter {source} is for {adapter.base}, and there is no such folder."
                )
            yield _Files(str(location if asked.revision else asked), location, adapter)
    except DraftheadError:
        raise
    except checkpoint.LOAD_ERRORS as error:
        cause = hub_problem(error)
        raise DraftheadError(
            f"cannot load the model {source}: {cause}{'' if asked.local else hint}"
        ) from error


def _adopt(model: Any, dtype: Any, device: Any, tokenizer: Any, trust_remote_code: bool) -> Target:
    """Takes the caller's model as it is: it is never cast, moved or rewritten."""
    if not hasattr(model, "generate") or model.get_output_embeddings() is None:
        raise DraftheadError(
            f"{type(model).__name__} is not a causal language model; use AutoModelForCausalLM."
        )
    model = unwrapped(model)
    if dtype is not None and resolve_dtype(dtype, model.device) != model.dtype:
        raise DraftheadError(
            f"the model given is in {model.dtype}, not {dtype}. Cast it first, or leave out dtype."
        )
    if device is not None and resolve_device(device) != model.device:
        raise DraftheadError(
            f"the model given is on {model.device}, not {device}. Move it, or leave out device."
        )
    name = model.name_or_path
    if tokenizer is None and name:
        location = Location.parse(name)
        if not location.local:
            location = replace(
                location, revision=getattr(model.config, "_commit_hash", None)
            ).pinned()
        tokenizer = checkpoint.load_tokenizer([location], trust_remote_code)
    target = HFTarget(model.eval(), tokenizer, name or type(model).__name__)
    target.watch = ModelWatch(model)
    return target
