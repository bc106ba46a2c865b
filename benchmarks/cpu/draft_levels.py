"""Times a level of the target's own MTP module against a pass of the target.

Random weights in the real shapes serve as well as trained ones. Run it on a quiet machine.
"""

import resource
import time
import timeit
from argparse import ArgumentParser
from itertools import pairwise

import torch

from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.plan import Builder, CostEstimates, DraftPlan
from drafthead.inference.spec_decode.search import TreeSearch
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence

parser = ArgumentParser(description=__doc__)
parser.add_argument("--target", required=True)
parser.add_argument("--quantize")
arguments = parser.parse_args()

began = time.perf_counter()
core = load_core("target-mtp", arguments.target, device="cpu", quantize=arguments.quantize)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
print(
    f"{core.summary}\nloaded in {time.perf_counter() - began:.1f} s, with a peak of {peak:.1f} GB"
)
drafter = core.drafter
assert drafter
target = core.target

plain = core.without_drafter()
steps = [time.perf_counter() for _ in plain.run([Request(0, (1,) * 64, SamplingParams(24))])]
one_pass = min(after - before for before, after in pairwise(steps))
print(f"a plain step: {one_pass * 1e3:.1f} ms")

sampler = Sampler([], target.vocab_size, target.device)
plan = DraftPlan.of(Builder.SEARCH, 4, branching=False, costs=CostEstimates(level=-1))
for name, token in ("common", 1), ("rare", target.vocab_size // 2):
    sequence = KVSequence.alone(128)
    with torch.inference_mode():
        drafter.prefill(sequence, [token] * 65, torch.randn(1, 64, target.hidden_size))
        batch = HostBatch([sequence])

        def draft() -> int:
            return TreeSearch(drafter, batch, [token], plan, sampler).num_levels  # noqa: B023

        level = min(timeit.repeat(draft, number=1, repeat=10)) / draft()
    rows = len(drafter.vocab_ids or ())
    print(
        f"a level after {name} tokens, {rows:,} rows: {level * 1e3:.1f} ms, {level / one_pass:.2f}"
    )
