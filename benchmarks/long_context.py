"""Decoding speed and memory behind a short and a long prompt, each made of a workload's prompts
laid end to end.
"""

from argparse import ArgumentParser

import psutil

from drafthead.cli.options import Workload, add_engine_options, add_prompt_options, load_engine_core
from drafthead.evaluation import bench
from drafthead.evaluation.contenders import core_contender, race
from drafthead.evaluation.report import table
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.chat.template import Template

parser = ArgumentParser(description=__doc__)
add_engine_options(parser, max_new_tokens=128)
add_prompt_options(parser)
parser.add_argument("--lengths", nargs="+", type=int, default=[400, 4000])
parser.add_argument("--count", type=int, default=3, help="prompts of each length")
arguments = parser.parse_args()
core = load_engine_core(arguments)
target = core.target
workload = Workload(arguments)
passages = sorted((one.prompt for one in workload.requests(target, 1)[1]), key=len, reverse=True)
text = [token for passage in passages for token in target.tokenize(target.decode(passage))]
text *= 1 + arguments.count * max(arguments.lengths) // len(text)

rows = [
    [
        "context",
        "drafted",
        "plain",
        "speed-up",
        "τ",
        "first token, s",
        "target's cache",
        "head",
        "process",
        "equal",
    ]
]
for length in arguments.lengths:
    starts = [index * max(arguments.lengths) for index in range(arguments.count)]
    prompts = [
        Template(target).encode(f"Summarize: {target.decode(text[at : at + length - 35])}")
        for at in starts
    ]
    contenders = {"drafted": core_contender(core), "plain": core_contender(core.without_drafter())}
    params = SamplingParams(arguments.max_new_tokens, eos_ids=target.eos_ids)
    runs = race(contenders, [Request(0, tuple(prompt), params) for prompt in prompts])
    drafted = bench.measure(runs["drafted"])
    plain = bench.measure(runs["plain"])
    against = bench.compare(runs["drafted"], runs["plain"], comparable=True)
    cache = core.backend.cache.nbytes
    del contenders
    sizes = [cache, core.drafter.memory(), psutil.Process().memory_info().rss]
    rows.append(
        [
            str(sum(map(len, prompts)) // len(prompts)),
            *(f"{side['tokens_per_second']:.1f}" for side in (drafted, plain)),
            *(
                f"{value:.2f}"
                for value in (against["speed_up"], drafted["tau"], drafted["first_token_seconds"])
            ),
            *(f"{size / 1e6:.0f} MB" for size in sizes),
            f"{against['equal']} of {len(prompts)}",
        ]
    )
print(table(rows))
