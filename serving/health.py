"""Tells whether the engine's steps end, and end well."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from drafthead.inference.outputs import StepOutput
from drafthead.utils.errors import DraftheadError

_STEP_SECONDS = 120
_MAX_FAILURES = 3  # steps, with no finished choice between them
_FAILURE_SECONDS = 60  # after which they are forgiven, or no traffic would come back


class Health:
    """Watches the steps on the engine's thread, and may be read from any."""

    def __init__(self) -> None:
        self._step_started: float | None = None
        self._has_failed = False  # in this step
        self._num_failures = 0
        self._last_failure = 0.0

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._step_started = time.monotonic()
        self._has_failed = False
        try:
            yield
        except Exception:
            self._has_failed = True
            raise
        finally:
            self._step_started = None
            if self._has_failed:
                self._num_failures += 1
                self._last_failure = time.monotonic()

    def observe(self, output: StepOutput) -> None:
        if output.completion:
            self._num_failures = 0
        if not isinstance(output.error, DraftheadError | None):  # that one is the request's fault
            self._has_failed = True

    @property
    def problem(self) -> str | None:
        started = self._step_started
        now = time.monotonic()
        if started is not None and now - started >= _STEP_SECONDS:
            return f"a step of the engine has run for {now - started:.0f} seconds."
        if self._num_failures >= _MAX_FAILURES and now - self._last_failure < _FAILURE_SECONDS:
            return f"{self._num_failures} steps of the engine have failed since the last answer."
        return None
