"""Runs prefill chunks as CUDA graphs of a few lengths."""

from functools import partial

import torch
from torch import Tensor

from drafthead.inference.config import Capture
from drafthead.inference.cuda.checked_graph import CheckedGraph
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend, Taps, TargetOutput
from drafthead.targets.kv_cache.batch import StaticBatch
from drafthead.targets.kv_cache.cache import NULL_BLOCK, KVCache, KVSequence, blocks_for

LENGTHS = (32, 64, 128, 256, PREFILL_CHUNK)


def _fill(table: Tensor, sequence: KVSequence) -> None:
    blocks = sequence.blocks[: table.shape[1]]
    table.fill_(NULL_BLOCK)
    table[0, : len(blocks)] = torch.tensor(blocks)


class PrefillGraphs:
    """Pads one request's chunk to the next length. The padding lands in scratch slots or block 0."""

    def __init__(self, backend: Backend, cache: KVCache, max_length: int, capture: Capture) -> None:
        self._backend = backend
        self._capture = capture
        zeros = partial(torch.zeros, dtype=torch.long, device=backend.target.device)
        self._tokens = zeros(1, max(LENGTHS))
        self._count = zeros(1)
        self._start = zeros(1, 1)
        self._state_slot = zeros(1)
        width = blocks_for(max_length + max(LENGTHS))
        self._table, self._window_table = (zeros(1, width, dtype=torch.int32) for _ in range(2))
        self._batch = StaticBatch(
            cache, self._start, self._table, self._window_table, self._state_slot
        )
        self.graphs: dict[tuple[int, Taps], CheckedGraph[TargetOutput]] = {}

    def _work(self, length: int, taps: Taps) -> TargetOutput:
        return self._backend.prefill_padded(
            self._batch, self._tokens[:, :length], self._count, taps
        )

    def run(self, sequence: KVSequence, tokens: list[int], taps: Taps) -> TargetOutput | None:
        """Does the back end's `prefill`, or returns None for a chunk that is too long."""
        new = tokens[sequence.length :]
        count = len(new)
        length = next((length for length in LENGTHS if length >= count), None)
        if length is None:
            return None
        if (length, taps) not in self.graphs:
            name = f"the CUDA graph of a prefill of {length} tokens"
            work = partial(self._work, length, taps)
            fallbacks = self._backend.target.fallbacks
            self.graphs[length, taps] = CheckedGraph(name, work, self._capture, fallbacks)
        self._tokens[0, :length] = torch.tensor(new + new[-1:] * (length - count))
        self._count.fill_(count)
        self._start.fill_(sequence.length)
        self._state_slot.fill_(sequence.state_slot)
        _fill(self._table, sequence)
        if sequence.cache.windowed:
            _fill(self._window_table, sequence.in_window())

        def compared(output: TargetOutput) -> list[Tensor]:
            return [output.logits, output.hidden_states[:, :count]]

        logits, hidden_states = compared(self.graphs[length, taps].run(compared))
        sequence.advance(count)
        return TargetOutput(logits, hidden_states)
