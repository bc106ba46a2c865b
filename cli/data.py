"""`drafthead data`."""

from argparse import ArgumentParser, Namespace

from drafthead._errors import DraftheadError

HELP = "not built yet"


def add_arguments(parser: ArgumentParser) -> None:
    """It has none yet."""


def run(arguments: Namespace) -> None:
    raise DraftheadError("this command is not built yet.")
