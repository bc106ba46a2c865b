"""Runs training from end to end: it checks, loads, generates data and trains."""

import math
import os
import shlex
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator

from drafthead.evaluation.prompts import reads_english
from drafthead.heads.checkpoint import load_head
from drafthead.heads.names import as_head_name
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.auto import open_target
from drafthead.targets.loading.pretrained import is_gguf, load_target
from drafthead.targets.loading.sharding import ShardedTarget, held_bytes, lockstep
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.targets.target import Target
from drafthead.training import memory, processes
from drafthead.training.checkpoint import RunState
from drafthead.training.data.dataset import Corpus
from drafthead.training.data.generation.generator import DataGenerator, data_origin, open_store
from drafthead.training.data.generation.teacher import Teacher
from drafthead.training.data.generation.writers import Writer
from drafthead.training.data.readers.files import tally
from drafthead.training.data.row_index import RowIndex
from drafthead.training.data.store import MANIFEST, Shard, Store, claim_store
from drafthead.training.init.new_head import Start, fit_to_data, prepare_head
from drafthead.training.metrics import Metrics
from drafthead.training.objective.unroll import CHUNK_LOGITS
from drafthead.training.plan import Plan, size
from drafthead.training.processes import agree, on_main, say
from drafthead.training.recipe import Recipe
from drafthead.training.run_folder import RunFolder
from drafthead.training.setup import (
    count_shards,
    describe_head,
    index_rows,
    load_meta_target,
    run_folder_of,
    store_path_of,
    with_image_keys,
)
from drafthead.training.teachers import open_teacher, open_writer
from drafthead.training.time_split import TimeSplit, seconds_per_token
from drafthead.training.trainer import Trainer
from drafthead.training.verdict import next_command, verdict
from drafthead.utils.limits import limit_threads

if TYPE_CHECKING:
    from drafthead.training.data.generation.servers import Servers


def _load(recipe: Recipe, meta_target: Target, shards: int, trust_remote_code: bool) -> Target:
    name = recipe.target
    assert name
    if is_gguf(name):
        return meta_target  # which has mapped the file
    if isinstance(meta_target, TablesOnlyTarget):
        meta_target.load_tables()
        return meta_target
    if shards == 1:
        return open_target(
            name,
            meta_target.dtype,
            meta_target.device,
            meta_target.tokenizer,
            trust_remote_code,
            recipe.quantize,
        )
    whole = load_target(name, meta_target.dtype, "cpu", meta_target.tokenizer, trust_remote_code)
    target = ShardedTarget(whole, meta_target.device, shards, processes.PATIENCE)
    say(f"the target is sharded: each process holds {size(held_bytes(target.model))} of it")
    return target


