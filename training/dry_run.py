"""Prints the plan of a run, for `drafthead train --dry-run`."""

import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import init_empty_weights

from drafthead.training import memory, processes
from drafthead.training.init.new_head import prepare_head
from drafthead.training.plan import Plan
from drafthead.training.recipe import Recipe
from drafthead.training.setup import (
    count_shards,
    describe_head,
    index_rows,
    load_meta_target,
    run_folder_of,
    store_path_of,
    with_image_keys,
)
from drafthead.training.vllm.launch import serve_command
from drafthead.utils.console import json_line, printable
from drafthead.utils.device import resolve_device


def dry_run(recipe: Recipe, cpu: bool, gpus: int | None, trust_remote_code: bool = False) -> None:
    """Checks all that needs no weights, and prints the plan. It leaves nothing on disk."""
    folder = run_folder_of(recipe)
    recipe = folder.resume(recipe)
    device = torch.device("cuda") if gpus else resolve_device("cpu" if cpu else None)
    meta_target = load_meta_target(recipe, device, trust_remote_code)
    world = gpus or int(os.environ.get("WORLD_SIZE", 1))
    shards = count_shards(
        recipe, meta_target, gpus or processes.on_this_machine(), processes.take_fsdp_request()
    )
    with tempfile.TemporaryDirectory() as scratch:
        rows = index_rows(recipe, meta_target, Path(scratch) / "rows")
        recipe = with_image_keys(recipe, meta_target, rows)
        with nullcontext() if recipe.head.init else init_empty_weights():
            head, full, *_ = prepare_head(recipe, meta_target, bind=False)
        plan = Plan.of(full, head, meta_target, rows, world, shards)
    local = 1 if gpus else processes.on_this_machine()
    budget = memory.budget_bytes(full, device, local)
    full = replace(full, train=memory.fitting_steps(full, head, plan, budget)[0])
    plan = plan.with_step(head, full.train)
    keys = [
        f"  {key}={json_line(value)}"
        for key, value in full.portable().items()
        if value not in (None, [], {})
    ]
    spread = f", each with a shard of {shards}" if shards > 1 else ""
    where = f"{meta_target.name} in {meta_target.precision} on {device}, processes: {world}{spread}"
    if os.environ.get("RANK", "0") == "0":
        lines = [
            "recipe:",
            *keys,
            where,
            describe_head(head, full),
            *plan.lines(
                full, store_path_of(full, folder), memory.answers_at_once(full, plan, budget)
            ),
        ]
        if full.data.server.states:
            lines += ["start the teacher with:", serve_command(full, meta_target)]
        print(printable("\n".join(lines)))
    memory.warn_if_short(full, plan, budget)
    plan.check_disk(full, store_path_of(full, folder))
