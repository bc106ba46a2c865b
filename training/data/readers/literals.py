"""Decodes lists and objects that are stored as text, as in a table's cell."""

import ast
import io
import json
import tokenize
from typing import Any

_MOST_TOKENS = 200_000  # Python's parser takes about a kilobyte for each


def decode(text: str) -> Any:
    """Decodes JSON or the Python literals that pandas' `to_csv` writes, or raises `ValueError`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as not_json:
        try:
            value = ast.literal_eval(_with_commas(text.strip()))
            return json.loads(json.dumps(value))  # refuses what JSON cannot hold, such as a set
        except (SyntaxError, tokenize.TokenError, ValueError, TypeError, MemoryError):
            raise ValueError(not_json.msg) from None


def _with_commas(text: str) -> str:
    """Puts in the commas that NumPy leaves out between an array's items."""
    words: list[str] = []
    after_item = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if not token.string.strip():
            continue
        is_string = token.type == tokenize.STRING
        if after_item and (is_string or token.string == "{"):
            words.append(",")
        words.append(token.string)
        after_item = is_string or token.string == "}"
        if len(words) > _MOST_TOKENS:
            raise ValueError("too long")
    return " ".join(words)
