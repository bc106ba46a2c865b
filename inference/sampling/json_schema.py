"""Rewrites JSON schemas into a grammar that llguidance enforces exactly, or refuses them.

A compilation cannot be interrupted, and a small schema can take minutes. So `grammar.py` runs this
file as a program with a time limit, and it imports nothing of the package.
"""

import json
import math
import re
import signal
import sys
import time
from contextlib import suppress
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# One line with fixed separators forces more tokens, and a model cannot lose itself in whitespace.
# They replace a schema's own options, which could let keywords pass unenforced.
_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
}
_BYTES = LLTokenizer("byte")
_DATA = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# Values with which a keyword rules out nothing.
_NEUTRAL: dict[str, list[object]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "unevaluatedProperties": [True, {}],
    "unevaluatedItems": [True, {}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "dependencies": [{}],
    "not": [False],
}
# Keywords that have no effect without one of some others.
_NEEDS = {
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}
# The direction in which each bound allows less.
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT = 2**53  # llguidance reads numbers as doubles, which hold every integer below this
_LARGEST = 2**63  # and it clips the bounds of integers here
_PRUNING_SECONDS = 0.75  # of the time limit; later schemas with a fault keep only their keys
_ONE_OF = (
    "the branches of a oneOf may overlap. Use anyOf, or give them a required property with a "
    "different const in each."
)


class Refusal(Exception):
    """Says why a schema cannot be enforced."""


def _rule(schema: dict[str, Any], lenient: bool = False) -> str:
    options = _OPTIONS | {"lenient": lenient}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _probe(schema: dict[str, Any]) -> LLMatcher:
    return _matcher(f"start: {_rule(schema)}")


def _allows(matcher: LLMatcher, beginning: str) -> bool:
    tokens = list(beginning.encode())
    return matcher.validate_tokens(tokens) == len(tokens)


def _rewritten(schema: Any) -> Any:
    """Returns a schema, or whatever else a `$ref` may point into, as llguidance should read it."""
    if isinstance(schema, list):
        return [_rewritten(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in ("const", "enum", "multipleOf"):
            _check_numbers(value)
        if _is_annotation(key, schema):
            continue
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _rewritten(item) for name, item in value.items()}
        elif key in _BOUNDS and isinstance(value, int | float):
            value = _exact_bound(key, value)
        elif key not in _DATA:
            value = _rewritten(value)
        result[key] = value
    _require_discriminator(result)
    _merge_spent_patterns(result)
    return result


def _is_annotation(key: str, schema: dict[str, Any]) -> bool:
    value = schema[key]
    if key == "format" and isinstance(value, str):
        return "Unknown format" in _probe({"type": "string", "format": value}).get_error()
    if key in _NEEDS:
        return not _NEEDS[key] & schema.keys()
    return value in _NEUTRAL.get(key, ())


def _check_numbers(value: object) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) >= _EXACT):
        written = _probe({"const": value}).compute_ff_bytes()
        if not written or type(value)(Decimal(written.decode())) != value:
            raise Refusal(f"{value} would be rounded. Make it a string.")


def _exact_bound(key: str, bound: float) -> float:
    """Returns a bound that a double holds, and that allows no number which the given one forbids."""
    direction = _BOUNDS[key]
    if bound * direction >= _LARGEST:
        raise Refusal(f"the {key} {bound} is beyond 64-bit integers. Make the value a string.")
    if not _EXACT <= abs(bound) <= _LARGEST:
        return bound
    if not key.startswith("exclusive") and Decimal(repr(float(bound))) == float(bound) == bound:
        return bound
    return int(math.nextafter(bound, direction * math.inf))


def _require_discriminator(schema: dict[str, Any]) -> None:
    """Requires the tag of a tagged union, which pydantic leaves optional if it has a default."""
    match schema:
        case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}}:
            required = schema.setdefault("required", [])
            if isinstance(required, list) and tag not in required:
                required.append(tag)


