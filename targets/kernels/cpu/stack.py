"""Stacks of Llama-shaped layers, each run by one call of cpu.cpp.

The kernel trusts the addresses that it is given, so every shape and type is checked here.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from drafthead.targets.kernels.cpu import bindings as abi
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu.matrix import Matrix, address, built_kernel, check_tensor
from drafthead.targets.kernels.cpu.quantize import BLOCK_SIZE
from drafthead.targets.kv_cache.layout import AttentionLayout


class Geometry(NamedTuple):
    heads: int
    kv_heads: int
    epsilon: float
    frequencies: Tensor  # of RoPE, [width / 2]
    rotary_scale: float

    @classmethod
    def from_decoder(cls, decoder: Any) -> Self:
        """From a transformers model of the Llama shape, without its lm_head."""
        config = decoder.config
        return cls(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            epsilon=config.rms_norm_eps,
            frequencies=decoder.rotary_emb.inv_freq,
            rotary_scale=decoder.rotary_emb.attention_scaling,
        )

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


def takes(geometry: Geometry, head_dim: int) -> bool:
    """Whether a `Stack` can have such heads. RoPE must turn every channel."""
    return head_dim == geometry.width and head_dim % 4 == 0 and cpu.available()


def _norm_weight(module: torch.nn.Module, name: str) -> Tensor | None:
    return getattr(getattr(module, name, None), "weight", None)


@dataclass(frozen=True)
class Layer:
    """A pre-norm decoder layer. Matrices that share an input are all quantized, or none is."""

    attention_norm: Tensor | None
    q: Matrix
    k: Matrix
    v: Matrix
    out: Matrix
    mlp_norm: Tensor
    gate: Matrix
    up: Matrix
    down: Matrix
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    beside_norm: Tensor | None = None  # with it, attention reads a second input before the state
    norm_before_residual: bool = False  # whether attention is added to the normed state
    window: int | None = None  # the positions that a token sees, with its own
    causal: bool = False  # whether later slots are hidden, whatever the mask says

    @classmethod
    def from_module(cls, layer: Any, pack: Callable[[Any], Matrix]) -> Self:
        """From a module whose parts have Llama's names. `pack` is given each linear layer."""
        attention = layer.self_attn
        return cls(
            attention_norm=_norm_weight(layer, "input_layernorm"),
            q=pack(attention.q_proj),
            k=pack(attention.k_proj),
            v=pack(attention.v_proj),
            out=pack(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight,
            gate=pack(layer.mlp.gate_proj),
            up=pack(layer.mlp.up_proj),
            down=pack(layer.mlp.down_proj),
            q_norm=_norm_weight(attention, "q_norm"),
            k_norm=_norm_weight(attention, "k_norm"),
        )

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.q, self.k, self.v, self.out, self.gate, self.up, self.down


class Stack:
    """Layers and their final norm, as one call of the kernel."""

    def __init__(self, layers: Sequence[Layer], geometry: Geometry, norm: Tensor | None) -> None:
        self._kernel = built_kernel()
        self._layers = list(layers)
        self._geometry = geometry
        self._hidden = layers[0].out.outputs
        self._vectors: list[Tensor] = []  # the structs only point at these
        self._reads_beside = any(layer.beside_norm is not None for layer in layers)
        self._planes = 2 * len(layers) * geometry.kv_heads
        self._slot = torch.empty(geometry.width, dtype=torch.float32)
        if geometry.width % 4 or geometry.heads % geometry.kv_heads:
            raise RuntimeError("the CPU kernel does not take heads of this shape")
        self._struct = abi.Stack(
            layers=(abi.Layer * len(layers))(*map(self._layer_struct, layers)),
            final_norm=self._hold(norm, self._hidden),
            frequencies=self._hold(geometry.frequencies, geometry.width // 2),
            layer_count=len(layers),
            hidden=self._hidden,
            heads=geometry.heads,
            kv_heads=geometry.kv_heads,
            width=geometry.width,
            epsilon=geometry.epsilon,
            rotary_scale=geometry.rotary_scale,
        )

    def _hold(self, vector: Tensor | None, size: int) -> int | None:
        if vector is None:
            return None
        self._vectors.append(vector.detach().to(torch.float32, copy=True))
        check_tensor(self._vectors[-1], (size,))
        return self._vectors[-1].data_ptr()

    def _layer_struct(self, layer: Layer) -> abi.Layer:
        hidden = self._hidden
        width = self._geometry.width
        inputs = hidden if layer.beside_norm is None else 2 * hidden
        queries = self._geometry.heads * width
        keys = self._geometry.kv_heads * width
        inner = layer.down.inputs
        attention_shapes = [(queries, inputs), (keys, inputs), (keys, inputs), (hidden, queries)]
        mlp_shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
        shapes = [(matrix.outputs, matrix.inputs) for matrix in layer.matrices]
        if shapes != attention_shapes + mlp_shapes:
            raise RuntimeError(f"matrices of the shapes {shapes} are no layer of the Llama shape")
        for sharing in (layer.q, layer.k, layer.v), (layer.gate, layer.up):
            if len({matrix.quantized for matrix in sharing}) > 1:
                raise RuntimeError("matrices that share an input must all be quantized, or none")
        return abi.Layer(
            *(matrix.struct for matrix in layer.matrices),
            mlp_norm=self._hold(layer.mlp_norm, hidden),
            attention_norm=self._hold(layer.attention_norm, hidden),
            beside_norm=self._hold(layer.beside_norm, hidden),
            q_norm=self._hold(layer.q_norm, width),
            k_norm=self._hold(layer.k_norm, width),
            norm_before_residual=layer.norm_before_residual,
            window=layer.window or 0,
            causal=layer.causal,
        )

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for layer in self._layers for matrix in layer.matrices)

    def __call__(
        self,
        x: Tensor,
        layout: AttentionLayout,
        taps: Sequence[int] = (),
        keep: int | None = None,
        beside: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Takes x [batch, new, hidden] through the layers, in place.

        Returns each row's last `keep` tokens after the final norm (all by default), and the taps
        of all tokens. For the others, the last layer may stop once their keys and values are
        cached. Without `positions`, a token's position is the number of other tokens that it sees.
        """
        batch, new, hidden = x.shape
        keep = new if keep is None else min(keep, new)
        needs_all = max(taps, default=0) >= len(self._layers) or (batch > 1 and keep > 0)
        output = x.new_empty((batch, new if needs_all else keep, hidden))
        states = x.new_empty((batch, new, len(taps) * hidden))
        tap_array = array("q", taps)
        if taps and not 0 <= min(taps) <= max(taps) <= len(self._layers) + 1:
            raise RuntimeError(f"the taps {taps} do not fit {len(self._layers)} layers")
        if positions is not None:
            check_tensor(positions, (batch, new), torch.int64)
        work = abi.Pass(
            positions=address(positions),
            taps=tap_array.buffer_info()[0],
            tap_count=len(taps),
            states=states.data_ptr(),
            output=output.data_ptr(),
            kept=output.shape[1],
        )
        self._forward(work, x, beside, layout)
        return (output if output.shape[1] == keep else output[:, new - keep :]), states

    def cache_context(self, x: Tensor, layout: AttentionLayout) -> None:
        """Caches every layer's keys and values of x itself, with no norm before them."""
        self._forward(abi.Pass(is_context=True), x, None, layout)

    def _forward(
        self, work: abi.Pass, x: Tensor, beside: Tensor | None, layout: AttentionLayout
    ) -> None:
        mask = layout.mask.contiguous()
        batch, new, scratch = mask.shape
        lengths = layout.lengths
        if len(lengths) != batch or new > scratch or mask.dtype != torch.bool:
            raise RuntimeError("the kernel needs each row's length on the host, and a mask for it")
        check_tensor(x, (batch, new, self._hidden))
        if self._reads_beside:
            if beside is None:
                raise RuntimeError("these layers read a second input")
            check_tensor(beside, x.shape)
        # One buffer for all layers' keys and values, so that a commit is one copy.
        cache = layout.buffer("all", self._slot, self._planes)
        slots = cache.shape[2]
        check_tensor(cache, (batch, self._planes, slots - slots % BLOCK_SIZE, len(self._slot)))
        starts = array("q", lengths)
        work.cache = cache.data_ptr()
        work.starts = starts.buffer_info()[0]
        work.mask = mask.data_ptr()
        work.x = x.data_ptr()
        work.beside = address(beside)
        work.slots = slots
        work.rows = batch
        work.fresh = new
        work.scratch = scratch
        if not self._kernel.forward(self._struct, work, torch.get_num_threads()):
            raise MemoryError("the CPU kernel cannot allocate its workspace")
