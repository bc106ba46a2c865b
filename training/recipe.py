"""The recipe: every key of a training run. docs/recipes.md describes them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml

from drafthead._errors import DraftheadError, suggestion
from drafthead._schema import bounded, build
from drafthead.heads.base import Head
from drafthead.heads.kinds import head_class
from drafthead.targets.target import Target

T = TypeVar("T", bound="DataRecipe | TrainRecipe")
_EPOCHS = 3  # how often written data is meant to be seen


@dataclass(frozen=True)
class HeadRecipe:
    kind: str | None = None
    init: str | None = None
    taps: tuple[int, ...] | None = None
    draft_vocab_size: int | None = bounded(None)
    options: dict[str, Any] = field(default_factory=dict)  # the other `head.*` keys, which belong to the kind


@dataclass(frozen=True)
class DataRecipe:
    source: str | None = None
    tokens: int | None = bounded(None)
    max_new_tokens: int | None = bounded(None, low=2)
    max_length: int | None = bounded(None, low=4)
    temperature: float = bounded(0.0, low=0)
    held_out: int = bounded(32)
    batch_size: int | None = bounded(None)
    time_share: float = bounded(0.6, low=0.01, high=0.95)
    memory_gb: float = bounded(4.0, low=0)
    disk_gb: float = bounded(20.0, low=0)
    store: str | None = None


@dataclass(frozen=True)
class TrainRecipe:
    max_steps: int | None = bounded(None)
    minutes: float | None = bounded(None, low=0.01)
    save_every: int = bounded(100)
    evaluations: int = bounded(5)
    batch_tokens: int | None = bounded(None)
    depth: int | None = bounded(None, high=32)
    loss: Literal["soft_ce", "hard_ce", "tv", "lk"] = "soft_ce"
    depth_weights: Literal["decay", "dpace"] = "decay"
    depth_decay: float | None = bounded(None, low=0, high=1)
    anchor_share: float | None = bounded(None, low=0.001, high=1)
    follow_top: int = bounded(3, low=0)
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float | None = bounded(None, low=1e-9)
    weight_decay: float = bounded(0.1, low=0)
    save_dtype: Literal["float16", "bfloat16", "float32"] = "float16"


@dataclass(frozen=True)
class Recipe:
    target: str | None = None
    out: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    seed: int = bounded(0, low=0, high=2**32)
    head: HeadRecipe = field(default_factory=HeadRecipe)
    data: DataRecipe = field(default_factory=DataRecipe)
    train: TrainRecipe = field(default_factory=TrainRecipe)

    def portable(self) -> dict[str, Any]:
        """The keys that decide the result, flat, without those that only say where things go."""
        values = asdict(self)
        flat = {f"{name}.{key}": value for name in ("head", "data", "train") for key, value in values.pop(name).items()}
        flat |= {f"head.{key}": value for key, value in flat.pop("head.options").items()}
        local = ("out", "data.store", "data.memory_gb", "data.disk_gb", "train.save_every")
        return {key: list(v) if isinstance(v, tuple) else v for key, v in (values | flat).items() if key not in local}


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise DraftheadError(f"{source}{place} is not valid YAML: {getattr(error, 'problem', error)}.") from error


def _read(name: str) -> Any:
    bundled = {
        Path(file.name).stem: file for file in files("drafthead.recipes").iterdir() if file.name.endswith(".yaml")
    }
    if not Path(name).is_file() and name not in bundled:
        raise DraftheadError(f"the recipe {name} is neither a file nor a bundled one. {suggestion(name, bundled)}")
    values = _parse((Path(name) if Path(name).is_file() else bundled[name]).read_bytes(), name) or {}
    if not isinstance(values, dict):
        raise DraftheadError(f"{name} is not a recipe: it must hold keys such as target, head, data and train.")
    return values


def _gather_options(keys: dict[str, Any]) -> dict[str, Any]:
    shared = [entry.name for entry in fields(HeadRecipe) if entry.name != "options"]
    options = {key: value for key, value in keys.items() if key not in shared}
    if keys.get("kind") or not keys.get("init"):  # else the head that is loaded is the judge
        kind = head_class(str(keys.get("kind") or "eagle3"))
        known = [*shared, *(entry.name for entry in fields(kind.Options))]
        for key in options.keys() - known:
            raise DraftheadError(f"unknown key head.{key}. {suggestion(f'head.{key}', (f'head.{k}' for k in known))}")
        build(kind.Options, options, "head.")
    return {key: value for key, value in keys.items() if key in shared} | {"options": options}


def load_recipe(name: str | None, overrides: Sequence[str] = (), **paths: str | None) -> Recipe:
    """`overrides` are `key=value` with YAML values. `paths` (target, out, data.source) are taken as they are."""
    values = _read(name) if name else {}
    changes = {key: _parse(value, f"the value of {key}") for key, _, value in (o.partition("=") for o in overrides)}
    for key, value in (changes | {key: value for key, value in paths.items() if value is not None}).items():
        *sections, last = key.split(".")
        place = values
        for section in sections:
            place[section] = place.get(section) or {}
            if not isinstance(place := place[section], dict):
                raise DraftheadError(f"cannot set {key}: {section} does not hold keys.")
        place[last] = value
    values = {key: value for key, value in values.items() if value is not None}
    if isinstance(values.get("head"), dict):
        values["head"] = _gather_options(values["head"])
    recipe = build(Recipe, values)
    if not recipe.target:
        raise DraftheadError("no target is named. Give --target MODEL, or a recipe with a target key.")
    return recipe


def _filled(section: T, **defaults: Any) -> T:
    return replace(section, **{key: value for key, value in defaults.items() if getattr(section, key) is None})


def complete(recipe: Recipe, head: Head, target: Target) -> Recipe:
    """Fills what was left open from the head, the target and the hardware."""
    cpu, config = target.device.type == "cpu", head.config
    train = _filled(
        _filled(recipe.train, **head.train_defaults),
        depth_decay=0.8,
        anchor_share=1.0,
        max_steps=None if recipe.train.minutes else max(100, target.hidden_size * (1 if cpu else 2)),
        batch_tokens=min(1024 if cpu else 8192, 8 * target.hidden_size),
        depth=head.max_depth or (3 if cpu else 6),
        learning_rate=min(1e-2, (2.0 if recipe.train.optimizer == "muon" else 1.0) / target.hidden_size),
    )
    assert train.batch_tokens
    seen = train.max_steps and train.max_steps * train.batch_tokens
    data = _filled(
        recipe.data,
        tokens=seen if recipe.data.source or not seen else max(seen // _EPOCHS, train.batch_tokens),
        max_length=1024 if cpu else 2048,
        max_new_tokens=128 if cpu else 512,
        batch_size=32 if cpu else 64,
    )
    assert data.max_length and data.max_new_tokens
    length = min(data.max_length, target.context)
    return replace(
        recipe,
        target=target.name,
        head=HeadRecipe(config.kind, recipe.head.init, config.taps, config.draft_vocab_size, config.options),
        data=replace(data, max_length=length, max_new_tokens=min(data.max_new_tokens, length // 2)),
        train=train,
    )
