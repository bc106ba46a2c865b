"""Starts the learner's process, and talks to it. No call here waits for that process."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe

import torch

from drafthead.training.data.store import Example
from drafthead.training.online.learner import Setup
from drafthead.training.online.process import Report, receive, send
from drafthead.training.online.replay_buffer import Origin

QUEUE_TOKENS = 65536
# A paused learner cannot notice that the server has died, so it asks Linux to kill it then.
_PROGRAM = """
import ctypes, signal, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, signal.SIGKILL, 0, 0, 0)  # PR_SET_PDEATHSIG
from drafthead.training.online.process import main
main()
"""


class LearnerProcess:
    """Runs the learner for at most as long as the thread that makes this object.

    `on_report` is called on a thread of its own.
    """

    def __init__(self, setup: Setup, on_report: Callable[[Report], None]) -> None:
        self._on_report = on_report
        self._connection, theirs = Pipe()
        # In a group of its own it misses Ctrl-C, and other systems hang up on it if the server dies.
        # It imports from where the server does, and not from the working directory.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=theirs.fileno(),
                process_group=0,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self.pid = self._process.pid
        self.has_ended = False
        self._is_paused = False
        self._setup: Setup | None = setup  # until it is sent
        self._queue: deque[tuple[Example, Origin]] = deque()
        self._num_queued = 0  # tokens
        self._num_put = 0  # examples
        self._waits_after: int | None = 0
        self._changed = threading.Condition()
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._send, self._receive)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def has_room(self) -> bool:
        return self._num_queued < QUEUE_TOKENS and not self.has_ended

    @property
    def has_work(self) -> bool:
        return self._waits_after != self._num_put and not self.has_ended

    def put(self, example: Example, origin: Origin) -> bool:
        """Queues an example, or drops it and returns False. General text is rare, and goes first."""
        with self._changed:
            if self.has_ended or (origin == "traffic" and not self.has_room):
                return False
            if origin == "general":
                self._queue.appendleft((example, origin))
            else:
                self._queue.append((example, origin))
            self._num_queued += len(example.tokens)
            self._num_put += 1
            self._changed.notify()
        return True

    def pause(self) -> None:
        """Stops the learner at once, since at a low priority it would still take its share."""
        if not self._is_paused:
            self._is_paused = True
            self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """Kills the learner, which is safe at any time because it writes atomically."""
        self._end()
        for thread in self._threads:
            thread.join()
        self._connection.close()

    def _end(self) -> None:
        with self._changed:
            self.has_ended = True
            self._queue.clear()
            self._changed.notify()
        self._process.kill()
        self._process.wait()

    def _take(self) -> tuple[Example, Origin] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self.has_ended)
            if self.has_ended:
                return None
            example, origin = self._queue.popleft()
            self._num_queued -= len(example.tokens)
        return example, origin

    def _send(self) -> None:
        with suppress(OSError):  # `_receive` reports its end
            send(self._connection, (self._setup, torch.get_num_threads()))
            self._setup = None
            while message := self._take():
                send(self._connection, message)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                report = receive(self._connection)
                self._waits_after = report.waits_after
                self._on_report(report)
        status = self._process.wait()
        if not self.has_ended:
            self._end()
            logging.getLogger("drafthead").warning(
                "the learner has ended with status %d. Serving goes on, and learns no more until "
                "it is restarted.",
                status,
            )
