"""What programs may rely on, described as JSON: each release's record is compared with today's."""

import importlib
import inspect
from argparse import ArgumentParser

import drafthead
from drafthead import heads, inference
from drafthead.training.recipe import Recipe

COMMANDS = {
    "train": "drafthead.training.command",
    "generate": "drafthead.cli.generate",
    "bench": "drafthead.cli.bench",
    "audit": "drafthead.cli.audit",
    "export": "drafthead.cli.export",
    "data": "drafthead.cli.data",
    "serve": "drafthead.cli.serve",
}


def parameters(function):
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": None if p.default is p.empty else repr(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Of each public class's own members. One that cannot be called has None."""
    found = {}
    for module in drafthead, inference, heads:
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            takes_arguments = name in ("Chunk", "Completion", "register")
            found[path] = parameters(value) if takes_arguments else None
            ours = [
                cls
                for cls in getattr(value, "__mro__", ())
                if cls.__module__.startswith("drafthead")
            ]
            for member in {
                member for cls in ours for member in vars(cls) if not member.startswith("_")
            }:
                attribute = getattr(value, member)
                found[f"{path}.{member}"] = (
                    parameters(attribute) if inspect.isroutine(attribute) else None
                )
    return found


def flags():
    found = {}
    for command, module in COMMANDS.items():
        parser = ArgumentParser()
        importlib.import_module(module).add_arguments(parser)
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                found[f"{command} {name}"] = {
                    "nargs": action.nargs,
                    "required": action.required,
                    "choices": list(action.choices or ()),
                }
    return found


def recipe_keys():
    return sorted(Recipe().flat())


def key_paths(value, path=""):
    """Of a JSON value. Keys that are numbers are data, and are left out."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if not isinstance(value, dict):
        return {path}
    return {path}.union(*(key_paths(v, f"{path}/{k}") for k, v in value.items() if not k.isdigit()))
