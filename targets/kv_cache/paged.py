"""A KV cache in pages from one pool of fixed size, so that its memory neither grows nor moves.

A request's slots are numbered as in the dense cache, and its page table says where each run of
PAGE slots lies in the pool. The target and the head share the tables, each with its own buffers.
Requests that begin alike share the pages that both of those have filled, and nobody writes to them.
"""

import copy
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from drafthead.targets.kv_cache.layout import AttentionLayout, StaticLayout
from drafthead.utils.errors import DraftheadError

PAGE = 64  # slots
_COPIED_AT_ONCE = 16  # pages; a copy goes by way of a temporary tensor
Table = NDArray[np.int32]
_NO_PAGES: Table = np.zeros(0, np.int32)
# (query, cache, tables, starts, mask, first) -> mixed, as `attend_pages` in kernels/plain.py
PagedAttention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


def pages_for(slots: int) -> int:
    return (slots + PAGE - 1) // PAGE


class PagePool:
    """Page 0 is never handed out. Tables are padded with it, so a graph's padding writes there."""

    def __init__(self, num_pages: int, device: torch.device, attend: PagedAttention) -> None:
        self.num_pages = num_pages
        self.device = device
        self.attend = attend
        self._free = list(range(num_pages, 0, -1))
        self._references = np.zeros(num_pages + 1, np.int32)  # the tables that list each page
        self._buffers: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(
            buffer.nbytes for buffers in self._buffers.values() for buffer in buffers.values()
        )

    def buffers_of(self, model: nn.Module) -> dict[Hashable, Tensor]:
        """Each is [heads, the pool's slots, width], and is allocated at its first use."""
        return self._buffers.setdefault(model, {})

    def take(self, count: int) -> Table:
        return self.share(np.array([self._free.pop() for _ in range(count)], np.int32))

    def share(self, pages: Table) -> Table:
        self._references[pages] += 1
        return pages.copy()

    def give_back(self, pages: Table) -> None:
        self._references[pages] -= 1
        self._free.extend(pages[self._references[pages] == 0].tolist())

    def is_shared(self, pages: Table) -> NDArray[np.bool_]:
        return self._references[pages] > 1

    def num_held_only_by(self, tables: list[Table]) -> int:
        """The pages that would be free without these tables."""
        pages, counts = np.unique(np.concatenate([_NO_PAGES, *tables]), return_counts=True)
        return int((counts == self._references[pages]).sum())

    def duplicate(self, pages: Table) -> Table:
        """New pages with the same contents, for every model."""
        copies = self.take(len(pages))
        for start in range(0, len(pages), _COPIED_AT_ONCE):
            part = np.stack([pages, copies])[:, start : start + _COPIED_AT_ONCE]
            sources, destinations = torch.from_numpy(part).to(self.device)
            for buffers in self._buffers.values():
                for buffer in buffers.values():
                    by_page = buffer.unflatten(1, (-1, PAGE))
                    by_page[:, destinations] = by_page[:, sources]
        return copies


class PagedRows(NamedTuple):
    """Where the requests of a batch lie."""

    starts: Tensor  # [batch, 1], the lengths
    tables: Tensor  # int32 [batch, pages]
    scratch: Tensor  # [batch, scratch slots or more], as slots of the pool

    @classmethod
    def of(cls, starts: Tensor, tables: Tensor, num_scratch: int) -> "PagedRows":
        slots = starts + torch.arange(num_scratch, device=starts.device)
        return cls(starts, tables, _in_pool(tables, slots))


