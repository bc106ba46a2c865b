"""One update of a head, which `drafthead train` and the server's learner both make."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from accelerate import Accelerator

from drafthead.heads.base import Head
from drafthead.heads.embedding import TokenTables
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.kernels import prepare_for_device
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.optimizer import make_optimizers
from drafthead.training.objective.sampled_softmax import SampledSoftmax, sample_softmax
from drafthead.training.recipe import TrainRecipe
from drafthead.utils.errors import DraftheadError

_MOST_SKIPS = 20


class Diverged(DraftheadError):
    """Training cannot go on. The message is only the cause."""


class MicroBatch(NamedTuple):
    examples: Sequence[Example]
    seeds: Sequence[int]  # one for each example
    weight: float  # of its summed loss
    is_last: bool = True  # of this process, in this step


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


def micro_batch_loss(
    objective: torch.nn.Module,
    head: Head,
    target: TokenTables,
    recipe: TrainRecipe,
    part: MicroBatch,
    sampled_softmax: SampledSoftmax | None,
) -> torch.Tensor:
    """Returns the weighted loss of a micro-batch, from the head's objective or its DDP wrapper."""
    share = recipe.anchor_share or 1
    stretch_share = recipe.stretch_share or 0
    batch = collate(part.examples, target, part.seeds, share, head.input_noise, stretch_share)
    with torch.autocast(target.device.type, torch.bfloat16, enabled=recipe.precision == "bfloat16"):
        loss: torch.Tensor = objective(batch, sampled_softmax) * part.weight / share
    return loss


def trial_backward(
    head: Head, target: TokenTables, recipe: TrainRecipe, examples: Sequence[Example]
) -> None:
    """Runs a forward and a backward for what they cost, and leaves the head as it is."""
    # A new head would follow hardly any draft, and so look cheaper than it will be.
    objective = Objective(head, replace(recipe, follow_top=0))
    part = MicroBatch(examples, range(len(examples)), 1)
    sampled_softmax = sample_softmax(head, examples, recipe.shortlist, seed=0)
    loss = micro_batch_loss(objective, head, target, recipe, part, sampled_softmax)
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    torch.autograd.grad(loss, trained, materialize_grads=True)[
        0
    ].sum().item()  # waits for the device


class Updater:
    """Holds the objective and the optimizers of a bound head. With an accelerator, it uses DDP."""

    def __init__(
        self,
        head: Head,
        target: TokenTables,
        recipe: TrainRecipe,
        accelerator: Accelerator | None = None,
        matrices: Collection[str] | None = None,
    ) -> None:
        self.head = head
        self.target = target
        self.recipe = recipe
        self.objective = Objective(head, recipe, prepare_for_device(head, target, recipe))
        self.optimizers = make_optimizers(head, recipe, matrices)
        self._accelerator = accelerator
        self._model = accelerator.prepare(self.objective) if accelerator else self.objective
        self._skips = 0  # in a row

    def _backward(self, part: MicroBatch, sampled_softmax: SampledSoftmax | None) -> torch.Tensor:
        """Adds the gradient of a micro-batch, and returns its loss."""
        accelerator = self._accelerator
        with (
            accelerator.no_sync(self._model) if accelerator and not part.is_last else nullcontext()
        ):
            loss = micro_batch_loss(
                self._model, self.head, self.target, self.recipe, part, sampled_softmax
            )
            # DDP averages over the processes.
            (loss * (accelerator.num_processes if accelerator else 1)).backward()
        return loss.detach()

    def train_step(
        self,
        parts: Iterable[MicroBatch],
        sampled_softmax: SampledSoftmax | None,
        learning_rate: float,
    ) -> StepResult:
        """Updates the head once. A step that is not finite is skipped, and too many raise."""
        loss = torch.stack([self._backward(part, sampled_softmax) for part in parts]).sum()
        if self._accelerator:
            loss = self._accelerator.reduce(loss, "sum")
        # The gradients are the same everywhere by now, so all processes skip together.
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
        # This is the step's one wait for the device. The optimizers run while the next batch loads.
        result = StepResult(*torch.stack([loss, gradient_norm]).tolist())
        self._skips = self._skips + 1 if result.skipped else 0
        if self._skips == _MOST_SKIPS:
            raise Diverged(f"{_MOST_SKIPS} steps in a row were not finite")
        for optimizer in () if result.skipped else self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        self.head.zero_grad()
        return result
