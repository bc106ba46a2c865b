"""The one thread that touches the model. Requests and aborts reach it by a queue, between steps."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import NamedTuple, Self

from drafthead.inference.batch import StepOutput
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request
from drafthead.serving.learning.loop import Learning

Deliver = Callable[[StepOutput | Exception], object]  # called on the worker's thread
_Command = Callable[[], None]
# Without a request for this long it is idle. A client that sends one after another leaves less.
_IDLE_SECONDS = 0.03


class _Owner(NamedTuple):
    deliver: Deliver
    request_id: int  # the caller's


class Worker:
    """Runs while it is entered."""

    def __init__(
        self,
        core: EngineCore,
        observe: Callable[[StepOutput], object],
        learning: Learning | None = None,
    ) -> None:
        self._core = core
        self._learning = learning
        self._observe = observe
        self._inbox: SimpleQueue[_Command | None] = SimpleQueue()
        self._owners: dict[int, _Owner] = {}  # by the core's id, while unfinished
        self._ids = count()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def add(self, requests: list[Request], deliver: Deliver) -> Callable[[], None]:
        """Their ids need only differ from each other.

        Returns what aborts those that are unfinished.
        """
        by_id = {next(self._ids): request for request in requests}
        self._inbox.put(partial(self._add, by_id, deliver))
        return partial(self._inbox.put, partial(self._abort, list(by_id)))

    def _add(self, requests: dict[int, Request], deliver: Deliver) -> None:
        for id, request in requests.items():
            self._owners[id] = _Owner(deliver, request.id)
            request = replace(request, id=id)
            self._core.add(self._learning.prepare(request) if self._learning else request)

    def _abort(self, ids: list[int]) -> None:
        for id in ids:
            if self._owners.pop(id, None):
                self._core.abort(id)
                if self._learning:
                    self._learning.recorder.drop(id)

    def _next_command(self) -> _Command | None:
        timeout = _IDLE_SECONDS
        while self._learning:
            try:
                return self._inbox.get(timeout=timeout)
            except Empty:
                timeout = 0 if self._learning.use_idle_time() else _IDLE_SECONDS
        return self._inbox.get()

    def _run(self) -> None:
        while True:
            try:
                if self._owners and self._inbox.empty():
                    self._step()
                elif command := self._next_command():
                    command()
                else:
                    return
            except Exception as error:
                self._core.clear()
                for deliver in {owner.deliver for owner in self._owners.values()}:
                    deliver(error)
                self._abort(list(self._owners))

    def _step(self) -> None:
        for output in self._core.step():
            if self._learning:
                output = self._learning.recorder.observe(output)
            owner = self._owners[output.request_id]
            if output.is_last:
                del self._owners[output.request_id]
            self._observe(output)
            owner.deliver(output.error or replace(output, request_id=owner.request_id))
