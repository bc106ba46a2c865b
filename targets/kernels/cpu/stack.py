"""Runs the layers of a `DecoderSpec` in one call of the C++ kernel.

The kernel trusts the addresses that it is given, so every shape and type is checked here.
"""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import bindings
from drafthead.targets.kernels.cpu.matrix import (
    Matrix,
    address,
    available,
    built_kernel,
    check_tensor,
)
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import BLOCK_SIZE
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.spec import DecoderSpec, LayerSpec


def supports(spec: DecoderSpec) -> bool:
    """Returns whether the kernel is available, and runs such layers."""
    attentions = [layer.attention for layer in spec.layers]
    shapes = {(one.num_heads, one.num_kv_heads, one.head_dim, one.rope) for one in attentions}
    first = attentions[0]
    is_regular = first.head_dim % 4 == 0 and first.num_heads % first.num_kv_heads == 0
    return len(shapes) == 1 and is_regular and available()


class Stack:
    """Holds packed layers and their final norm. `matrix` and `vector` fetch a weight by its name."""

    def __init__(
        self, spec: DecoderSpec, matrix: Callable[[str], Matrix], vector: Callable[[str], Tensor]
    ) -> None:
        if not supports(spec):
            raise RuntimeError("the CPU kernel does not take heads of this shape")
        self._kernel = built_kernel()
        self.spec = spec
        # The structs only point at these.
        self._matrices: list[Matrix] = []
        self._vectors: list[Tensor] = []
        attention = spec.layers[0].attention
        self._reads_embeds = any(layer.embeds_norm for layer in spec.layers)
        self._slot = torch.empty(attention.head_dim, dtype=torch.float32)
        self._num_planes = spec.kv_values_per_token // attention.head_dim

        def norm(name: str | None, size: int) -> int | None:
            return None if name is None else self._hold(vector(name), size)

        layers = [self._layer(layer, matrix, norm) for layer in spec.layers]
        self._struct = bindings.Stack(
            layers=(bindings.Layer * len(layers))(*layers),
            final_norm=norm(spec.final_norm, spec.hidden_size),
            frequencies=self._hold(
                torch.tensor(attention.rope.frequencies, dtype=torch.float32),
                attention.head_dim // 2,
            ),
            num_layers=len(layers),
            hidden=spec.hidden_size,
            heads=attention.num_heads,
            kv_heads=attention.num_kv_heads,
            head_dim=attention.head_dim,
            epsilon=spec.norm_epsilon,
            rotary_scale=attention.rope.scale,
        )

    def _hold(self, vector: Tensor, size: int) -> int:
        self._vectors.append(vector.detach().to(torch.float32, copy=True))
        check_tensor(self._vectors[-1], (size,))
        return self._vectors[-1].data_ptr()

    def _layer(
        self,
        layer: LayerSpec,
        matrix: Callable[[str], Matrix],
        norm: Callable[[str | None, int], int | None],
    ) -> bindings.Layer:
        matrices = [matrix(name) for name in layer.matrices]
        self._matrices += matrices
        attention = layer.attention
        hidden = self.spec.hidden_size
        inputs = 2 * hidden if layer.embeds_norm else hidden
        queries = attention.num_heads * attention.head_dim
        keys = attention.num_kv_heads * attention.head_dim
        inner = matrices[-1].inputs
        attention_shapes = [(queries, inputs), (keys, inputs), (keys, inputs), (hidden, queries)]
        mlp_shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
        shapes = [(one.outputs, one.inputs) for one in matrices]
        if shapes != attention_shapes + mlp_shapes:
            raise RuntimeError(f"matrices of the shapes {shapes} do not fit the layer's spec")
        for sharing in matrices[:3], matrices[4:6]:
            if len({one.quantized for one in sharing}) > 1:
                raise RuntimeError("matrices that share an input must all be quantized, or none")
        return bindings.Layer(
            *(one.struct for one in matrices),
            mlp_norm=norm(layer.mlp_norm, hidden),
            attention_norm=norm(layer.attention_norm, hidden),
            embeds_norm=norm(layer.embeds_norm, hidden),
            q_norm=norm(attention.q_norm, attention.head_dim),
            k_norm=norm(attention.k_norm, attention.head_dim),
            norm_before_residual=layer.norm_before_residual,
            window=attention.window or 0,
            causal=attention.causal,
        )

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices)

    def __call__(
        self,
        x: Tensor,
        layout: AttentionLayout,
        taps: Sequence[int] = (),
        num_outputs: int | None = None,
        input_embeds: Tensor | None = None,
        positions: Tensor | None = None,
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
        work = bindings.Pass(
            positions=address(positions),
            input_embeds=address(input_embeds),
            taps=tap_array.buffer_info()[0],
            num_taps=len(taps),
            states=states.data_ptr(),
            output=output.data_ptr(),
            num_outputs=output.shape[1],
        )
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
        # One buffer for all layers' keys and values, so that a commit is one copy.
        cache = layout.cache.buffer("all", self._slot, self._num_planes)
        check_tensor(cache, (len(cache), self._num_planes, BLOCK_SIZE, len(self._slot)))
        tables = batch.tables(scratch)
        starts = array("q", [sequence.length for sequence in batch.sequences])
        work.cache = cache.data_ptr()
        work.tables = tables.ctypes.data
        work.table_width = tables.shape[1]
        work.starts = starts.buffer_info()[0]
        work.counts = counts.buffer_info()[0]
        work.mask = mask.data_ptr()
        work.x = x.data_ptr()
        work.rows = rows
        work.num_new = new
        work.scratch = scratch
        if not self._kernel.forward(self._struct, work, torch.get_num_threads()):
            raise MemoryError("the CPU kernel cannot allocate its workspace")
