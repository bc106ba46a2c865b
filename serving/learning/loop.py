"""`--learn`: what the engine's thread does for the learner, with a request and without."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from drafthead.heads.checkpoint import load_head
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import stored_drafter
from drafthead.inference.request import Request
from drafthead.serving.learning.process import LearnerProcess
from drafthead.serving.learning.recording import GeneralText, Recording
from drafthead.serving.metrics import LearningMetrics
from drafthead.training.data.store import Example
from drafthead.training.online.folder import OnlineFolder
from drafthead.training.online.learner import Comparison, Setup
from drafthead.training.online.process import Report
from drafthead.training.online.target_tables import TargetTables
from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

# Writing a token costs several times what training on it does.
_TRAINED_PER_GENERAL = 32
_SLICE_SECONDS = 0.1  # the least for which a busy server stands still at a time
_LONGEST_SLICE_SECONDS = 0.5
_NAP_SECONDS = 0.02


class Learning:
    """Runs on the engine's thread, and lets the learner run only while that does not."""

    def __init__(
        self, core: EngineCore, folder: OnlineFolder, head: str | None, share: float = 0
    ) -> None:
        """Starts the learner in a claimed folder. `head` names the one that `core` has.

        Learning gets all idle time, and `share` of the time in which there are requests.
        """
        if share and not (core.drafter or core.config.lookup):
            # A first head would then need slots that the running requests have been promised.
            raise DraftheadError("--learn-share needs a head to start from, or prompt lookup.")
        self._share = share
        self._owed_seconds = 0.0
        target = core.target
        vocab = core.drafter.vocab if core.drafter else None
        recipe, taps = folder.begin(target, head, None if vocab is None else len(vocab))
        self._core = core
        self._folder = folder.path
        self._num_trained = 0  # anchors
        self._winner: Comparison | None = None  # of a head that is yet to be swapped in
        self._gain = 1.0
        self.metrics = LearningMetrics()
        tables = TargetTables(target)
        setup = Setup(folder.path, tables, recipe, core.backend.supports_trees, core.config.lookup)
        self.learner = LearnerProcess(setup, self._on_report)
        self._is_ready = False
        self.metrics.up.set_function(lambda: self._is_ready and not self.learner.has_ended)
        self._taps = taps
        self._general = GeneralText(core.backend, taps, partial(self.learner.put, origin="general"))

    def _on_example(self, example: Example) -> None:
        if self.learner.put(example, "traffic"):
            self.metrics.recorded.inc()

    def _on_report(self, report: Report) -> None:
        """Takes the learner's report, on another thread."""
        self._is_ready = True
        self._num_trained = report.num_anchors
        self.metrics.steps.set(report.num_steps)
        if (comparison := report.comparison) is None:
            return
        self.metrics.candidate_length.set(comparison.candidate)
        if comparison.is_won:
            self._winner = comparison
        else:
            self.metrics.held_out_length.set(comparison.current)

    def record(self, request: Request) -> Recording:
        """Pauses the learner for a request that has just come, and starts to record that."""
        self.learner.pause()
        on_example = self._on_example if self.learner.has_room else None
        return Recording(request, self._taps, self._core.target.vocab_size, on_example)

    def use_idle_time(self) -> bool:
        """Does one short piece of work, or else lets the learner run and returns False."""
        is_owed = self._general.num_tokens * _TRAINED_PER_GENERAL < self._num_trained
        wants_text = (is_owed or self._general.is_writing) and not self.learner.has_ended
        if not (self._winner or wants_text):
            self.learner.resume()
            return False
        self.learner.pause()
        with self._contained():
            if self._winner:
                self._swap(self._winner)
            else:
                self._general.step()
        return True

    def use_share(self, step_seconds: float) -> None:
        """Counts a step of the engine, and learns for a slice of time once that is owed."""
        earned = step_seconds * self._share / (1 - self._share)
        self._owed_seconds = min(self._owed_seconds + earned, _LONGEST_SLICE_SECONDS)
        if self._owed_seconds < _SLICE_SECONDS:
            return
        end = time.monotonic() + self._owed_seconds
        while time.monotonic() < end:
            if not self.use_idle_time():
                if not self.learner.has_work:
                    break
                time.sleep(_NAP_SECONDS)
        self.learner.pause()
        self._owed_seconds = min(end - time.monotonic(), 0)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.learner.close()
            cause = error if isinstance(error, DraftheadError | OSError) else type(error).__name__
            logging.getLogger("drafthead").warning(
                "learning has failed (%s). Serving goes on, and learns no more until it is "
                "restarted.",
                cause,
            )

    def _swap(self, winner: Comparison) -> None:
        self._winner = None
        self._core.swap_drafter(stored_drafter(load_head(self._folder), self._core.target))
        self.metrics.held_out_length.set(winner.candidate)
        self.metrics.swaps.inc()
        self._gain *= winner.candidate / winner.current
        self.metrics.gain.set(self._gain)
        note(
            f"swapped in a new head: τ {winner.candidate:.2f} against {winner.current:.2f}, "
            f"on {winner.num_requests} held-out requests"
        )

    def close(self) -> None:
        self.learner.close()
