"""The optimisation loop, on Accelerate."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from accelerate import Accelerator

from drafthead._errors import DraftheadError
from drafthead.heads.base import Head
from drafthead.training.data.batches import batch_order, collate
from drafthead.training.data.corpus import Corpus
from drafthead.training.folder import RunFolder
from drafthead.training.losses import Objective
from drafthead.training.optimizer import make_optimizers, rate_factor
from drafthead.training.processes import agree, progress_bar
from drafthead.training.recipe import Recipe
from drafthead.training.validation import Validator

_MOST_SKIPS = 20


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag, so that the step in hand is finished and saved."""
    asked = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Trainer:
    def __init__(self, accelerator: Accelerator, head: Head, corpus: Corpus, recipe: Recipe, folder: RunFolder) -> None:
        self.accelerator, self.head, self.corpus, self.folder = accelerator, head, corpus, folder
        self.recipe, self.seed = recipe.train, recipe.seed
        self.state = folder.state()
        self.optimizers = make_optimizers(head, recipe.train)
        if folder.has_state:
            folder.restore(self.optimizers)
        self.objective, *self.optimizers = accelerator.prepare(Objective(head, recipe.train), *self.optimizers)
        self.validator = (
            Validator(corpus, recipe, folder.path, folder.has_state) if accelerator.is_main_process else None
        )
        self._skips = 0

    def _step(self, indices: list[int]) -> float:
        """One update on a global batch, of which each process takes its share. Returns the loss for each anchor."""
        accelerator, world = self.accelerator, self.accelerator.num_processes
        mine = indices[accelerator.process_index :: world]
        # A process without a share still has to join the exchange of gradients, with zeros.
        taken, share = mine or indices[:1], self.recipe.anchor_share or 1
        seeds = [hash((self.seed, self.state.step, index)) % 2**32 for index in taken]
        examples = [self.corpus[index] for index in taken]
        batch = collate(examples, self.corpus.scorer.target, seeds, share, self.head.input_noise)
        loss = self.objective(batch) * bool(mine) / share / sum(self.corpus.anchors[index] for index in indices)
        accelerator.backward(loss * world)  # DDP averages over processes
        # The gradients are the same everywhere by now, so all processes skip together.
        if accelerator.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            self._skips = 0
            assert self.recipe.learning_rate
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = self.recipe.learning_rate * rate_factor(self.state.progress)
                optimizer.step()
        elif (skips := self._skips + 1) < _MOST_SKIPS:
            self._skips = skips
        else:
            raise DraftheadError(f"{skips} steps in a row were not finite. Lower train.learning_rate, or widen dtype.")
        self.head.zero_grad()
        return float(accelerator.reduce(loss.detach(), "sum"))

    def run(self, began: float) -> None:
        """`began` is when the run would have started on `time.monotonic`, had it never been interrupted."""
        recipe, state, main = self.recipe, self.state, self.accelerator.is_main_process
        assert recipe.batch_tokens
        batches = islice(batch_order(self.corpus.anchors, recipe.batch_tokens, self.seed), state.step, None)
        deadline = began + 60 * recipe.minutes if recipe.minutes else math.inf
        closing, tau = 0.0, ""  # the time to keep for the last validation
        with _stop_requests() as asked, progress_bar("training", self.accelerator, state.progress) as bar:
            while not state.finished:
                started = time.monotonic()
                loss = self._step(next(batches))
                now = time.monotonic()
                state.step, state.seconds = state.step + 1, now - began
                # The rest of the schedule is spread over the time that is left, keeping one step's worth in hand.
                share = min(1, (now - started) / max(deadline - closing - now, 1e-9))
                progress = max(
                    state.progress + (1 - state.progress) * share, state.step / (recipe.max_steps or math.inf)
                )
                stop, state.finished = (bool(flag) for flag in agree(self.accelerator, asked.is_set(), progress >= 1))
                state.progress = progress if not recipe.minutes else agree(self.accelerator, progress)[0]

                due = int(state.progress * recipe.evaluations + 1e-9)
                if self.validator and (due > state.evaluations or state.finished):
                    state.evaluations, value = due, self.validator(self.head, state)
                    closing, tau = 1.5 * (time.monotonic() - now), f", held-out τ {value:.2f}"
                    self.folder.log(step=state.step, seconds=round(state.seconds, 1), loss=loss, held_out_tau=value)
                if main and (stop or state.finished or state.step % recipe.save_every == 0):
                    self.folder.save(state, self.head, self.optimizers)
                bar.set_postfix_str(f"step {state.step}, loss {loss:.2f}{tau}", refresh=False)
                bar.update(min(state.progress, 1) - bar.n)
                if stop and not state.finished:
                    self.accelerator.wait_for_everyone()
                    raise KeyboardInterrupt
