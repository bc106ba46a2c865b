"""The one error type for bad input, and helpers that word its messages."""

import difflib
from collections.abc import Iterable


class DraftheadError(ValueError):
    """Input that cannot be used. The message names the thing, the cause and the way out."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."
