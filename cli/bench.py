"""`drafthead bench`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from drafthead._console import printable
from drafthead._errors import DraftheadError
from drafthead.cli.options import Workload, add_engine_options, add_prompt_options, load_engine

HELP = "time drafted decoding against plain decoding and transformers"


def add_arguments(parser: ArgumentParser) -> None:
    add_engine_options(parser, max_new_tokens=128)
    add_prompt_options(parser)
    parser.add_argument("--temperature", type=float, default=0, metavar="X", help="default: 0, greedy")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    baselines = ["plain", "transformers"]
    parser.add_argument("--against", nargs="*", choices=baselines, default=baselines, help="default: both")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures")


def run(arguments: Namespace) -> None:
    import torch

    from drafthead._files import write_json
    from drafthead.evaluation import bench
    from drafthead.evaluation.report import bench_report
    from drafthead.inference.loop import Loop
    from drafthead.inference.settings import resolve

    if (path := arguments.json) and (path.is_dir() or path.resolve() == Path(arguments.prompts or "").resolve()):
        raise DraftheadError(
            f"--json {path} is {'a folder' if path.is_dir() else 'the prompts file'}. Name a new file."
        )
    workload, engine = Workload(arguments.prompts, arguments.every), load_engine(arguments)
    loop, target = engine._loop, engine._target
    if loop.drafter is None:
        raise DraftheadError("there is nothing to draft with. Give --head or --draft-model.")
    settings = resolve(engine.generation_config, target.vocab_size, temperature=arguments.temperature)
    tasks, requests = workload.requests(target, arguments.max_new_tokens, arguments.seed)

    greedy = settings.temperature == 0
    comparable = {"plain": greedy or arguments.acceptance == "match", "transformers": greedy}
    available = {
        "drafted": bench.loop_contender(loop, settings),
        "plain": bench.loop_contender(Loop(loop.scorer.fresh()), settings),
        "transformers": bench.transformers_contender(target, settings),
    }
    runs = bench.race({name: available[name] for name in ["drafted", *arguments.against]}, requests)
    result = {
        "format_version": 1,
        "engine": engine.summary,
        "lossy": engine._lossy,
        "tree_nodes": loop.tree_nodes,
        "temperature": settings.temperature,
        "max_new_tokens": arguments.max_new_tokens,
        "threads": torch.get_num_threads(),
        "added_bytes": loop.drafter.memory(),
        "target_bytes": target.model.get_memory_footprint(),
        "tasks": bench.by_task(runs, tasks, {name: comparable[name] for name in arguments.against}),
    }
    print(printable(bench_report(result)))
    if path:
        write_json(path, result)
