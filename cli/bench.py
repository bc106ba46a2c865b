"""`drafthead bench`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from drafthead.cli.options import (
    Workload,
    add_engine_options,
    add_prompt_options,
    announce_loading,
    load_engine_core,
)
from drafthead.utils.console import printable
from drafthead.utils.errors import DraftheadError

HELP = "time drafted decoding against plain decoding, prompt lookup and transformers"


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_options(parser, max_new_tokens=128)
    add_prompt_options(parser)
    parser.add_argument(
        "--temperature",
        type=float,
        default=0,
        metavar="X",
        help="sample at this temperature (default: 0, greedy)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed the sampling")
    parser.add_argument(
        "--against",
        nargs="*",
        choices=["plain", "transformers", "head-only", "lookup-only", "transformers-lookup"],
        help="the baselines; transformers is its generate, and slow (default: plain, lookup-only and transformers)",
    )
    parser.add_argument(
        "--against-heads",
        nargs="+",
        default=[],
        metavar="HEAD",
        help="also time other heads; fix --tree-nodes to compare their τ",
    )
    parser.add_argument(
        "--batch-sizes",
        nargs="+",
        type=int,
        default=[],
        metavar="N",
        help="also time full batches of these sizes, up to 1,024",
    )
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="save the figures, with each task's first prompt and answer",
    )
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write a self-contained page with charts and those answers",
    )


def _check_outputs(arguments: Namespace) -> None:
    taken = {Path(arguments.prompts or "").resolve(): "the prompts file"}
    for flag, path in ("--json", arguments.json), ("--html", arguments.html):
        if path and (path.is_dir() or path.resolve() in taken):
            what = "a folder" if path.is_dir() else taken[path.resolve()]
            raise DraftheadError(f"{flag} {path} is {what}. Name a new file.")
        if path:
            taken[path.resolve()] = f"also the {flag} file"


def run(arguments: Namespace) -> None:
    _check_outputs(arguments)
    announce_loading(arguments)
    from drafthead.evaluation.methods import core_method
    from drafthead.evaluation.page import bench_page
    from drafthead.evaluation.report import bench_report
    from drafthead.evaluation.suite import run_suite
    from drafthead.evaluation.sweep import MAX_BATCH_SIZE
    from drafthead.heads.checkpoint import load_head
    from drafthead.inference.arguments import check_number
    from drafthead.inference.loading import stored_drafter
    from drafthead.utils.files import replacing, write_json

    for size in arguments.batch_sizes:
        check_number("--batch-sizes", size, 1, MAX_BATCH_SIZE, whole=True)
    workload = Workload(arguments)
    other_heads = [load_head(name) for name in arguments.against_heads]
    core = load_engine_core(arguments)
    if core.drafter is None and not core.config.lookup:
        raise DraftheadError("there is nothing to draft with. Give --head or --draft-model.")
    against = arguments.against
    if against is None:
        against = (
            ["plain", "lookup-only", "transformers"] if core.drafter else ["plain", "transformers"]
        )
    tasks, requests = workload.requests(
        core.target, arguments.max_new_tokens, arguments.temperature, arguments.seed
    )
    others = {}
    for stored in other_heads:
        other = core.with_drafter(stored_drafter(stored, core.target), fixed_tree=False)
        others[f"head {stored.name}"] = core_method(other)
    result = run_suite(core, tasks, requests, against, arguments.batch_sizes, others)
    print(printable(bench_report(result)))
    if arguments.json:
        write_json(arguments.json, result)
    if arguments.html:
        with replacing(arguments.html) as scratch:
            scratch.write_text(bench_page(result), encoding="utf-8", errors="replace")
