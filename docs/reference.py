"""Writes reference.md from the flags' help and the recipe keys' docstrings. Run `make docs`."""

import ast
import inspect
from argparse import Action, ArgumentParser
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_type_hints

from drafthead.cli import COMMANDS
from drafthead.heads.registry import BUILT_IN
from drafthead.training.recipe import Recipe
from drafthead.utils.files import replacing

PAGE = Path(__file__).with_suffix(".md")
_DECODING = ("generate", "chat", "serve", "bench", "audit")
_TEMPLATE = """\
# Reference

<!-- `make docs` writes this page from the code. -->

Results go to stdout and remarks to stderr. The exit status is 1 for bad input or a failed audit, 2 for a wrong flag,
and 130 after Ctrl-C.

## Engine flags

`generate`, `chat`, `serve`, `bench` and `audit` share these. Sampling flags of `generate` and `chat` that you leave out
follow the model's `generation_config`.

{engine}

{commands}

## Recipe keys

A recipe is a YAML file of up to 1 MB, in which a dot is a level of nesting. H is the target's hidden size. Keys marked
† may change when a run resumes.

{keys}

## Keys of each kind of head

{head_keys}

## Environment variables

- `OMP_NUM_THREADS`: Sets the CPU threads. Default: torch's, within the CPU quota and affinity.
- `CXX`: Names the CPU kernel's compiler, with any options. Default: `c++`.
- `DRAFTHEAD_NATIVE=0`: Turns that kernel off.
- `DRAFTHEAD_CACHE`: Holds the kernel and the probe's verdicts, and is safe to delete. Default: `drafthead` under
  `XDG_CACHE_HOME` or `~/.cache`.
- `DRAFTHEAD_KV_TOKENS`: Sets the default of `--kv-cache-tokens`, for training too.
- `DRAFTHEAD_API_KEY`: Gives `serve` its keys, between commas.
- `DRAFTHEAD_SERVER_KEY`: Gives the key for `data.server.url`.
- `HF_TOKEN`, `HF_HUB_OFFLINE` and `NO_COLOR` have their usual meanings.
"""


def _entry(name: str, description: str | None, mark: str = "") -> str:
    if not description:
        raise ValueError(f"{name} has no description")
    text = " ".join(description.split()).replace("*", r"\*")
    return f"- `{name}`{mark}: {text[0].upper()}{text[1:].removesuffix('.')}."


def _flag(action: Action) -> str:
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    words = [*action.option_strings, *([str(value)] if action.nargs != 0 else [])]
    name = " ".join(words) + "..." * (action.nargs in ("*", "+"))
    return _entry(name, action.help and action.help % vars(action))


def flags(command: str) -> list[str]:
    """Returns an entry for each of a command's arguments."""
    parser = ArgumentParser(add_help=False)
    COMMANDS[command].add_arguments(parser)
    return [_flag(action) for action in parser._actions]


def _docstrings(cls: type) -> dict[str, str]:
    """Returns the string under each field that the class itself declares."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: following.value.value
        for field, following in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _choices(hint: Any) -> list[str]:
    """Returns the values of any `Literal` in a type."""
    return [hint] if isinstance(hint, str) else [x for one in get_args(hint) for x in _choices(one)]


def _key(cls: type, field: Field[Any], key: str, mark: str = "") -> str:
    description = _docstrings(cls).get(field.name)
    if description and "Default:" not in description and field.default not in (None, MISSING, ()):
        description += f" Default: {str(field.default).lower()}."
    choices = "|".join(_choices(get_type_hints(cls)[field.name]))
    return _entry(f"{key}={choices}" if choices else key, description, mark)


def keys(cls: type = Recipe, prefix: str = "") -> Iterator[str]:
    """Yields an entry for each key of a recipe, but for those of a kind of head."""
    portable = Recipe().portable()
    for field in fields(cls):
        key = prefix + field.name
        if is_dataclass(section := get_type_hints(cls)[field.name]):
            yield from keys(section, f"{key}.")
        elif key not in ("stated", "head.options"):
            yield _key(cls, field, key, " †" * (key not in portable))


def _head_keys() -> Iterator[str]:
    """Yields the keys of each class of options, under the kinds that have them."""
    options = {kind: cls for kind, (_, cls) in BUILT_IN.items()}
    for cls in dict.fromkeys(base for one in options.values() for base in one.__mro__[-2::-1]):
        kinds = [f"`{kind}`" for kind, one in options.items() if issubclass(one, cls)]
        own = [field for field in fields(cls) if field.name in inspect.get_annotations(cls)]
        yield _section(f"### {', '.join(kinds)}", (_key(cls, x, f"head.{x.name}") for x in own))


def _section(title: str, entries: Iterable[str]) -> str:
    return "\n".join([title, "", *entries])


def page() -> str:
    """Returns the page's text, and raises `ValueError` for a flag or key without a description."""
    shared = [x for x in flags("generate") if all(x in flags(other) for other in _DECODING)]
    commands = [
        _section(
            f"## drafthead {name}\n\nUse it to {module.HELP}.",
            (x for x in flags(name) if name not in _DECODING or x not in shared),
        )
        for name, module in COMMANDS.items()
    ]
    return _TEMPLATE.format(
        engine="\n".join(shared),
        commands="\n\n".join(commands),
        keys="\n".join(keys()),
        head_keys="\n\n".join(_head_keys()),
    )


if __name__ == "__main__":
    with replacing(PAGE) as scratch:
        scratch.write_text(page(), encoding="utf-8")
