"""The `drafthead` command.

Each subcommand imports what it needs only when it runs, so that --help is quick.
"""

import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from drafthead.cli import audit, bench, data, export, generate, serve
from drafthead.training import command as train
from drafthead.utils.console import printable, run_command
from drafthead.utils.errors import suggestion

COMMANDS = {
    "train": train,
    "generate": generate,
    "serve": serve,
    "bench": bench,
    "audit": audit,
    "export": export,
    "data": data,
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser(
        prog="drafthead", description="Generate faster without changing what the model says."
    )
    choices = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            choices.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        )
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words[:1])  # prints help or the error, and exits
    # Only a subcommand's own parser lets key=value pairs and flags come in any order.
    command = choices.choices[words[0]]
    arguments, unknown = command.parse_known_intermixed_args(words[1:])
    if unknown:
        flags = re.findall(r"--[a-z-]+", command.format_usage())
        mistyped = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        hint = f". {suggestion(mistyped[0], flags)}" if mistyped else ""
        command.exit(2, f"error: unrecognized arguments: {printable(' '.join(unknown))}{hint}\n")
    return run_command(lambda: COMMANDS[words[0]].run(arguments))
