"""Trains changes to the shipped recipe, each for the same time on one core. head_tau.py then gives
their τ.

The clock is this process's own CPU time, so other work on the machine does not count against a run.
"""

import time
from argparse import ArgumentParser
from pathlib import Path

import torch

from drafthead.cli import main

RECIPE = "smollm2-135m-last"  # for its data; the heads start from nothing
# name: (keys of the data, keys of the training)
LEVERS = {
    "base": ("", ""),
    "no-shortlist": ("", "train.shortlist=0"),
    "float32": ("", "train.precision=float32"),
    "no-stretch": ("", "train.stretch_share=0"),
    "two-layers": ("", "head.num_layers=2"),
    "hard_ce": ("", "train.loss=hard_ce"),
    "lk": ("", "train.loss=lk"),
    "depth-2": ("", "train.depth=2"),
    "adamw": ("", "train.optimizer=adamw"),
    "late-taps": ("", "head.taps=[15,27,30]"),
    "vocab-16384": ("", "head.draft_vocab_size=16384"),
    "less-data": ("data.tokens=17000", ""),
    "one-domain": ("data.tokens=17000 data.source={questions}", ""),
}


def train(out: Path, keys: str) -> None:
    words = ["train", RECIPE, "--cpu", "--out", str(out), "train.learning_rate=null"]
    if main([*words, *keys.split()]):
        raise SystemExit(1)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LEVERS))
    parser.add_argument("--minutes", type=float, default=3.5)
    parser.add_argument(
        "--questions", default="gsm8k_train_questions.jsonl", help="prompts of one domain"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/levers"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    time.monotonic = time.process_time
    for name in arguments.names:
        data, keys = LEVERS[name]
        store = arguments.out / "data" / (name if data else "base")
        data = f"{data.format(questions=arguments.questions)} data.store={store}/store"
        if not (store / "store/data.json").exists():
            train(store / "run", f"{data} train.max_steps=1")
        budget = f"train.max_steps=null train.minutes={arguments.minutes} train.evaluations=1"
        train(arguments.out / name, f"{data} {budget} {keys}")
