"""Trains small heads with one change each, for the same time on one core, for head_tau.py to rank.

The clock is this process's own CPU time, so other work on the machine does not count against a run.
"""

import time
from argparse import ArgumentParser
from pathlib import Path

import torch

from drafthead.cli import main

BASE = (
    "--target HuggingFaceTB/SmolLM2-135M-Instruct --cpu quantize=int8 data.tokens=90000 "
    "data.held_out=64 head.intermediate_size=512 train.batch_tokens=512 train.evaluations=1"
)
# name: (keys of the data, keys of the training)
LEVERS = {
    "base": ("", ""),
    "no-wiring": ("", "train.wiring=false"),
    "no-shortlist": ("", "train.shortlist=0"),
    "adamw": ("", "train.optimizer=adamw"),
    "hard_ce": ("", "train.loss=hard_ce"),
    "depth-2": ("", "train.depth=2"),
    "batch-1024": ("", "train.batch_tokens=1024"),
    "wide-mlp": ("", "head.intermediate_size=1536"),
    "two-layers": ("", "head.num_layers=2"),
    "vocab-16384": ("", "head.draft_vocab_size=16384"),
    "less-data": ("data.tokens=20000", ""),
    "one-domain": ("data.tokens=20000 data.held_out=16 data.source={questions}", ""),
}


def train(out: Path, keys: str) -> None:
    if main(["train", "--out", str(out), *BASE.split(), *keys.split()]):
        raise SystemExit(1)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LEVERS))
    parser.add_argument("--minutes", type=float, default=2)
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
        train(arguments.out / name, f"{data} train.minutes={arguments.minutes} {keys}")
