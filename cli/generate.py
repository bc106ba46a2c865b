"""`drafthead generate`."""

import os
import sys
from argparse import ArgumentParser, Namespace

from drafthead.cli import chat
from drafthead.cli.answers import (
    add_answer_options,
    print_answer,
    read_pictures,
    system_messages,
    user_message,
)
from drafthead.cli.options import announce_loading, load_engine_core
from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

HELP = "answer a prompt"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="the user's message; leave it out to read all that is piped in, or else to chat",
    )
    add_answer_options(parser, max_new_tokens=256)


def _names_model(prompt: str) -> bool:
    is_gguf = prompt.lower().endswith(".gguf") and os.path.isfile(prompt)
    return is_gguf or os.path.isfile(f"{prompt}/config.json")


def _piped_prompt() -> str:
    try:
        text = sys.stdin.read()
    except UnicodeDecodeError as error:
        raise DraftheadError(f"the piped input is not text: {error}.") from None
    if not text.strip():
        raise DraftheadError("the piped input is empty. Give a prompt.")
    return text.removesuffix("\n")


def run(arguments: Namespace) -> None:
    prompt = arguments.prompt
    if prompt is None:
        if sys.stdin.isatty():
            return chat.converse(arguments)
        prompt = _piped_prompt()
    elif not arguments.target and _names_model(prompt):
        raise DraftheadError(f"{prompt} is a model, not a prompt. Give it with --target.")
    announce_loading(arguments)
    from drafthead.inference import Engine

    pictures = read_pictures(arguments.image)
    core = load_engine_core(arguments)
    note(core.summary)
    if arguments.system or pictures:
        prompt = [*system_messages(arguments), user_message(prompt, pictures)]
    print_answer(Engine(core), prompt, arguments)
