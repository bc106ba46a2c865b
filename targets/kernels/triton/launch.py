"""Launches the Triton kernels. reference.py says what each computes, in torch.

Triton is imported at the first launch. Block sizes follow from shapes alone, since autotuning
cannot run while a CUDA graph is captured.
"""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from drafthead.targets.kernels.reference import CacheWrite, PagedAttention, Rope
from drafthead.targets.kv_cache.cache import BLOCK_SIZE
from drafthead.targets.kv_cache.layout import AttentionLayout

_WANTED_PROGRAMS = 1024  # several for each multiprocessor, so that one long request is spread out
_MOST_SPLITS = 16
_TILE = 64  # slots that attention reads at a time, and the most lines that it has
_TILE_WIDTH = 128  # wider heads get smaller tiles, to fit into shared memory
_FEWEST_TILES_PER_SPLIT = 2
_LEAST_DOT_SIZE = 16
# The leading bits of a float32 that a value of each dtype can set, in whole passes of the search.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


def launch(name: str, grid: tuple[int, ...], **arguments: Tensor | float | None) -> None:
    """Launches the kernel named "module.function", on the device of its first argument."""
    module, kernel = name.split(".")
    function = getattr(import_module(f"drafthead.targets.kernels.triton.{module}"), kernel)
    first = next(iter(arguments.values()))
    assert isinstance(first, Tensor)
    with torch.cuda.device_of(first):
        function[grid](**arguments)


