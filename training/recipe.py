"""Defines the keys of a training run. `make docs` copies their docstrings into the reference.

H in a docstring is the target's hidden size.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from drafthead.heads.registry import options_class
from drafthead.training.data.options import DataRecipe
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.hub import Location
from drafthead.utils.schema import MOST_BYTES, assign, bounded, build, parse_pairs, parse_yaml

_SECTIONS = ("head", "lora", "data", "train", "wandb")
# These say where things go and how the work is divided, so they may change when a run resumes.
_LOCAL = (
    *("out", "engine", "shard_target", "wandb."),
    *("data.store", "data.states", "data.memory_gb", "data.disk_gb", "data.server"),
    *("train.save_every", "train.log_every", "train.accumulation", "train.checkpointing"),
    "train.memory_gb",
)


@dataclass(frozen=True)
class HeadRecipe:
    kind: str | None = None
    """Chooses the kind of head. Default: `eagle3`."""
    init: str | None = None
    """Continues this trained head, or `target-mtp`."""
    taps: tuple[int, ...] | None = None
    """Lists the target's hidden states that it reads. Default: by kind."""
    draft_vocab_size: int | None = bounded(None)
    """Limits drafts to this many of the data's likeliest tokens.

    Default: 8192 on a CPU, else 32000.
    """
    intermediate_size: int | None = bounded(None)
    """Sets the width of its MLP, except in `medusa` and `mtp`. Default: the target's."""
    # The other `head.*` keys, which belong to the kind.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoraRecipe:
    rank: int | None = bounded(None)
    """Trains only LoRA updates of this rank on `head.init`."""
    alpha: float | None = bounded(None, low=1e-6)
    """Scales the updates. Default: twice the rank."""
    modules: tuple[str, ...] | None = None
    """Lists the layers to adapt, such as `[q_proj,fc]`. Default: all linear ones."""


@dataclass(frozen=True)
class TrainRecipe:
    max_steps: int | None = bounded(None)
    """Ends the run after this many steps.

    Default, without `minutes` or `epochs`: H on a CPU, else 2H, and at least 100.
    """
    epochs: float | None = bounded(None, low=0.001)
    """Ends the run after this many passes. Alone, it uses all of your rows."""
    minutes: float | None = bounded(None, low=0.01)
    """Limits the time of the whole command."""
    save_every: int = bounded(100)
    """Sets the steps between checkpoints."""
    log_every: int = bounded(10)
    """Sets the steps between lines of metrics."""
    evaluations: int = bounded(5)
    """Sets how often τ is validated. Unless it is given, a timed run may skip some."""
    batch_tokens: int | None = bounded(None)
    """Sets the answer tokens of a step, over all processes.

    Default: 1024 on a CPU, else 8192, and at most 8H.
    """
    accumulation: int = bounded(1)
    """Splits each process's share of a step into this many parts.

    Default: as few as fit the memory.
    """
    checkpointing: bool = False
    """Turns on activation checkpointing. Default: only where nothing else fits."""
    memory_gb: float | None = bounded(None, low=0.01)
    """Sets the memory that each process plans with. Default: what its device has free."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Sets the head's autocast precision. Default: bfloat16 where the hardware gains by it."""
    depth: int | None = bounded(None, high=32)
    """Sets the tokens drafted from each position. Default: 3 on a CPU, else 6, or by kind."""
    loss: Literal["soft_ce", "hard_ce", "tv", "lk"] = "soft_ce"
    """Chooses the token loss.

    It is cross-entropy with the target's probabilities or with its best token, total variation
    (slow for a new head), or KL that turns into total variation.
    """
    depth_weights: Literal["decay", "dpace"] = "decay"
    """Weights depths by `depth_decay`, or by their share in the expected accepted length."""
    depth_decay: float | None = bounded(None, low=0, high=1)
    """Gives depth k this weight to the power k. Default: 0.8, or by kind."""
    anchor_share: float | None = bounded(None, low=0.001, high=1)
    """Drafts from this random share of the positions. Default: 1, or 0.5 for block heads."""
    follow_top: int = bounded(3, low=0)
    """Ends a draft once the true token is outside the head's this many best; 0 never does."""
    stretch_share: float | None = bounded(None, low=0, high=1)
    """Spreads the prompt over up to 8,192 positions in this share of the examples.

    That keeps a head useful on long texts. Default: 0.25, or 0 with a sliding window under 1,024.
    """
    shortlist: int | None = bounded(None, low=0)
    """Limits a step's softmax to this many sampled tokens; 0 takes all.

    Default: 2048 on a CPU, else 0.
    """
    wiring: bool = True
    """Starts a new `eagle3` head with induction heads, which copy earlier text."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Chooses Muon for the matrices with AdamW for the rest, or AdamW alone."""
    learning_rate: float | None = bounded(None, low=1e-9)
    """Sets the peak rate. Default: 2/H for Muon, 1/H for AdamW, and at most 0.01."""
    weight_decay: float = bounded(0.1, low=0)
    """Decays the matrices."""
    save_dtype: Literal["float16", "bfloat16", "float32"] = "float16"
    """Sets the saved head's precision."""


