"""Writes the rules for a call's arguments, in the dialects that do not spell them as JSON.

A value that a dialect's own spelling cannot hold to its schema is written as JSON instead.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from drafthead.inference.sampling.grammar import Rules, Schema, quoted
from drafthead.utils.errors import DraftheadError

XML_KEY = "<parameter={}>\n"
XML_END = "\n</parameter>\n"
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = r"[\w$@.+-]+"  # any other is quoted

_DEFINITIONS = {"$defs", "definitions"}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_NULL = {"type": "null"}


def _options(schema: Any, root: Schema) -> Iterator[Any]:
    """Yields the schemas of which a value must fit one, from behind references and unions."""
    waiting = [schema]
    seen = set()
    for one in waiting:
        if id(one) in seen:
            continue
        seen.add(id(one))
        match one:
            case {"$ref": str(path)} if one.keys() <= {"$ref", *_DEFINITIONS}:
                _, *steps = path.split("/")
                found: Any = root if path.startswith("#") else None
                for step in steps:
                    found = found.get(step) if isinstance(found, dict) else None
                if isinstance(found, dict):
                    waiting.append(found)
                    continue
            case {"anyOf": [_, *_] as branches} if len(one) == 1:
                waiting += branches
                continue
            case {"type": [_, *_] as types} if not one.keys() & {"enum", "const"}:
                waiting += [_NULL if kind == "null" else one | {"type": kind} for kind in types]
                continue
        yield one


def _repeats(schema: Schema, low: str, high: str) -> tuple[int, int | None] | None:
    least, most = schema.get(low, 0), schema.get(high)
    is_count = type(least) is int and least >= 0 and (most is None or type(most) is int)
    return (least, most) if is_count and (most is None or most >= max(least, 1)) else None


def _text(schema: Any) -> str | None:
    """Returns the terminal for a string's own characters, if its schema can be said in one."""
    if not isinstance(schema, dict) or schema.get("type", "string") != "string":
        return None
    keys = schema.keys() - {"type"}
    if keys in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        is_text = isinstance(values, list) and values and all(type(one) is str for one in values)
        return " | ".join(map(quoted, values)) if is_text else None
    lengths = _repeats(schema, "minLength", "maxLength")
    if "type" in schema and keys <= {"minLength", "maxLength"} and lengths:
        return f"/(?s:.){{{lengths[0]},{lengths[1] or ''}}}/"
    return None


def _without(marker: str, texts: Iterable[str]) -> str:
    anything = "/(?s:.*)/"
    return f"(({' | '.join(texts)}) & ~({anything} {quoted(marker)} {anything}))"


def _members(schema: Any) -> dict[str, tuple[Any, bool]] | None:
    """Returns each key's schema and whether it is required, for an object of listed keys."""
    match schema:
        case {"properties": dict(properties)} if schema.keys() <= _OBJECT_KEYS:
            required = schema.get("required", [])
            if isinstance(required, list) and all(key in [*properties] for key in required):
                return {key: (value, key in required) for key, value in properties.items()}
    return None


def xml_texts(schema: Any, root: Schema) -> tuple[list[str], bool]:
    """Returns the terminals of a parameter that is bare text, if it is, and whether it may be null."""
    options = list(_options(schema, root))
    texts = [_text(option) for option in options if option != _NULL]
    return [] if None in texts else list(filter(None, texts)), _NULL in options


def xml_members(parameters: Schema) -> dict[str, tuple[Any, bool]]:
    first, *others = [*_options(parameters, parameters)] or [{}]
    if others or not isinstance(first, dict):
        return {}
    return _members({key: first[key] for key in _OBJECT_KEYS & first.keys()}) or {}


class ArgumentRules:
    """Adds the rules for one function's arguments. Each method returns an expression in Lark."""

    def __init__(self, rules: Rules, parameters: Schema, strict: bool) -> None:
        self._rules = rules
        self._root = parameters
        self._strict = strict
        self._names: dict[int, str] = {}  # by the id of a schema, which may contain itself

    def json(self) -> str:
        return self._rules.json(self._root, None if self._strict else {"type": "object"})

    def _json_value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        if '"$ref": ' in json.dumps(schema):
            whole = json.dumps(schema | {"$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._rules.json(schema, None if self._strict else {})

    def xml(self) -> str:
        members = xml_members(self._root)
        says_more = self._root.keys() - {"$ref", *_OBJECT_KEYS}
        if says_more and (self._strict or not (members or "properties" in self._root)):
            raise DraftheadError(
                "tools: this model writes arguments as XML, for which a function's parameters "
                "must be an object with only properties and required."
            )
        parts = []
        for key, (schema, is_required) in members.items():
            texts, may_be_null = xml_texts(schema, self._root)
            if texts:
                text = _without(XML_END.rstrip(), texts + ['"null"'] * may_be_null)
                value = self._rules.add(f"{text} {quoted(XML_END)}", terminal=True)
            else:
                value = f"{self._json_value(schema)} {quoted(XML_END)}"
            parts.append(f"({quoted(XML_KEY.format(key))} {value}){'' if is_required else '?'}")
        return " ".join(parts) or '""'

    def gemma(self) -> str:
        members = _members(self._root)
        return self.json() if members is None else self._gemma_object(members)

    def _gemma_value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            name = self._names[id(schema)] = self._rules.new_name()
            options = map(self._gemma_option, _options(schema, self._root))
            self._rules.add(" | ".join(options) or self._json_value(schema), name=name)
        return self._names[id(schema)]

    def _gemma_option(self, schema: Any) -> str:
        if text := _text(schema):
            quote = self._rules.literal(GEMMA_QUOTE)
            terminal = self._rules.add(_without(GEMMA_QUOTE, [text]), terminal=True)
            return f"{quote} {terminal} {quote}"
        match schema:
            case {"type": "object"} if members := _members(schema):
                return self._gemma_object(members)
            case {"type": "array", "items": dict(items), **others}:
                counts = _repeats(schema, "minItems", "maxItems")
                if counts and others.keys() <= {"minItems", "maxItems"}:
                    least, most = counts
                    item = self._gemma_value(items)
                    more = f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
                    return f'"[" ({item} {more if most != 1 else ""}){"" if least else "?"} "]"'
        return self._json_value(schema)

    def _gemma_object(self, members: dict[str, tuple[Any, bool]]) -> str:
        """Writes the keys in the order of the alphabet, as Gemma's template does."""
        first = later = '""'  # the members from one on: as the first ones, and behind others
        for key in sorted(members, key=str.lower, reverse=True):
            schema, is_required = members[key]
            spelled = key if re.fullmatch(GEMMA_KEY, key) else quoted(key)
            member = f"{quoted(spelled + ':')} {self._gemma_value(schema)}"
            first = self._rules.add(f"{member} {later}" + ("" if is_required else f" | {first}"))
            later = self._rules.add(f'("," {member}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'
