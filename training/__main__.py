"""The entry point for `accelerate launch -m drafthead.training`."""

import sys
from argparse import ArgumentParser

from drafthead.training import command
from drafthead.utils.console import run_command

if __name__ == "__main__":
    parser = ArgumentParser(
        prog="accelerate launch -m drafthead.training", description=command.HELP
    )
    command.add_arguments(parser)
    sys.exit(run_command(lambda: command.run(parser.parse_intermixed_args())))
