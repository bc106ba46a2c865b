"""Measures the τ of several heads for one target with trees of 8 nodes, alone and with lookup.

The target answers once, and each head's trees are replayed against those answers.
"""

import math
import random
from argparse import ArgumentParser

from drafthead.cli.options import Workload, add_processor_option, add_prompt_options
from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.base import select_taps
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.auto import open_target
from drafthead.targets.vision.images import EncodedPrompt
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.turns import history

SHORT = 1000  # characters

parser = ArgumentParser(description=__doc__)
parser.add_argument("heads", nargs="+")
which = parser.add_mutually_exclusive_group()
which.add_argument("--task", help="only the prompts of this one")
which.add_argument(
    "--behind",
    type=int,
    help="ask only the short prompts, each behind this many tokens of the long ones' text",
)
parser.add_argument("--quantize", choices=["int8", "int4"], help="the target")
add_prompt_options(parser)
add_processor_option(parser)
arguments = parser.parse_args()

stored = [load_head(name) for name in arguments.heads]
target = open_target(stored[0].target_name, quantize=arguments.quantize)
heads = [each.bind(target).freeze(target.dtype) for each in stored]
backend = choose_backend(target)
taps = sorted({tap for head in heads for tap in head.config.taps})
workload = Workload(arguments)
tasks, requests = workload.requests(target, 128)
prompts = [
    EncodedPrompt(list(request.prompt), request.images)
    for task, request in zip(tasks, requests, strict=True)
    if arguments.task in (None, task)
]
if arguments.behind:
    texts = [history(row, [])[-1]["content"] for row in workload.rows[:: workload.every]]
    filler = target.tokenize("\n\n".join(text for text in texts if len(text) > SHORT))
    if len(filler) < arguments.behind:
        parser.error(f"the long prompts of --prompts have only {len(filler):,} tokens")
    before = target.decode(filler[: arguments.behind])
    prompts = [Template(target).read(f"{before}\n\n{text}") for text in texts if len(text) <= SHORT]
teacher = LocalTeacher(backend, tuple(taps), 16, target.context)
examples = teacher.answer_with_images(prompts, 128, 0, random.Random(0), math.inf).values()
for each, head in zip(stored, heads, strict=True):
    states = [select_taps(e.states, taps, head.config.taps).to(target.dtype) for e in examples]
    answers = [Answer(e.tokens, e.start, own) for e, own in zip(examples, states, strict=True)]
    alone, with_lookup = (
        replay(head_drafter(head, target), target, answers, backend.supports_trees, lookup)
        for lookup in (False, True)
    )
    print(
        f"{each.name}: τ {alone:.3f}, and {with_lookup:.3f} with lookup, on {len(prompts)} prompts, "
        f"after {each.provenance.get('step')} steps",
        flush=True,
    )
