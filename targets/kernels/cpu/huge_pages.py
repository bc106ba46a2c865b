"""Memory for packed weights.

A pass reads all of them, which on 4 KB pages is slowed by TLB misses.
"""

import contextlib
import mmap
import threading
import weakref

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 32 << 20
_CACHE_LINE = 64


class _Chunk(mmap.mmap):
    used: int


class _Arena:
    """Matrices are often smaller than a huge page, so they share chunks.

    A chunk's pages become resident when they are written, and are returned with its last tensor.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: weakref.ref[_Chunk] | None = None

    def zeros(self, nbytes: int) -> Tensor:
        """Bytes that start on a cache line."""
        if nbytes > _CHUNK // 2:
            return _take(_map(nbytes), nbytes)
        with self._lock:
            chunk = self._current() if self._current else None
            if chunk is None or chunk.used + nbytes > len(chunk):
                chunk = _map(_CHUNK)
                self._current = weakref.ref(chunk)
            return _take(chunk, nbytes)


def _map(nbytes: int) -> _Chunk:
    chunk = _Chunk(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # the system has no transparent huge pages
        chunk.madvise(mmap.MADV_HUGEPAGE)
    chunk.used = -torch.frombuffer(chunk, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return chunk


def _take(chunk: _Chunk, nbytes: int) -> Tensor:
    tensor = torch.frombuffer(chunk, dtype=torch.uint8, offset=chunk.used, count=nbytes)
    chunk.used += nbytes + -nbytes % _CACHE_LINE
    return tensor


zeros = _Arena().zeros
