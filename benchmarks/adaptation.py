"""τ of several heads for one target on one task's prompts: the head alone, with trees of 8 nodes.

python benchmarks/adaptation.py smollm2-135m runs/maths --prompts question.jsonl --task math_reasoning --every 2
"""

import argparse
import math
import random

from drafthead.evaluation.replay import Answer, replay
from drafthead.heads.checkpoint import load_head
from drafthead.inference.head_drafters import head_drafter
from drafthead.targets.loading import load_target
from drafthead.targets.probe import choose_scorer
from drafthead.training.data.files import read_rows
from drafthead.training.data.sources import row_prompts
from drafthead.training.data.writer import Writer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("heads", nargs="+")
parser.add_argument("--prompts", required=True)
parser.add_argument("--task", required=True)
parser.add_argument("--every", type=int, default=1)
arguments = parser.parse_args()

stored = [load_head(name) for name in arguments.heads]
target = load_target(stored[0].target_name)
heads = [each.bind(target).freeze(target.dtype) for each in stored]
if len({head.config.taps for head in heads}) > 1:
    parser.error("the heads must read the same taps")
rows = [row for row in read_rows(arguments.prompts) if row.task == arguments.task][:: arguments.every]
prompts, scorer = [row_prompts(row, target)[0] for row in rows], choose_scorer(target)
# The target answers once, and each head's trees are replayed against those answers.
examples = Writer(scorer, heads[0].config.taps, 40, 2048).answer(prompts, 128, 0, random.Random(0), math.inf)
answers = [Answer(example.tokens, example.start, example.states.to(target.dtype)) for example in examples.values()]
for name, head in zip(arguments.heads, heads, strict=True):
    print(f"{name}: τ {replay(head_drafter(head, target), target, answers, scorer.trees):.3f} on {len(rows)} prompts")
