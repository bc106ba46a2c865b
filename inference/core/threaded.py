"""Lets several threads, and several open streams, share one core and its running batch.

There is no thread of its own. Whichever reader needs an output steps the core, which keeps the
others' outputs for them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from functools import partial

import torch

from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.sequence import RequestGroup
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request
from drafthead.utils.errors import DraftheadError, first_line


class ThreadedCore:
    """Hands additions and aborts to whichever thread steps the core next."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        # Never waited for: a waiting reader would miss its outputs.
        self._core_lock = threading.Lock()
        self._released = threading.Condition()
        self._commands: deque[Callable[[], None]] = deque()
        self._pid = os.getpid()

    def _resume_after_fork(self) -> None:
        if self._core_lock.locked():
            raise DraftheadError(
                "this process was forked in the middle of a step, so its copy of the engine is "
                "half written. Load an engine in it, or fork while no request runs."
            )
        self._released = threading.Condition()
        self._core.clear()
        torch.set_num_threads(1)  # OpenMP's threads are not forked, and it would wait for them
        self._pid = os.getpid()

    def run(self, requests: list[Request], batch_size: int) -> Generator[StepOutput, None, None]:
        """Yields the outputs of some requests, of which at most `batch_size` run at once."""
        if os.getpid() != self._pid:
            self._resume_after_fork()
        group = self._core.group(requests, batch_size)
        self._commands.append(partial(self._core.scheduler.add, group))
        num_unfinished = len(requests)
        try:
            while num_unfinished:
                if group.outputs:
                    output = group.outputs.popleft()
                    if output.error:
                        raise output.error
                    num_unfinished -= output.is_last
                    yield output
                elif group.error:
                    cause = first_line(group.error)
                    raise RuntimeError(
                        f"a step that this call shared with another failed: {cause}"
                    ) from group.error
                else:
                    self._step_or_wait(group)
        finally:
            # The garbage collector may run this in the middle of a step. The next one then aborts.
            self._commands.append(partial(self._core.abort, group))
            if self._core_lock.acquire(blocking=False):
                try:
                    self._run_commands()
                finally:
                    self._release()

    def _run_commands(self) -> None:
        while self._commands:
            self._commands.popleft()()

    def _release(self) -> None:
        self._core_lock.release()
        with self._released:
            self._released.notify_all()

    def _step_or_wait(self, group: RequestGroup) -> None:
        my_turn = False
        try:
            with self._released:
                my_turn = self._core_lock.acquire(blocking=False)
                if not my_turn and not group.outputs:
                    self._released.wait()
            if my_turn and not group.outputs and not group.error:
                self._run_commands()
                self._core.step()
        finally:
            if my_turn:
                self._release()
