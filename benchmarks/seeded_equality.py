"""Checks that seeded samples are the same tokens, drafted or plain, at batch 1 and 8."""

import sys
from argparse import ArgumentParser

from drafthead.cli.options import Workload, add_prompt_options
from drafthead.inference import Engine
from drafthead.inference.loading import load_core


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    add_prompt_options(parser)
    arguments = parser.parse_args()
    # A fixed size, since the engine would not draft for eight rows on a CPU.
    core = load_core("smollm2-135m", dtype="float32", tree_nodes=4)
    drafted = Engine(core)
    plain = Engine(core.without_drafter())
    _, requests = Workload(arguments).requests(core.target, 128)
    outputs = []
    for name, engine, batch in (
        ("plain", plain, 1),
        ("drafted", drafted, 1),
        ("drafted", drafted, 8),
        ("plain", plain, 8),
    ):
        done = engine.generate(
            [request.prompt for request in requests], temperature=0.8, seed=0, batch_size=batch
        )
        outputs.append([completion.token_ids for completion in done])
        equal = sum(ours == first for ours, first in zip(outputs[-1], outputs[0], strict=True))
        tau = sum(len(tokens) - 1 for tokens in outputs[-1]) / sum(
            completion.steps for completion in done
        )
        print(
            f"{name}, batch {batch}: {equal} of {len(done)} equal to plain at batch 1, τ {tau:.2f}",
            flush=True,
        )
    return int(any(output != outputs[0] for output in outputs))


if __name__ == "__main__":
    sys.exit(main())
