"""`drafthead generate`."""

from argparse import ArgumentParser, Namespace

from drafthead.cli import chat
from drafthead.cli.answers import add_answer_options, print_answer, system_messages
from drafthead.cli.options import announce_loading, load_engine_core
from drafthead.utils.console import note

HELP = "answer a prompt"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="the user's message; leave it out to chat"
    )
    add_answer_options(parser, max_new_tokens=256)


def run(arguments: Namespace) -> None:
    if arguments.prompt is None:
        return chat.converse(arguments)
    announce_loading(arguments)
    from drafthead.inference import Engine

    core = load_engine_core(arguments)
    note(core.summary)
    prompt = arguments.prompt
    if system := system_messages(arguments):
        prompt = [*system, {"role": "user", "content": prompt}]
    print_answer(Engine(core), prompt, arguments)
