"""Prefill chunks as CUDA graphs of a few lengths, on a paged KV cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from drafthead.inference.batch import Capture
from drafthead.targets.backends.base import PREFILL_CHUNK, Taps, TargetOutput
from drafthead.targets.backends.select import logit_error, tolerance
from drafthead.targets.backends.torch import GpuLlamaForward
from drafthead.targets.kernels.select import passes
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.kv_cache.paged import PAGE, PagedKVCache, PagedLayout, PagedRows, pages_for

LENGTHS = (32, 64, 128, 256, PREFILL_CHUNK)


class CapturedPrefill:
    """A `Forward` for one request's causal chunk, which it pads to the next length.

    The padding comes after the chunk, so no token sees it. It lands in scratch slots or in page 0.
    """

    def __init__(
        self, forward: GpuLlamaForward, cache: PagedKVCache, taps: Taps, capture: Capture
    ) -> None:
        target = forward.target
        self.label = forward.label
        self._forward = forward
        self._cache = cache
        self._taps = tuple(taps)
        self._tokens = torch.arange(max(LENGTHS), device=target.device)[None] % target.vocab_size
        self._start = self._tokens.new_zeros(1, 1)
        width = min(pages_for(target.context), cache.pool.num_pages) + pages_for(max(LENGTHS))
        self._table = self._tokens.new_zeros(1, width, dtype=torch.int32)
        self.replays: dict[int, Callable[[], Tensor]] = {}  # by length
        for length in reversed(LENGTHS):
            name = f"the CUDA graph of a prefill of {length} tokens"
            if not passes(name, partial(self._capture, capture, length), tolerance(target)):
                self.replays.pop(length, None)
                break  # the shorter ones run the same code

    def _work(self, length: int) -> Tensor:
        """The taps, and after them the final hidden state."""
        rows = PagedRows.of(self._start, self._table, length)
        layout = PagedLayout(causal(1, length, self._tokens.device), rows, self._cache)
        taps = (*self._taps, self._forward.target.num_layers)
        return self._forward(self._tokens[:, :length], layout, taps, 0).hidden_states

    def _capture(self, capture: Capture, length: int) -> float:
        """Returns the replay's error. A pool that is too small for the chunk lends what it has."""
        pool = self._cache.pool
        pages = pool.take(min(pages_for(length), pool.num_free))
        try:
            self._table.zero_()
            self._table[0, : len(pages)] = torch.from_numpy(pages)
            expected = self._work(length)
            self.replays[length] = capture(partial(self._work, length))
            count = len(pages) * PAGE
            return logit_error(self.replays[length]()[:, :count], expected[:, :count])
        finally:
            pool.give_back(pages)

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        assert isinstance(layout, PagedLayout)
        count = tokens.shape[1]
        length = min((length for length in self.replays if length >= count), default=None)
        if length is None or tuple(taps) != self._taps:
            return self._forward(tokens, layout, taps, num_logits)
        self._tokens[:, :count] = tokens
        self._start.copy_(layout.rows.starts)
        self._table.zero_()
        self._table[:, : layout.rows.tables.shape[1]] = layout.rows.tables
        states = self.replays[length]()[:, :count]
        hidden = self._forward.target.hidden_size
        logits = self._forward.lm_head(states[:, count - num_logits :, -hidden:])
        return TargetOutput(logits, states[..., :-hidden].clone())  # the next replay overwrites it
