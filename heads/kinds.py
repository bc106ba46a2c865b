"""The kinds of head, by the name that recipes and checkpoints use."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from importlib.metadata import entry_points
from typing import Any, TypeVar

import torch

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, LayerShape, TargetRecord
from drafthead.heads.dflash import DFlash
from drafthead.heads.dflash2 import DFlash2
from drafthead.heads.dspark import DSpark
from drafthead.heads.eagle import Eagle
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.medusa import Medusa
from drafthead.heads.mtp import Mtp
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, suggestion
from drafthead.utils.schema import build

H = TypeVar("H", bound=type[Head])
KINDS: dict[str, type[Head]] = {
    "eagle3": Eagle3,
    "eagle": Eagle,
    "medusa": Medusa,
    "mtp": Mtp,
    "dflash": DFlash,
    "dspark": DSpark,
    "dflash2": DFlash2,
}


def register(kind: str) -> Callable[[H], H]:
    """A class decorator that makes `kind` a value of `head.kind`."""

    def add(cls: H) -> H:
        if KINDS.setdefault(kind, cls) is not cls:
            raise DraftheadError(f"the kind {kind!r} is taken by {KINDS[kind].__qualname__}.")
        return cls

    return add


def head_class(kind: str) -> type[Head]:
    """Installed packages offer kinds as entry points.

    A checkpoint names only a kind, and never code to import.
    """
    if kind not in KINDS:
        offered = entry_points(group="drafthead.heads")
        if kind not in offered.names:
            raise DraftheadError(
                f"unknown kind of head {kind!r}. {suggestion(kind, {*KINDS, *offered.names})}"
            )
        register(kind)(offered[kind].load())
    return KINDS[kind]


def build_head(config: HeadConfig, seed: int = 0) -> Head:
    taps = list(config.taps)
    layers = config.target.num_layers
    if not taps or taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > layers + 1:
        raise DraftheadError(
            f"taps must be distinct, ascending and within 0..{layers + 1}, not {taps}."
        )
    if config.projected_width and (config.kind != "eagle3" or config.own_embedding):
        raise DraftheadError("only an eagle3 head without an embedding can have a projected_width.")
    with torch.random.fork_rng([]):  # nothing is drawn from the caller's random stream
        torch.default_generator.manual_seed(seed)
        return head_class(config.kind)(config)


def with_options(head: Head, options: Mapping[str, Any]) -> Head:
    """The same weights, unbound, under options that change no tensor."""
    changed = build_head(replace(head.config, options=head.config.options | dict(options)))
    changed.load_state_dict(head.state_dict())
    return changed


def new_head(
    kind: str,
    target: Target,
    draft_vocab_size: int,
    taps: tuple[int, ...] | None = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    intermediate_size: int | None = None,
) -> Head:
    cls = head_class(kind)
    taps = cls.default_taps(target.num_layers) if taps is None else taps
    # Every option is stored, so that a later change of default cannot alter a saved head.
    every: dict[str, Any] = asdict(build(cls.Options, options or {}, "head."))
    size = min(draft_vocab_size, target.vocab_size)
    layer = LayerShape.like(target)
    if intermediate_size:
        if issubclass(cls, Medusa | Mtp):
            raise DraftheadError(f"a {kind} head takes no head.intermediate_size. Leave it out.")
        layer = replace(layer, intermediate_size=intermediate_size)
    config = HeadConfig(kind, TargetRecord.of(target), layer, taps, size, every)
    return build_head(cls.configure(config, target), seed)
