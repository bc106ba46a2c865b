"""Works out what a run will need, before it writes anything (see docs/training.md)."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from drafthead.heads.base import Head
from drafthead.heads.config import HeadConfig, LayerShape
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.sharding import sharded_layers, weight_bytes
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.targets.models.sizes import Sizes
from drafthead.targets.target import Target
from drafthead.training.data.generation.generator import stored_taps
from drafthead.training.data.generation.teacher import TEACHER_TOP
from drafthead.training.data.generation.turns import planned_texts, template_for
from drafthead.training.data.row_index import RowIndex
from drafthead.training.data.store import stored_bytes
from drafthead.training.objective.attention import KEPT_SLOTS, QUERY_CHUNK
from drafthead.training.objective.unroll import CHUNK_LOGITS
from drafthead.training.recipe import Recipe, TrainRecipe
from drafthead.utils.errors import DraftheadError

_SAMPLE = 256  # rows that are tokenised to judge the rest
_IMAGE_SAMPLE = 16  # the same, where the processor has to prepare them
_OWN_PROMPT = 100  # tokens, a guess


class Amount(NamedTuple):
    examples: float
    tokens: float  # of prompts and answers
    answer_tokens: float

    @property
    def length(self) -> float:
        """The tokens of a mean example."""
        return self.tokens / max(self.examples, 1)

    @property
    def answer_length(self) -> float:
        return self.answer_tokens / max(self.examples, 1)


def size(count: float) -> str:
    for unit, power in ("TB", 12), ("GB", 9), ("MB", 6):
        if count >= 10**power:
            return f"{count / 10**power:,.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def _mean_row(target: Target, recipe: Recipe, rows: RowIndex | None) -> tuple[Amount, float, int]:
    """Returns the mean row's amount, the number of rows, and the tokens of the longest answer.

    Answers that are yet to be written count at their longest.
    """
    data = recipe.data
    assert data.max_length and data.max_new_tokens
    if rows is None:
        return (
            Amount(1, min(_OWN_PROMPT + data.max_new_tokens, data.max_length), data.max_new_tokens),
            math.inf,
            data.max_new_tokens,
        )
    order = rows.split(data.held_out, recipe.seed)[1]
    template = template_for(target, data)
    sample = rows.read(order[: _IMAGE_SAMPLE if rows.has_images else _SAMPLE])
    texts = [text for row in sample for text in planned_texts(row, template, data, Counter())]
    if rows.has_images and not texts:
        raise DraftheadError(
            f"with their images, the prompts leave no room for an answer in {data.max_length} tokens. "
            "Raise data.max_length, or make the images smaller with data.processor."
        )
    totals = (
        len(texts),
        sum(len(t.tokens) for t in texts),
        sum(len(t.tokens) - t.start for t in texts),
    )
    longest = max((len(text.tokens) - text.start for text in texts), default=1)
    return Amount(*(total / len(sample) for total in totals)), len(order), longest


def _mlp_floats(config: HeadConfig) -> int:
    """Returns what a token keeps in a head's MLP. An mtp head's may have the target's experts."""
    block = config.block
    if not (top_k := block.get("num_experts_per_tok")):
        return 4 * config.layer.intermediate_size
    width = block.get("moe_intermediate_size") or config.layer.intermediate_size
    shared = block.get("shared_expert_intermediate_size") or 0
    return int(top_k * (4 * width + 3 * config.target.hidden_size) + 4 * shared)


def _text_bytes(target: Target, shape: LayerShape, length: int) -> int:
    """Returns what the target keeps of a text while it writes that."""
    spec = target.spec
    if spec is None:  # a guess
        values = 2 * target.num_layers * shape.num_kv_heads * shape.head_dim
        return values * length * target.dtype.itemsize
    # A recurrent state is in float32, and is saved once more for the prompt.
    state = 2 * 4 * Sizes.of(spec, target.vocab_size).state
    values = sum(
        planes * group.head_dim * min(length, (group.window or length) + PREFILL_CHUNK)
        for group, planes in spec.kv_groups.items()
    )
    return values * target.dtype.itemsize + state


