"""Compiles JSON schemas to llguidance matchers. That library is imported only when it is used."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafthead.inference.sampling.triggers import Grammar
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any]

_MAX_SCHEMA_CHARACTERS = 1 << 16  # of all the schemas of one grammar, as compact JSON
_COMPILE_SECONDS = 2  # of processor time
_MARKER = re.compile(r"[<\[].+[>\]]")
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
            raise ValueError("give --tokenizer (in Python, tokenizer=).")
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


@lru_cache(maxsize=8)
def _matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Returns a matcher at its start. An agent sends the same tools with each request."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # a large vocabulary can take it past one of its limits
    return matcher


@lru_cache(maxsize=4)
def _markers(tokenizer: Any) -> dict[str, int]:
    return {text: id for text, id in tokenizer.get_added_vocab().items() if _MARKER.fullmatch(text)}


def quoted(text: str) -> str:
    """Returns a string as JSON and Lark both write it."""
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """Collects a grammar in Lark, and compiles it. `field` names its source in an error."""

    def __init__(self, target: Target, tokenizer: LLTokenizer, field: str) -> None:
        self.markers = _markers(target.tokenizer)  # tokens such as <tool_call>, with their ids
        self._tokenizer = tokenizer
        self._field = field
        self._lines: list[str] = []
        self._schemas: dict[str, Any] = {}
        self._fallbacks: dict[str, Schema] = {}
        self._num_names = 0
        self._num_characters = 0

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule_{self._num_names}"

    def add(self, body: str, terminal: bool = False, name: str | None = None) -> str:
        """Adds a rule, and returns its name."""
        name = name or (self.new_name().upper() if terminal else self.new_name())
        self._lines.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema, fallback: Schema | None = None) -> str:
        """Adds a rule for JSON, and returns its name.

        With a `fallback`, a schema that cannot be enforced is loosened, at worst as far as that.
        """
        name = self.new_name()
        self._num_characters += schema_size(schema, self._field, self._num_characters)
        self._schemas[name] = schema
        if fallback is not None:
            self._fallbacks[name] = fallback
        return name

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, re.split(r"(<[^<>]+>|\[[^\[\]]+\])", text)))

    def literal(self, text: str) -> str:
        """Returns the expression for a dialect's own text, in which markers are their tokens."""
        parts = (
            f"<[{self.markers[piece]}]>" if piece in self.markers else quoted(piece)
            for piece in self._pieces(text)
        )
        return " ".join(parts)

    def tokens(self, text: str) -> list[int]:
        """Returns tokens that `literal` of the same text allows."""
        tokens = []
        for piece in self._pieces(text):
            is_marker = piece in self.markers
            tokens += [self.markers[piece]] if is_marker else self._tokenizer.greedy_tokenize(piece)
        return tokens

    def compile(self, start: str, eos_ids: frozenset[int]) -> Grammar:
        if not eos_ids:
            raise DraftheadError(
                f"{self._field} needs an EOS token to end the answer with, and the request has "
                "none, as with ignore_eos."
            )
        lines = [f"start: {start}", *self._lines]
        built = _build_grammar(json.dumps([lines, self._schemas, self._fallbacks]))
        if not (cause := built.get("refusal")):
            matcher = _matcher(self._tokenizer, built["grammar"])
            if not matcher.is_error():
                return Grammar(matcher, self._tokenizer)
            cause = matcher.get_error().partition("\n")[0]
        raise DraftheadError(f"{self._field}: the schema cannot be enforced: {cause[:300]}")


def schema_size(schema: object, field: str, num_others: int = 0) -> int:
    """Returns a schema's characters, but refuses too many, counted with those of other schemas."""
    if not isinstance(schema, Mapping):
        raise DraftheadError(f"{field}: a JSON schema must be a dict, not {type(schema).__name__}.")
    try:
        size = len(json.dumps(dict(schema), separators=(",", ":"), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise DraftheadError(f"{field}: the schema is not JSON: {first_line(error)}") from error
    if size + num_others > _MAX_SCHEMA_CHARACTERS:
        raise DraftheadError(
            f"{field}: the schema has {size + num_others:,} characters; the limit is "
            f"{_MAX_SCHEMA_CHARACTERS:,}."
        )
    return size


def response_schema(response_format: object) -> Schema | None:
    """Returns the schema in OpenAI's `response_format`, or None for free text."""
    if response_format is None or response_format == {"type": "text"}:
        return None
    match response_format:
        case {"type": "json_object", **others} if not others:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}, **others} if not others:
            schema_size(schema, "response_format")
            return dict(schema)
    raise DraftheadError(f"response_format must be {_FORMATS}.")


def response_grammar(
    target: Target, eos_ids: frozenset[int], response_format: object
) -> Grammar | None:
    """Compiles OpenAI's `response_format`, or returns None for free text."""
    if (schema := response_schema(response_format)) is None:
        return None
    rules = Rules(target, vocabulary(target, eos_ids), "response_format")
    return rules.compile(rules.json(schema), eos_ids)
