"""Loads a target to be run. Where the CPU kernel takes it, its matrices stay in their files."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from drafthead.targets.kernels.cpu.linear import packable_layers
from drafthead.targets.kernels.cpu.matrix import available
from drafthead.targets.kernels.cpu.quantize import FORMATS, Format
from drafthead.targets.kernels.cpu.stack import supports
from drafthead.targets.loading.checkpoint import load_tokenizer
from drafthead.targets.loading.file_tensors import safetensors_files
from drafthead.targets.loading.mapped import map_target
from drafthead.targets.loading.pretrained import is_gguf, load_meta_target, load_target
from drafthead.targets.loading.watch import FileWatch
from drafthead.targets.models.families import READERS
from drafthead.targets.target import Target
from drafthead.utils.device import resolve_device, resolve_dtype
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.hub import Location, hub_problem

Source = str | os.PathLike[str] | torch.nn.Module
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def open_target(
    source: Source,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Target:
    """Loads a target as `load_target` does, and also from a GGUF file or with quantized weights."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _named_tokenizer(tokenizer, trust_remote_code)
    format = _format(quantize)
    if format or is_gguf(source):
        _check_placement(dtype, device)
    if isinstance(source, torch.nn.Module):
        # A quantized target computes in float32, whatever the model that it is made from.
        target = load_target(
            source, None if format else dtype, device, tokenizer, trust_remote_code
        )
        if not format:
            return target
        _check_placement(dtype, target.device)
        return _mapped(target, format, FileWatch())
    if is_gguf(source):
        return _open_gguf(source, tokenizer, format)

    place = resolve_device("cpu" if format else device)
    if place.type != "cpu" or resolve_dtype(dtype, place) != torch.float32:
        return _in_memory(load_target(source, dtype, place, tokenizer, trust_remote_code))
    if format:  # refused before the weights are read
        open_meta_target(str(source), torch.float32, place, trust_remote_code, format)
    # In the dtype of the files, transformers maps the tensors and copies none.
    paths, stored_dtype = _stored_form(source)
    files = FileWatch(paths)
    target = load_target(source, stored_dtype, place, tokenizer, trust_remote_code)
    if format or (paths and _kernel_takes(target)):
        return _mapped(target, format, files)
    if target.dtype != torch.float32:
        target = load_target(source, torch.float32, place, target.tokenizer, trust_remote_code)
    return _in_memory(target)


def _in_memory(target: Target) -> Target:
    """Copies the weights that decoding reads, since on a CPU they may be views of their files."""
    if target.device.type == "cpu":
        packed = {layer.weight for layer in packable_layers(target.model)}
        for weight in target.model.parameters():
            is_copied_anyway = weight in packed and weight is not target.output_weight
            if type(weight) is torch.nn.Parameter and not is_copied_anyway:
                weight.data = weight.data.clone()
    return target


def open_meta_target(
    source: str,
    dtype: torch.dtype,
    device: torch.device,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Target:
    """Does `load_meta_target`, with the refusals of `open_target`."""
    if is_gguf(source):
        return open_target(source, dtype, device, quantize=quantize)
    meta_target = load_meta_target(source, dtype, device, trust_remote_code)
    format = _format(quantize)
    if format:
        _check_placement(dtype, device)
        return _mapped(meta_target, format, FileWatch())
    return meta_target


def _named_tokenizer(name: str | os.PathLike[str], trust_remote_code: bool) -> Any:
    tokenizer = load_tokenizer([Location.parse(name).pinned()], trust_remote_code)
    if tokenizer is None:
        raise DraftheadError(f"there is no tokenizer at {name}. Give a model's folder or hub id.")
    return tokenizer


def _format(quantize: str | None) -> Format | None:
    if quantize is None or quantize in FORMATS:
        return quantize
    raise DraftheadError(f"unknown quantization {quantize!r}. {suggestion(str(quantize), FORMATS)}")


def _check_placement(dtype: str | torch.dtype | None, device: str | torch.device | None) -> None:
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise DraftheadError(
            f"GGUF files and quantized weights run only on a CPU, not on {device}."
        )
    if resolve_dtype(dtype, torch.device("cpu")) != torch.float32:
        raise DraftheadError(
            f"a GGUF file or a quantized target computes in float32, not {dtype}. Leave out dtype."
        )
    if not available():
        raise DraftheadError(
            "GGUF files and quantized weights run only in the CPU kernel, which is not available. "
            "It needs a C++ compiler, and DRAFTHEAD_NATIVE must not be 0."
        )


def _kernel_takes(target: Target) -> bool:
    return bool(target.spec and target.in_one_piece and supports(target.spec))


def _check_shape(target: Target) -> None:
    if not _kernel_takes(target):
        family = target.model.config.model_type
        raise DraftheadError(
            f"cannot quantize {target.name} ({family}): the CPU kernel runs only "
            f"{', '.join(READERS)} models with plain linear layers, their usual activation "
            "and a RoPE that does not change with the length."
        )


def _mapped(target: Target, format: Format | None, files: FileWatch) -> Target:
    _check_shape(target)
    return map_target(target, format, files)


def _stored_form(source: str | os.PathLike[str]) -> tuple[list[Path], torch.dtype]:
    """Returns a checkpoint's files if the kernel may run it as it is, and the dtype to load it in."""
    # `load_target` meets the same faults, and explains them.
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):
        location = Location.parse(source).pinned()
        config = location.file("config.json")
        # An adapter is merged in float32.
        is_whole = config and not location.optional_file("adapter_config.json")
        if config and is_whole and _text_model_type(config) in READERS:
            paths = safetensors_files(location)
            dtypes = set()
            for path in paths:
                with safe_open(path, "pt") as file:
                    tensors = map(file.get_slice, file.keys())
                    dtypes |= {one.get_dtype() for one in tensors if len(one.get_shape()) > 1}
            half = _HALF_DTYPES.get(dtypes.pop()) if len(dtypes) == 1 else None
            return paths, half or torch.float32
    return [], torch.float32


def _text_model_type(config: Path) -> str:
    values = json.loads(config.read_bytes())
    return str((values.get("text_config") or values)["model_type"])


def _open_gguf(
    source: str | os.PathLike[str], tokenizer: PreTrainedTokenizerBase | None, format: Format | None
) -> Target:
    try:
        from drafthead.targets.loading.gguf.header import part_names
        from drafthead.targets.loading.gguf.model import read_gguf
    except ModuleNotFoundError as error:
        raise DraftheadError(
            f"{source} needs the gguf package: pip install 'drafthead[gguf]'"
        ) from error
    location = Location.parse(source)
    # Not the real path: in the hub's cache that is a blob, whose name does not end in .gguf.
    named = Path(source).expanduser().absolute()
    is_on_hub = not location.local and location.subfolder
    paths = []
    for part in part_names(location.subfolder if is_on_hub else str(named)):
        try:
            path = replace(location, subfolder="").file(part) if is_on_hub else Path(part)
        except OSError as error:
            raise DraftheadError(f"cannot load {source}: {hub_problem(error)}") from error
        if path is None or not path.is_file():
            missing = replace(location, subfolder=part) if is_on_hub else part
            raise DraftheadError(f"there is no file {missing}.")
        paths.append(path)
    return read_gguf(paths, str(location if is_on_hub else named), tokenizer, format)