class _Run:
    """One attempt, on a folder that has been claimed."""

    def __init__(
        self, given: Recipe, folder: RunFolder, accelerator: Accelerator, began: float
    ) -> None:
        self.given = given
        self.recipe = folder.resume(given)
        self.folder = folder
        self.accelerator = accelerator
        self.began = began  # moves back by the time that earlier attempts took
        self.rows: RowIndex | None = None
        self.servers: Servers | None = None
        self.shards = 1
        self.batch_size = 1  # the answers that are generated at once

    def load(self, fsdp: bool, trust_remote_code: bool) -> Target:
        """Loads the target, but checks the rows and the server first, as weights take longest."""
        recipe = self.recipe
        folder = self.folder
        assert recipe.target
        meta_target = load_meta_target(recipe, self.accelerator.device, trust_remote_code)
        # A run that resumes reads the commits that it began with. A finished one is compared with
        # the newest.
        revisions = {} if folder.finished else folder.provenance.get("data_revisions")
        self.rows = on_main(
            self.accelerator, lambda: index_rows(recipe, meta_target, folder.rows, revisions)
        )
        self.recipe = with_image_keys(recipe, meta_target, self.rows)
        server = recipe.data.server
        if server.url and not (server.states or folder.checkpoint.exists() or folder.finished):
            from drafthead.training.data.generation.servers import Servers  # it imports openai

            template = Template(meta_target, recipe.data.template)
            world = self.accelerator.num_processes
            self.servers = Servers.for_answers(server, template, recipe.target, world)
        self.shards = count_shards(recipe, meta_target, processes.on_this_machine(), fsdp)
        return _load(recipe, meta_target, self.shards, trust_remote_code)

    def origin(self, target: Target, start: Start) -> dict[str, object]:
        return data_origin(target, start.recipe, self.rows) | {"head.init": start.init_checksum}

    def compare(self, target: Target, start: Start) -> None:
        """Refuses data or a target other than those that the folder's run was trained on."""
        if self.folder.compare(self.origin(target, start)) or not self.folder.finished:
            return
        # Release 0.1.0 recorded that only with the examples.
        store_path = store_path_of(start.recipe, self.folder)
        if (store_path / MANIFEST).exists():
            open_store(store_path, target, start.recipe, self.rows)
        else:
            say(
                f"warning: {store_path} is gone, so the data and the target cannot be compared with the run's"
            )

    def fit_memory(self, target: Target, start: Start) -> tuple[Start, Plan]:
        """Sizes the steps by the plan and then by trying one, before any data is generated."""
        accelerator = self.accelerator
        head = start.head
        recipe = start.recipe
        world = accelerator.num_processes
        plan = on_main(
            accelerator, lambda: Plan.of(recipe, head, target, self.rows, world, self.shards)
        )
        own = memory.budget_bytes(recipe, target.device, processes.on_this_machine())
        assert own
        budget = -agree(accelerator, -own)[0]
        ways = memory.fitting_steps(recipe, head, plan, budget)
        memory.warn_if_short(recipe, plan.with_step(head, ways[0]), budget)
        with lockstep(target):
            first = memory.first_that_runs(ways, recipe, head, target, plan)
        train = ways[int(agree(accelerator, first)[0])]
        if train != recipe.train:
            checkpointing = " train.checkpointing=true" * train.checkpointing
            say(f"to fit {size(budget)}: train.accumulation={train.accumulation}{checkpointing}")
        self.batch_size = memory.answers_at_once(recipe, plan, budget)
        return start._replace(recipe=replace(recipe, train=train)), plan

    def generate_data(
        self, teacher: Teacher, start: Start, plan: Plan
    ) -> tuple[Corpus, Metrics | None]:
        """Records the run, and adds the examples that the store lacks."""
        accelerator = self.accelerator
        folder = self.folder
        recipe = start.recipe
        target = teacher.target
        store_path = store_path_of(recipe, folder)
        with ExitStack() as stack:
            on_main(accelerator, lambda: stack.enter_context(claim_store(store_path)))
            store = open_store(store_path, target, recipe, self.rows)
            if not store.rounds:
                on_main(accelerator, lambda: plan.check_disk(recipe, store_path))
            writer = Writer(teacher)
            if not store.is_complete:
                writer = open_writer(teacher, recipe, self.batch_size, self.servers)
            provenance = {
                "lineage": start.lineage,
                "target_revision": target.revision,
                "data_revisions": self.rows.revisions if self.rows else {},
            }
            origin = self.origin(target, start)
            accelerator.wait_for_everyone()  # all have read the folder before it changes
            run_id = on_main(
                accelerator, lambda: folder.begin(self.given, recipe, origin, provenance)
            )

            state = folder.checkpoint.state()
            metrics = None
            if accelerator.is_main_process:
                metrics = Metrics(accelerator, folder.path, recipe, run_id, state.step)
            if folder.checkpoint.exists():
                self.began -= state.seconds
                say(f"resuming at step {state.step}")
            elif not recipe.data.store:
                self.began -= store.seconds_spent(accelerator.num_processes)
            seconds = 60 * (recipe.train.minutes or math.inf) * recipe.data.time_share
            # The user's own amount or share holds, and a shared store serves other runs too.
            is_set = (
                self.given.data.tokens or recipe.data.store or "data.time_share" in recipe.stated
            )
            fits = recipe.train.minutes and not is_set
            split = partial(self._time_split, store, teacher, start) if fits else None
            generator = DataGenerator(store, writer, recipe, self.rows)
            shards = generator.fill(accelerator, seconds, split)
        corpus = Corpus(store, shards, teacher, recipe)
        written = (
            f"data: {len(corpus.anchors):,} examples, {sum(corpus.anchors):,} tokens to learn from"
        )
        say("; ".join(filter(None, [written, tally(corpus.counts)])))
        return corpus, metrics

    def _time_split(self, store: Store, teacher: Teacher, start: Start) -> TimeSplit:
        """Measures training on the held-out answers, in every process."""
        accelerator = self.accelerator
        train = start.recipe.train
        assert train.minutes
        accelerator.wait_for_everyone()  # for the first process to store them
        held_out = Corpus(store, [Shard(store.path("held-out"))], teacher, start.recipe)
        with lockstep(teacher.target):
            cost = seconds_per_token(start.head, held_out, train)
        end = self.began + 60 * train.minutes
        return TimeSplit.of(train, end, cost, sum(held_out.anchors), accelerator.num_processes)

    def train(self, target: Target, start: Start) -> RunState:
        """Generates the data and trains. The state is unfinished if a signal ended the run."""
        processes.keep_freed_memory(
            chunked=(start.recipe.train.batch_tokens or 0) * len(start.head.vocab) > CHUNK_LOGITS
        )
        start, plan = self.fit_memory(target, start)
        world = self.accelerator.num_processes
        teacher = open_teacher(target, start.recipe, self.batch_size, world, self.folder)
        with closing(teacher):
            return self._train(teacher, start, plan)

    def _train(self, teacher: Teacher, start: Start, plan: Plan) -> RunState:
        head = start.head
        recipe = start.recipe
        target = teacher.target
        world = self.accelerator.num_processes
        say(
            f"{target.name} in {target.precision} on {target.device}, processes: {world}; {teacher.summary}"
        )
        say(describe_head(head, recipe))
        if self.rows is None and not reads_english(target):
            say(
                "warning: the target has no tokenizer that reads English, so it is prompted with random tokens"
            )
        corpus, metrics = self.generate_data(teacher, start, plan)

        if self.folder.checkpoint.exists():
            self.folder.checkpoint.restore_head(head)
        else:
            with lockstep(target):
                fit_to_data(start, corpus)
        trainer = Trainer(self.accelerator, head.bind(target), corpus, recipe, self.folder)
        trainer.run(self.began, metrics, carried_over=start.donor is not None)
        if trainer.validator and trainer.state.finished:
            self.folder.mark("finished")
            lookup_taus = trainer.validator.lookup_taus()
            best = trainer.validator.best
            say("\n".join(verdict(self.folder.path, best, trainer.state, recipe, lookup_taus)))
            if self.rows and min(map(len, self.rows.spans)) == 1:
                say(
                    "warning: the only row of a source is both held out and trained on, so τ is too high."
                )
        return trainer.state


