"""Fills a store in rounds, which the processes share and a later attempt does not repeat."""

import hashlib
import json
import math
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from drafthead.evaluation.prompts import builtin_prompts
from drafthead.heads.config import TargetRecord
from drafthead.targets.loading.sharding import lockstep
from drafthead.targets.target import Target
from drafthead.targets.vision.images import EncodedPrompt
from drafthead.training.data.generation.sources import OwnPrompts, Rounds, UserRows
from drafthead.training.data.generation.turns import IMAGES_DROPPED
from drafthead.training.data.generation.writers import Writer
from drafthead.training.data.row_index import RowIndex
from drafthead.training.data.store import Shard, Store, stored_bytes, write_shard
from drafthead.training.processes import agree, progress_bar
from drafthead.training.recipe import Recipe
from drafthead.training.time_split import TimeSplit
from drafthead.utils.errors import DraftheadError

_REFERENCE_TOKENS = 48
_GB = 1e9


def data_origin(target: Target, recipe: Recipe, rows: RowIndex | None) -> dict[str, Any]:
    """Returns everything that decides what the examples are."""

    def digest(value: Any) -> str:
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]

    data = recipe.data
    tokenizer = target.tokenizer and [
        sorted(target.tokenizer.get_vocab().items()),
        target.tokenizer.chat_template,
    ]
    return {
        "target": digest(asdict(replace(TargetRecord.of(target), name=""))),
        "weights": target.fingerprint,
        "tokenizer or chat template": digest(tokenizer),
        "data": rows.digest if rows else digest(None),
        "seed": recipe.seed,
        **{
            f"data.{key}": getattr(data, key)
            for key in ("max_new_tokens", "max_length", "temperature", "held_out")
        },
        # None at their defaults, which is how a store from before these keys reads.
        "data.answers": None if data.answers == "target" else data.answers,
        "data.template": data.template or None,
        "data.writer": data.writer,
        "data.processor": data.processor or None,
        "data.pages": data.pages or None,
        "quantize": target.quantization,
    }


def stored_taps(target: Target, recipe: Recipe) -> list[int]:
    """Returns the taps to store. A shared store adds the final state, to serve every kind."""
    return sorted({*(recipe.head.taps or ()), *([target.num_layers] if recipe.data.store else [])})


def open_store(folder: Path, target: Target, recipe: Recipe, rows: RowIndex | None) -> Store:
    data = recipe.data
    assert data.batch_size and data.max_new_tokens
    needed = math.ceil((data.tokens or 1e18) / data.max_new_tokens)
    round_rows = min(4 * data.batch_size, max(needed, 8))
    return Store(folder, data_origin(target, recipe, rows), stored_taps(target, recipe), round_rows)


