"""The examples of a run: written in resumable rounds, then served within a memory budget."""

import hashlib
import json
import math
import random
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from drafthead._errors import DraftheadError
from drafthead._files import PARTIAL, read_versioned, write_json
from drafthead.evaluation.prompts import builtin_prompts
from drafthead.heads.config import TargetRecord
from drafthead.targets.scorers import Scorer
from drafthead.training.data.rows import DataRow
from drafthead.training.data.sources import OwnPrompts, Source, UserRows
from drafthead.training.data.store import VERSION, Example, Shard, write_shard
from drafthead.training.data.writer import Writer
from drafthead.training.processes import agree, progress_bar
from drafthead.training.recipe import Recipe

MANIFEST = "data.json"
_REFERENCE_TOKENS = 48
_GB = 1e9


class Corpus:
    def __init__(self, folder: Path, scorer: Scorer, recipe: Recipe, rows: Sequence[DataRow] | None) -> None:
        assert recipe.head.taps
        self.folder, self.scorer, self.recipe, self.rows = folder, scorer, recipe, rows
        self.taps = recipe.head.taps
        # A store that is shared also keeps the final state, so that it serves every kind of head.
        shared = {scorer.target.num_layers} if recipe.data.store else set()
        self._manifest: dict[str, Any] = {"format_version": VERSION, "taps": sorted({*self.taps, *shared})}
        self._manifest |= {"origin": self._origin(), "rounds": None}
        self._shards: list[Shard] = []
        self._places: list[tuple[Shard, int]] = []
        self._resident: dict[int, Example] = {}
        self._memory_left = recipe.data.memory_gb * _GB
        self.anchors: list[int] = []  # of each training example

    def _origin(self) -> dict[str, Any]:
        """Everything that decides what the examples are."""
        target, data = self.scorer.target, self.recipe.data
        tokenizer = target.tokenizer and [sorted(target.tokenizer.get_vocab().items()), target.tokenizer.chat_template]
        parts = {
            "target": asdict(replace(TargetRecord.of(target), name="")),
            "tokenizer or chat template": tokenizer,
            "data": [(row.messages, row.text) for row in self.rows] if self.rows else None,
        }
        digests = {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for name, part in parts.items()}
        keys = ("max_new_tokens", "max_length", "temperature", "held_out")
        return digests | {"seed": self.recipe.seed} | {f"data.{key}": getattr(data, key) for key in keys}

    def _adopt(self) -> None:
        if (self.folder / MANIFEST).exists():
            found = read_versioned(self.folder / MANIFEST, VERSION)
            for key, value in self._manifest["origin"].items():
                if found["origin"].get(key) != value:
                    raise DraftheadError(f"{self.folder} holds examples for another {key}. Choose another folder.")
            self._manifest = found
        elif self.folder.exists() and any(path.suffix != PARTIAL for path in self.folder.iterdir()):
            raise DraftheadError(f"{self.folder} holds something other than examples. Choose another data.store.")

    def _path(self, name: int | str) -> Path:
        return self.folder / (f"{name}.safetensors" if isinstance(name, str) else f"round-{name:05}.safetensors")

    def write(self, accelerator: Accelerator, seconds: float) -> None:
        """Writes what is missing, until there is enough or `seconds` have gone into it over all attempts."""
        self._adopt()
        data, world = self.recipe.data, accelerator.num_processes
        assert data.batch_size and data.max_length and data.max_new_tokens
        accelerator.wait_for_everyone()
        # Fixed at the first attempt, since it decides which rows go into which round.
        needed = math.ceil((data.tokens or 1e18) / data.max_new_tokens)
        self._manifest.setdefault("round_rows", min(4 * data.batch_size, max(needed, 8)))
        if accelerator.is_main_process:
            write_json(self.folder / MANIFEST, self._manifest)
        writer = Writer(self.scorer, tuple(self._manifest["taps"]), data.batch_size, data.max_length)
        source: Source = OwnPrompts(writer)
        if self.rows:
            source = UserRows(self.rows, writer.target, data.held_out, data.max_length, self.recipe.seed)

        rounds = self._manifest["rounds"]
        began = time.monotonic() - self.seconds_spent(world)
        deadline = math.inf if rounds else began + seconds
        tokens = 0
        with progress_bar("writing data", accelerator, hidden=bool(rounds)) as bar:

            def show(count: int) -> None:
                nonlocal tokens
                tokens += count * world
                _show(bar, tokens, max(tokens / (data.tokens or math.inf), (time.monotonic() - began) / seconds))

            writer.on_tokens = show
            if accelerator.is_main_process:
                self._write_held_out(writer, source, min(deadline, began + seconds / 3))
            while not self._enough(rounds):
                first = len(self._shards)
                started = time.monotonic()
                if rounds is None or first + accelerator.process_index < rounds:
                    self._write_round(writer, source, first + accelerator.process_index, deadline)
                accelerator.wait_for_everyone()
                for index in range(first, first + world):
                    if self._path(index).exists() and not self._enough(rounds):
                        self._add(Shard(self._path(index)))
                tokens = sum(self.anchors)
                # A round that is cut short has spent its time on prompts and has few answers to show.
                late = time.monotonic() + 0.4 * (time.monotonic() - started) > deadline
                if agree(accelerator, late)[0] or len(self._shards) < first + world:
                    break
            _show(bar, sum(self.anchors), 1)
        if not self.anchors:
            cause = (
                "Allow more train.minutes." if time.monotonic() > deadline else "The answers or texts are too short."
            )
            if accelerator.is_main_process:
                for shard in self._shards:
                    shard.path.unlink()
            raise DraftheadError(f"no example has a token to learn from. {cause}")
        if accelerator.is_main_process:
            write_json(self.folder / MANIFEST, self._manifest | {"rounds": len(self._shards)})

    def seconds_spent(self, world: int) -> float:
        return sum(Shard(path).info.seconds for path in self.folder.glob("*.safetensors")) / world

    def _enough(self, rounds: int | None) -> bool:
        return len(self._shards) >= rounds if rounds else sum(self.anchors) >= (self.recipe.data.tokens or math.inf)

    def _add(self, shard: Shard) -> None:
        self._shards.append(shard)
        self._places += [(shard, index) for index in range(len(shard))]
        self.anchors += shard.info.anchors

    def _write_held_out(self, writer: Writer, source: Source, deadline: float) -> None:
        data, rng = self.recipe.data, random.Random(f"{self.recipe.seed} held out")
        assert data.max_new_tokens
        if not self._path("held-out").exists():
            started = time.monotonic()
            prompts = source.held_out(data.held_out, rng, deadline)
            examples = writer.answer(prompts, min(data.max_new_tokens, 128), 0, rng, deadline)
            write_shard(self._path("held-out"), examples, time.monotonic() - started, with_states=True)
        if not self._path("reference").exists():
            started = time.monotonic()
            prompts = [tokens for _, tokens in builtin_prompts(writer.target)]
            deadline += 0 if deadline == math.inf else max(deadline - started, 0) + 5
            examples = writer.answer(prompts, min(data.max_new_tokens, _REFERENCE_TOKENS), 0, rng, deadline)
            write_shard(self._path("reference"), examples, time.monotonic() - started, with_states=True)

    def _write_round(self, writer: Writer, source: Source, index: int, deadline: float) -> None:
        if self._path(index).exists():
            return
        data, started, rng = self.recipe.data, time.monotonic(), random.Random(f"{self.recipe.seed} {index}")
        assert data.max_new_tokens
        if (work := source.round(index, self._manifest["round_rows"], rng, deadline)) is None:
            return
        examples = writer.answer(work.prompts, data.max_new_tokens, data.temperature, rng, deadline)
        examples = [example for example in examples + writer.read(work.texts, deadline) if example.anchors > 0]
        size = sum(example.states.nbytes for example in examples if example.states is not None)
        used = sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))
        room = min(data.disk_gb * _GB - used, shutil.disk_usage(self.folder).free - _GB)
        write_shard(self._path(index), examples, time.monotonic() - started, with_states=size <= room)

    def _with_states(self, example: Example) -> Example:
        """With the head's taps: picked from those stored, or else computed again."""
        stored = self._manifest["taps"]
        if example.states is not None and set(self.taps) <= set(stored):
            states = example.states.unflatten(1, (len(stored), -1))[:, [stored.index(tap) for tap in self.taps]]
            return replace(example, states=states.flatten(1))
        with torch.no_grad():
            states = self.scorer.fresh().prefill(0, example.tokens[:-1].tolist(), 0, self.taps).states
        return replace(example, states=states[0].to("cpu", torch.bfloat16))

    def __getitem__(self, index: int) -> Example:
        if index in self._resident:
            return self._resident[index]
        shard, place = self._places[index]
        example = self._with_states(shard.read(place))
        size = sum(value.nbytes for value in vars(example).values() if isinstance(value, torch.Tensor))
        if size <= self._memory_left:
            self._resident[index], self._memory_left = example, self._memory_left - size
        return example

    def aside(self, name: str) -> list[Example]:
        """The "held-out" answers, which choose the head, or the "reference" ones, which `audit` compares with."""
        shard = Shard(self._path(name))
        return [self._with_states(shard.read(index)) for index in range(len(shard))]

    def token_mass(self) -> torch.Tensor:
        """[vocabulary]: the probability that the target gave each token, summed over the training examples."""
        mass = torch.zeros(self.scorer.target.vocab_size, dtype=torch.float64)
        for shard, place in self._places:
            example = shard.read(place, with_states=False)
            mass.index_add_(0, example.top_ids.flatten().long(), example.top_log_probs.flatten().double().exp())
        return mass


def _show(bar: "tqdm[Any]", tokens: int, fraction: float) -> None:
    bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
    bar.update(min(fraction, 1) - bar.n)
