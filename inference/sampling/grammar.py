"""From JSON schemas to llguidance matchers. That library is imported only when it is used."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Schema = Mapping[str, Any]

MAX_SCHEMA_CHARACTERS = 1 << 16  # of all the schemas of one grammar, as compact JSON
_MAX_DIVISOR = 100_000  # llguidance builds a state for each remainder, in more than linear time
_MULTIPLE_OF = re.compile(r'"multipleOf":([\d.e+-]+)')
# One line with fixed separators: more tokens are forced, and a model cannot lose itself in
# whitespace.
# A keyword that llguidance cannot enforce is an error, whatever the schema's own options say.
_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "lenient": False,
}
_FORMATS = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, size: int, eos_ids: frozenset[int]) -> LLTokenizer:
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, size, sorted(eos_ids) or None)


def vocabulary(target: Target, eos_ids: frozenset[int]) -> LLTokenizer:
    """The bytes of each token."""
    try:
        return _vocabulary(target.tokenizer, target.vocab_size, eos_ids)
    except ValueError as error:
        raise DraftheadError(
            f"the bytes of the tokens of {target.name} are unknown, as it has no byte-level or "
            f"SentencePiece tokenizer: {first_line(error)[:200]}"
        ) from error


def _json_rule(schema: object, field: str) -> str:
    if not isinstance(schema, Mapping):
        raise DraftheadError(f"{field}: a JSON schema must be a dict, not {type(schema).__name__}.")
    try:
        text = json.dumps(
            {**schema, "x-guidance": _OPTIONS}, separators=(",", ":"), allow_nan=False
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise DraftheadError(f"{field}: the schema is not JSON: {first_line(error)}") from error
    return f"%json {text}"


def _divisor(number: str) -> int:
    """Its digits, without the decimal point."""
    value = Decimal(number).normalize()
    return int(value.scaleb(max(-int(value.as_tuple().exponent), 0))) or 1


def _compile(target: Target, eos_ids: frozenset[int], rules: list[str], field: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    size = sum(map(len, rules))
    if size > MAX_SCHEMA_CHARACTERS:
        raise DraftheadError(
            f"{field}: the schema has {size:,} characters; the limit is {MAX_SCHEMA_CHARACTERS:,}."
        )
    divisors = [_divisor(number) for rule in rules for number in _MULTIPLE_OF.findall(rule)]
    if math.lcm(*divisors) > _MAX_DIVISOR:
        raise DraftheadError(
            f"{field}: the values of multipleOf have no common multiple up to {_MAX_DIVISOR:,}."
        )
    if not eos_ids:
        raise DraftheadError(
            f"{field} needs an EOS token to end the answer with, and the request has none, "
            "as with ignore_eos."
        )
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary(target, eos_ids), "\n".join(rules), log_level=0, limits=limits)
    matcher.compute_bitmask()  # some schemas fail only here
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0].split("failed to compile JSON schema: ")[-1]
        raise DraftheadError(f"{field}: the schema cannot be enforced: {cause[:300]}")
    return matcher


def response_grammar(
    target: Target, eos_ids: frozenset[int], response_format: object
) -> LLMatcher | None:
    """For OpenAI's `response_format`. None stands for free text."""
    if response_format is None or response_format == {"type": "text"}:
        return None
    match response_format:
        case {"type": "json_object", **others} if not others:
            schema: object = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}, **others} if not others:
            pass
        case _:
            raise DraftheadError(f"response_format must be {_FORMATS}.")
    return _compile(
        target, eos_ids, [f"start: {_json_rule(schema, 'response_format')}"], "response_format"
    )


def call_grammar(
    target: Target, eos_ids: frozenset[int], functions: Mapping[str, Schema]
) -> LLMatcher:
    """For {"name": ..., "arguments": ...}, a call of any one function.

    Each has its parameters' schema.
    """
    rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, (name, parameters) in enumerate(functions.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_json_rule(parameters, 'tools')}")
    return _compile(target, eos_ids, rules, "tools")