def _power_of_two(size: int, least: int = 1) -> int:
    return 1 << (max(size, least) - 1).bit_length()


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def add_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    width = x.shape[-1]
    total = x if delta is None else torch.empty_like(x)
    normed = torch.empty_like(x, dtype=weight.dtype)
    launch(
        "layers.add_norm",
        (x.numel() // width,),
        x=x,
        delta=None if delta is None else delta.contiguous(),
        weight=weight,
        total=total,
        normed=normed,
        epsilon=float(epsilon),
        WIDTH=width,
        BLOCK=_power_of_two(width),
        num_warps=8,
    )
    return total, normed


def silu_mul(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    block = min(_power_of_two(width), 1024)
    grid = (out.numel() // width, _blocks(width, block))
    launch("layers.silu_mul", grid, gate_up=gate_up.contiguous(), out=out, WIDTH=width, BLOCK=block)
    return out


def rope(x: Tensor, positions: Tensor, settings: Rope, write: CacheWrite | None = None) -> Tensor:
    x = x.contiguous()
    batch, tokens, heads, width = x.shape
    out = torch.empty_like(x)
    launch(
        "layers.rope",
        (batch * tokens,),
        x=x,
        positions=positions.expand(batch, tokens).contiguous(),
        frequencies=settings.frequencies,
        norm_weight=settings.norm_weight,
        out=out,
        cache=write.cache if write else None,
        blocks=write.blocks.contiguous() if write else None,
        block_offsets=write.offsets.contiguous() if write else None,
        scale=float(settings.scale),
        epsilon=float(settings.epsilon),
        cache_block_stride=write.cache.stride(0) if write else 0,
        HEADS=heads,
        ROTATED_HEADS=heads - settings.value_heads,
        CACHED_HEADS=write.cache.shape[1] if write else 0,
        CACHE_BLOCK=BLOCK_SIZE,
        HALF=width // 2,
        BLOCK_HEADS=_power_of_two(heads),
        BLOCK_HALF=_power_of_two(width // 2),
        num_warps=8,
    )
    return out


def paged_attention(layout: AttentionLayout, mask: Tensor, first: Tensor | None) -> PagedAttention:
    return partial(_attend, layout, layout.within(mask, first), first)


def _attend(
    layout: AttentionLayout, mask: Tensor, first: Tensor | None, query: Tensor, cache: Tensor
) -> Tensor:
    tables = layout.tables
    batch, queries, heads, head_dim = query.shape
    kv_heads = cache.shape[1] // 2
    query = query if query.stride(-1) == 1 else query.contiguous()
    mask = mask if mask.stride(-1) == 1 else mask.contiguous()
    lines = queries * heads // kv_heads
    # float32 has no tensor cores. With more lines or stages it spills, and outgrows shared memory.
    is_float32 = query.dtype == torch.float32
    block_dim = _power_of_two(head_dim, _LEAST_DOT_SIZE)
    tile = max(_TILE // _blocks(block_dim, _TILE_WIDTH), _LEAST_DOT_SIZE)
    block_lines = min(_power_of_two(lines, _LEAST_DOT_SIZE), 16 if is_float32 else tile)
    line_blocks = _blocks(lines, block_lines)
    splits = min(
        _blocks(_WANTED_PROGRAMS, line_blocks * batch * kv_heads),
        _blocks(tables.shape[1] * BLOCK_SIZE, _FEWEST_TILES_PER_SPLIT * tile),
        _MOST_SPLITS,
    )
    num_lines = batch * queries * heads
    partial_outputs = query.new_empty(num_lines, splits, head_dim, dtype=torch.float32)
    log_sums = query.new_empty(num_lines, splits, dtype=torch.float32)
    launch(
        "attention.attend_split",
        (line_blocks, batch * kv_heads, splits),
        query=query,
        cache=cache,
        tables=tables,
        starts=layout.starts.contiguous(),
        ends=layout.ends.contiguous(),
        mask=mask.view(torch.uint8),
        first=None if first is None else first.contiguous(),
        partial=partial_outputs,
        log_sums=log_sums,
        scale=head_dim**-0.5,
        num_queries=queries,
        query_row_stride=query.stride(0),
        query_token_stride=query.stride(1),
        query_head_stride=query.stride(2),
        cache_block_stride=cache.stride(0),
        table_stride=tables.stride(0),
        mask_row_stride=mask.stride(0),
        mask_query_stride=mask.stride(1),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_DIM=head_dim,
        CACHE_BLOCK=BLOCK_SIZE,
        TILE=tile,
        BLOCK_LINES=block_lines,
        BLOCK_DIM=block_dim,
        num_warps=4,
        num_stages=1 if is_float32 else 2,
    )
    out = query.new_empty(batch, queries, heads, head_dim)
    launch(
        "attention.combine",
        (_blocks(num_lines, 16),),
        partial=partial_outputs,
        log_sums=log_sums,
        out=out,
        num_lines=num_lines,
        num_splits=splits,
        HEAD_DIM=head_dim,
        BLOCK_LINES=16,
        BLOCK_DIM=block_dim,
    )
    return out


def sample(logits: Tensor, settings: Tensor, keys: Tensor, depths: Tensor | None) -> Tensor:
    """Returns the draws [batch, nodes] at `depths`, or without those the processed logits.

    A row of `settings` begins with temperature, top-k, top-p and min-p. One of `keys` is a seed
    and the number of generated tokens.
    """
    batch, nodes, size = logits.shape
    if depths is None:
        out = logits.new_empty(batch, nodes, size, dtype=torch.float32)
    else:
        out = logits.new_empty(batch, nodes, dtype=torch.long)
    launch(
        "sampling.sample",
        (batch * nodes,),
        all_logits=logits.contiguous(),
        settings=settings,
        keys=keys,
        depths=None if depths is None else depths.contiguous(),
        drawn=None if depths is None else out,
        processed=out if depths is None else None,
        num_nodes=nodes,
        SETTINGS=settings.shape[1],
        SIZE=size,
        BITS=_SIGNIFICANT_BITS[logits.dtype],
        BLOCK=min(_power_of_two(size), 4096),
        SEARCH_BLOCK=min(_power_of_two(size), 1024),
        num_warps=16,
    )
    return out


def gumbel(keys: Tensor, stream: int, depth: int, tokens: Tensor) -> Tensor:
    """Returns the noise [batch, 1, tokens] of one depth."""
    size = len(tokens)
    out = keys.new_empty(len(keys), 1, size, dtype=torch.float32)
    block = min(_power_of_two(size), 1024)
    launch(
        "sampling.gumbel",
        (len(keys), _blocks(size, block)),
        keys=keys,
        tokens=tokens.contiguous(),
        out=out,
        depth=depth,
        STREAM=int(stream),
        SIZE=size,
        BLOCK=block,
    )
    return out
