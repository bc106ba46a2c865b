"""Times several heads for one target against plain decoding, without lookup.

`make compare` trains one of each kind and runs this on them.
"""

from argparse import ArgumentParser

import torch

from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation import bench
from drafthead.evaluation.methods import core_method, run_interleaved
from drafthead.evaluation.report import ratio, table
from drafthead.heads.checkpoint import load_head
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.pretrained import load_target


@torch.inference_mode()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+")
    add_prompt_options(parser)
    arguments = parser.parse_args()
    stored = {name: load_head(name) for name in arguments.heads}
    target = load_target(stored[arguments.heads[0]].target_name, device="cpu")
    backend = choose_backend(target)
    _, requests = Workload(arguments).requests(target, 128)
    heads = {name: one.bind(target).freeze(target.dtype) for name, one in stored.items()}
    plain = EngineCore(backend, None, EngineConfig())
    cores = {name: plain.with_drafter(head_drafter(head, target)) for name, head in heads.items()}
    cores["plain"] = plain
    runs = run_interleaved({name: core_method(core) for name, core in cores.items()}, requests)

    rows = [["head", "weights", "τ, tuned trees", "drafting, ms a step", "speed-up", "equal"]]
    for name, head in heads.items():
        against = bench.compare(runs[name], runs["plain"], comparable=True)
        steps = sum(len(run.counts) for run in runs[name])
        rows.append(
            [
                name.rpartition("/")[2],
                f"{sum(weight.numel() for weight in head.parameters()) / 1e6:.1f}M",
                f"{bench.measure(runs[name])['tau']:.2f}",
                f"{1000 * cores[name].runner.seconds['draft'] / steps:.1f}",
                ratio(against["speed_up"], against["interval"]),
                f"{against['equal']} of {len(requests)}",
            ]
        )
    print(table(rows))
    print(
        f"plain decoding: {bench.measure(runs['plain'])['tokens_per_second']:.1f} tokens a second"
    )


if __name__ == "__main__":
    main()