def _in_pool(tables: Tensor, slots: Tensor) -> Tensor:
    return torch.add(slots % PAGE, tables.gather(1, slots // PAGE), alpha=PAGE)


class PagedLayout(AttentionLayout):
    """Its buffers are whole pools. So `write`, `store` and `additive_mask` do not apply to it."""

    def __init__(self, mask: Tensor, rows: PagedRows, cache: "PagedKVCache") -> None:
        super().__init__(mask, StaticLayout(rows.starts, 0), cache.buffer)
        self.rows = rows
        self.new_slots = rows.scratch[:, self.num_scratch - self.num_new : self.num_scratch]
        self._attend = cache.pool.attend

    def attend_cached(
        self, query: Tensor, cache: Tensor, mask: Tensor, first: Tensor | None = None
    ) -> Tensor:
        """For a query [batch, queries, heads, width], once its keys and values are in `cache`."""
        return self._attend(query, cache, self.rows.tables, self.rows.starts, mask, first)

    def attend(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        first: Tensor | None,
    ) -> Tensor:
        self.store_keys_values(layer, keys, values)
        cache = self.buffer(layer, keys, 2 * keys.shape[1])
        return self.attend_cached(query.transpose(1, 2), cache, self.within(mask, first), first)

    def store_keys_values(self, layer: int, keys: Tensor, values: Tensor) -> None:
        new = torch.cat([keys, values], 1)
        self.buffer(layer, new, new.shape[1])[:, self.new_slots] = new.transpose(0, 1)

    def remember(self, name: Hashable, states: Tensor) -> None:
        self.buffer(name, states, 1)[0, self.new_slots] = states

    def recall(self, name: Hashable, like: Tensor, slots: Tensor) -> Tensor:
        return self.buffer(name, like, 1)[0, _in_pool(self.rows.tables, slots)]


def _give_back_all(pool: PagePool, tables: dict[int, Table]) -> None:
    while tables:
        pool.give_back(tables.popitem()[1])


class PagedKVCache:
    def __init__(self, pool: PagePool, model: nn.Module) -> None:
        self.pool = pool
        self.buffers = pool.buffers_of(model)
        self.static: PagedRows | None = None  # set while a step is captured
        self._tables: dict[int, Table] = {}  # by request id
        self._lengths: dict[int, int] = {}
        weakref.finalize(self, _give_back_all, pool, self._tables)

    def beside(self, head: nn.Module) -> "PagedKVCache":
        """A cache for a head, on the same pages. It lasts as long as this one."""
        twin = copy.copy(self)
        twin.buffers = self.pool.buffers_of(head)
        twin._lengths = {}
        return twin

    def __len__(self) -> int:
        return len(self._tables)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    def buffer(self, name: Hashable, like: Tensor, heads: int, slots: int = 0) -> Tensor:
        if name not in self.buffers:
            self.buffers[name] = like.new_zeros(
                heads, (self.pool.num_pages + 1) * PAGE, like.shape[-1]
            )
        return self.buffers[name]

    def length(self, id: int) -> int:
        return self._lengths[id]

    def pages(self, id: int) -> Table:
        return self._tables.get(id, _NO_PAGES)

    def reserve(self, id: int, slots: int) -> bool:
        """Gives a request the pages for exactly this many slots, if the pool has them."""
        needed = pages_for(slots)
        table = self.pages(id)
        if needed - len(table) > self.pool.num_free:
            return False
        self.pool.give_back(table[needed:])
        self._tables[id] = np.concatenate([table[:needed], self.pool.take(needed - len(table))])
        return True

    def unshare(self, id: int, num_final: int, num_cached: int) -> bool:
        """Lets a request write to the pages that it has from another, if the pool has the room.

        It keeps `num_cached` slots, and will write from slot `num_final` on.
        """
        self.reserve(id, num_cached)
        written = self._tables[id][num_final // PAGE :]
        shared = self.pool.is_shared(written)
        originals = written[shared]
        if len(originals) > self.pool.num_free:
            return False
        written[shared] = self.pool.duplicate(originals)
        self.pool.give_back(originals)
        return True

    def _table(self, id: int, slots: int) -> Table:
        """It takes more pages if too few were reserved."""
        is_short = id not in self._tables or len(self._tables[id]) * PAGE < slots
        if is_short and not self.reserve(id, slots):
            raise DraftheadError(
                f"the KV cache is full: its pool holds {self.pool.num_pages * PAGE} tokens."
            )
        return self._tables[id]

    def truncate(self, id: int, length: int) -> None:
        assert length == 0 or id in self._lengths, "a new request has nothing cached"
        assert not self.pool.is_shared(self.pages(id)[length // PAGE :]).any(), "`unshare` first"
        self._lengths[id] = length

    def transfer(self, source: int, id: int) -> None:
        if source in self._tables:
            assert id not in self._tables, "its pages would be lost"
            self._tables[id] = self._tables.pop(source)
        if source in self._lengths:
            self._lengths[id] = self._lengths.pop(source)

    def copy(self, source: int, id: int, length: int) -> None:
        """By reference. `unshare` must follow before either request runs."""
        if source in self._tables and id not in self._tables:
            self._tables[id] = self.pool.share(self._tables[source][: pages_for(length)])
        if source in self._lengths:
            self._lengths[id] = min(length, self._lengths[source])

    def free(self, id: int) -> None:
        self._lengths.pop(id, None)
        if id in self._tables:
            self.pool.give_back(self._tables.pop(id))

    def fill_tables(self, ids: list[int], num_scratch: int, out: Table) -> None:
        """Writes the requests' tables into the first rows of `out`, and pads with page 0."""
        out.fill(0)
        for row, id in enumerate(ids):
            table = self._table(id, self._lengths[id] + num_scratch)[: out.shape[1]]
            out[row, : len(table)] = table

    def _rows(self, ids: list[int], num_scratch: int) -> PagedRows:
        lengths = [self._lengths[id] for id in ids]
        tables = np.empty((len(ids), pages_for(max(lengths) + num_scratch)), np.int32)
        self.fill_tables(ids, num_scratch, tables)
        starts = torch.tensor(lengths, device=self.pool.device)[:, None]
        return PagedRows.of(starts, torch.from_numpy(tables).to(self.pool.device), num_scratch)

    def layout(self, ids: list[int], mask: Tensor) -> PagedLayout:
        return PagedLayout(mask, self.static or self._rows(ids, mask.shape[2]), self)

    def advance(self, ids: list[int], counts: list[int]) -> None:
        for id, num_tokens in zip(ids, counts, strict=True):
            self._lengths[id] += num_tokens

    def commit(self, ids: list[int], paths: list[list[int]]) -> None:
        sources = []
        destinations = []
        for id, path in zip(ids, paths, strict=True):
            start = self._lengths[id]
            for depth, node in enumerate(path):
                if node != depth:
                    sources.append(self._slot(id, start + node))
                    destinations.append(self._slot(id, start + depth))
            self._lengths[id] += len(path)
        if sources:
            moves = torch.tensor([sources, destinations], device=self.pool.device)
            self._move(moves[0], moves[1])

    def compact(self, paths: Tensor) -> None:
        """The moves of `commit` inside a captured step, from paths [batch, depth] on the device."""
        assert self.static is not None
        scratch = self.static.scratch
        self._move(scratch.gather(1, paths), scratch[:, : paths.shape[1]])

    def _slot(self, id: int, slot: int) -> int:
        return int(self._tables[id][slot // PAGE]) * PAGE + slot % PAGE

    def _move(self, sources: Tensor, destinations: Tensor) -> None:
        for buffer in self.buffers.values():
            buffer[:, destinations] = buffer[:, sources]
