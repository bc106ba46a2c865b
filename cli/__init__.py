"""The `drafthead` command.

Each subcommand imports what it needs only when it runs, so that --help is quick.
"""

import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Collection, Sequence
from importlib import metadata
from itertools import pairwise

from drafthead.cli import audit, bench, chat, data, export, generate, serve
from drafthead.training import command as train
from drafthead.utils.console import printable, run_command
from drafthead.utils.errors import suggestion

COMMANDS = {
    "train": train,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "bench": bench,
    "audit": audit,
    "export": export,
    "data": data,
}
_EXAMPLES = {
    "train": "--target MODEL --out runs/mine train.minutes=30",
    "generate": '"Why is the sky blue?" --temperature 0.7',
    "chat": 'HuggingFaceTB/SmolLM2-1.7B-Instruct --system "Be brief."',
    "serve": "HuggingFaceTB/SmolLM2-1.7B-Instruct --port 8000",
    "bench": "--head runs/mine --against plain lookup-only",
    "audit": "--head runs/mine",
    "export": "runs/mine --format vllm --out exports/mine",
    "data": "chats.jsonl --target MODEL",
}
# What other programs call our commands and flags.
_OTHER_NAMES = {
    "run": "chat",
    "help": "--help",
    "--model": "--target",
    "-m": "--target",
    "--max-tokens": "--max-new-tokens",
    "--temp": "--temperature",
    "--output": "--out",
}


def _version() -> str:
    try:
        return metadata.version("drafthead")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _hint(word: str, known: Collection[str]) -> str:
    meant = _OTHER_NAMES.get(word)
    return f"Did you mean {meant}?" if meant in known else suggestion(word, known)


def _advice(name: str, words: list[str], unknown: list[str], flags: list[str]) -> str:
    """Says what a command's unknown arguments were likely meant to be."""
    mistyped = next((word for word in unknown if word.startswith("-")), None)
    if mistyped is None:
        return ". Quote the prompt, and give a model with --target." * (name == "generate")
    flag, _, value = mistyped.partition("=")
    if name == "train" and (flag == "--quantize" or "." in flag):
        following = dict(pairwise(words)).get(mistyped, "VALUE")
        return f". It is a recipe key, so write {flag.lstrip('-')}={value or following}."
    return f". {_hint(flag, flags)}"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser(
        prog="drafthead",
        description="Generate faster without changing what the model says.",
        epilog="example:\n  drafthead chat",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"drafthead {_version()}")
    choices = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = choices.add_parser(
            name,
            help=module.HELP,
            description=module.HELP,
            epilog=f"example:\n  drafthead {name} {_EXAMPLES[name]}",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
    if not words or words[0] in ("-h", "--help", "--version"):
        parser.parse_args(words[:1])  # prints what was asked for or the error, and exits
    if words[0] not in COMMANDS:
        hint = _hint(words[0], [*COMMANDS, "--help", "--version"])
        parser.exit(2, f"error: unknown command {printable(words[0])}. {hint}\n")
    # Only a subcommand's own parser lets key=value pairs and flags come in any order.
    command = choices.choices[words[0]]
    arguments, unknown = command.parse_known_intermixed_args(words[1:])
    if unknown:
        flags = re.findall(r"--[a-z-]+", command.format_usage())
        problem = " ".join(unknown) + _advice(words[0], words, unknown, flags)
        command.exit(2, f"error: unrecognized arguments: {printable(problem)}\n")
    return run_command(lambda: COMMANDS[words[0]].run(arguments))
