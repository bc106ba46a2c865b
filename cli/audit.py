"""`drafthead audit`."""

from argparse import ArgumentParser, Namespace

from drafthead.cli.options import (
    Workload,
    add_engine_options,
    add_prompt_options,
    announce_loading,
    load_engine_core,
)
from drafthead.utils.console import printable

HELP = "check that drafting changes nothing, on your own model, head, dtype and device"


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_options(parser, max_new_tokens=48)
    add_prompt_options(parser)
    parser.add_argument(
        "--samples",
        type=int,
        default=300,
        metavar="N",
        help="samples for the test of the distribution (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    announce_loading(arguments)
    from drafthead.evaluation.audit import audit
    from drafthead.inference.arguments import check_number

    check_number("--samples", arguments.samples, 50, whole=True)
    workload = Workload(arguments)
    core = load_engine_core(arguments)
    _, requests = workload.requests(core.target, arguments.max_new_tokens)
    print(printable(core.summary))
    failed = False
    for finding in audit(core, requests, arguments.samples):
        failed |= finding.passed is False
        mark = {True: "ok", False: "FAILED", None: "skipped"}[finding.passed]
        print(f"{mark:8}{finding.check}: {finding.detail}", flush=True)
    return int(failed)