class DataGenerator:
    """Has the teacher write a store's shards, until there are enough or the time is up."""

    def __init__(self, store: Store, writer: Writer, recipe: Recipe, rows: RowIndex | None) -> None:
        data = self.data = recipe.data
        self.store = store
        self.seed = recipe.seed
        self.teacher = writer.teacher
        self.teacher.taps = () if data.states == "online" else store.taps
        self.target = self.teacher.target
        shared = writer, data, store.round_rows
        self.rounds: Rounds = UserRows(*shared, rows, recipe.seed) if rows else OwnPrompts(*shared)
        self.shards: list[Shard] = []
        self._anchors = 0

    def fill(
        self, accelerator: Accelerator, seconds: float, plan: Callable[[], TimeSplit] | None = None
    ) -> list[Shard]:
        """Generates what the store lacks, for at most `seconds` over all attempts.

        `plan` is called once the held-out answers are stored, and may end the work sooner.
        """
        store = self.store
        world = accelerator.num_processes
        main = accelerator.is_main_process
        began = time.monotonic() - (store.seconds_spent(world) if seconds < math.inf else 0)
        deadline = math.inf if store.rounds else began + seconds
        accelerator.wait_for_everyone()
        if main:
            store.save(store.rounds)
        accelerator.wait_for_everyone()  # for the folder to be there
        with progress_bar("generating data", accelerator, hidden=bool(store.rounds)) as bar:
            tokens = 0

            def show(count: int, done: float = 0) -> None:
                nonlocal tokens
                tokens += count * world
                shares = (
                    tokens / (self.data.tokens or math.inf),
                    len(self.shards) / self.rounds.count,
                )
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                bar.update(min(max(*shares, (time.monotonic() - began) / seconds, done), 1) - bar.n)

            self.teacher.on_tokens = lambda _: show(0)  # held-out answers are not trained on
            with lockstep(self.target):
                if main:
                    self._write_aside(min(deadline, began + seconds / 3))
            self.teacher.on_tokens = show
            late = False
            split = plan() if plan and not store.rounds else None
            while not (late or self._enough()):
                round_deadline = min(deadline, self._fitted_deadline(split, world))
                late = self._write_together(accelerator, round_deadline)
                tokens = max(tokens, self._anchors)
            show(0, done=1)
        self.teacher.on_tokens = lambda count: None
        self.rounds.writer.stop_generating()
        if not self._anchors:
            self._give_up(accelerator, late)
        if main:
            store.save(len(self.shards))
        return self.shards

    def _fitted_deadline(self, split: TimeSplit | None, world: int) -> float:
        """Returns when to stop, at the speed so far, so that training can use what there is."""
        if split is None:
            return math.inf
        shards = self.shards or [Shard(self.store.path("held-out"))]
        seconds = sum(shard.seconds for shard in shards)
        speed = world * sum(sum(shard.anchors) for shard in shards) / seconds
        now = time.monotonic()
        # The first round gets as long as the held-out answers took, so that it has some to show.
        return max(split.deadline(now, self._anchors, speed), now + seconds * (not self.shards))

    def _enough(self) -> bool:
        if self.store.rounds:
            return len(self.shards) >= self.store.rounds
        return (
            self._anchors >= (self.data.tokens or math.inf) or len(self.shards) >= self.rounds.count
        )

    def _write_together(self, accelerator: Accelerator, deadline: float) -> bool:
        """Writes a round in each process, and tells whether there is no time for more."""
        started = time.monotonic()
        mine = len(self.shards) + accelerator.process_index
        with lockstep(self.target):
            if (
                mine < (self.store.rounds or self.rounds.count)
                and not self.store.path(mine).exists()
            ):
                self._write_round(mine, deadline)
        accelerator.wait_for_everyone()
        # In order, and no more than needed, so that the examples do not depend on the number of
        # processes.
        for _ in range(accelerator.num_processes):
            if not self._enough():
                self.shards.append(Shard(self.store.path(len(self.shards))))
                self._anchors += sum(self.shards[-1].anchors)
        # A round that is cut short has spent its time on prompts and has few answers to show.
        return bool(
            agree(accelerator, time.monotonic() + 0.4 * (time.monotonic() - started) > deadline)[0]
        )

    def _write_round(self, index: int, deadline: float) -> None:
        started = time.monotonic()
        counts = self.teacher.counts
        counts.clear()
        written = self.rounds.write(index, random.Random(f"{self.seed} {index}"), deadline)
        examples = [example for example in written if example.anchors > 0]
        counts["answers dropped: a single token"] += len(written) - len(examples)
        size = sum(example.states.nbytes for example in examples if example.states is not None)
        keep = size > 0 and size <= self._spare_bytes()
        write_shard(self.store.path(index), examples, time.monotonic() - started, keep, +counts)

    def _spare_bytes(self) -> float:
        """Returns the bytes that hidden states may take. Any beyond are recomputed in training."""
        free = shutil.disk_usage(self.store.folder).free - _GB
        if self.data.states == "cache":
            return free
        return min(free, self.data.disk_gb * _GB - stored_bytes(self.store.folder))

    def _write_aside(self, deadline: float) -> None:
        """Writes the "held-out" and "reference" answers.

        They are greedy and come from the target itself, as τ is defined on those.
        """
        rng = random.Random(f"{self.seed} held out")
        limit = self.rounds.limit

        def write(
            name: str, prompts: list[EncodedPrompt], most: int, started: float, deadline: float
        ) -> None:
            asked = prompts, min(limit, most), 0, rng, deadline
            examples = list(self.rounds.answered(Writer(self.teacher), *asked).values())
            if not examples and self.teacher.counts[IMAGES_DROPPED]:
                raise DraftheadError(
                    "with their images, no held-out prompt leaves room for an answer. Raise "
                    "data.max_length, or make the images smaller with data.processor."
                )
            write_shard(
                self.store.path(name), examples, time.monotonic() - started, bool(self.teacher.taps)
            )

        if not self.store.path("held-out").exists():
            started = time.monotonic()
            write("held-out", self.rounds.held_out(rng, deadline), 128, started, deadline)
        if not self.store.path("reference").exists():
            started = time.monotonic()
            prompts = [EncodedPrompt(tokens) for _, tokens in builtin_prompts(self.target)]
            write(
                "reference",
                prompts,
                _REFERENCE_TOKENS,
                started,
                deadline + max(deadline - started, 0) + 5,
            )

    def _give_up(self, accelerator: Accelerator, late: bool) -> None:
        """Empties the store and raises, so that the command can be run again once it is mended."""
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            self.store.forget()
        cause = (
            "Allow more train.minutes."
            if late
            else "The answers or texts are too short, or missing."
        )
        raise DraftheadError(f"no example has a token to learn from. {cause}")
