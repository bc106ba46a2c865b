"""Divides `train.minutes` between generating data and training, by their measured speeds."""

import time
from dataclasses import dataclass, replace

import torch

from drafthead.heads.base import Head
from drafthead.training.data.collate import batch_order
from drafthead.training.data.dataset import Corpus
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.sampled_softmax import sample_softmax
from drafthead.training.recipe import TrainRecipe
from drafthead.training.step import MicroBatch, micro_batch_loss

_EPOCHS = 2  # that there should be time for
_TRIAL_TOKENS = 512
_VALIDATING = 10  # about what a short run's validations cost, in epochs on the held-out answers


def seconds_per_token(head: Head, corpus: Corpus, recipe: TrainRecipe) -> float:
    """Times a forward and a backward on some of the examples, and leaves the head as it is."""
    assert recipe.batch_tokens
    if not sum(corpus.anchors):
        return 0
    # A new head would follow hardly any draft, and so look faster than it will be.
    objective = Objective(head, replace(recipe, follow_top=0))
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    order = batch_order(corpus.anchors, min(recipe.batch_tokens, _TRIAL_TOKENS), seed=0)
    indices = [index for index in next(order) if corpus.anchors[index]]
    for taken in indices[:1], indices:  # the first pass warms up
        started = time.monotonic()
        part = MicroBatch(corpus.take(taken), taken, 1)
        sampled_softmax = sample_softmax(head, part.examples, recipe.shortlist, seed=0)
        loss = micro_batch_loss(
            objective, head, corpus.backend.target, recipe, part, sampled_softmax
        )
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        gradients[0].sum().item()  # waits for the device
    return (time.monotonic() - started) / sum(corpus.anchors[index] for index in indices)


@dataclass(frozen=True)
class TimeSplit:
    """What training will need of a run's time. Moments are on `time.monotonic`."""

    end: float  # of the run, less the time for its validations
    seconds_per_token: float  # that each generated token adds to training

    @classmethod
    def of(
        cls, recipe: TrainRecipe, end: float, cost: float, held_out_tokens: int, world: int
    ) -> "TimeSplit":
        """Plans for a run in which one of `world` processes trains on a token in `cost` seconds."""
        end -= min(_VALIDATING * held_out_tokens * cost, (end - time.monotonic()) / 2)
        return cls(end, (recipe.epochs or _EPOCHS) * cost / world)

    def deadline(self, now: float, tokens: int, tokens_per_second: float) -> float:
        """Returns when generating must stop, if it has `tokens` now and keeps that speed."""
        spare = self.end - now - tokens * self.seconds_per_token
        return now + spare / (1 + tokens_per_second * self.seconds_per_token)
