"""The kinds of head, by the name that recipes and checkpoints use. It does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, TypeVar

from drafthead.heads import options
from drafthead.utils.errors import DraftheadError, suggestion

if TYPE_CHECKING:
    from drafthead.heads.base import Head

H = TypeVar("H", bound="type[Head]")
# A built-in kind's class is in the module of the kind's name, which is imported only if it is used.
BUILT_IN: dict[str, tuple[str, type]] = {
    "eagle3": ("Eagle3", options.Eagle3Options),
    "eagle": ("Eagle", options.EagleOptions),
    "medusa": ("Medusa", options.MedusaOptions),
    "mtp": ("Mtp", options.MtpOptions),
    "dflash": ("DFlash", options.DFlashOptions),
    "dspark": ("DSpark", options.DSparkOptions),
    "dflash2": ("DFlash2", options.DFlash2Options),
}
REGISTERED: dict[str, type[Head]] = {}


def register(kind: str) -> Callable[[H], H]:
    """Returns a class decorator that makes `kind` a value of `head.kind`."""

    def add(cls: H) -> H:
        holder = head_class(kind) if kind in BUILT_IN else REGISTERED.setdefault(kind, cls)
        if holder is not cls:
            raise DraftheadError(f"the kind {kind!r} is taken by {holder.__qualname__}.")
        return cls

    return add


def head_class(kind: str) -> type[Head]:
    """Returns the class of a kind: built in, registered, or an installed package's entry point.

    A checkpoint names only a kind, and never code to import.
    """
    if kind in BUILT_IN:
        cls: type[Head] = resolve_name(f"drafthead.heads.{kind}:{BUILT_IN[kind][0]}")
        return cls
    if kind not in REGISTERED:
        offered = entry_points(group="drafthead.heads")
        if kind not in offered.names:
            known = {*BUILT_IN, *REGISTERED, *offered.names}
            raise DraftheadError(f"unknown kind of head {kind!r}. {suggestion(kind, known)}")
        register(kind)(offered[kind].load())
    return REGISTERED[kind]


def options_class(kind: str) -> type:
    """Returns the dataclass of a kind's own `head.*` keys."""
    return BUILT_IN[kind][1] if kind in BUILT_IN else head_class(kind).Options
