"""Builds typed, frozen dataclasses from YAML or JSON, naming the key at fault."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from drafthead.utils.errors import DraftheadError, suggestion

T = TypeVar("T")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
MOST_BYTES = 1_000_000  # of YAML
_MOST_LEVELS = 32
_MOST_VALUES = 100_000


def bounded(default: Any = MISSING, low: float = 1, high: float = math.inf) -> Any:
    """Returns a numeric field with inclusive limits."""
    return field(default=default, metadata={"limits": (low, high)})


class _RepeatedKey(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice. PyYAML would drop the first, even a whole section."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise _RepeatedKey(f"{key.value} twice, on lines {lines[key.value]} and {line}")
                lines[key.value] = line
        return node


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MOST_BYTES:
        raise DraftheadError(f"{source} is over the limit of {MOST_BYTES:,} bytes.")
    try:
        value = yaml.load(text, _Loader)
    except _RepeatedKey as repeated:
        raise DraftheadError(f"{source} gives {repeated}. Merge the two.") from None
    except RecursionError:
        raise DraftheadError(
            f"{source} is nested too deeply: the limit is {_MOST_LEVELS} levels."
        ) from None
    except ValueError as error:  # a date that does not exist, or a number of thousands of digits
        raise DraftheadError(
            f"{source} is not valid YAML: {str(error).partition(';')[0]}."
        ) from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise DraftheadError(
            f"{source}{place} is not valid YAML: {getattr(error, 'problem', error)}."
        ) from error
    _check_size(value, source)
    return value


def _check_size(value: object, source: str) -> None:
    """Refuses a value that is too deep or too large.

    An alias counts each time that it is used: a few lines of them can stand for billions of values.
    """
    pending = [(value, 1)]
    count = 0
    while pending:
        item, level = pending.pop()
        if not isinstance(item, dict | list | tuple):
            continue
        count += len(item)
        if level > _MOST_LEVELS:
            raise DraftheadError(
                f"{source} is nested too deeply: the limit is {_MOST_LEVELS} levels."
            )
        if count > _MOST_VALUES:
            raise DraftheadError(f"{source} is over the limit of {_MOST_VALUES:,} values.")
        inner = item.values() if isinstance(item, dict) else item
        pending += [(each, level + 1) for each in inner]


def parse_pairs(words: Iterable[str]) -> dict[str, Any]:
    """Parses `key=value` words, whose values are YAML."""
    return {
        key: parse_yaml(value, f"the value of {key}")
        for key, _, value in (word.partition("=") for word in words)
    }


def assign(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sets dotted keys in nested `values`."""
    for key, value in changes.items():
        *sections, last = key.split(".")
        place = values
        for section in sections:
            place[section] = place.get(section) or {}
            if not isinstance(place := place[section], dict):
                raise DraftheadError(f"cannot set {key}: {section} does not hold keys.")
        place[last] = value
    _check_size(values, "a key")
    return values


def build(cls: type[T], values: object, prefix: str = "") -> T:
    if not isinstance(values, Mapping):
        raise DraftheadError(
            f"{prefix.rstrip('.') or 'the top level'} must hold keys and values, not {values!r}."
        )
    known = {entry.name: entry for entry in fields(cls) if "derived" not in entry.metadata}  # type: ignore[arg-type]
    hints = get_type_hints(cls)
    for key in values:
        if key not in known:
            raise DraftheadError(
                f"unknown key {prefix}{key}. {suggestion(f'{prefix}{key}', (prefix + k for k in known))}"
            )
    result = {}
    for name, entry in known.items():
        if name not in values:
            if entry.default is MISSING and entry.default_factory is MISSING:
                raise DraftheadError(f"{prefix}{name} is missing.")
            continue
        value = result[name] = _convert(hints[name], values[name], prefix + name)
        if value is not None and "limits" in entry.metadata:
            low, high = entry.metadata["limits"]
            if not low <= value <= high:
                limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise DraftheadError(f"{prefix}{name} must be {limits}, not {value}.")
    return cls(**result)


def _convert(hint: Any, value: Any, key: str) -> Any:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, UnionType):
        return (
            None
            if value is None
            else _convert(next(a for a in arguments if a is not NoneType), value, key)
        )
    if isinstance(hint, type) and is_dataclass(hint):
        return build(hint, value, key + ".")
    if origin is Literal:
        if value not in arguments:
            raise DraftheadError(f"{key} cannot be {value!r}. {suggestion(str(value), arguments)}")
        return value
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(_convert(arguments[0], item, key) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return dict(value)
    if hint is float and type(value) in (int, float, str):  # YAML reads 1e-3 as text
        try:
            if math.isfinite(float(value)):
                return float(value)
        except (ValueError, OverflowError):
            pass
    elif type(value) is hint:
        return value
    wanted = _NAMES.get(hint, "a list" if origin in (list, tuple) else "keys and values")
    raise DraftheadError(f"{key} must be {wanted}, not {value!r}.")
