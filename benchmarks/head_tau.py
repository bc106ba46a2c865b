"""τ of several heads for one target: each head alone, with trees of 8 nodes.

The target answers once, and each head's trees are replayed against those answers.
"""

import math
import random
from argparse import ArgumentParser

from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head
from drafthead.inference.drafting.heads import head_drafter
from drafthead.targets.backends.probe import choose_backend
from drafthead.targets.loading import load_target
from drafthead.training.data.writer import Writer

parser = ArgumentParser(description=__doc__)
parser.add_argument("heads", nargs="+")
parser.add_argument("--task", help="only the prompts of this one")
add_prompt_options(parser)
arguments = parser.parse_args()

stored = [load_head(name) for name in arguments.heads]
target = load_target(stored[0].target_name)
heads = [each.bind(target).freeze(target.dtype) for each in stored]
backend = choose_backend(target)
taps = sorted({tap for head in heads for tap in head.config.taps})
tasks, requests = Workload(arguments).requests(target, 128)
prompts = [
    list(request.prompt)
    for task, request in zip(tasks, requests, strict=True)
    if arguments.task in (None, task)
]
examples = (
    Writer(backend, tuple(taps), 24, 2048)
    .answer(prompts, 128, 0, random.Random(0), math.inf)
    .values()
)
for each, head in zip(stored, heads, strict=True):
    mine = [taps.index(tap) for tap in head.config.taps]
    states = [
        e.states.unflatten(1, (len(taps), -1))[:, mine].flatten(1).to(target.dtype)
        for e in examples
    ]
    answers = [Answer(e.tokens, e.start, own) for e, own in zip(examples, states, strict=True)]
    tau = replay(head_drafter(head, target), target, answers, backend.supports_trees)
    print(
        f"{each.name}: τ {tau:.3f} on {len(prompts)} prompts, after {each.provenance.get('step')} steps",
        flush=True,
    )