def step_bytes(
    head: Head, recipe: TrainRecipe, slots: float, anchors: float, length: float
) -> float:
    """Returns the most that a forward and backward hold, for `slots` in examples of `length`."""
    assert recipe.depth
    config = head.config
    shape = head.config.layer
    hidden = head.hidden_size
    depth = min(recipe.depth, head.max_depth or recipe.depth)
    groups = shape.num_heads // shape.num_kv_heads
    anchors *= recipe.anchor_share or 1
    keys = length + depth * QUERY_CHUNK / 2  # that a query sees
    # Floats: of one token in one layer, of a token's inputs, of the masks of a chunk, and of a
    # chunk of logits.
    kept_mask = groups * keys * (length <= KEPT_SLOTS)
    layer = _mlp_floats(config) + 14 * hidden + 4 * shape.num_heads * shape.head_dim + kept_mask
    levels = 2 * layer + 6 * hidden * depth if recipe.checkpointing else (depth + 0.5) * layer
    inputs = (3 * len(config.taps) + 8) * hidden
    masks = groups * QUERY_CHUNK * keys
    logits = anchors * config.draft_vocab_size
    logits = 3 * CHUNK_LOGITS if logits > CHUNK_LOGITS else (depth + 2) * logits
    return float(
        4
        * (anchors * levels * config.options.get("num_layers", 1) + slots * inputs + masks + logits)
    )


def _steps(recipe: TrainRecipe, amount: Amount | None) -> int | None:
    assert recipe.batch_tokens
    limits = [recipe.max_steps] if recipe.max_steps else []
    if recipe.epochs and amount:
        batches = max((amount.answer_tokens - amount.examples) / recipe.batch_tokens, 1)
        limits.append(math.ceil(recipe.epochs * batches))
    return min(limits, default=None)