@dataclass(frozen=True)
class WandbRecipe:
    project: str | None = None
    """Sends the metrics and the recipe to this Weights & Biases project."""
    entity: str | None = None
    """Names the project's owner."""
    name: str | None = None
    """Names the run. Default: the output folder's name."""
    mode: Literal["online", "offline"] | None = None
    """Overrides wandb's own mode."""


@dataclass(frozen=True)
class Recipe:
    target: str | None = None
    """Names the model to speed up, as `--target` does."""
    out: str | None = None
    """Names the output folder, as `--out` does. Default: one under `runs/`."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Sets the target's precision. Default: float32 on a CPU, else half precision."""
    quantize: Literal["int8", "int4"] | None = None
    """Generates the data and hidden states with the quantized target, on a CPU."""
    shard_target: bool | None = None
    """Spreads the target over each machine's processes.

    Default: under an FSDP config, or if it fills over half a GPU.
    """
    engine: tuple[
        Literal["vllm", "sglang", "llama.cpp", "speculators", "eagle", "medusa"], ...
    ] = ()
    """Refuses at once a head that these engines could not run, as in `engine=vllm,llama.cpp`."""
    seed: int = bounded(0, low=0, high=2**32)
    """Seeds the run."""
    head: HeadRecipe = field(default_factory=HeadRecipe)
    lora: LoraRecipe = field(default_factory=LoraRecipe)
    data: DataRecipe = field(default_factory=DataRecipe)
    train: TrainRecipe = field(default_factory=TrainRecipe)
    wandb: WandbRecipe = field(default_factory=WandbRecipe)
    # The keys that the user set.
    stated: tuple[str, ...] = field(default=(), metadata={"derived": True})

    def __post_init__(self) -> None:
        if self.lora != LoraRecipe() and not (self.lora.rank and self.head.init):
            raise DraftheadError(
                "LoRA needs both lora.rank and head.init, the trained head that it adapts."
            )
        if self.train.epochs and not (self.data.sources or self.data.tokens or self.train.minutes):
            raise DraftheadError(
                "train.epochs needs data with an end. Give --data, or set data.tokens."
            )
        if self.data.answers == "data" and not self.data.sources:
            raise DraftheadError("data.answers=data needs --data.")
        if self.data.server.states and (self.quantize or self.shard_target):
            raise DraftheadError(
                "with data.server.states, vLLM runs the target. Leave out quantize and shard_target."
            )
        if self.wandb != WandbRecipe() and not self.wandb.project:
            raise DraftheadError("wandb.project is missing. It is what turns Weights & Biases on.")

    def flat(self) -> dict[str, Any]:
        """Returns every key by its dotted name, with its value as JSON has it."""
        values = json.loads(json.dumps(asdict(self), default=str))
        values["head"] |= values["head"].pop("options")
        del values["stated"]
        return _flatten(values)

    def portable(self) -> dict[str, Any]:
        """Returns the keys that decide the result."""
        return {key: value for key, value in self.flat().items() if not key.startswith(_LOCAL)}

    def shareable(self) -> dict[str, Any]:
        """Returns the portable keys, without the folders that things lie in on this machine."""
        values = self.portable()
        for key in "target", "head.init", "data.source", "data.writer", "data.image_folder":
            values[key] = shareable_name(values[key])
        for source in values["data.mix"]:
            source["path"] = shareable_name(source["path"])
        return values

    def with_values(self, values: Mapping[str, Any]) -> "Recipe":
        return replace(_build(assign({}, self.flat() | dict(values))), stated=self.stated)


