"""Compiles JSON schemas to llguidance matchers. That library is imported only when it is used."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any]

_MAX_SCHEMA_CHARACTERS = 1 << 16  # of all the schemas of one grammar, as compact JSON
_COMPILE_SECONDS = 2  # of processor time
_FORMATS = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'


class _PlainTextTokenizer:
    """Tokenizes the text that a grammar forces, so that the tokens spell exactly that text.

    The model's own tokenizer would normalize it, and read special tokens in it.
    """

    bos_token_id = None

    def __init__(self, original: LLTokenizer) -> None:
        self._original = original
        self.eos_token_id = original.eos_token
        ids = range(original.vocab_size)
        self.special_token_ids = [id for id in ids if original.is_special_token(id)]
        self.tokens = [original.decode_bytes([id]) for id in ids]
        for id in self.special_token_ids:
            self.tokens[id] = b"\xff" + self.tokens[id]  # as llguidance marks them

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._original.tokenize_bytes(text)
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return self._original.greedy_tokenize(text.decode())


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, size: int, eos_ids: frozenset[int]) -> LLTokenizer:
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    eos = sorted(eos_ids) or None
    # A tokenizer may have more tokens than the model has rows, or fewer.
    size = max(size, max(tokenizer.get_vocab().values()) + 1)
    original = from_tokenizer(tokenizer, size, eos, slices=[])
    return LLTokenizer(TokenizerWrapper(_PlainTextTokenizer(original)), eos_token=eos)


def vocabulary(target: Target, eos_ids: frozenset[int]) -> LLTokenizer:
    """Returns llguidance's form of the tokenizer, which knows the bytes of each token."""
    try:
        if target.tokenizer is None:
            raise ValueError("give tokenizer=.")
        return _vocabulary(target.tokenizer, target.vocab_size, eos_ids)
    except ValueError as error:
        raise DraftheadError(
            f"the bytes of the tokens of {target.name} are unknown, as it has no byte-level or "
            f"SentencePiece tokenizer: {first_line(error)[:200]}"
        ) from error


@lru_cache(maxsize=256)
def _build_grammar(arguments: str) -> dict[str, str]:
    """Runs `json_schema.py`, and returns its "grammar" or its "refusal"."""
    program = Path(__file__).with_name("json_schema.py")
    process = subprocess.run(
        [sys.executable, "-P", "-S", program, str(_COMPILE_SECONDS)],
        input=arguments.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the server, which finishes its requests
    )
    if process.returncode < 0:
        return {"refusal": f"it does not compile in {_COMPILE_SECONDS} seconds of processor time."}
    process.check_returncode()
    return dict(json.loads(process.stdout))


def _compile(
    target: Target, eos_ids: frozenset[int], rules: list[str], schemas: dict[str, Any], field: str
) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    for schema in schemas.values():
        if not isinstance(schema, Mapping):
            raise DraftheadError(
                f"{field}: a JSON schema must be a dict, not {type(schema).__name__}."
            )
    try:
        named = {name: dict(schema) for name, schema in schemas.items()}
        arguments = json.dumps([rules, named], separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DraftheadError(f"{field}: the schema is not JSON: {first_line(error)}") from error
    if len(arguments) > _MAX_SCHEMA_CHARACTERS:
        raise DraftheadError(
            f"{field}: the schema has {len(arguments):,} characters; the limit is "
            f"{_MAX_SCHEMA_CHARACTERS:,}."
        )
    if not eos_ids:
        raise DraftheadError(
            f"{field} needs an EOS token to end the answer with, and the request has none, "
            "as with ignore_eos."
        )
    built = _build_grammar(arguments)
    if not (cause := built.get("refusal")):
        tokenizer = vocabulary(target, eos_ids)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, built["grammar"], log_level=0, limits=limits)
        matcher.compute_bitmask()  # a large vocabulary can take it past one of its limits
        if not matcher.is_error():
            return matcher
        cause = matcher.get_error().partition("\n")[0]
    raise DraftheadError(f"{field}: the schema cannot be enforced: {cause[:300]}")


def response_grammar(
    target: Target, eos_ids: frozenset[int], response_format: object
) -> LLMatcher | None:
    """Compiles OpenAI's `response_format`, or returns None for free text."""
    if response_format is None or response_format == {"type": "text"}:
        return None
    match response_format:
        case {"type": "json_object", **others} if not others:
            schema: object = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}, **others} if not others:
            pass
        case _:
            raise DraftheadError(f"response_format must be {_FORMATS}.")
    return _compile(target, eos_ids, [], {"start": schema}, "response_format")


def call_grammar(
    target: Target, eos_ids: frozenset[int], functions: Mapping[str, Schema]
) -> LLMatcher:
    """Compiles {"name": ..., "arguments": ...} for a call of any one of the functions.

    `functions` holds the schema of each one's parameters, by its name.
    """
    rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    schemas = {}
    for index, (name, parameters) in enumerate(functions.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        schemas[f"arguments_{index}"] = parameters
    return _compile(target, eos_ids, rules, schemas, "tools")
