"""Loads a target to be run. Where the CPU kernel takes it, its matrices stay in their files."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedTokenizerBase

from drafthead.targets.kernels.cpu.matrix import available
from drafthead.targets.kernels.cpu.quantize import FORMATS, Format
from drafthead.targets.kernels.cpu.stack import supports
from drafthead.targets.loading.mapped import map_target
from drafthead.targets.loading.pretrained import (
    is_gguf,
    load_outline,
    load_target,
    resolve_device,
    resolve_dtype,
)
from drafthead.targets.models.families import READERS
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.hub import Location, hub_problem

Source = str | os.PathLike[str] | torch.nn.Module
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def open_target(
    source: Source,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Target:
    """As `load_target`, and also takes a GGUF file.

    Quantizing never falls back to other weights.
    """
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
        return _mapped(target, format)
    if is_gguf(source):
        return _open_gguf(source, tokenizer, format)

    place = resolve_device("cpu" if format else device)
    if place.type != "cpu" or resolve_dtype(dtype, place) != torch.float32:
        return load_target(source, dtype, place, tokenizer, trust_remote_code)
    if format:  # refused before the weights are read
        open_outline(str(source), torch.float32, place, trust_remote_code, format)
    # In the dtype of the files, transformers maps the tensors and copies none.
    target = load_target(source, _stored_dtype(source), place, tokenizer, trust_remote_code)
    if target.dtype == torch.float32 and not format:
        return target
    if format or _kernel_takes(target):
        return _mapped(target, format)
    return load_target(source, torch.float32, place, target.tokenizer, trust_remote_code)


def open_outline(
    source: str,
    dtype: torch.dtype,
    device: torch.device,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Target:
    """As `load_outline`, with the refusals of `open_target`."""
    if is_gguf(source):
        return open_target(source, dtype, device, quantize=quantize)
    outline = load_outline(source, dtype, device, trust_remote_code)
    format = _format(quantize)
    if format:
        _check_placement(dtype, device)
        return _mapped(outline, format)
    return outline


def _format(quantize: str | None) -> Format | None:
    if quantize is None or quantize in FORMATS:
        return quantize
    raise DraftheadError(f"unknown quantization {quantize!r}. {suggestion(str(quantize), FORMATS)}")


def _check_placement(dtype: str | torch.dtype | None, device: str | torch.device | None) -> None:
    if device is not None and str(device).partition(":")[0] != "cpu":
        raise DraftheadError(f"quantized weights run only on a CPU, not on {device}.")
    if resolve_dtype(dtype, torch.device("cpu")) != torch.float32:
        raise DraftheadError(
            f"a quantized target computes in float32, not {dtype}. Leave out dtype."
        )
    if not available():
        raise DraftheadError(
            "quantized weights run only in the CPU kernel, which is not available. "
            "It needs a C++ compiler, and DRAFTHEAD_NATIVE must not be 0."
        )


def _kernel_takes(target: Target) -> bool:
    return bool(target.spec and target.in_one_piece and supports(target.spec))


def _check_shape(target: Target) -> None:
    if not _kernel_takes(target):
        family = target.model.config.model_type
        raise DraftheadError(
            f"cannot quantize {target.name} ({family}): the CPU kernel runs only "
            f"{', '.join(READERS)} models with plain linear layers, SiLU "
            "and a RoPE that does not change with the length."
        )


def _mapped(target: Target, format: Format | None) -> Target:
    _check_shape(target)
    return map_target(target, format)


def _stored_dtype(source: str | os.PathLike[str]) -> torch.dtype:
    """The half precision of all of a checkpoint's tensors if the kernel may run it, or float32."""
    # `load_target` meets the same faults, and explains them.
    with suppress(OSError, ValueError, KeyError, TypeError, SafetensorError):
        location = Location.parse(source).pinned()
        config = location.file("config.json")
        # An adapter is merged in float32.
        if config is None or _optional_file(location, "adapter_config.json"):
            return torch.float32
        if json.loads(config.read_bytes())["model_type"] not in READERS:
            return torch.float32
        dtypes = set()
        for path in _safetensors_files(location):
            with safe_open(path, "pt") as file:
                # Old checkpoints store RoPE's frequencies, which transformers computes anew.
                names = [name for name in file.keys() if not name.endswith("inv_freq")]  # noqa: SIM118
                dtypes |= {file.get_slice(name).get_dtype() for name in names}
        if len(dtypes) == 1:
            return _HALF_DTYPES.get(dtypes.pop(), torch.float32)
    return torch.float32


def _optional_file(location: Location, name: str) -> Path | None:
    """Offline or behind a mirror, a file that does not exist looks like one out of reach."""
    with suppress(OSError):
        return location.file(name)
    return None


def _safetensors_files(location: Location) -> list[Path]:
    if single := _optional_file(location, "model.safetensors"):
        return [single]
    index = location.file("model.safetensors.index.json")
    if index is None:
        return []
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [path for shard in sorted(shards) if (path := location.file(shard))]


def _open_gguf(
    source: str | os.PathLike[str], tokenizer: PreTrainedTokenizerBase | None, format: Format | None
) -> Target:
    try:
        from drafthead.targets.loading.gguf.model import read_gguf
    except ModuleNotFoundError as error:
        raise DraftheadError(
            f"{source} needs the gguf package: pip install 'drafthead[gguf]'"
        ) from error
    location = Location.parse(source)
    # Not the real path: in the hub's cache that is a blob, whose name does not end in .gguf.
    path: Path | None = Path(source).expanduser().absolute()
    name = str(path)
    if not location.local and location.subfolder:
        name = str(location)
        try:
            path = replace(location, subfolder="").file(location.subfolder)
        except OSError as error:
            raise DraftheadError(f"cannot load {source}: {hub_problem(error)}") from error
    if path is None or not path.is_file():
        raise DraftheadError(f"there is no file {source}.")
    target = read_gguf(path, name, tokenizer)
    if format not in (None, target.quantization):
        raise DraftheadError(f"{source} is already in {target.quantization}, not {format}.")
    if not _kernel_takes(target):
        raise DraftheadError(
            f"cannot load {source}: the CPU kernel does not run layers of its sizes."
        )
    return target
