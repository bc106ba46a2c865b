"""The Python side of cpu.cpp: packed matrices, and stacks of Llama-shaped layers."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_double, c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.targets.cache.dense import AttentionLayout
from drafthead.targets.kernels.build import library

LANES, _PANEL = 8, 16
_STORAGES = (torch.float32, torch.float16, torch.bfloat16)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Matrix(Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int64, "outputs inputs storage")


class _Layer(Structure):
    _fields_ = _fields(c_void_p, "attention beside q k mlp") + _fields(_Matrix, "qkv out gate_up down")


class _Stack(Structure):
    _fields_ = (
        _fields(POINTER(_Layer), "layers")
        + _fields(c_void_p, "final_norm frequencies")
        + _fields(c_int64, "count hidden heads kv_heads width")
        + _fields(c_double, "epsilon rotary_scale")
    )


class _Pass(Structure):
    _fields_ = _fields(c_void_p, "cache starts visible") + _fields(c_int64, "slots rows fresh scratch")


def _address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _plain(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().float().contiguous()


def survives_float16(weight: Tensor) -> bool:
    """True if float16 storage moves no weight by more than float32 rounding of the largest would."""
    return bool((weight.half().float() - weight).abs().max() <= weight.abs().max() * 2**-23)


def storage_dtype(weight: Tensor) -> torch.dtype:
    if torch.equal(weight.bfloat16().float(), weight):
        return torch.bfloat16
    return torch.float16 if survives_float16(weight) else torch.float32


class Matrix:
    """`x @ weight.T + bias` in float32, without gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.outputs, self.inputs = weight.shape
        weight, self.bias = weight.detach(), _plain(bias)
        dtype = storage_dtype(weight)
        padded = torch.nn.functional.pad(weight.to(dtype), (0, 0, 0, -self.outputs % _PANEL))
        halves = padded.view(-1, 2, LANES, self.inputs)
        self.panels = (halves.permute(0, 3, 2, 1) if dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)).flatten()
        self._linear = library().linear  # type: ignore[union-attr]
        self.struct = _Matrix(_address(self.panels), _address(self.bias), *weight.shape, _STORAGES.index(dtype))

    def __call__(self, x: Tensor, norm: Tensor | None = None, epsilon: float = 0) -> Tensor:
        """With the weights of a `norm`, x first goes through that RMS norm."""
        if x.shape[-1] != self.inputs or x.dtype != torch.float32 or not x.is_cpu:
            raise RuntimeError(f"expected {self.inputs} float32 inputs on the CPU, not {x.shape[-1]} of {x.dtype}")
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self.outputs)
        tokens = c_int64(x.numel() // self.inputs)
        threads = c_int(torch.get_num_threads())
        self._linear(byref(self.struct), _address(norm), c_double(epsilon), _address(x), tokens, _address(y), threads)
        return y


def _joined(*linears: Any) -> Matrix:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return Matrix(torch.cat([linear.weight for linear in linears]), bias)


class Geometry(NamedTuple):
    heads: int
    kv_heads: int
    epsilon: float
    frequencies: Tensor  # of RoPE, [width / 2]
    rotary_scale: float


def takes(layer: Any, geometry: Geometry) -> bool:
    width = 2 * len(geometry.frequencies)
    whole = layer.self_attn.q_proj.out_features == geometry.heads * width  # RoPE turns every channel
    return whole and width % LANES == layer.mlp.down_proj.in_features % LANES == 0 and library() is not None


class Stack:
    """Layers whose parts have the names of Llama's, and the final norm."""

    def __init__(
        self, layers: Sequence[Any], geometry: Geometry, norm: Tensor, beside_norm: Tensor | None = None
    ) -> None:
        self._vectors = [_plain(norm), _plain(geometry.frequencies)]  # the structs only point at these
        self._matrices: list[Matrix] = []
        norms = []
        for index, layer in enumerate(layers):
            attention, mlp = layer.self_attn, layer.mlp
            self._matrices += [_joined(attention.q_proj, attention.k_proj, attention.v_proj), _joined(attention.o_proj)]
            self._matrices += [_joined(mlp.gate_proj, mlp.up_proj), _joined(mlp.down_proj)]
            qk = [getattr(getattr(attention, name, None), "weight", None) for name in ("q_norm", "k_norm")]
            weights = [layer.input_layernorm.weight, None if index else beside_norm, *qk]
            self._vectors += map(_plain, [*weights, layer.post_attention_layernorm.weight])
            norms.append([_address(vector) for vector in self._vectors[-5:]])
        self._layers = (_Layer * len(layers))(
            *(_Layer(*own, *(m.struct for m in self._matrices[4 * i : 4 * i + 4])) for i, own in enumerate(norms))
        )
        self._hidden, width = len(norm), 2 * len(geometry.frequencies)
        self._side = max(max(matrix.inputs, matrix.outputs) for matrix in self._matrices)
        self._planes, self._like = 2 * len(layers) * geometry.kv_heads, torch.empty(width)
        sizes = (len(layers), self._hidden, geometry.heads, geometry.kv_heads, width)
        self._struct = _Stack(
            self._layers, *map(_address, self._vectors[:2]), *sizes, geometry.epsilon, geometry.rotary_scale
        )
        self._forward = library().forward  # type: ignore[union-attr]

    @property
    def nbytes(self) -> int:
        return sum(matrix.panels.nbytes for matrix in self._matrices)

    def __call__(
        self,
        x: Tensor,
        step: AttentionLayout,
        taps: Sequence[int] = (),
        beside: Tensor | None = None,
        keys_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Takes x [rows, new, hidden] through the layers, in place. Returns it after the final norm, and the taps."""
        rows, new, scratch = step.visible.shape
        if step.cache.pinned or step.rows.stop > len(step.cache.lengths):
            raise RuntimeError("the kernel needs each row's length on the host")
        for given in (x,) if beside is None else (x, beside):
            if given.shape != (rows, new, self._hidden) or given.dtype != torch.float32 or not given.is_contiguous():
                raise RuntimeError(f"states of {given.dtype} {list(given.shape)} do not fit the pass")
        # One buffer for all layers' keys and values, so that a commit is one copy.
        cache, visible = step.cache.buffer("all", self._like, self._planes, step.end), step.visible.contiguous()
        starts = (c_int64 * rows)(*step.cache.lengths[step.rows])
        first = cache.data_ptr() + step.rows.start * cache.stride(0) * 4
        where = _Pass(first, ctypes.addressof(starts), _address(visible), cache.shape[2], rows, new, scratch)
        normed, states = torch.empty_like(x), x.new_empty(rows, new, len(taps) * self._hidden)
        room = x.new_empty(3 * rows * new * self._side)
        self._forward(
            *(byref(self._struct), byref(where), _address(x), _address(beside)),
            *((c_int64 * len(taps))(*taps), c_int64(len(taps)), _address(states)),
            *(_address(None if keys_only else normed), _address(room), c_int64(self._side)),
            c_int(torch.get_num_threads()),
        )
        return normed, states
