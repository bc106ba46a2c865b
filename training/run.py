"""A whole training run: check, load, write data, train."""

import math
import os
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator, init_empty_weights

from drafthead._console import json_line, printable
from drafthead.evaluation.prompts import reads_english
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head
from drafthead.targets.backends.probe import choose_backend
from drafthead.targets.loading import load_outline, load_target, resolve_device, resolve_dtype
from drafthead.targets.sharding import ShardedTarget, held_bytes, in_step, too_large
from drafthead.targets.target import Target
from drafthead.targets.template import Template
from drafthead.training import processes
from drafthead.training.data.corpus import Corpus
from drafthead.training.data.files import Reader, tally
from drafthead.training.data.filling import Filler, open_store
from drafthead.training.data.server import Server
from drafthead.training.data.spool import Spool
from drafthead.training.data.turns import check_row
from drafthead.training.folder import RunFolder
from drafthead.training.heads import fit_to_data, prepare_head
from drafthead.training.metrics import Metrics
from drafthead.training.plan import Plan, size
from drafthead.training.processes import on_main, say
from drafthead.training.recipe import Recipe
from drafthead.training.trainer import Trainer
from drafthead.training.unroll import CHUNK_LOGITS


def _folder(recipe: Recipe) -> RunFolder:
    name = f"{Path(recipe.target or '').resolve().name}-{recipe.head.kind or 'head'}"
    return RunFolder(Path(recipe.out or f"runs/{name}"))


def _store_path(recipe: Recipe, folder: RunFolder) -> Path:
    return Path(recipe.data.store or folder.checkpoints / "data")


def _read_rows(recipe: Recipe, outline: Target, path: Path) -> Spool | None:
    data = recipe.data
    if not data.sources:
        return None
    check = partial(check_row, template=Template(outline, data.template), rewritten=data.answers == "target")
    rows = Spool(path, data.sources, Reader(data.skip_broken, check))
    say("; ".join(filter(None, [f"read {len(rows):,} rows", tally(rows.counts)])))
    return rows


def _shards(recipe: Recipe, outline: Target, local: int, asked: bool = False) -> int:
    """Over how many of a machine's `local` processes the target is spread."""
    wanted = (asked or too_large(outline)) if recipe.shard_target is None else recipe.shard_target
    if wanted and local == 1:
        say("warning: the target is not sharded, since that takes several processes under accelerate launch")
    return local if wanted else 1


def _describe(head: Head, recipe: Recipe) -> str:
    weights = sum(weight.numel() for weight in head.parameters())
    trained = sum(weight.numel() for weight in head.parameters() if weight.requires_grad)
    lora = f" ({trained / 1e6:.2f}M of them LoRA's)" if recipe.lora.rank else ""
    states = "computed at each step" if recipe.data.states == "online" else "kept on disk"
    shape = f"{weights / 1e6:.1f}M weights{lora}, taps {head.config.taps}, {len(head.vocab)} tokens"
    return f"head: {head.config.kind}, {shape}; states {states}"


def dry_run(recipe: Recipe, cpu: bool, gpus: int | None, trust_remote_code: bool = False) -> None:
    """Checks all that needs no weights, and prints the plan. It leaves nothing on disk."""
    folder = _folder(recipe)
    recipe = folder.resume(recipe)
    assert recipe.target
    device = torch.device("cuda") if gpus else resolve_device("cpu" if cpu else None)
    outline = load_outline(recipe.target, resolve_dtype(recipe.dtype, device), device, trust_remote_code)
    world = gpus or int(os.environ.get("WORLD_SIZE", 1))
    shards = _shards(recipe, outline, gpus or processes.on_this_machine(), processes.take_fsdp_request())
    with ExitStack() as stack:
        if not recipe.head.init:
            stack.enter_context(init_empty_weights())
        head, full = prepare_head(recipe, outline, bind=False)
    with tempfile.TemporaryDirectory() as scratch:
        plan = Plan.of(full, head, outline, _read_rows(recipe, outline, Path(scratch) / "rows"), world, shards)
    keys = [f"  {key}={json_line(value)}" for key, value in full.portable().items() if value not in (None, [], {})]
    spread = f", each with a shard of {shards}" if shards > 1 else ""
    where = f"{outline.name} in {str(outline.dtype).removeprefix('torch.')} on {device}, processes: {world}{spread}"
    if os.environ.get("RANK", "0") == "0":
        lines = ["recipe:", *keys, where, _describe(head, full), *plan.lines(_store_path(full, folder))]
        print(printable("\n".join(lines)))
    plan.check_disk(full, _store_path(full, folder))


