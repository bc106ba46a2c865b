"""Lets several threads, and several open streams, share one core and its running batch.

There is no thread of its own. Whichever reader needs an output steps the core, and keeps the
others' outputs for them.
"""

import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from itertools import count

from drafthead.inference.batch import StepOutput
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request
from drafthead.utils.errors import first_line

_BACKLOG = 1024  # unread outputs, from which on a call starts no further request


@dataclass(eq=False)
class _Call:
    waiting: deque[Request]
    batch_size: int
    outputs: deque[StepOutput] = field(default_factory=deque)
    # The core's id -> the caller's, while unfinished.
    started: dict[int, int] = field(default_factory=dict)
    error: BaseException | None = None
    closed: bool = False


class SharedCore:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        # Never waited for: a waiting reader would miss its outputs.
        self._core_lock = threading.Lock()
        self._released = threading.Condition()
        self._calls: list[_Call] = []
        self._ids = count()

    def run(self, requests: list[Request], batch_size: int) -> Generator[StepOutput, None, None]:
        """The requests' outputs. Their ids need only differ within the call."""
        call = _Call(deque(requests), batch_size)
        num_unfinished = len(requests)
        self._calls.append(call)
        try:
            while num_unfinished:
                if call.outputs:
                    output = call.outputs.popleft()
                    if output.error:
                        raise output.error
                    num_unfinished -= output.completion is not None
                    yield output
                elif call.error:
                    cause = first_line(call.error)
                    raise RuntimeError(
                        f"a step that this call shared with another failed: {cause}"
                    ) from call.error
                else:
                    self._step_or_wait(call)
        finally:
            # The garbage collector may run this in the middle of a step. The next one then drops
            # the call.
            call.closed = True
            if self._core_lock.acquire(blocking=False):
                try:
                    self._drop_closed()
                finally:
                    self._release()

    def _release(self) -> None:
        self._core_lock.release()
        with self._released:
            self._released.notify_all()

    def _step_or_wait(self, call: _Call) -> None:
        my_turn = False
        try:
            with self._released:
                my_turn = self._core_lock.acquire(blocking=False)
                if not my_turn and not call.outputs:
                    self._released.wait()
            if my_turn and not call.outputs and not call.error:
                self._step()
        finally:
            if my_turn:
                self._release()

    def _drop_closed(self) -> None:
        for call in list(self._calls):
            if call.closed:
                for id in call.started:
                    self._core.abort(id)
                self._calls.remove(call)

    def _start_requests(self, call: _Call) -> None:
        while call.waiting and len(call.started) < call.batch_size and len(call.outputs) < _BACKLOG:
            request = call.waiting.popleft()
            id = next(self._ids)
            call.started[id] = request.id
            self._core.add(replace(request, id=id))

    def _step(self) -> None:
        try:
            self._drop_closed()
            calls = [call for call in list(self._calls) if not call.error]
            sizes = [call.batch_size for call in calls]
            self._core.scheduler.max_batch_size = max(self._core.config.max_batch_size, *sizes)
            for call in calls:
                self._start_requests(call)
            owners = {id: call for call in calls for id in call.started}
            for output in self._core.step():
                id = output.request_id
                call = owners[id]
                output.request_id = call.started[id]
                call.outputs.append(output)
                if output.is_last:
                    del call.started[id]
        except BaseException as error:
            self._core.clear()
            for call in list(self._calls):
                if call.started:
                    call.error = error
            raise
