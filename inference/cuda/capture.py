"""Captures work as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from drafthead.inference.config import Capture

T = TypeVar("T")
_one_at_a_time = threading.Lock()  # torch allows a process one capture at a time


def count_waits(work: Callable[[], object]) -> int:
    """Does some work, and returns how often this thread had to wait for the device."""
    threads = []

    def on_warning(message: Warning | str, *_: object) -> None:
        if "called a synchronizing" in str(message):
            threads.append(threading.get_ident())

    # The mode holds for the whole process, so "error" would make other threads' reads fail.
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = on_warning  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threads.count(threading.get_ident())


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses the garbage collector, since destroying an old graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cuda_capture(device: torch.device) -> Capture:
    """Makes a `Capture`. Its graphs share memory, so a result holds until any is replayed."""
    # Nothing but captures may run on this stream. cuBLAS then makes its workspace inside the graphs'
    # pool, where the others can still write to it after one graph's destructor has freed it.
    stream = torch.cuda.Stream(device)
    first: list[torch.cuda.CUDAGraph] = []  # kept, since the shared pool ends with its last graph

    def capture(work: Callable[[], T]) -> Callable[[], T]:
        with _one_at_a_time, torch.cuda.device(device):
            # A capture that fails can leave the allocator capturing, so a rehearsal comes first.
            if count_waits(work):
                raise RuntimeError("the step waits for the device")
            graph = torch.cuda.CUDAGraph()
            pool = first[0].pool() if first else None
            with (
                _without_collection(),
                torch.cuda.stream(stream),  # `graph` does not leave it if the capture fails
                torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
            ):
                result = work()
        if not first:
            first.append(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay

    return capture
