"""Draft heads, and the names that a new kind of head is written with (see docs/heads.md).

They are imported on first use, so that a command can check its input before torch loads.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from drafthead.heads.registry import register

if TYPE_CHECKING:
    from drafthead.heads.base import AutoregressiveHead, ParallelHead

__all__ = ["AutoregressiveHead", "ParallelHead", "register"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("drafthead.heads.base"), name)
