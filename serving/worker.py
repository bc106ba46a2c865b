"""The one thread that touches the model. Requests and aborts reach it by a queue, between steps."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Self

from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.sequence import RequestGroup
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request
from drafthead.serving.health import Health
from drafthead.serving.learning.loop import Learning
from drafthead.serving.learning.recording import Recording

Deliver = Callable[[StepOutput | Exception], object]  # called on the worker's thread
_Command = Callable[[], None]
# Without a request for this long it is idle. A client that sends one after another leaves less.
_IDLE_SECONDS = 0.03


@dataclass(eq=False)
class _Client:
    deliver: Deliver
    recordings: dict[int, Recording] = field(default_factory=dict)  # by request id


class Worker:
    """Steps the core on a thread of its own, for as long as it is entered."""

    def __init__(
        self,
        core: EngineCore,
        observe: Callable[[StepOutput], object],
        learning: Learning | None = None,
    ) -> None:
        self._core = core
        self._learning = learning
        self._observe = observe
        self.health = Health()
        self._inbox: SimpleQueue[_Command | None] = SimpleQueue()
        self._groups: dict[_Client, RequestGroup] = {}  # while unfinished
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
        """Queues one client's requests, whose ids differ. Returns what aborts the unfinished."""
        client = _Client(deliver)
        self._inbox.put(partial(self._add, client, requests))
        return partial(self._inbox.put, partial(self._abort, client))

    def _add(self, client: _Client, requests: list[Request]) -> None:
        try:
            if self._learning:
                client.recordings = {one.id: self._learning.record(one) for one in requests}
                requests = [recording.request for recording in client.recordings.values()]
            self._groups[client] = self._core.add(requests)
        except Exception as error:
            client.deliver(error)

    def _abort(self, client: _Client) -> None:
        if client in self._groups:
            self._core.abort(self._groups.pop(client))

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
                if self._groups and self._inbox.empty():
                    started = time.monotonic()
                    with self.health.stepping():
                        self._step()
                    if self._learning:
                        self._learning.use_share(time.monotonic() - started)
                elif command := self._next_command():
                    command()
                else:
                    return
            except Exception as error:
                self._core.clear()
                while self._groups:
                    self._groups.popitem()[0].deliver(error)

    def _step(self) -> None:
        self._core.step()
        for client, group in list(self._groups.items()):
            while group.outputs:
                output = group.outputs.popleft()
                if client.recordings:
                    output = client.recordings[output.request_id].observe(output)
                self._observe(output)
                self.health.observe(output)
                client.deliver(output.error or output)
            if group.is_finished:
                del self._groups[client]
