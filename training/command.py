"""The command line that `drafthead train` and `accelerate launch -m drafthead.training` share."""

import os
import time
from argparse import ArgumentParser, Namespace

from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

HELP = "train a head for a model"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE | key=value",
        help="a YAML file or a bundled recipe, and keys such as train.minutes=10",
    )
    parser.add_argument("--target", metavar="MODEL", help="the model to speed up")
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="FILE_OR_DATASET",
        help="prompts, conversations or text; may be repeated (default: the model writes its own prompts)",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="where the head goes; the same command again resumes"
    )
    parser.add_argument(
        "--cpu", action="store_true", help="train on the CPU even if there is an accelerator"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the data and print the plan, but load no weights",
    )
    parser.add_argument(
        "--gpus", type=int, metavar="N", help="make --dry-run plan for this many GPUs"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run code that comes with the model"
    )


def split_words(words: list[str]) -> tuple[str | None, list[str]]:
    """Returns the recipe's name and the `key=value` pairs."""
    names = [word for word in words if "=" not in word]
    if len(names) > 1:
        raise DraftheadError(
            f"expected one recipe and key=value pairs, but got {' and '.join(names)}."
        )
    return names[0] if names else None, [word for word in words if "=" in word]


def run(arguments: Namespace) -> None:
    began = time.monotonic()  # before the slow imports, which count against train.minutes
    name, pairs = split_words(arguments.words)
    if arguments.gpus is not None and (
        arguments.gpus < 1 or arguments.cpu or not arguments.dry_run
    ):
        raise DraftheadError(
            "--gpus takes a number from 1, for --dry-run. To train on several, use accelerate launch."
        )

    from drafthead.heads.names import check_head_name
    from drafthead.training.data.options import source_keys
    from drafthead.training.data.readers.files import check_exists
    from drafthead.training.recipe import load_recipe

    paths = {key: value for key in ("target", "out") if (value := getattr(arguments, key))}
    recipe = load_recipe(name, pairs, **paths, **source_keys(arguments.data))
    if recipe.head.init:
        check_head_name(recipe.head.init)
    for source in recipe.data.sources:
        check_exists(source)
    if os.environ.get("RANK", "0") == "0":
        note(f"loading {'the config of ' * arguments.dry_run}{recipe.target}")

    # All of the above must do without torch and transformers, which take seconds to import.
    from drafthead.training.dry_run import dry_run
    from drafthead.training.run import train

    if arguments.dry_run:
        dry_run(recipe, arguments.cpu, arguments.gpus, arguments.trust_remote_code)
    else:
        train(recipe, arguments.cpu, arguments.trust_remote_code, began)
