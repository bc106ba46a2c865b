"""Capturing work as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from drafthead.inference.config import Capture

T = TypeVar("T")


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Makes it an error for the host to wait for the device, which a capture does not allow."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def cuda_capture(device: torch.device) -> Capture:
    """Makes a `Capture`. Its graphs share memory, so a result holds until any is replayed."""
    stream = torch.cuda.Stream(device)
    first: list[torch.cuda.CUDAGraph] = []  # kept, since the shared pool ends with its last graph

    def capture(work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        pool = first[0].pool() if first else None
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            # A capture that fails can leave the allocator capturing, so work that would fail is
            # found out by a rehearsal. That also lets libraries set up their workspaces for this
            # stream.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                with _no_waiting():
                    work()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    result = work()
        finally:
            torch.cuda.current_stream(device).wait_stream(stream)
        if not first:
            first.append(graph)

        def replay() -> T:
            graph.replay()
            return result

        return replay

    return capture
