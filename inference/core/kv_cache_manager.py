"""Admission to the KV cache.

A request reserves its whole length, so it never runs out later.
"""

import os
import weakref
from collections.abc import Collection

import psutil
import torch

from drafthead.inference.request import Request
from drafthead.inference.spec_decode.drafter import Drafter, ModelDrafter
from drafthead.inference.spec_decode.head_drafter import HeadDrafter
from drafthead.inference.state import PrefixCache, RequestState
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.paged import PAGE, PagedKVCache, PagePool, pages_for
from drafthead.utils.errors import DraftheadError

POOL_VARIABLE = "DRAFTHEAD_KV_TOKENS"
FEWEST_SLOTS = 256
# Of the whole memory and not the free, so that a run's batches do not depend on other programs.
_CPU_SHARE = 0.25
# Cores that share a pool can evict each other's ended requests.
_ROOMS: "weakref.WeakKeyDictionary[PagePool, weakref.WeakSet[Room]]" = weakref.WeakKeyDictionary()


def wanted_slots() -> int | None:
    wanted = os.environ.get(POOL_VARIABLE)
    if wanted and (not wanted.isdecimal() or int(wanted) < FEWEST_SLOTS):
        raise DraftheadError(
            f"{POOL_VARIABLE} must be a number from {FEWEST_SLOTS} up, not {wanted!r}."
        )
    return int(wanted) if wanted else None


@torch.inference_mode()
def cpu_slots(backend: Backend) -> int | None:
    """The limit of a dense cache on a CPU, where running out of memory ends the process."""
    if backend.target.device.type != "cpu" or not isinstance(backend, TreeBackend):
        return None
    trial = backend.fresh()
    trial.prefill(0, [0], 0, ())
    slot_bytes = sum(cache.slot_bytes for cache in dense_caches(trial, None))
    affordable = int(psutil.virtual_memory().total * _CPU_SHARE) // slot_bytes
    return wanted_slots() or max(affordable, FEWEST_SLOTS)


def _whole_length(request: Request) -> int:
    return len(request.prompt) + request.params.max_new_tokens


class Room:
    """Of a paged cache."""

    def __init__(self, cache: PagedKVCache, prefixes: PrefixCache, num_scratch: int) -> None:
        """`num_scratch` slots past a request's text hold any draft."""
        self._cache = cache
        self._pool = cache.pool
        self._prefixes = prefixes
        self._num_scratch = num_scratch
        self._all_rooms = _ROOMS.setdefault(cache.pool, weakref.WeakSet())
        self._all_rooms.add(self)

    @property
    def max_length(self) -> int:
        """Of a prompt and its answer together."""
        return self._pool.num_pages * PAGE - self._num_scratch

    @property
    def num_pages_in_use(self) -> int:
        """By running requests, of any core: all that are neither free nor kept for their prefix."""
        ended = [
            room._cache.pages(id) for room in self._all_rooms for id in room._prefixes.ended_ids
        ]
        return self._pool.num_pages - self._pool.num_free - self._pool.num_held_only_by(ended)

    def _slots(self, request: Request) -> int:
        return _whole_length(request) + self._num_scratch

    def must_wait(self, request: Request) -> bool:
        """As if it shared no page. One that can never fit does not wait: `check` refuses it."""
        needed = pages_for(self._slots(request))
        return self._pool.num_pages - self.num_pages_in_use < needed <= self._pool.num_pages

    def check(self, request: Request) -> None:
        if _whole_length(request) > self.max_length:
            raise DraftheadError(
                f"a prompt of {len(request.prompt)} tokens with max_new_tokens="
                f"{request.params.max_new_tokens} can never fit the KV cache, which holds "
                f"{max(self.max_length, 0)} tokens. Ask for fewer, or raise {POOL_VARIABLE}."
            )

    def reserve(self, state: RequestState) -> None:
        """For a request that has just taken its prefix. Ended requests give way, oldest first."""
        id = state.request.id
        num_final = state.num_read - state.num_pending  # the head has yet to write the others
        while not self._cache.unshare(id, num_final, state.num_read):
            self._evict()
        while not self._cache.reserve(id, self._slots(state.request)):
            self._evict()

    def _evict(self) -> None:
        room = next((room for room in self._all_rooms if room._prefixes.ended_ids), None)
        if room is None:
            raise DraftheadError(
                "the KV cache is full of the requests of another engine that shares it."
            )
        room._prefixes.evict_oldest()


def dense_caches(backend: Backend, drafter: Drafter | None) -> list[DenseKVCache]:
    owners = [backend, drafter.backend if isinstance(drafter, ModelDrafter) else drafter]
    caches = [owner.cache for owner in owners if isinstance(owner, TreeBackend | HeadDrafter)]
    return [cache for cache in caches if isinstance(cache, DenseKVCache)]


class DenseRoom:
    """Of a dense cache, whose rows are a power of two and all as long as the longest."""

    def __init__(self, num_slots: int, prefixes: PrefixCache) -> None:
        self._num_slots = num_slots
        self._prefixes = prefixes
        # The buffers do not shrink by themselves, so they have the most of each that was needed.
        self._rows = 0
        self._length = 0

    @staticmethod
    def _shape(request: Request, running: Collection[RequestState]) -> tuple[int, int]:
        requests = [request, *(state.request for state in running)]
        return 1 << (len(requests) - 1).bit_length(), max(map(_whole_length, requests))

    def must_wait(self, request: Request, running: Collection[RequestState]) -> bool:
        rows, length = self._shape(request, running)
        return rows * length > self._num_slots

    def admit(
        self, request: Request, running: Collection[RequestState], caches: list[DenseKVCache]
    ) -> None:
        """If need be, it gives up the rows and slots that earlier requests have left."""
        rows, length = self._shape(request, running)
        self._rows = max(self._rows, rows)
        self._length = max(self._length, length)
        if self._rows * self._length > self._num_slots:
            self._prefixes.clear()
            for cache in caches:
                cache.trim()
            self._rows = rows
            self._length = length
