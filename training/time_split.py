"""Divides `train.minutes` between generating data and training, by their measured speeds."""

import time
from dataclasses import dataclass

from drafthead.heads.base import Head
from drafthead.training.data.collate import batch_order
from drafthead.training.data.dataset import Corpus
from drafthead.training.recipe import TrainRecipe
from drafthead.training.step import trial_backward

_EPOCHS = 2  # that there should be time for
_TRIAL_TOKENS = 512
_VALIDATING = 10  # about what a short run's validations cost, in epochs on the held-out answers


def seconds_per_token(head: Head, corpus: Corpus, recipe: TrainRecipe) -> float:
    """Times a forward and a backward on some of the examples, and leaves the head as it is."""
    assert recipe.batch_tokens
    if not sum(corpus.anchors):
        return 0
    order = batch_order(corpus.anchors, min(recipe.batch_tokens, _TRIAL_TOKENS), seed=0)
    indices = [index for index in next(order) if corpus.anchors[index]]
    for taken in indices[:1], indices:  # the first pass warms up
        started = time.monotonic()
        trial_backward(head, corpus.target, recipe, corpus.take(taken))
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