def train(
    recipe: Recipe, cpu: bool = False, trust_remote_code: bool = False, began: float | None = None
) -> Path:
    """Trains a head, and returns its folder.

    `began` is when the time budget started, on `time.monotonic`.
    """
    began = time.monotonic() if began is None else began
    folder = run_folder_of(recipe)
    folder.resume(recipe)  # refuses before anything is made there
    limit_threads()
    fsdp = processes.take_fsdp_request()
    accelerator = processes.start(cpu, wandb=bool(recipe.wandb.project))
    state = None
    with ExitStack() as stack:
        on_main(accelerator, lambda: stack.enter_context(folder.claim()))
        run = _Run(recipe, folder, accelerator, began)
        target = run.load(fsdp, trust_remote_code)
        start = prepare_head(run.recipe, target)
        run.compare(target, start)
        if folder.finished:
            load_head(folder.path)  # an error, if it has since been lost or damaged
            say(f"{folder.path} is already trained.")
        else:
            state = run.train(target, start)
        # DDP must go first: as the last owner of a gloo group, it would wait for threads that need
        # the GIL it holds.
        del target, start
        accelerator.free_memory()
        accelerator.end_training()
    if state and not state.finished:
        raise KeyboardInterrupt
    if state:
        flags = [
            flag
            for flag, is_set in {"--cpu": cpu, "--trust-remote-code": trust_remote_code}.items()
            if is_set
        ]
        launcher = (
            "accelerate launch -m drafthead.training"
            if "WORLD_SIZE" in os.environ
            else "drafthead train"
        )
        say(f"measure it with: drafthead bench --head {shlex.quote(as_head_name(folder.path))}")
        say(
            f"train it further with: {next_command(folder.path, recipe, state.step, flags, launcher)}"
        )
    return folder.path