def _load(recipe: Recipe, outline: Target, shards: int, trust_remote_code: bool) -> Target:
    device = torch.device("cpu") if shards > 1 else outline.device
    target = load_target(recipe.target, outline.dtype, device, outline.tokenizer, trust_remote_code)
    if shards > 1:
        target = ShardedTarget(target, outline.device, shards, processes.PATIENCE)
        say(f"the target is sharded: each process holds {size(held_bytes(target.model))} of it")
    return target


def _run(
    given: Recipe, folder: RunFolder, accelerator: Accelerator, fsdp: bool, trust_remote_code: bool, began: float
) -> bool:
    """True if the run is finished, and False if a signal ended it."""
    recipe, world, main = folder.resume(given), accelerator.num_processes, accelerator.is_main_process
    assert recipe.target
    dtype = resolve_dtype(recipe.dtype, accelerator.device)
    outline = load_outline(recipe.target, dtype, accelerator.device, trust_remote_code)
    rows = on_main(accelerator, lambda: _read_rows(recipe, outline, folder.rows))
    template, remote = Template(outline, recipe.data.template), recipe.data.server
    server = Server(remote, template, recipe.target, world) if remote.url and not folder.has_state else None

    shards = _shards(recipe, outline, processes.on_this_machine(), fsdp)
    target = _load(recipe, outline, shards, trust_remote_code)
    head, full = prepare_head(recipe, target)
    processes.keep_freed_memory(chunked=(full.train.batch_tokens or 0) * len(head.vocab) > CHUNK_LOGITS)
    with in_step(target):
        backend = choose_backend(target)
    say(f"{target.name} on {target.device}, processes: {world}; verifies {backend.summary}\n{_describe(head, full)}")
    if rows is None and not reads_english(target):
        say("warning: the target has no tokenizer that reads English, so it is prompted with random tokens")
    store = open_store(_store_path(full, folder), target, full, rows)
    if not store.rounds:
        on_main(accelerator, lambda: Plan.of(full, head, target, rows, world, shards).check_disk(full, store.folder))

    state, run_id = folder.state(), on_main(accelerator, lambda: folder.record(given, full))
    metrics = Metrics(accelerator, folder.path, full, run_id, state.step) if main else None
    if folder.has_state:
        began -= state.seconds
        say(f"resuming at step {state.step}")
    elif not full.data.store:
        began -= store.seconds_spent(world)
    seconds = 60 * (full.train.minutes or math.inf) * full.data.time_share
    corpus = Corpus(store, Filler(store, backend, full, rows, server).fill(accelerator, seconds), backend, full)
    written = f"data: {len(corpus.anchors):,} examples, {sum(corpus.anchors):,} tokens to learn from"
    say("; ".join(filter(None, [written, tally(corpus.counts)])))

    if folder.has_state:
        head.load_state_dict(folder.tensors("head/"))
    else:
        with in_step(target):
            fit_to_data(head, corpus, recipe.head.init)
    trainer = Trainer(accelerator, head.bind(target), corpus, full, folder)
    trainer.run(began, metrics)
    if trainer.validator and trainer.state.finished:
        say(f"saved {folder.path}: held-out τ {trainer.validator.best:.2f} with 8 nodes")
        say(f"measure it with: drafthead bench --head {folder.path}")
    return trainer.state.finished


def train(recipe: Recipe, cpu: bool = False, trust_remote_code: bool = False, began: float | None = None) -> Path:
    """Returns the head's folder. `began` is when the time budget started, on `time.monotonic`."""
    began, folder = time.monotonic() if began is None else began, _folder(recipe)
    folder.resume(recipe)
    if folder.state().finished:
        load_head(folder.path)  # an error, if it has since been lost or damaged
        say(f"{folder.path} is already trained.")
        return folder.path
    fsdp = processes.take_fsdp_request()
    accelerator = processes.start(cpu, wandb=bool(recipe.wandb.project))
    with ExitStack() as stack:
        on_main(accelerator, lambda: stack.enter_context(folder.claim()))
        finished = _run(recipe, folder, accelerator, fsdp, trust_remote_code, began)
        # DDP must go first: as the last owner of a gloo group, it would wait for threads that need the GIL it holds.
        accelerator.free_memory()
        accelerator.end_training()
    if not finished:
        raise KeyboardInterrupt
    return folder.path
