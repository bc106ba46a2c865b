"""The learner's process. Its standard input is a socket to the server, and it ends with that."""

import os
import pickle
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from drafthead.training.online.learner import Comparison, Learner
from drafthead.training.processes import keep_freed_memory
from drafthead.utils.console import run_command

_NEXT_EXAMPLE_SECONDS = 0.02  # for the server to send another that it has


class Report(NamedTuple):
    num_steps: int
    num_anchors: int
    comparison: Comparison | None = None
    waits_after: int | None = None  # the examples that it has had, if it can do no more with those


def send(connection: Connection, message: object) -> None:
    """Sends a message as bytes. `Connection.send` would put tensors into shared files."""
    connection.send_bytes(pickle.dumps(message))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


def _learn(server: Connection) -> None:
    setup, num_threads = receive(server)
    torch.set_num_threads(num_threads)
    keep_freed_memory(chunked=True)
    learner = Learner(setup)
    mixture = learner.mixture
    num_received = 0
    send(server, Report(0, 0))
    while True:
        # What it has no time for stays with the server, which then records less.
        while mixture.wants_more and server.poll(_NEXT_EXAMPLE_SECONDS):
            learner.add(*receive(server))
            num_received += 1
        comparison = None
        if mixture.has_batch and not learner.is_comparison_due:
            learner.train_step()
        elif learner.can_compare:
            comparison = learner.compare()
        else:
            send(server, Report(learner.num_steps, learner.num_anchors, waits_after=num_received))
            learner.add(*receive(server))
            num_received += 1
            continue
        send(server, Report(learner.num_steps, learner.num_anchors, comparison))


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # even an idle context would take the server's memory

    def learn() -> None:
        with suppress(EOFError, ConnectionError):
            _learn(Connection(sys.stdin.fileno()))

    sys.exit(run_command(learn))
