"""`drafthead audit`."""

from argparse import ArgumentParser, Namespace

from drafthead._console import printable
from drafthead.cli.options import Workload, add_engine_options, add_prompt_options, load_engine

HELP = "check that drafting changes nothing, on your own model, head, dtype and device"


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_options(parser, max_new_tokens=48)
    add_prompt_options(parser)
    parser.add_argument("--samples", type=int, default=300, metavar="N", help="for the distribution (default: 300)")


def run(arguments: Namespace) -> int:
    from drafthead.evaluation.audit import audit
    from drafthead.inference.settings import check_number, resolve

    check_number("--samples", arguments.samples, 50, whole=True)
    workload, engine = Workload(arguments), load_engine(arguments)
    settings = resolve(engine.generation_config, engine._target.vocab_size, temperature=0)
    _, requests = workload.requests(engine._target, arguments.max_new_tokens)
    print(printable(engine.summary))
    failed = False
    for finding in audit(engine._loop, settings, requests, engine._provenance.get("reference"), arguments.samples):
        failed |= finding.passed is False
        mark = {True: "ok", False: "FAILED", None: "skipped"}[finding.passed]
        print(f"{mark:8}{finding.check}: {finding.detail}", flush=True)
    return int(failed)
