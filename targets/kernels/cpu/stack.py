"""Runs the layers of a `DecoderSpec` in one call of the C++ kernel.

The kernel trusts the addresses that it is given, so every shape and type is checked here.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import bindings
from drafthead.targets.kernels.cpu.build import built_kernel
from drafthead.targets.kernels.cpu.matrix import address, available, check_tensor
from drafthead.targets.kernels.cpu.packed_spec import PackedSpec, Weights, is_regular
from drafthead.targets.kernels.cpu.recurrent_state import RecurrentState
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import BLOCK_SIZE
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.spec import DecoderSpec


def supports(spec: DecoderSpec) -> bool:
    """Returns whether the kernel is available, and runs such layers."""
    return is_regular(spec) and available()


class Stack:
    """Holds packed layers and their final norm.

    Recurrent layers keep their state in each sequence's `state`. In them, a node's ancestors must
    all be committed or in its own pass.
    """

    def __init__(self, spec: DecoderSpec, weights: Weights) -> None:
        self._kernel = built_kernel()
        self.spec = spec
        self._packed = PackedSpec(spec, weights)
        self._is_recurrent = spec.is_recurrent
        self._reads_embeds = any(layer.embeds_norm for layer in spec.layers)
        self._slots = {
            group: torch.empty(group.head_dim, dtype=torch.float32) for group in spec.kv_groups
        }

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes

    def __call__(
        self,
        x: Tensor,
        layout: AttentionLayout,
        taps: Sequence[int] = (),
        num_outputs: int | None = None,
        input_embeds: Tensor | None = None,
        positions: Tensor | None = None,
        layer_embeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Takes x [batch, new, hidden] through the layers.

        Returns each row's last `num_outputs` real tokens after the final norm (all by default), and
        the taps of every real token. Without `positions`, a token's position is the number of other
        tokens that it sees.
        """
        batch, new, hidden = x.shape
        output = x.new_empty((batch, new if num_outputs is None else num_outputs, hidden))
        states = x.new_empty((batch, new, len(taps) * hidden))
        tap_array = array("q", taps)
        if taps and not 0 <= min(taps) <= max(taps) <= len(self.spec.layers) + 1:
            raise RuntimeError(f"the taps {taps} do not fit {len(self.spec.layers)} layers")
        if positions is not None:
            check_tensor(positions, (batch, new), torch.int64)
        if self._reads_embeds:
            if input_embeds is None:
                raise RuntimeError("these layers read the embedding too")
            check_tensor(input_embeds, x.shape)
        if inputs := self.spec.layer_inputs:
            if layer_embeds is None:
                raise RuntimeError("these layers read embeddings of their own too")
            check_tensor(layer_embeds, (batch, new, len(self.spec.layers) * inputs.width))
        work = bindings.Pass(
            positions=address(positions),
            input_embeds=address(input_embeds),
            layer_embeds=address(layer_embeds),
            taps=tap_array.buffer_info()[0],
            num_taps=len(taps),
            states=states.data_ptr(),
            output=output.data_ptr(),
            num_outputs=output.shape[1],
        )
        if images := layout.images:
            check_tensor(images.ahead, (batch * new,), torch.int64)
            if (images.ahead + torch.arange(new)).max() >= new:
                raise RuntimeError("an image that sees ahead does not end within the pass")
            work.ahead = images.ahead.data_ptr() if images.sees_ahead(True) else None
            work.ahead_without_window = images.sees_ahead(False)
            if images.mrope:
                by_frequency = images.mrope.by_frequency()
                for attention in self.spec.attentions.values():
                    shape = (batch, new, len(attention.rope.frequencies))
                    check_tensor(by_frequency, shape, torch.int64)
                work.frequency_positions = by_frequency.data_ptr()
        self._forward(work, x, layout)
        return output, states

    def cache_context(self, x: Tensor, layout: AttentionLayout) -> None:
        """Caches every layer's keys and values of x itself, with no norm before them."""
        self._forward(bindings.Pass(is_context=True), x, layout)

    def _forward(self, work: bindings.Pass, x: Tensor, layout: AttentionLayout) -> None:
        mask = layout.mask.contiguous()
        rows, new, scratch = mask.shape
        batch = layout.batch
        counts = array("q", layout.counts)
        if not isinstance(batch, HostBatch) or not len(batch.sequences) == len(counts) == rows:
            raise RuntimeError("the kernel needs each row's length on the host")
        is_padded_right = max(work.num_outputs, 1) <= min(counts) <= max(counts) <= new
        if not is_padded_right or new > scratch or mask.dtype != torch.bool:
            raise RuntimeError("the mask, the counts and the outputs do not fit the new tokens")
        check_tensor(x, (rows, new, self.spec.hidden_size))
        groups = []
        all_tables = []  # kept for as long as the kernel reads them
        for group, num_planes in self.spec.kv_groups.items():
            own = layout.through(group.window).batch
            assert isinstance(own, HostBatch)
            tables = own.tables(scratch)
            all_tables.append(tables)
            cache = own.cache.buffer(group, self._slots[group], num_planes)
            check_tensor(cache, (len(cache), num_planes, BLOCK_SIZE, group.head_dim))
            addresses = (cache.data_ptr(), tables.ctypes.data)
            groups.append(bindings.KVGroup(*addresses, tables.shape[1], cache.stride(0)))
        work.groups = (bindings.KVGroup * len(groups))(*groups)
        states = self._states(batch) if self._is_recurrent else []
        recorded = range(0) if layout.is_prefill else range(scratch - new, scratch)
        if states:
            recurrences = [state.struct(len(recorded)) for state in states]
            work.recurrences = (bindings.Recurrence * rows)(*recurrences)
        starts = array("q", [sequence.length for sequence in batch.sequences])
        work.starts = starts.buffer_info()[0]
        work.counts = counts.buffer_info()[0]
        work.mask = mask.data_ptr()
        work.x = x.data_ptr()
        work.rows = rows
        work.num_new = new
        work.scratch = scratch
        work.is_prefill = layout.is_prefill
        if not self._kernel.forward(self._packed.struct, work, torch.get_num_threads()):
            raise MemoryError("the CPU kernel cannot allocate its workspace")
        for state in states:
            state.passed(recorded)

    def _states(self, batch: HostBatch) -> list[RecurrentState]:
        for sequence in batch.sequences:
            if not sequence.length:
                sequence.state = RecurrentState(self._packed.state_size, self._packed.record_size)
        return [sequence.state for sequence in batch.sequences]
