"""Measures the peak resident memory of training on random models, under Linux.

`step` is one step with a draft vocabulary of 150,000, by the length of the sequence. `rows` is a
whole short run, by the number of rows in its data.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from drafthead.cli import main
from drafthead.heads.kinds import new_head
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.losses import Objective
from drafthead.training.plan import step_bytes
from drafthead.training.processes import keep_freed_memory
from drafthead.training.recipe import TrainRecipe

VOCABULARY = 150_000
HIDDEN = 128
DEPTH = 3


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def print_row(*numbers: float) -> None:
    print("|", " | ".join(f"{number:,.0f}" for number in numbers), "|", flush=True)


def model(vocabulary: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 448, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **heads))


def step(length: int) -> None:
    keep_freed_memory(chunked=True)
    target = load_target(model(VOCABULARY))
    head = new_head("eagle3", target, VOCABULARY).bind(target)
    recipe = TrainRecipe(depth=DEPTH, depth_decay=0.8, follow_top=0)

    def run(length: int) -> None:
        ids = torch.randint(VOCABULARY, [length, 32])
        states = torch.randn(length - 1, 3 * HIDDEN).bfloat16()
        example = Example(
            ids[:, 0], 1, ids[1:], torch.randn(length - 1, 32).log_softmax(-1), states
        )
        Objective(head, recipe)(collate([example], target)).backward()

    run(8)  # pages in the libraries' code
    before = megabytes("VmRSS")
    run(length)
    used = megabytes("VmHWM") - before
    planned = step_bytes(head, recipe, length, length, length) / 1e6
    print_row(length, used, planned, DEPTH * length * VOCABULARY * 4 / 1e6)


def rows(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(100)}))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(f"{scratch}/model")
        model(100).save_pretrained(f"{scratch}/model")
        data = Path(scratch) / "rows.jsonl"
        with data.open("w") as file:
            for index in range(count):
                file.write(
                    json.dumps({"prompt": f"w{index % 100} " * 50, "response": "w11 " * 200}) + "\n"
                )
        paths = ["--target", f"{scratch}/model", "--data", str(data), "--out", f"{scratch}/head"]
        keys = ["train.max_steps=2", "data.max_new_tokens=16", "data.held_out=2"]
        assert main(["train", "--cpu", *paths, *keys]) == 0
        print_row(count, data.stat().st_size / 1e6, megabytes("VmHWM"))


MEASURES = {
    "step": (
        step,
        [512, 2816, 5120],
        "| Tokens | Measured, MB | Planned, MB | All logits would be, MB |",
    ),
    "rows": (rows, [20_000, 200_000], "| Rows | File, MB | Peak of the process, MB |"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("sizes", nargs="*", type=int)
    arguments = parser.parse_args()
    measure, sizes, header = MEASURES[arguments.measure]
    print(header, flush=True)
    for size in arguments.sizes or sizes:  # each in a process of its own, since a peak never falls
        process = multiprocessing.get_context("fork").Process(target=measure, args=[size])
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