def _merge_spent_patterns(schema: dict[str, Any]) -> None:
    """Moves each pattern that matches only listed keys into their schemas.

    Otherwise llguidance allows a comma, and then finds no key to follow it.
    """
    patterns = schema.get("patternProperties")
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(patterns, dict) and isinstance(properties, dict)):
        return
    names = dict.fromkeys([*properties, *map(str, required if isinstance(required, list) else ())])
    for pattern in list(patterns):
        closed = {"patternProperties": {pattern: {}}, "additionalProperties": False}
        unlisted = _probe(closed | {"properties": dict.fromkeys(names, False)})
        if unlisted.is_error() or _allows(unlisted, '{"'):
            continue
        matching = _probe(closed)
        value = patterns.pop(pattern)
        for name in names:
            if _allows(matching, "{" + json.dumps(name, ensure_ascii=False)):
                properties[name] = {"allOf": [properties.get(name, True), value]}
        schema["properties"] = properties


def _checked(lines: list[str]) -> str:
    """Returns the rules as one grammar, if it compiles."""
    grammar = "\n".join(lines)
    # The model's own tokens are unknown here.
    matcher = _matcher(re.sub(r"<\[\d+\]>", "/~/", grammar))
    matcher.compute_bitmask()  # some schemas fail only here
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0].split("failed to compile JSON schema: ")[-1]
        raise Refusal(_ONE_OF if "coerce_one_of" in cause else cause)
    return grammar


def _compiled(schema: dict[str, Any], lenient: bool = True) -> str | None:
    """Returns a schema's rule, if it compiles."""
    with suppress(Refusal):
        rule = _rule(_rewritten(schema), lenient)
        _checked([f"start: {rule}"])
        return rule
    return None


def _without_references(schema: dict[str, Any]) -> Any:
    def kept(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key != "$ref" or isinstance(value, dict)}

    return json.loads(json.dumps(schema), object_pairs_hook=kept)


def _pruned(schema: Any) -> Any:
    """Returns a schema without the keywords, at any depth, that keep it from compiling."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    if _compiled(_without_references(schema)) and not schema.keys() & {"$defs", "definitions"}:
        return schema
    kept: dict[str, Any] = {}
    for key, value in sorted(schema.items(), key=lambda pair: pair[0] != "properties"):
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            value = {name: _pruned(item) for name, item in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems") and isinstance(value, list):
            value = list(map(_pruned, value))
        elif key in ("items", "additionalProperties"):
            value = _pruned(value)
        if _compiled(_without_references(kept | {key: value})):
            kept[key] = value
    return kept


def _loosened(schema: dict[str, Any], fallback: dict[str, Any]) -> str:
    """Returns the rule for as much of a schema as can be enforced."""
    if rule := _compiled(schema, lenient=False) or _compiled(schema):
        return rule
    if time.process_time() < _PRUNING_SECONDS:
        pruned = fallback | _pruned(schema)
    else:
        pruned = fallback | {
            k: schema[k] for k in ("required", "additionalProperties") if k in schema
        }
        if isinstance(properties := schema.get("properties"), dict):
            pruned["properties"] = dict.fromkeys(properties, True)
    return _compiled(pruned) or _compiled(_without_references(pruned)) or _rule(fallback)


def build_grammar(
    rules: list[str], schemas: dict[str, Any], fallbacks: dict[str, Any] | None = None
) -> str:
    """Returns a grammar in Lark that compiles: the rules, and one for each named schema.

    A schema that has a fallback is loosened where it must be.
    """
    try:
        return _checked(
            rules + [f"{key}: {_rule(_rewritten(one))}" for key, one in schemas.items()]
        )
    except Refusal:
        if not fallbacks:
            raise
    loose = [f"{key}: {_loosened(schemas.pop(key), one)}" for key, one in fallbacks.items()]
    return build_grammar(rules + loose, schemas)


if __name__ == "__main__":
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))  # ends the process
    try:
        answer = {"grammar": build_grammar(*json.load(sys.stdin))}
    except (Refusal, RecursionError) as refusal:
        answer = {"refusal": str(refusal)}
    json.dump(answer, sys.stdout)
