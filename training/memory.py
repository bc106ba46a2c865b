"""Sizes a run's micro-batches to the memory of its device."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from drafthead.heads.base import Head
from drafthead.targets.target import Target
from drafthead.training.data.store import Example
from drafthead.training.objective.kernels import random_example
from drafthead.training.plan import Plan, size
from drafthead.training.processes import say
from drafthead.training.recipe import Recipe, TrainRecipe
from drafthead.training.step import trial_backward
from drafthead.utils.errors import DraftheadError
from drafthead.utils.limits import memory_limit

_USABLE = 0.95  # of the memory, since an allocator leaves gaps
_FEWEST_ANSWERS = 4  # that are generated at once


def budget_bytes(recipe: Recipe, device: torch.device, local_processes: int) -> float | None:
    """Returns what one process may hold, or None for a device that is not there to be asked."""
    if recipe.train.memory_gb:
        return recipe.train.memory_gb * 1e9
    if device.type != "cuda":  # not what is free, so that a run does not depend on other programs
        return _USABLE * memory_limit() / local_processes
    if not torch.cuda.is_available():
        return None
    return _USABLE * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))


def _ever_smaller(recipe: Recipe, plan: Plan) -> Iterator[TrainRecipe]:
    """Yields the ways to take a step, from the fastest to the smallest. Stated keys stay."""
    train = recipe.train
    yield train
    if "train.accumulation" not in recipe.stated:
        # From here on, one example is most of a micro-batch.
        while plan.share(train) > plan.row.answer_length / 4:
            train = replace(train, accumulation=2 * train.accumulation)
            yield train
    if "train.checkpointing" not in recipe.stated:
        yield replace(train, checkpointing=True)


def fitting_steps(
    recipe: Recipe, head: Head, plan: Plan, budget: float | None
) -> list[TrainRecipe]:
    """Returns the ways that the plan expects to fit, fastest first, or else just the smallest."""
    ways = list(_ever_smaller(recipe, plan))
    if budget is None:
        return ways
    return [way for way in ways if plan.with_step(head, way).total <= budget] or ways[-1:]


def answers_at_once(recipe: Recipe, plan: Plan, budget: float | None) -> int:
    """Lowers `data.batch_size` for the engine alone, since the key also sets the size of a round."""
    count = recipe.data.batch_size
    assert count
    if budget is not None:
        spare = budget - plan.target - plan.head
        while count > _FEWEST_ANSWERS and count * plan.text > spare / 2:
            count //= 2
    return count


def _ways_out(recipe: Recipe) -> str:
    teacher = "" if recipe.data.server.states else ", or let vLLM teach with data.server.states"
    return f"Lower data.max_length or head.draft_vocab_size{teacher}."


def warn_if_short(recipe: Recipe, plan: Plan, budget: float | None) -> None:
    """Only warns, since a plan errs on the large side."""
    if budget is not None and plan.total > budget:
        say(
            f"warning: each process may need {size(plan.total)}, and has {size(budget)}. {_ways_out(recipe)}"
        )


def _has_room(head: Head, target: Target, train: TrainRecipe, examples: list[Example]) -> bool:
    # These stand for the optimizer's state, and for the gradients of earlier micro-batches.
    copies = (1 if train.optimizer == "muon" else 2) + (train.accumulation > 1)
    try:
        _held = [torch.empty_like(w) for w in [*head.parameters()] * copies if w.requires_grad]
        trial_backward(head, target, train, examples)
    except torch.OutOfMemoryError:
        return False
    return True


def first_that_runs(
    ways: list[TrainRecipe], recipe: Recipe, head: Head, target: Target, plan: Plan
) -> int:
    """Tries each way on random examples, and returns the index of the first that has room."""
    assert recipe.data.max_length
    generator = torch.Generator().manual_seed(0)
    length = max(round(plan.row.length), 3)
    answer = min(max(round(plan.row.answer_length), 2), length - 1)
    most = recipe.data.max_length
    longest = most, max(most - max(plan.longest_answer, 2), 1)  # its length, and its answer's start
    for index, train in enumerate(ways):
        shapes = [longest] + [(length, length - answer)] * int(plan.share(train) / answer)
        examples = [random_example(head, target, *shape, generator) for shape in shapes]
        if _has_room(head, target, train, examples):
            return index
    raise DraftheadError(
        f"even the smallest step runs out of memory on {target.device}.\n{_ways_out(recipe)}"
    )
