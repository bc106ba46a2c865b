"""The command `drafthead data`, which shows rows as training reads them."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from itertools import islice
from typing import TYPE_CHECKING

from drafthead.utils.console import coloured, json_line, note
from drafthead.utils.errors import DraftheadError

if TYPE_CHECKING:
    from drafthead.training.data.options import DataRecipe

HELP = "show the rows of a data set as training reads them"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="FILE | key=value",
        help="the sources, and any data.* keys",
    )
    add(
        "--target",
        metavar="MODEL",
        help="use this model's tokenizer and chat template",
    )
    add("--recipe", help="take the target and the data.* keys from this recipe")
    add(
        "--json",
        action="store_true",
        help="print every row as messages or text, one a line; needs no target",
    )
    add(
        "--rows",
        type=int,
        metavar="N",
        help="how many rows to print (default: 3, or all with --json)",
    )
    add(
        "--color",
        choices=["auto", "always", "never"],
        default="auto",
        help="show the trained spans in green, or else ⟦so⟧",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _settings(arguments: Namespace) -> tuple[DataRecipe, str | None]:
    """Returns the `data.*` keys, and the name of the target."""
    from drafthead.training.data.options import DataRecipe, source_keys
    from drafthead.training.recipe import load_recipe
    from drafthead.utils.schema import assign, build, parse_pairs

    pairs = [word for word in arguments.words if "=" in word and not os.path.exists(word)]
    keys = source_keys([word for word in arguments.words if word not in pairs])
    if arguments.recipe:
        recipe = load_recipe(
            arguments.recipe,
            pairs,
            **keys,
            **{"target": arguments.target} if arguments.target else {},
        )
        return recipe.data, recipe.target
    values = assign({"data": {}}, parse_pairs(pairs) | keys)
    for other in values.keys() - {"data"}:
        raise DraftheadError(
            f"unknown key {other}: this command takes only keys that begin with data."
        )
    return build(DataRecipe, values["data"], "data."), arguments.target


def run(arguments: Namespace) -> None:
    from drafthead.training.data.readers.files import Reader, tally

    data, target = _settings(arguments)
    if not data.sources:
        raise DraftheadError("no data is named. Give a file, a folder or a hub id.")
    if arguments.rows is not None and arguments.rows < 0:
        raise DraftheadError(f"--rows must be at least 0, not {arguments.rows}.")
    if arguments.json:
        reader = Reader(
            data.skip_broken, drop_media=data.drop_media, image_folder=data.image_folder
        )
        for row in islice(
            (row for source in data.sources for row in reader.rows(source)), arguments.rows
        ):
            print(json_line(row.content()))
        if reader.counts:
            note(tally(reader.counts))
        return
    if not target:
        raise DraftheadError(
            "give --target MODEL to count tokens with, or --json for the rows alone."
        )

    from drafthead.targets.loading.auto import open_meta_target
    from drafthead.training.data.preview import preview
    from drafthead.utils.device import default_dtype, resolve_device

    device = resolve_device("cpu")  # only the tokenizer is used
    meta_target = open_meta_target(
        target, default_dtype(device), device, arguments.trust_remote_code
    )
    color = coloured(arguments.color)
    for text in preview(meta_target, data, 3 if arguments.rows is None else arguments.rows, color):
        print(text)
