"""A whole training run: check, load, write data, train."""

import math
import os
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from drafthead._console import note
from drafthead.evaluation.prompts import reads_english
from drafthead.heads.checkpoint import load_head
from drafthead.targets.loading import load_target
from drafthead.targets.probe import choose_scorer
from drafthead.training.data.corpus import Corpus
from drafthead.training.data.files import read_rows
from drafthead.training.folder import RunFolder
from drafthead.training.heads import fit_to_data, starting_head
from drafthead.training.recipe import Recipe, complete
from drafthead.training.trainer import Trainer


def _accelerator(cpu: bool) -> Accelerator:
    bf16 = not cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    # float16 would need a loss scaler shared by two optimisers; the head is small enough for float32.
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=2))  # for the slowest process to write a round of data
    sparse = DistributedDataParallelKwargs(find_unused_parameters=True)  # a batch need not reach every expert
    return Accelerator(cpu=cpu, mixed_precision="bf16" if bf16 else "no", kwargs_handlers=[patience, sparse])


def train(recipe: Recipe, cpu: bool = False, trust_remote_code: bool = False, began: float | None = None) -> Path:
    """Returns the head's folder. `began` is when the time budget started, on `time.monotonic`."""
    began = time.monotonic() if began is None else began
    assert recipe.target
    folder = RunFolder(Path(recipe.out or f"runs/{Path(recipe.target).resolve().name}-{recipe.head.kind or 'head'}"))
    folder.check(recipe)
    main = os.environ.get("RANK", "0") == "0"
    say = note if main else lambda text: None
    if folder.state().finished:
        load_head(folder.path)  # an error, if it has since been lost or damaged
        say(f"{folder.path} is already trained.")
        return folder.path
    rows = read_rows(recipe.data.source) if recipe.data.source else None
    accelerator = _accelerator(cpu)
    target = load_target(recipe.target, recipe.dtype, accelerator.device, trust_remote_code=trust_remote_code)
    head, scorer = starting_head(recipe, target), choose_scorer(target)
    full = complete(recipe, head, target)
    weights = sum(weight.numel() for weight in head.parameters())
    say(f"{target.name} on {target.device}, processes: {accelerator.num_processes}; verifies {scorer.summary}")
    say(f"head: {full.head.kind}, {weights / 1e6:.1f}M weights, taps {head.config.taps}, {len(head.vocab)} tokens")
    if rows is None and not reads_english(target):
        say("warning: the target has no tokenizer that reads English, so it is prompted with random tokens")

    with folder.claim(recipe, full) if main else nullcontext():
        accelerator.wait_for_everyone()
        corpus = Corpus(Path(full.data.store or folder.checkpoints / "data"), scorer, full, rows)
        if folder.has_state:
            began -= folder.state().seconds
            say(f"resuming at step {folder.state().step}")
        elif not full.data.store:
            began -= corpus.seconds_spent(accelerator.num_processes)
        corpus.write(accelerator, 60 * (full.train.minutes or math.inf) * full.data.time_share)
        say(f"data: {len(corpus.anchors):,} examples, {sum(corpus.anchors):,} tokens to learn from")
        if folder.has_state:
            head.load_state_dict(folder.tensors("head/"))
        else:
            fit_to_data(head, corpus, recipe.head.init)
        trainer = Trainer(accelerator, head.bind(target), corpus, full, folder)
        trainer.run(began)
        if trainer.validator:
            say(f"saved {folder.path}: held-out τ {trainer.validator.best:.2f} with 8 nodes")
            say(f"measure it with: drafthead bench --head {folder.path}")
    # DDP must go first: as the last owner of a gloo group, it would wait for threads that need the GIL which it holds.
    del trainer
    accelerator.free_memory()
    accelerator.end_training()
    return folder.path
