"""Draft heads that make a language model generate faster without changing what it says."""

from drafthead.utils.errors import DraftheadError

__all__ = ["DraftheadError"]
