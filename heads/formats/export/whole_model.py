"""Copies the target's checkpoint with an MTP module in it, where engines look for one."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open

from drafthead.heads.formats.layouts.published import Published
from drafthead.heads.source import CONFIG, INDEX, WEIGHTS, read_object, read_tensors
from drafthead.targets.loading.stored_files import checkpoint_folder
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import write_json, write_tensors

_MODULE = "model-mtp.safetensors"
_COPIED = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
# Where transformers and its trainer note the paths that a model was loaded from and saved to.
_LEFT_OUT = "trainer_state.json"
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")


def _without_path_keys(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _PATH_KEYS}
    return {
        key: _without_path_keys(value) if isinstance(value, dict) else value
        for key, value in kept.items()
    }


def _copy_small_files(source: Path, folder: Path) -> None:
    for file in {file for pattern in _COPIED for file in source.glob(pattern) if file.is_file()}:
        if file.name.endswith("config.json"):
            write_json(folder / file.name, _without_path_keys(read_object(file)))
        elif file.name != _LEFT_OUT:
            shutil.copyfile(file, folder / file.name)


def write_whole_model(published: Published, prefix: str, target: Target, folder: Path) -> None:
    """Writes the copy, leaving out a module that the target already has under `prefix`."""
    source = checkpoint_folder(target)
    if not (source / CONFIG).is_file() or not any(
        (source / name).is_file() for name in (INDEX, WEIGHTS)
    ):
        raise DraftheadError(
            f"an MTP export copies its target's safetensors, and {target.name} has none. Save it first."
        )
    _copy_small_files(source, folder)
    shards = (
        set(read_object(source / INDEX)["weight_map"].values())
        if (source / INDEX).is_file()
        else {WEIGHTS}
    )
    places = dict.fromkeys(published.tensors, _MODULE)
    for number, shard in enumerate(sorted(shards), 1):
        with safe_open(source / shard, "pt") as file:
            names = list(file.keys())
        # Never under the name of a lone file, which loaders would prefer to the index.
        copy = f"model-{number:05}.safetensors"
        kept = [name for name in names if not name.startswith(prefix)]
        if kept == names:
            shutil.copyfile(source / shard, folder / copy)
        elif kept:
            write_tensors(
                folder / copy, read_tensors(source / shard, kept.__contains__), {"format": "pt"}
            )
        places |= dict.fromkeys(kept, copy)
    write_tensors(folder / _MODULE, published.tensors, {"format": "pt"})
    size = sum((folder / shard).stat().st_size for shard in set(places.values()))
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
    config = read_object(folder / CONFIG)
    config.get("text_config", config).update(published.config)
    write_json(folder / CONFIG, config)