@dataclass(frozen=True)
class Plan:
    """The data, memory, disk and steps that a run will take."""

    amount: Amount | None  # None where only the clock ends the writing
    row: Amount  # the mean one
    longest_answer: int
    world: int
    # Bytes on each device.
    target: float
    head: float  # with its gradients and its optimizer
    step: float  # or a validation, if that takes more
    text: float  # in the KV cache, for an example of the mean length
    longest_text: float
    disk: dict[str, float]
    cache: float | None  # bytes that all states would take
    steps: int | None  # None where only the clock ends the training

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        head: Head,
        target: Target,
        rows: RowIndex | None,
        world: int,
        shards: int,
    ) -> "Plan":
        """Plans a completed recipe, with the target spread over `shards` of `world` processes."""
        data = recipe.data
        train = recipe.train
        shape = head.config.layer
        assert train.batch_tokens and data.batch_size and data.max_length
        row, count, longest_answer = _mean_row(target, recipe, rows)
        count = min(count, (data.tokens or math.inf) / max(row.answer_tokens - row.examples, 1))
        amount = Amount(*(part * count for part in row)) if count < math.inf else None

        weights = sum(weight.numel() for weight in head.parameters())
        trained = sum(weight.numel() for weight in head.parameters() if weight.requires_grad)
        checkpoint = 4 * (weights + trained * (1 if train.optimizer == "muon" else 2))
        layers = [weight_bytes(layer) for layer in sharded_layers(target)] if shards > 1 else [0]
        packed = (
            1.5 if target.device.type == "cpu" and target.dtype.itemsize == 4 and shards == 1 else 1
        )
        held = (
            target.nbytes
            if isinstance(target, MappedTarget | TablesOnlyTarget)
            else packed * weight_bytes(target.model)
        )

        # A checkpoint and the head are each there twice while they are replaced.
        disk: dict[str, float] = {"checkpoints": 2 * checkpoint + 4 * weights}
        cache = amount and amount.tokens * 2 * target.hidden_size * len(stored_taps(target, recipe))
        if amount and cache is not None:
            disk["examples"] = (
                8 * amount.tokens + 6 * min(TEACHER_TOP, target.vocab_size) * amount.answer_tokens
            )
            disk["states"] = {"online": 0, "auto": min(cache, data.disk_gb * 1e9), "cache": cache}[
                data.states
            ]
        plan = cls(
            amount=amount,
            row=row,
            longest_answer=longest_answer,
            world=world,
            target=held - sum(layers) * (1 - 1 / shards) + 2 * max(layers),
            head=checkpoint + 4 * (trained + len(head.vocab) * head.hidden_size),
            step=0,
            text=0 if data.server.states else _text_bytes(target, shape, math.ceil(row.length)),
            longest_text=0 if data.server.states else _text_bytes(target, shape, data.max_length),
            disk=disk,
            cache=cache,
            steps=_steps(train, amount),
        )
        return plan.with_step(head, train)

    @property
    def total(self) -> float:
        return self.target + self.head + self.step

    def share(self, train: TrainRecipe) -> float:
        """Returns the answer tokens of a micro-batch, which its last example may overshoot."""
        assert train.batch_tokens
        tokens = min(train.batch_tokens, self.amount.answer_tokens if self.amount else math.inf)
        return tokens / self.world / train.accumulation

    def with_step(self, head: Head, train: TrainRecipe) -> "Plan":
        """Returns the plan for another `train.accumulation` or `train.checkpointing`."""
        row = self.row
        anchors = self.share(train) + self.longest_answer
        slots = anchors * row.tokens / max(row.answer_tokens, 1)
        step = step_bytes(head, train, slots, anchors, row.length)
        validation = 6 * sum(weight.numel() for weight in head.parameters())
        return replace(self, step=max(step, validation))

    def check_disk(self, recipe: Recipe, store: Path) -> None:
        """Refuses a run that will not fit on the disk. States that are optional do not count."""
        optional = 0 if recipe.data.states == "cache" else self.disk.get("states", 0)
        needed = sum(self.disk.values()) - optional - stored_bytes(store)
        free = free_bytes(store)
        if needed > free:
            way = "Set data.states=online" if recipe.data.states == "cache" else "Lower data.tokens"
            raise DraftheadError(
                f"the run needs about {size(needed)} at {store} ({_listed(self.disk)}), but {size(free)} is free.\n"
                f"{way}, or name a folder on a larger disk with --out or data.store."
            )

    def lines(self, recipe: Recipe, store: Path, batch_size: int) -> list[str]:
        amount = self.amount
        memory = {
            "target": self.target,
            "head and optimiser": self.head,
            "a step, or validation": self.step,
        }
        if recipe.data.server.url or recipe.data.answers == "data":
            batch_size = 1
        kv_cache = f" and up to {size(self.longest_text * batch_size)} of KV cache"
        kv_cache = f"{kv_cache}, for a batch of {batch_size}" if self.longest_text else ""
        checkpointing = ", with checkpointing" * recipe.train.checkpointing
        data = "as many examples as train.minutes allows"
        if amount:
            data = f"about {amount.examples:,.0f} examples, {amount.tokens:,.0f} tokens, {amount.answer_tokens:,.0f}"
            data += " in answers"
        unused = (
            f"; a cache of all states would take {size(self.cache)}"
            if self.cache and not self.disk["states"]
            else ""
        )
        return [
            f"data: {data}",
            f"steps: at most about {self.steps:,}"
            if self.steps
            else "steps: as many as train.minutes allows",
            f"micro-batches in each process's step: {recipe.train.accumulation}{checkpointing}",
            f"memory of each process: {size(self.total)} ({_listed(memory)})",
            f"memory while generating: {size(self.target)}{kv_cache}",
            f"disk: {size(sum(self.disk.values()))} ({_listed(self.disk)}) of {size(free_bytes(store))} free{unused}",
        ]


def _listed(parts: dict[str, float]) -> str:
    return "; ".join(f"{name} {size(count)}" for name, count in parts.items() if count)


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk of a path, which need not exist yet."""
    return shutil.disk_usage(next(p for p in (path, *path.resolve().parents) if p.exists())).free
