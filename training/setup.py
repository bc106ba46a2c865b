"""The first steps of a run, which need no weights and which a dry run takes too."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from drafthead.heads.base import Head
from drafthead.targets.loading.auto import open_meta_target
from drafthead.targets.loading.pretrained import is_gguf
from drafthead.targets.loading.sharding import too_large
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.targets.target import Target
from drafthead.targets.vision.vision import vision_of
from drafthead.training.data.generation.turns import checking_reader
from drafthead.training.data.readers.files import tally
from drafthead.training.data.row_index import RowIndex
from drafthead.training.processes import say
from drafthead.training.recipe import Recipe
from drafthead.training.run_folder import RunFolder
from drafthead.utils.device import resolve_dtype
from drafthead.utils.errors import DraftheadError


def run_folder_of(recipe: Recipe) -> RunFolder:
    name = f"{Path(recipe.target or '').resolve().name}-{recipe.head.kind or 'head'}"
    return RunFolder(Path(recipe.out or f"runs/{name}"))


def store_path_of(recipe: Recipe, folder: RunFolder) -> Path:
    return Path(recipe.data.store or folder.checkpoints / "data")


def index_rows(
    recipe: Recipe, meta_target: Target, path: Path, revisions: Mapping[str, str] | None = None
) -> RowIndex | None:
    data = recipe.data
    if not data.sources:
        return None
    rows = RowIndex(path, data.sources, checking_reader(meta_target, data, revisions))
    say("; ".join(filter(None, [f"read {len(rows):,} rows", tally(rows.counts)])))
    return rows


def with_image_keys(recipe: Recipe, meta_target: Target, rows: RowIndex | None) -> Recipe:
    """Returns the recipe as images need it, if its prompts have any."""
    data = recipe.data
    if data.pages or data.processor:
        vision_of(meta_target).check_options(data.processor)
    if data.pages or (rows and rows.has_images):
        return replace(recipe, data=data.for_images())
    return recipe


def load_meta_target(recipe: Recipe, device: torch.device, trust_remote_code: bool) -> Target:
    assert recipe.target
    dtype = resolve_dtype(recipe.dtype, device)
    if recipe.data.server.states and is_gguf(recipe.target):
        raise DraftheadError("with data.server.states, give the original model and no GGUF file.")
    target = open_meta_target(recipe.target, dtype, device, trust_remote_code, recipe.quantize)
    return TablesOnlyTarget(target) if recipe.data.server.states else target


def count_shards(recipe: Recipe, meta_target: Target, local: int, asked: bool = False) -> int:
    """Returns over how many of a machine's `local` processes the target is spread."""
    if recipe.data.server.states:
        return 1
    wanted = (
        (asked or too_large(meta_target)) if recipe.shard_target is None else recipe.shard_target
    )
    if wanted and meta_target.quantization:
        raise DraftheadError(
            "a quantized target cannot be sharded. Set shard_target=false, or use the original."
        )
    if wanted and local == 1:
        say(
            "warning: the target is not sharded, since that takes several processes under accelerate launch"
        )
    return local if wanted else 1


def describe_head(head: Head, recipe: Recipe) -> str:
    weights = sum(weight.numel() for weight in head.parameters())
    trained = sum(weight.numel() for weight in head.parameters() if weight.requires_grad)
    lora = f" ({trained / 1e6:.2f}M of them LoRA's)" if recipe.lora.rank else ""
    states = "computed at each step" if recipe.data.states == "online" else "kept on disk"
    shape = f"{weights / 1e6:.1f}M weights{lora}, taps {head.config.taps}, {len(head.vocab)} tokens"
    return f"head: {head.config.kind}, {shape}; states {states}"
