"""Chooses a GPU's kernels: each is used only if it agrees with torch on the user's own device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from drafthead.targets.kernels import reference as plain
from drafthead.targets.kernels.reference import CacheWrite, Rope
from drafthead.targets.kernels.triton import launch as gpu
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.kv_cache.paged import PAGE, PagedAttention
from drafthead.targets.target import Target
from drafthead.utils.errors import first_line

_PREFILL_TRIAL = 40  # tokens; enough for the largest block of queries
_logger = logging.getLogger("drafthead")


@dataclass(frozen=True)
class Kernels:
    add_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rope: Callable[[Tensor, Tensor, Rope, CacheWrite | None], Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    attend_pages: PagedAttention


PLAIN = Kernels(plain.add_norm, plain.rope, plain.silu_mul, plain.attend_pages)
TRITON = Kernels(gpu.add_norm, gpu.rope, gpu.silu_mul, gpu.attend_pages)


def has_triton() -> bool:
    return find_spec("triton") is not None


def passes(name: str, error: Callable[[], float], allowed: float) -> bool:
    """Whether `error` runs, and is small enough. If not, it logs what is dropped, and why."""
    try:
        measured = error()
    except torch.OutOfMemoryError:
        raise
    except Exception as problem:  # Triton, the C compiler and the driver each have their own kinds
        reason = f"{type(problem).__name__}: {first_line(problem)}"
    else:
        if measured <= allowed:
            return True
        reason = f"it differs from plain torch by {measured:.2%}"
    _logger.warning("%s is not used, so decoding is slower (%s)", name, reason)
    return False


class _Trials:
    """Each method runs one kernel on random inputs of the target's widths, the same at
    every call.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._heads = target.config.num_attention_heads
        self._kv_heads = target.config.num_key_value_heads
        self._attention = target.decoder.layers[0].self_attn
        self._width = self._attention.head_dim

    def _random(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return values.to(self._target.device, self._target.dtype)

    def _integers(self, values: list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self._target.device)

    def add_norm(self, kernels: Kernels) -> Tensor:
        hidden = self._target.hidden_size
        x, delta = self._random(2, 3, hidden)
        total, normed = kernels.add_norm(x, delta, self._random(hidden), 1e-5)
        _, normed_alone = kernels.add_norm(x, None, self._random(hidden), 1e-5)
        return torch.cat([total, normed, normed_alone])

    def silu_mul(self, kernels: Kernels) -> Tensor:
        return kernels.silu_mul(self._random(3, 2 * self._target.config.intermediate_size))

    def rope(self, kernels: Kernels) -> Tensor:
        rotated_heads = self._heads + self._kv_heads
        has_norm = hasattr(self._attention, "q_norm")
        settings = Rope(
            frequencies=self._random(self._width // 2).float().abs() / 8,
            scale=1.1,
            value_heads=self._kv_heads,
            norm_weight=self._random(rotated_heads, self._width) if has_norm else None,
            epsilon=1e-5,
        )
        x = self._random(1, 3, rotated_heads + self._kv_heads, self._width)
        cache = self._random(2 * self._kv_heads, PAGE, self._width)
        write = CacheWrite(cache, self._integers([[5, 0, PAGE - 1]]))
        out = kernels.rope(x, self._integers([[0, 7, 3000]]), settings, write)
        return torch.cat([out.flatten(0, 2), cache.flatten(0, 1)])

    def attend_pages(self, kernels: Kernels) -> Tensor:
        """Shuffled pages, a short and a long request, and a tree that lies across two pages.

        Then a prefill, whose larger blocks a GPU may lack the shared memory for.
        """
        cache = self._random(2 * self._kv_heads, 5 * PAGE, self._width)
        tables = self._integers([[3, 1, 4], [2, 0, 0]]).int()
        starts = self._integers([[2 * PAGE - 1], [2]])
        tree = self._integers([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool().expand(2, -1, -1)
        results = []
        for mask in tree, causal(2, _PREFILL_TRIAL, tree.device):
            query = self._random(2, mask.shape[1], self._heads, self._width)
            results.append(kernels.attend_pages(query, cache, tables, starts, mask, None))
        return torch.cat(results, 1)


def _worst_error(got: Tensor, expected: Tensor) -> float:
    """Over the vectors along the last axis, each relative to its length. NaN if any is."""
    difference = (got.float() - expected.float()).norm(dim=-1)
    return float((difference / expected.float().norm(dim=-1)).max())


def checked_kernels(target: Target) -> Kernels:
    """For a target of the Llama shape."""
    if not has_triton():
        _logger.warning(
            "Triton is not installed, so decoding is slower and the KV cache is not paged"
        )
        return PLAIN
    trials = _Trials(target)
    # torch's own products may be in TF32, and bfloat16 rounds by 0.4%.
    exact = target.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    allowed = 1e-4 if exact else 0.02

    def choose(name: str, trial: Callable[[Kernels], Tensor]) -> Kernels:
        agrees = passes(
            f"the Triton kernel {name}", lambda: _worst_error(trial(TRITON), trial(PLAIN)), allowed
        )
        return TRITON if agrees else PLAIN

    return Kernels(
        add_norm=choose("add_norm", trials.add_norm).add_norm,
        rope=choose("rope", trials.rope).rope,
        silu_mul=choose("silu_mul", trials.silu_mul).silu_mul,
        attend_pages=choose("attend_pages", trials.attend_pages).attend_pages,
    )
