"""Chooses a GPU's kernels: each is used only if it agrees with torch on the user's own device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from drafthead.targets.kernels import reference
from drafthead.targets.kernels.reference import CacheWrite, PagedAttention, Rope
from drafthead.targets.kernels.triton import launch
from drafthead.targets.kv_cache.batch import StaticBatch
from drafthead.targets.kv_cache.cache import BLOCK_SIZE, KVCache
from drafthead.targets.kv_cache.layout import AttentionLayout, causal
from drafthead.targets.models.spec import AttentionSpec
from drafthead.targets.target import Target

_TRITON_CAPABILITY = (8, 0)  # below it, Triton's attention is right but uses no tensor cores


@dataclass(frozen=True)
class Kernels:
    """Holds what the torch forward runs between its matrix products, as reference.py defines it."""

    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rope: Callable[[Tensor, Tensor, Rope, CacheWrite | None], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    paged_attention: Callable[[AttentionLayout, Tensor, Tensor | None], PagedAttention]


REFERENCE = Kernels(
    reference.add_norm, reference.rope, reference.silu_mul, reference.paged_attention
)
TRITON = Kernels(launch.add_norm, launch.rope, launch.silu_mul, launch.paged_attention)


def has_triton(device: torch.device) -> bool:
    """Returns whether Triton is installed, and supports the device."""
    too_old = (
        device.type == "cuda" and torch.cuda.get_device_capability(device) < _TRITON_CAPABILITY
    )
    return find_spec("triton") is not None and not too_old


def exact_float32(device: torch.device) -> bool:
    """Returns whether the device's float32 products keep all their bits, as TF32's do not."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


class _Trials:
    """Runs each kernel on random inputs of each of the target's shapes, the same at every call."""

    def __init__(self, target: Target) -> None:
        assert target.spec
        self._target = target
        self._spec = target.spec
        self._norm_dtype = torch.float32 if target.spec.norm_offset else target.dtype
        self._attentions = {
            (one.num_heads, one.num_kv_heads, one.head_dim, one.kv_from is None): one
            for one in target.spec.attentions.values()
        }.values()

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return values.to(self._target.device, self._target.dtype)

    def _integers(self, values: list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self._target.device)

    def _cache(self, attention: AttentionSpec, num_blocks: int) -> Tensor:
        return self._random(num_blocks, 2 * attention.num_kv_heads, BLOCK_SIZE, attention.head_dim)

    def add_norm(self, kernels: Kernels) -> Iterator[Tensor]:
        inputs = self._spec.layer_inputs
        for width in [self._spec.hidden_size, *([inputs.width] if inputs else [])]:
            x, delta = self._random(2, 3, width)
            weight = self._random(width).to(self._norm_dtype)
            yield from kernels.add_norm(x, delta, weight, 1e-5)
            yield from kernels.add_norm(x, None, weight, 1e-5)

    def silu_mul(self, kernels: Kernels) -> Iterator[Tensor]:
        layers = self._spec.layers
        mlps = [one.mlp for one in layers] + [one.experts.mlp for one in layers if one.experts]
        for width in {mlp.width for mlp in mlps if mlp and mlp.activation == "silu"}:
            yield kernels.silu_mul(self._random(3, 2 * width))

    def rope(self, kernels: Kernels) -> Iterator[Tensor]:
        for attention in self._attentions:
            kv_heads = attention.num_kv_heads if attention.kv_from is None else 0
            rotated = (attention.num_heads + kv_heads, attention.head_dim)
            settings = Rope(
                frequencies=self._random(attention.head_dim // 2).float().abs() / 8,
                scale=1.1,
                value_heads=kv_heads,
                norm_weight=self._random(*rotated).to(self._norm_dtype)
                if attention.q_norm
                else None,
                epsilon=1e-5,
            )
            x = self._random(1, 3, attention.num_heads + 2 * kv_heads, attention.head_dim)
            cache = self._cache(attention, 2)
            blocks, offsets = self._integers([[1, 0, 1], [5, 0, BLOCK_SIZE - 1]])[:, None]
            write = CacheWrite(cache, blocks, offsets) if kv_heads else None
            yield kernels.rope(x, self._integers([[0, 7, 3000]]), settings, write)
            yield cache

    def paged_attention(self, kernels: Kernels) -> Iterator[Tensor]:
        for attention in self._attentions:
            if attention.kv_from is None:
                yield from self._attend(attention, kernels)

    def _attend(self, attention: AttentionSpec, kernels: Kernels) -> Iterator[Tensor]:
        """Attends on shuffled blocks, for a long and a short text, with and without a window.

        The kernel is compiled anew for 16, 32 and 64 lines of queries, so each is tried.
        """
        cache = self._cache(attention, 17)
        tables = self._integers([[3, 1, 4, 15, 9, 2, 6, 5, 8, 7, 13], [16, 11, 10, *[0] * 8]])
        starts = self._integers([[8 * BLOCK_SIZE - 1], [2]])
        batch = StaticBatch(KVCache(len(cache)), starts, tables.int())
        tree = self._integers([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool().expand(2, -1, -1)
        group = attention.num_heads // attention.num_kv_heads
        for mask in (
            tree,
            *(causal(2, max(lines // group, 1), tree.device) for lines in (16, 32, 40)),
        ):
            layout = AttentionLayout(batch, mask)
            query = self._random(2, mask.shape[1], attention.num_heads, attention.head_dim)
            for first in None, layout.positions - 20:
                yield kernels.paged_attention(layout, mask, first)(query, cache)


def _worst_error(results: Iterator[Tensor], references: Iterator[Tensor]) -> float:
    """Returns the largest error of a vector along the last axis, relative to its length."""
    errors = [
        ((got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max()
        for got, expected in zip(results, references, strict=True)
    ]
    return float(torch.stack(errors).max()) if errors else 0  # NaN if any is


def choose_kernels(target: Target) -> Kernels:
    """Returns the Triton kernels that pass their trials for a target, and torch's for the rest."""
    if not has_triton(target.device):
        target.fallbacks.drop("Triton", "it is not installed, or the GPU is older than Ampere")
        return REFERENCE
    trials = _Trials(target)
    # torch's own products may be in TF32, and bfloat16 rounds by 0.4%.
    allowed = 1e-4 if target.dtype == torch.float32 and exact_float32(target.device) else 0.02

    def choose(trial: Callable[[Kernels], Iterator[Tensor]]) -> Kernels:
        agrees = target.fallbacks.passes(
            f"the Triton kernel {trial.__name__}",
            lambda: _worst_error(trial(TRITON), trial(REFERENCE)),
            allowed,
        )
        return TRITON if agrees else REFERENCE

    return Kernels(
        add_norm=choose(trials.add_norm).add_norm,
        rope=choose(trials.rope).rope,
        silu_mul=choose(trials.silu_mul).silu_mul,
        paged_attention=choose(trials.paged_attention).paged_attention,
    )
