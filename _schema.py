"""Builds typed, frozen dataclasses from YAML or JSON, naming the key at fault."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from drafthead._errors import DraftheadError, suggestion

T = TypeVar("T")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def bounded(default: Any = MISSING, low: float = 1, high: float = math.inf) -> Any:
    """A numeric field with inclusive limits."""
    return field(default=default, metadata={"limits": (low, high)})


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise DraftheadError(f"{source}{place} is not valid YAML: {getattr(error, 'problem', error)}.") from error


def parse_pairs(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words, with YAML values."""
    return {key: parse_yaml(value, f"the value of {key}") for key, _, value in (word.partition("=") for word in words)}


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
    return values


def build(cls: type[T], values: object, prefix: str = "") -> T:
    if not isinstance(values, Mapping):
        raise DraftheadError(f"{prefix.rstrip('.') or 'the top level'} must hold keys and values, not {values!r}.")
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
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return None if value is None else _convert(next(a for a in arguments if a is not NoneType), value, key)
    if isinstance(hint, type) and is_dataclass(hint):
        return build(hint, value, key + ".")
    if origin is Literal:
        if value not in arguments:
            raise DraftheadError(f"{key} cannot be {value!r}. {suggestion(str(value), arguments)}")
        return value
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(arguments[0], item, key) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return dict(value)
    if hint is float and type(value) in (int, float, str):  # YAML reads 1e-3 as text
        try:
            if math.isfinite(float(value)):
                return float(value)
        except ValueError:
            pass
    elif type(value) is hint:
        return value
    wanted = _NAMES.get(hint, "a list" if origin is tuple else "keys and values")
    raise DraftheadError(f"{key} must be {wanted}, not {value!r}.")
