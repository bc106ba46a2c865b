"""The optimisation loop, on Accelerate."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise

import torch
from accelerate import Accelerator

from drafthead.heads.base import Head
from drafthead.targets.loading.sharding import lockstep
from drafthead.training.data.collate import balance, batch_order, steps_for
from drafthead.training.data.dataset import Corpus
from drafthead.training.metrics import Metrics
from drafthead.training.objective.optimizer import hidden_matrices, matrices_by_shape, rate_factor
from drafthead.training.objective.sampled_softmax import sample_softmax
from drafthead.training.processes import agree, on_main, progress_bar, say
from drafthead.training.recipe import Recipe
from drafthead.training.run_folder import RunFolder
from drafthead.training.step import Diverged, MicroBatch, Updater
from drafthead.training.validation import Validator
from drafthead.utils.errors import DraftheadError

_VALIDATION_SHARE = 0.25  # of the time for training, unless train.evaluations is set


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag, so that the step in hand is finished and saved."""
    asked = threading.Event()
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Trainer:
    """Takes a run's steps, and validates, logs and saves between them."""

    def __init__(
        self,
        accelerator: Accelerator,
        head: Head,
        corpus: Corpus,
        recipe: Recipe,
        folder: RunFolder,
    ) -> None:
        self.accelerator = accelerator
        self.head = head
        self.corpus = corpus
        self.folder = folder
        self.recipe = recipe.train
        self.seed = recipe.seed
        self.state = folder.checkpoint.state()
        if self.state.matrices is None:
            self.state.matrices = (matrices_by_shape if self.state.step else hidden_matrices)(head)
        target = corpus.target
        self.updater = Updater(head, target, recipe.train, accelerator, self.state.matrices)
        if folder.checkpoint.exists():
            folder.checkpoint.restore_optimizers(self.updater.optimizers)
        self.validator: Validator | None = None
        with lockstep(target):
            if accelerator.is_main_process:
                self.validator = Validator(corpus, recipe, folder)
        self._adapting = bool(recipe.head.init)
        self._validation_share = (
            math.inf if "train.evaluations" in recipe.stated else _VALIDATION_SHARE
        )

    def _own_parts(self, indices: list[int]) -> list[list[int]]:
        """Returns this process's parts of a global batch. All have as many, so some may be empty."""
        world = self.accelerator.num_processes
        parts = balance(indices, self.corpus.anchors, world * self.recipe.accumulation)
        passes = math.ceil(sum(map(bool, parts)) / world)
        return parts[self.accelerator.process_index :: world][:passes]

    def _prefetched(self, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        """Yields the batches, and lets the teacher work one batch ahead."""
        for batch, following in pairwise(batches):
            for indices in batch, following:
                self.corpus.prefetch([index for part in self._own_parts(indices) for index in part])
            yield batch

    def _micro_batches(self, indices: list[int]) -> Iterator[MicroBatch]:
        """Yields this process's micro-batches, each loaded only when it is due."""
        tokens = sum(self.corpus.anchors[index] for index in indices)
        parts = self._own_parts(indices)
        for number, part in enumerate(parts, 1):
            taken = part or indices[:1]
            with lockstep(self.corpus.target):
                examples = self.corpus.take(taken)
            seeds = [hash((self.seed, self.state.step, index)) % 2**32 for index in taken]
            yield MicroBatch(examples, seeds, bool(part) / tokens, is_last=number == len(parts))

    def _step(self, indices: list[int]) -> dict[str, float]:
        """Trains on a global batch, and returns the figures to log."""
        assert self.recipe.learning_rate
        rate = self.recipe.learning_rate * rate_factor(self.state.progress)
        # It is drawn for the whole batch, so that it does not matter how that is divided.
        examples = self.corpus.without_states(indices)
        seed = hash((self.seed, self.state.step)) % 2**32
        sampled_softmax = sample_softmax(self.head, examples, self.recipe.shortlist, seed)
        try:
            result = self.updater.train_step(self._micro_batches(indices), sampled_softmax, rate)
        except Diverged as error:
            raise self._diverged(str(error)) from None
        self.state.tokens += sum(self.corpus.anchors[index] for index in indices)
        self.state.skipped += result.skipped
        return {"loss": result.loss, "learning_rate": rate, "gradient_norm": result.gradient_norm}

    def _validate(self) -> dict[str, float]:
        assert self.validator
        try:
            return self.validator(self.head, self.state)
        except Diverged as error:
            raise self._diverged(str(error)) from None

    def _diverged(self, cause: str) -> DraftheadError:
        """Returns the error for a diverged run, and marks the folder so that it can start again."""
        if self.accelerator.is_main_process:
            self.folder.mark("diverged")
        message = (
            f"training diverged at step {self.state.step}: {cause}.\n"
            f"Lower train.learning_rate from {self.recipe.learning_rate:g} and run the command again. "
            "It then starts from step 0, on the same examples."
        )
        if self.folder.has_head:
            message += f" The best head so far stays in {self.folder.path} until it is beaten."
        if self.corpus.target.dtype == torch.float16:
            message += (
                "\nIf the target overflows float16, set dtype=bfloat16 and choose another --out."
            )
        return DraftheadError(message)

    def _last_step(self) -> float:
        recipe = self.recipe
        assert recipe.batch_tokens
        by_epochs = recipe.epochs and steps_for(
            recipe.epochs, self.corpus.anchors, recipe.batch_tokens, self.seed
        )
        return min(recipe.max_steps or math.inf, by_epochs or math.inf)

    def run(self, began: float, metrics: Metrics | None, carried_over: bool) -> None:
        """Trains until the schedule ends or a signal comes.

        `began` is when the run would have started on `time.monotonic`, had it never been
        interrupted. A head that was `carried_over` from another model is stored nowhere yet, so it
        is saved before the first step too.
        """
        recipe = self.recipe
        state = self.state
        main = self.accelerator.is_main_process
        assert recipe.batch_tokens
        order = batch_order(self.corpus.anchors, recipe.batch_tokens, self.seed)
        batches = self._prefetched(islice(order, state.step, None))
        deadline = began + 60 * recipe.minutes if recipe.minutes else math.inf
        last = self._last_step()
        started = time.monotonic()
        may_validate = self._validation_share * max(deadline - started, 1)  # seconds that are left
        closing = 0.0  # seconds to keep for the last validation
        tau = ""
        if metrics and self.validator and self._adapting and not state.step:
            state.tau_before = self.validator.measure(self.head)
            closing = 1.5 * (time.monotonic() - started)
            metrics.log(0, held_out_tau=state.tau_before["held_out"])
            fitted = ", as fitted to this target" if carried_over else ""
            say(f"held-out τ before training{fitted}: {state.tau_before['held_out']:.2f}")
        if carried_over and not state.step:
            state.seconds = time.monotonic() - began
            on_main(self.accelerator, self._validate)
        with (
            _stop_requests() as asked,
            progress_bar("training", self.accelerator, state.progress) as bar,
        ):
            while not state.finished:
                started = time.monotonic()
                figures = self._step(next(batches))
                now = time.monotonic()
                state.step = state.step + 1
                state.seconds = now - began
                # The rest of the schedule is spread over the time that is left, keeping one step's
                # worth in hand.
                share = min(1, (now - started) / max(deadline - closing - now, 1e-9))
                progress = max(state.progress + (1 - state.progress) * share, state.step / last)
                flags = asked.is_set(), progress >= 1, closing > may_validate
                stop, state.finished, is_costly = map(bool, agree(self.accelerator, *flags))
                state.progress = (
                    progress if not recipe.minutes else agree(self.accelerator, progress)[0]
                )

                if state.finished and 2 * state.skipped > state.step:
                    raise self._diverged(f"{state.skipped} of {state.step} steps were not finite")
                due = int(state.progress * recipe.evaluations + 1e-9)
                if (due > state.evaluations and not is_costly) or state.finished:
                    state.evaluations = due
                    figures |= on_main(self.accelerator, self._validate)
                    state.taus.append(figures["held_out_tau"])
                    took = time.monotonic() - now
                    closing = 1.5 * took
                    may_validate -= took
                    tau = f", held-out τ {state.taus[-1]:.2f}"
                if metrics and ("held_out_tau" in figures or state.step % recipe.log_every == 0):
                    counted = {
                        "seconds": round(state.seconds, 1),
                        "tokens": state.tokens,
                        "skipped": state.skipped,
                    }
                    metrics.log(state.step, **counted, **figures)
                if main and (stop or state.finished or state.step % recipe.save_every == 0):
                    self.folder.checkpoint.save(state, self.head, self.updater.optimizers)
                bar.set_postfix_str(
                    f"step {state.step}, loss {figures['loss']:.2f}{tau}", refresh=False
                )
                bar.update(min(state.progress, 1) - bar.n)
                if stop and not state.finished:
                    self.accelerator.wait_for_everyone()
                    say(f"saved step {state.step}; the same command carries on")
                    return
