"""Trains a copy of a served head on served requests, and saves it whenever it does better."""

import copy
import datetime
import warnings
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from drafthead.evaluation.replay import Answer, replay, tau
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.heads.eagle3 import Eagle3
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.training.data.dataset import token_mass
from drafthead.training.data.store import Example
from drafthead.training.init.induction import init_induction_heads
from drafthead.training.objective.sampled_softmax import sample_softmax
from drafthead.training.online.folder import is_trained
from drafthead.training.online.replay_buffer import (
    HELD_OUT_ANSWER,
    HELD_OUT_REQUESTS,
    Mixture,
    Origin,
    cropped,
    is_held_out,
)
from drafthead.training.online.target_tables import TargetTables
from drafthead.training.recipe import TrainRecipe
from drafthead.training.step import MicroBatch, Updater

_CONTINUED_RATE = 0.5  # of the recipe's learning rate, for a head that was trained elsewhere
_WARM_UP_STEPS = 4
_SLOWING_STEPS = 200  # the rate falls as the inverse square root of the steps, in these units
_LOWEST_RATE = 0.3  # and no further than this, since traffic changes
_AVERAGED_SHARE = 0.2  # about how much of the run the weights are averaged over
_LONGEST_AVERAGE = 100  # steps
_TRAINED_PER_JUDGED = 6  # anchors, between two comparisons
_FEWEST_HELD_OUT = 4  # requests
_MARGIN = 1.005  # by which a new head must win
_VOCAB_INERTIA = 1.5  # expected occurrences, that a token needs to displace one that never came up
_MASS_MEMORY = 0.95  # from one choice of the vocabulary to the next


class Setup(NamedTuple):
    folder: Path
    target: TargetTables
    recipe: TrainRecipe
    branching: bool  # whether the target verifies trees
    lookup: bool


class Comparison(NamedTuple):
    """Acceptance lengths on the held-out requests."""

    current: float
    candidate: float
    num_requests: int

    @property
    def is_won(self) -> bool:
        return self.candidate > _MARGIN * self.current


@dataclass
class _HeldOut:
    example: Example
    current_steps: float | None = None  # that the folder's head takes over its answer


