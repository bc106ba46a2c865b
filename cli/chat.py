"""`drafthead chat`."""

import os
import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress

from drafthead.cli.answers import (
    add_answer_options,
    print_answer,
    read_pictures,
    system_messages,
    user_message,
)
from drafthead.cli.options import announce_loading, load_engine_core
from drafthead.utils.console import coloured, note
from drafthead.utils.errors import DraftheadError, suggestion

HELP = "chat in the terminal"
_COMMANDS = ("/clear", "/exit", "/help", "/image")
_GUIDE = """\
/clear     start a new conversation
/exit      end the chat, as Ctrl-D does
/help      show this
/image     followed by a file: show it to the model with your next message
Alt-Enter  start a line; pasted lines stay one message
Up, Down   go through earlier messages; Ctrl-R searches them. None is written to disk
Ctrl-C     stop an answer, or discard what you have typed"""
_GREEN_LEGEND = "Green tokens were drafted, and the model only had to check them. "
_TAU_LEGEND = "τ is the tokens for each pass of the model."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the same as --target")
    add_answer_options(parser, max_new_tokens=1024)


def _typed_messages() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=InMemoryHistory(),
        key_bindings=keys,
        prompt_continuation="  ",
        output=create_output(always_prefer_tty=True),  # stdout may be a file, for the answers alone
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _paths(text: str) -> list[str]:
    """Reads a path as it is typed, or some as a terminal quotes those that are dropped on it."""
    if not text:
        raise DraftheadError("/image needs a file, as in /image photo.jpg.")
    with suppress(ValueError):
        if not os.path.isfile(os.path.expanduser(text)):
            return shlex.split(text)
    return [text]


def converse(arguments: Namespace) -> None:
    """Answers each message from a terminal, or else each line of stdin."""
    announce_loading(arguments)
    from drafthead.inference import Engine
    from drafthead.targets.chat.template import PromptTooLong

    pictures = read_pictures(arguments.image)  # for the next message
    core = load_engine_core(arguments)
    engine = Engine(core)
    note(engine.summary)
    legend = _GREEN_LEGEND * coloured(arguments.color) + _TAU_LEGEND
    if interactive := sys.stdin.isatty():
        note(f"{legend}\n/help lists the commands and keys. Ctrl-D ends the chat.")
    messages = system_messages(arguments)
    for text in _typed_messages() if interactive else (x.removesuffix("\n") for x in sys.stdin):
        word = text.strip()
        if word.split()[:1] == ["/image"]:
            try:
                pictures += read_pictures(_paths(word.removeprefix("/image").strip()))
            except DraftheadError as error:
                if not interactive:
                    raise
                note(f"error: {error}")
        elif word in _COMMANDS or (interactive and re.fullmatch(r"/[a-z?]+", word)):
            if word == "/exit":
                return
            if word == "/clear":
                messages, pictures = system_messages(arguments), []
                note("[a new conversation]")
            else:
                note(f"{_GUIDE}\n{legend}" if word == "/help" else suggestion(word, _COMMANDS))
        elif word:
            asked = [*messages, user_message(text, pictures)]
            # A model without a chat template continues each message on its own.
            prompt = asked if core.target.has_template or pictures else text
            pictures = []
            try:
                answer = print_answer(engine, prompt, arguments)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except (KeyboardInterrupt, DraftheadError) as error:
                if isinstance(error, PromptTooLong) and messages != system_messages(arguments):
                    error.args = (f"{error} /clear starts a new conversation.",)
                if not interactive:
                    raise
                note(f"error: {error}" if isinstance(error, DraftheadError) else "\n[stopped]")


def run(arguments: Namespace) -> None:
    if arguments.model and arguments.target:
        raise DraftheadError("give the model once: as MODEL, or with --target.")
    arguments.target = arguments.target or arguments.model
    converse(arguments)
