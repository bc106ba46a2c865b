"""Remembers that the CPU kernel has passed the probe on a model, and how that model was read.

A later start then needs neither transformers' modelling code nor the hub. The record holds only for
the same files, the same kernel, and the same versions of torch, transformers and this package.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor

from drafthead.targets.kernels.cpu.build import built_kernel, cache_folder
from drafthead.targets.kernels.cpu.matrix import available
from drafthead.targets.kernels.cpu.quantize import Format
from drafthead.targets.loading.file_tensors import FileTensors
from drafthead.targets.loading.mapped import Description, MappedTarget, Weights, matrix_format
from drafthead.targets.loading.matrices import StoredMatrix
from drafthead.targets.loading.watch import FileWatch
from drafthead.utils.files import read_versioned, write_json
from drafthead.utils.hub import Location
from drafthead.utils.schema import build

_VERSION = 1
# A record is only a cache: whatever is wrong with one, the model is loaded the long way.
_UNUSABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, ImportError, SafetensorError)

Source = str | os.PathLike[str]


def _record_path(source: Source, quantize: str | None) -> Path:
    key = ascii((str(Location.parse(source)), quantize))
    return cache_folder() / "targets" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _local_path(source: Source) -> Path:
    """Returns a model's folder or GGUF file. For a hub id, that is the one in the hub's cache."""
    location = Location.parse(source)
    if location.local:
        return Path(source).expanduser().absolute()
    is_gguf = location.subfolder.lower().endswith(".gguf")
    name = location.subfolder if is_gguf else f"{location.subfolder}/config.json".lstrip("/")
    found = try_to_load_from_cache(location.repository, name, revision=location.revision)
    if not isinstance(found, str):
        raise FileNotFoundError(name)
    return Path(found) if is_gguf else Path(found).parent


def _stamp(path: Path, names: list[str]) -> str:
    """Digests all that the probe's verdict depends on. `names` are those of the weights' files."""
    parts = map(path.with_name, names)
    inputs = [*path.iterdir(), *path.glob("*/*.jinja")] if path.is_dir() else parts
    code = Path(__file__).parents[1].rglob("*.py")
    stats = {str(file): file.stat() for file in (*inputs, *code) if file.is_file()}
    files = sorted((name, one.st_size, one.st_ctime_ns) for name, one in stats.items())
    kernel = Path(built_kernel()._name).name
    stamp = (files, kernel, torch.__version__, version("transformers"))
    return hashlib.sha256(ascii(stamp).encode()).hexdigest()


def _read_safetensors(files: FileWatch, description: Description, format: Format | None) -> Weights:
    tensors = FileTensors(files.paths)
    spec = description.spec
    matrices = {
        f"{name}.weight": tensors.matrix(name, matrix_format(spec, name, format))
        for name in spec.matrices
    }
    vectors = {name: one for name in description.vectors if (one := tensors.get(name)) is not None}
    return matrices | vectors


def _read(path: Path, record: dict[str, Any], load_model: Callable[[], Any]) -> MappedTarget:
    import transformers

    description = build(Description, record["description"])
    weights: Weights
    tokenizer = None
    if path.is_dir():
        files = FileWatch(path / name for name in record["files"])
        weights = _read_safetensors(files, description, record["quantize"])
        if record["tokenizer"]:
            tokenizer = getattr(transformers, record["tokenizer"]).from_pretrained(path)
            tokenizer.chat_template = record["chat_template"]
    else:
        from drafthead.targets.loading.gguf import header, tensors
        from drafthead.targets.loading.gguf.tokenizer import build_tokenizer

        files = FileWatch(map(path.with_name, record["files"]))
        parsed = header.read_parts(files.paths)
        reader = tensors.TensorReader(parsed, description.spec, record["quantize"])
        weights = reader.read_all(record["shapes"])
        tokenizer = build_tokenizer(parsed)
    generation_config = transformers.GenerationConfig.from_dict(record["generation_config"])
    target = MappedTarget(description, weights, files, tokenizer, generation_config, load_model)
    target.revision = record["revision"]
    return target


def recall(
    source: Source, quantize: str | None, load_model: Callable[[], Any]
) -> MappedTarget | None:
    """Returns a target that the kernel is known to run, or None. `load_model` is for later."""
    with suppress(*_UNUSABLE):
        record = read_versioned(_record_path(source, quantize), _VERSION)
        path = _local_path(source)
        if available() and record["stamp"] == _stamp(path, record["files"]):
            target = _read(path, record, load_model)
            if path.is_dir():
                target.stored_at = replace(Location.parse(source), revision=target.revision)
            return target
    return None


def _first_values(weight: StoredMatrix | Tensor) -> list[float]:
    values = weight.dequantized(slice(1)) if isinstance(weight, StoredMatrix) else weight
    return values.flatten()[:64].tolist()


def _traits(target: MappedTarget, names: list[str]) -> list[object]:
    """Lists what has to be the same whichever way a target was loaded."""
    tokenizer = target.tokenizer
    rules = tokenizer and [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map]
    weights = [_first_values(target.weights[name]) for name in names]
    return [rules, weights, target.generation_config.to_dict()]


def remember(source: Source, quantize: str | None, target: MappedTarget) -> None:
    """Records a target that has passed the probe, if reading it back gives the same target.

    It does not where transformers renames tensors in a way of its own, or finds the tokenizer elsewhere.
    """
    with suppress(*_UNUSABLE):
        path = _local_path(source)
        tokenizer = target.tokenizer
        files = [file.name for file in target.files.paths]
        record = {
            "format_version": _VERSION,
            "stamp": _stamp(path, files),
            "quantize": quantize,
            "shapes": target.shapes,
            "description": asdict(target.description),
            "revision": target.revision,
            "files": files,
            "tokenizer": tokenizer and type(tokenizer).__name__,
            "chat_template": tokenizer and tokenizer.chat_template,
            "generation_config": target.generation_config.to_dict(),
        }
        names = list(target.weights)
        target.files.check()
        if _traits(_read(path, record, lambda: None), names) == _traits(target, names):
            write_json(_record_path(source, quantize), record)