class Learner:
    """Trains a head on a stream of examples, and judges a running average of its weights.

    The average stands in for the decay of the learning rate, as this run has no end.
    """

    def __init__(self, setup: Setup) -> None:
        assert setup.recipe.batch_tokens
        self._setup = setup
        self._target = setup.target
        stored = load_head(setup.folder)
        self._provenance = stored.provenance
        self._head = stored.head.bind(self._target)
        self._average = copy.deepcopy(self._head).requires_grad_(False)
        self._current = self._candidate() if is_trained(self._provenance) else None
        self._updater = Updater(self._head, self._target, setup.recipe)
        self.mixture = Mixture(setup.recipe.batch_tokens)
        self._held_out: deque[_HeldOut] = deque(maxlen=HELD_OUT_REQUESTS)
        self._mass = torch.zeros(self._target.vocab_size)  # that the target gave each token
        # These count from the start of the process.
        self.num_steps = 0
        self.num_anchors = 0
        self._num_unjudged = 0  # anchors

    def add(self, example: Example, origin: Origin) -> None:
        """Keeps an example to train on or to judge by, unless it would spoil its batches."""
        assert example.states is not None
        if not example.states.isfinite().all() or example.top_log_probs.isnan().any():
            warnings.warn("the learner skips requests whose states are not finite", stacklevel=1)
            return
        if origin == "traffic" and is_held_out(example):
            self._hold_out(cropped(example, HELD_OUT_ANSWER))
            return
        self.mixture.add(example, origin)
        self._mass += token_mass([example], len(self._mass))

    def _hold_out(self, example: Example) -> None:
        if not any(torch.equal(example.tokens, held.example.tokens) for held in self._held_out):
            self._held_out.append(_HeldOut(example))

    @torch.no_grad()
    def _choose_vocab(self) -> None:
        """Fits the draft vocabulary to the traffic, unless the head has rows of its own for it."""
        head = self._head
        is_new = self._current is None and not self.num_steps
        if not is_new and (head.config.own_outputs or head.draft_vocab_tables()):
            return
        scores = self._mass.clone()
        scores[head.vocab] += 0 if is_new else _VOCAB_INERTIA
        self._mass *= _MASS_MEMORY
        # Among equals, the stable sort takes the low ids, which in BPE are the common ones.
        vocab = scores.argsort(descending=True, stable=True)[: len(head.vocab)].sort().values
        for model in head, self._average:
            model.vocab.copy_(vocab)
            model.bind(self._target)
        self._updater.objective.index_vocab()

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Fits a new head's first weights, as `drafthead train` does."""
        head = self._head
        examples = self.mixture.traffic.examples
        states = torch.cat([e.states[e.start - 1 :] for e in examples if e.states is not None])
        head.calibrate(states)
        if isinstance(head, Eagle3) and self._setup.recipe.wiring:
            tokens = torch.cat([example.tokens[example.start - 1 : -1] for example in examples])
            init_induction_heads(head, self._target, states, tokens, self._mass, seed=0)

    def _learning_rate(self) -> float:
        assert self._setup.recipe.learning_rate
        total_steps = self._provenance["step"] + self.num_steps
        factor = min((self.num_steps + 1) / _WARM_UP_STEPS, 1)
        factor *= max((1 + total_steps / _SLOWING_STEPS) ** -0.5, _LOWEST_RATE)
        if self._provenance["lineage"]:
            factor *= _CONTINUED_RATE
        return self._setup.recipe.learning_rate * factor

    def train_step(self) -> None:
        if not self._num_unjudged:
            self._choose_vocab()
        if self._current is None and not self.num_steps:
            self._calibrate()
        examples = self.mixture.batch()
        num_anchors = sum(example.anchors for example in examples)
        seeds = [self.num_anchors + index for index in range(len(examples))]
        size = self._setup.recipe.shortlist
        result = self._updater.train_step(
            [MicroBatch(examples, seeds, 1 / num_anchors)],
            sample_softmax(self._head, examples, size, self.num_anchors),
            self._learning_rate(),
        )
        if result.skipped:
            warnings.warn("the learner has skipped a step that was not finite", stacklevel=1)
        self._update_average()
        self.num_steps += 1
        self.num_anchors += num_anchors
        self._num_unjudged += num_anchors

    @torch.no_grad()
    def _update_average(self) -> None:
        horizon = min(1 + _AVERAGED_SHARE * self.num_steps, _LONGEST_AVERAGE)
        pairs = zip(self._average.parameters(), self._head.parameters(), strict=True)
        for average, weight in pairs:
            average.lerp_(weight, 1 / horizon)

    def _candidate(self) -> Drafter:
        """Returns a drafter of the averaged weights, as the server would run them."""
        frozen = copy.deepcopy(self._average).freeze(self._target.dtype)
        return head_drafter(frozen, self._target, quantized=True)

    @property
    def can_compare(self) -> bool:
        return self._num_unjudged > 0 and len(self._held_out) >= _FEWEST_HELD_OUT

    @property
    def _num_held_out_anchors(self) -> int:
        return sum(held.example.anchors for held in self._held_out)

    @property
    def is_comparison_due(self) -> bool:
        is_time = self._num_unjudged >= _TRAINED_PER_JUDGED * self._num_held_out_anchors
        return self.can_compare and is_time

    def _steps(self, drafter: Drafter | None, example: Example) -> float:
        """Counts the target's passes that an example's answer takes with this drafter."""
        assert example.states is not None
        setup = self._setup
        answer = Answer(example.tokens, example.start, example.states.to(self._target.dtype))
        length = replay(drafter, self._target, [answer], setup.branching, setup.lookup)
        return example.anchors / length

    def compare(self) -> Comparison:
        """Compares the candidate with the folder's head, and saves it there if it wins."""
        self._num_unjudged = 0
        candidate = self._candidate()
        current_steps = [
            held.current_steps or self._steps(self._current, held.example)
            for held in self._held_out
        ]
        candidate_steps = [self._steps(candidate, held.example) for held in self._held_out]
        comparison = Comparison(
            current=tau(self._num_held_out_anchors, round(sum(current_steps))),
            candidate=tau(self._num_held_out_anchors, round(sum(candidate_steps))),
            num_requests=len(self._held_out),
        )
        if comparison.is_won:
            self._save(comparison)
            self._current = candidate
            current_steps = candidate_steps
        for held, steps in zip(self._held_out, current_steps, strict=True):
            held.current_steps = steps
        return comparison

    def _save(self, comparison: Comparison) -> None:
        provenance = {
            "lineage": self._provenance["lineage"],
            "step": self._provenance["step"] + self.num_steps,
            "device": self._target.device.type,
            "date": datetime.date.today().isoformat(),
            "served": {
                "held_out_tau": comparison.candidate,
                "held_out_requests": comparison.num_requests,
                "lookup": self._setup.lookup,
            },
        }
        save_head(self._average, self._setup.folder, provenance)