def shareable_name(name: str | None) -> str | None:
    """Returns a hub id as it is, and a path without the folders that it lies in."""
    if not name:
        return name
    return Path(name).name if Location.parse(name).local else name


def _flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    inner = {
        f"{name}.{key}": value for name in _SECTIONS for key, value in values.get(name, {}).items()
    }
    return {key: value for key, value in values.items() if key not in _SECTIONS} | inner


def _read(name: str) -> Any:
    bundled = {
        Path(file.name).stem: file
        for file in files("drafthead.recipes").iterdir()
        if file.name.endswith(".yaml")
    }
    if not Path(name).is_file() and name not in bundled:
        raise DraftheadError(
            f"the recipe {name} is neither a file nor a bundled one. {suggestion(name, bundled)}"
        )
    source = Path(name) if Path(name).is_file() else bundled[name]
    with source.open("rb") as file:
        values = parse_yaml(file.read(MOST_BYTES + 1), name) or {}
    if not isinstance(values, dict):
        raise DraftheadError(
            f"{name} is not a recipe: it must hold keys such as target, head, data and train."
        )
    return values


def _gather_options(keys: dict[str, Any]) -> dict[str, Any]:
    shared = [entry.name for entry in fields(HeadRecipe) if entry.name != "options"]
    options = {key: value for key, value in keys.items() if key not in shared}
    if keys.get("kind") or not keys.get("init"):  # else the head that is loaded is the judge
        kind = options_class(str(keys.get("kind") or "eagle3"))
        known = [*shared, *(entry.name for entry in fields(kind))]
        for key in options.keys() - known:
            raise DraftheadError(
                f"unknown key head.{key}. {suggestion(f'head.{key}', (f'head.{k}' for k in known))}"
            )
        build(kind, options, "head.")
    return {key: value for key, value in keys.items() if key in shared} | {"options": options}


def _build(values: dict[str, Any]) -> Recipe:
    values = dict(values)
    if isinstance(values.get("head"), dict):
        values["head"] = _gather_options(values["head"])
    if isinstance(values.get("engine"), str):
        values["engine"] = [name.strip() for name in values["engine"].split(",")]
    data = values.get("data")
    server = data.get("server") if isinstance(data, dict) else None
    if isinstance(server, dict) and isinstance(url := server.get("url"), str | None):
        server["url"] = re.split(r"\s*,\s*(?=\w+://)", url.strip()) if url else []
    return build(Recipe, values)


def load_recipe(name: str | None, overrides: Sequence[str] = (), **keys: Any) -> Recipe:
    """Reads a recipe, and applies `overrides` (`key=value`, in YAML) and then `keys`."""
    values = assign(_read(name) if name else {}, parse_pairs(overrides) | keys)
    values = {key: value for key, value in values.items() if value is not None}
    recipe = _build(values)
    if not recipe.target:
        raise DraftheadError(
            "no target is named. Give --target MODEL, or a recipe with a target key."
        )
    return replace(recipe, stated=tuple(_flatten(values)))
