"""Heads for one target side by side, without lookup. `make compare` trains one of each kind and runs this on them."""

from argparse import ArgumentParser

import torch

from drafthead.cli.options import Workload, add_prompt_options
from drafthead.evaluation import bench
from drafthead.evaluation.replay import Answer, replay
from drafthead.evaluation.report import table
from drafthead.heads.checkpoint import load_head
from drafthead.inference.head_drafters import head_drafter
from drafthead.inference.loop import Loop
from drafthead.inference.settings import Settings
from drafthead.targets.loading import load_target
from drafthead.targets.probe import choose_scorer


@torch.inference_mode()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+")
    add_prompt_options(parser)
    parser.add_argument("--tau-only", action="store_true", help="time nothing, which is far quicker")
    arguments = parser.parse_args()
    stored = {name: load_head(name) for name in arguments.heads}
    target = load_target(stored[arguments.heads[0]].head.config.target.name, device="cpu")
    scorer, settings = choose_scorer(target), Settings(eos_ids=target.eos_ids)
    _, requests = Workload(arguments).requests(target, 128)
    heads = {name: one.bind(target).freeze(target.dtype) for name, one in stored.items()}

    contenders = {"plain": bench.loop_contender(Loop(scorer.fresh()), settings)}
    loops = {name: Loop(scorer.fresh(), head_drafter(head, target)) for name, head in heads.items()}
    loops = {} if arguments.tau_only else loops
    contenders |= {name: bench.loop_contender(loop, settings) for name, loop in loops.items()}
    runs = bench.race(contenders, requests)

    # τ at 8 nodes by replaying the same answers, which gives what the engine would.
    taps = sorted({tap for head in heads.values() for tap in head.config.taps})
    texts = [request.prompt + run.tokens for request, run in zip(requests, runs["plain"], strict=True)]
    states = [scorer.prefill(0, text[:-1], 0, taps).states[0].unflatten(1, (len(taps), -1)) for text in texts]
    rows = [["head", "weights", "steps", "τ, 8 nodes", "τ, tuned", "drafting, ms a step", "speed-up", "equal"]]
    for name, head in heads.items():
        mine = [taps.index(tap) for tap in head.config.taps]
        parts = zip(texts, requests, states, strict=True)
        answers = [Answer(torch.tensor(text), len(one.prompt), x[:, mine].flatten(1)) for text, one, x in parts]
        weights = f"{sum(weight.numel() for weight in head.parameters()) / 1e6:.1f}M"
        tau = replay(head_drafter(head, target), target, answers, branching=True)
        rows.append([name.rpartition("/")[2], weights, str(stored[name].provenance["step"]), f"{tau:.2f}"])
        if name in loops:
            against = bench.compare(runs[name], runs["plain"], comparable=True)
            drafting = 1000 * loops[name].seconds["draft"] / sum(len(run.counts) for run in runs[name])
            rows[-1] += [f"{bench.measure(runs[name])['tau']:.2f}", f"{drafting:.1f}", f"{against['speed_up']:.2f}×"]
            rows[-1].append(f"{against['equal']} of {len(requests)}")
    print(table([row[: len(rows[-1])] for row in rows]))
    print(f"plain decoding: {bench.measure(runs['plain'])['tokens_per_second']:.1f} tokens a second")


if __name__ == "__main__":
    main()
