"""From a name, a folder or a model object to a `Target`."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from drafthead._errors import DraftheadError, first_line, suggestion
from drafthead.targets.target import Target

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LOAD_ERRORS = (OSError, ValueError, KeyError, RuntimeError, SafetensorError, HFValidationError)


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DraftheadError(f"cannot use the device {device}: {first_line(error)}") from error


def default_dtype(device: torch.device) -> torch.dtype:
    # A plan may be for a GPU that this machine does not have.
    if device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return default_dtype(device)
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise DraftheadError(f"unknown dtype {name}. {suggestion(name, DTYPES)}")
    return DTYPES[name]


def is_gguf(source: object) -> bool:
    """Whether it names a GGUF file: a path, or `owner/name/file.gguf[@revision]` on the hub."""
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
    """`source` is a hub id or folder (of a model, or of a PEFT adapter, which is merged), or a loaded model."""
    if isinstance(source, torch.nn.Module):
        return _adopt(source, dtype, device, tokenizer, trust_remote_code)
    if is_gguf(source):
        raise DraftheadError(f"this needs the original model, not {source}. Name it with --target.")
    place = resolve_device(device)
    precision = resolve_dtype(dtype, place)
    with _loading(source) as (name, base):
        model = _load_model(base or name, precision, trust_remote_code)
        if base:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, name, torch_device="cpu").merge_and_unload()
    if tokenizer is None:
        tokenizer = _load_tokenizer([name, base] if base else [name], trust_remote_code)
    return Target(model.to(place).eval().requires_grad_(False), tokenizer, name)


def load_outline(source: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False) -> Target:
    """The target's shapes and tokenizer, as they would be on `device`. It reads no weights, and cannot be run."""
    with _loading(source) as (name, base):
        auto, config = _model_class(base or name, trust_remote_code)
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    with suppress(OSError):  # a model need not have one
        model.generation_config = GenerationConfig.from_pretrained(base or name)
    # Every weight is one zero, repeated. Tied weights stay tied.
    zeros = {w: torch.nn.Parameter(torch.zeros((), dtype=w.dtype).expand(w.shape), False) for w in model.parameters()}
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(module, key, zeros[weight])
    target = Target(model, _load_tokenizer([name, base] if base else [name], trust_remote_code), name)
    target.device = device
    return target


@contextmanager
def _loading(source: Any) -> Iterator[tuple[str, str | None]]:
    """Yields the model's full name, and that of its base if it is an adapter."""
    name = str(Path(source).resolve()) if Path(source).is_dir() else str(source)
    try:
        yield name, _adapter_base(name)
    except DraftheadError:
        raise
    except _LOAD_ERRORS as error:
        hint = "" if Path(name).is_dir() else "\nGive a folder or the hub id of a causal language model."
        raise DraftheadError(f"cannot load the model {source}: {first_line(error)}{hint}") from error


def _adapter_base(name: str) -> str | None:
    path = find_adapter_config_file(name)
    return str(json.loads(Path(path).read_text(encoding="utf-8"))["base_model_name_or_path"]) if path else None


def _model_class(name: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """With the model's config."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if config.is_encoder_decoder:
        raise DraftheadError(f"{name} is an encoder-decoder model; only decoder-only models can be drafted for.")
    wrapper = type(config) not in AutoModelForCausalLM._model_mapping and hasattr(config, "text_config")
    return AutoModelForImageTextToText if wrapper else AutoModelForCausalLM, config


def _load_model(name: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    model, report = _model_class(name, trust_remote_code)[0].from_pretrained(
        name, dtype=dtype, trust_remote_code=trust_remote_code, weights_only=True, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers fills these with random numbers
        raise DraftheadError(f"{name} is not a whole causal language model: it lacks {min(report['missing_keys'])}.")
    return model


def _load_tokenizer(names: list[str], trust_remote_code: bool) -> Any:
    """The first that loads. A model without one still takes token ids."""
    failure = None
    for name in filter(None, names):
        if Path(name).is_dir() and not any(
            file.name.startswith(("tokenizer", "vocab")) for file in Path(name).iterdir()
        ):
            continue
        try:
            return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        except (*_LOAD_ERRORS, TypeError, ImportError) as error:
            failure = f"cannot load the tokenizer of {name}, so only token ids will work: {first_line(error)}"
    if failure:
        warnings.warn(failure, stacklevel=2)
    return None


def _adopt(model: Any, dtype: Any, device: Any, tokenizer: Any, trust_remote_code: bool) -> Target:
    """The caller's model is used as it is: never cast, moved or rewritten."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise DraftheadError("adapters that add virtual tokens are not supported; LoRA and its kin are.")
        model = model.get_base_model()  # with the adapter's layers in place
    if not hasattr(model, "generate") or model.get_output_embeddings() is None:
        raise DraftheadError(f"{type(model).__name__} is not a causal language model; use AutoModelForCausalLM.")
    if dtype is not None and resolve_dtype(dtype, model.device) != model.dtype:
        raise DraftheadError(f"the model given is in {model.dtype}, not {dtype}. Cast it first, or leave out dtype.")
    if device is not None and resolve_device(device) != model.device:
        raise DraftheadError(f"the model given is on {model.device}, not {device}. Move it, or leave out device.")
    name = model.name_or_path
    if tokenizer is None:
        tokenizer = _load_tokenizer([name], trust_remote_code)
    return Target(model.eval(), tokenizer, name or type(model).__name__)
