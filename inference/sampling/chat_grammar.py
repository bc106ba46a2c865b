"""Compiles the grammar of a chat's answer: reasoning, and then tool calls, JSON or free text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from drafthead.inference.sampling.argument_rules import ArgumentRules
from drafthead.inference.sampling.grammar import Rules, Schema, schema_size, vocabulary
from drafthead.inference.sampling.triggers import Grammar, Place, Trigger
from drafthead.targets.chat.dialects import Dialect, Syntax, around
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError

# How far the prompt has taken the answer: not at all, into its reasoning, past that, or into its text.
Stage = Literal["new", "reasoning", "reasoned", "text"]

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_NAMES_KEYS = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if"}
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)
_GAP_END = "~"  # the matcher never reads the reasoning, and gets this in its place


class Function(NamedTuple):
    name: str
    parameters: Schema  # from `call_schema`
    strict: bool  # whether what cannot be enforced is refused, and not let pass


class Wanted(NamedTuple):
    """What a request lets an answer be."""

    functions: Sequence[Function] = ()
    must_call: bool = False
    parallel_calls: bool = True
    schema: Schema | None = None  # of an answer that is no call


def _bare(schema: Any) -> Any:
    """Returns a schema without its descriptions, which are most of a tool's size."""
    if isinstance(schema, list):
        return list(map(_bare, schema))
    if not isinstance(schema, dict):
        return schema
    result = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _bare(item) for name, item in value.items()}
        elif key not in _ANNOTATIONS:
            result[key] = value if key in ("const", "enum") else _bare(value)
    return result


def call_schema(parameters: Schema | None) -> Schema:
    """Returns the schema that a function's arguments are held to. It lets no key be invented."""
    schema = _bare(parameters or {"properties": {}}) | {"type": "object"}
    if "$ref" in schema:
        del schema["type"]
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    properties = schema.get("properties", {} if required else None)
    if isinstance(properties, dict):
        schema["properties"] = properties | {
            key: {} for key in required if isinstance(key, str) and key not in properties
        }
        if not schema.keys() & _NAMES_KEYS:
            schema["additionalProperties"] = False
    return dict(schema)


def _calls(rules: Rules, syntax: Syntax, wanted: Wanted) -> str:
    schema_size({function.name: function.parameters for function in wanted.functions}, "tools")
    arguments = {
        name: rules.add(getattr(ArgumentRules(rules, parameters, strict), syntax.arguments)())
        for name, parameters, strict in wanted.functions
    }

    def call(form: str, name: str) -> str:
        head, tail = around(form, name)
        # The lexer never goes back, so a call that begins like JSON must be cut as JSON is.
        pieces = _JSON_LEXEME.findall(head) if head.startswith("{") else [head]
        return " ".join([*map(rules.literal, pieces), arguments[name], rules.literal(tail)])

    def any_call(*forms: str) -> str:
        return rules.add(" | ".join(call(form, name) for form in forms for name in arguments))

    further = syntax.further_call if wanted.parallel_calls else None
    others = f"{any_call(further)}*" if further else ""
    return f"{any_call(*syntax.calls)} {others} {rules.literal(syntax.after_calls)}"


def _trigger(rules: Rules, text: str, before: Sequence[int] = ()) -> Trigger:
    """Makes a trigger. Ordinary text fires a character early, as a token may run on past its end."""
    if not text.endswith(tuple(rules.markers)):
        text = text[:-1]
    return Trigger(text.encode(), (*before, *rules.tokens(text)), text.startswith("{"))


def chat_grammar(
    target: Target, eos_ids: frozenset[int], dialect: Dialect, stage: Stage, wanted: Wanted
) -> Grammar | None:
    """Compiles what an answer may be, or returns None if it is free."""
    syntax = dialect.syntax
    has_calls = bool(syntax and wanted.functions)
    if not has_calls and wanted.schema is None:
        return None
    has_schema = wanted.schema is not None and not wanted.must_call
    field = " or ".join(["tools"] * has_calls + ["response_format"] * has_schema)
    rules = Rules(target, vocabulary(target, eos_ids), field)
    options = []
    if syntax and has_calls:
        try:
            options.append(_calls(rules, syntax, wanted))
        except RecursionError:
            raise DraftheadError("tools: a schema is nested too deeply.") from None
    if wanted.schema is not None and has_schema:
        before = rules.literal(syntax.before_text if syntax else "")
        options.append(f"{before} {rules.json(wanted.schema)}")
    answer = f"({' | '.join(options)})"
    opening, closing = dialect.reasoning or ("", "")
    is_reasoning = stage == "reasoning"

    if syntax and not (has_schema or wanted.must_call):
        return replace(
            rules.compile(answer, eos_ids),
            start=Place(False, is_reasoning, is_first=stage != "text"),
            triggers=tuple(_trigger(rules, text) for text in syntax.triggers),
            reasoning=(opening.encode(), Trigger(closing.encode())) if opening else None,
        )
    if not opening or stage not in ("new", "reasoning"):
        return rules.compile(answer, eos_ids)
    after = syntax.after_reasoning if syntax else ""
    behind = rules.literal(after) if after else r"/[ \n]{1,2}/?"
    gap = f"/[^{_GAP_END}]*{_GAP_END}/"
    thought = f"{rules.literal(opening)} {gap} {rules.literal(closing)} {behind}"
    return replace(
        rules.compile(f"({thought})? {answer}", eos_ids),
        start=Place(not is_reasoning, is_reasoning, is_first=True),
        reasoning=(opening.encode(), _trigger(rules, closing, rules.tokens(opening + _GAP_END))),
    )
