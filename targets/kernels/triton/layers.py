"""Computes in Triton what lies between a layer's matrix products.

Each kernel rounds to the model's dtype where transformers' RMS norm and MLP do.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds `delta`, if there is one, to a token's state, and normalises the sum."""
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + channels
    state = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if delta is not None:
        state += tl.load(delta + offsets, inside, 0.0).to(tl.float32)
        rounded = state.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, inside)
        state = rounded.to(tl.float32)
    state *= tl.rsqrt(tl.sum(state * state, 0) / WIDTH + epsilon)
    state = state.to(normed.dtype.element_ty).to(tl.float32)
    state *= tl.load(weight + channels, inside, 0.0).to(tl.float32)
    tl.store(normed + offsets, state.to(normed.dtype.element_ty), inside)


@triton.jit
def silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Gates one block of a token's channels."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    gates = gate_up + token * 2 * WIDTH + channels
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    activated = (gate / (1 + tl.exp(-gate))).to(out.dtype.element_ty)
    product = activated.to(tl.float32) * up
    tl.store(out + token * WIDTH + channels, product.to(out.dtype.element_ty), inside)


@triton.jit
def rope(
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    block_offsets: tl.tensor,
    scale: float,
    epsilon: float,
    cache_block_stride: int,
    HEADS: tl.constexpr,
    ROTATED_HEADS: tl.constexpr,
    CACHED_HEADS: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Normalises and rotates a token's first heads, and stores its last ones in the cache."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < HEADS) & (channels < HALF)
    rotated = inside & (heads < ROTATED_HEADS)
    within_token = heads * 2 * HALF + channels
    offsets = token * HEADS * 2 * HALF + within_token
    old_first = tl.load(x + offsets, inside, 0.0)
    old_second = tl.load(x + offsets + HALF, inside, 0.0)

    first = old_first.to(tl.float32)
    second = old_second.to(tl.float32)
    if norm_weight is not None:
        mean_square = tl.sum(first * first + second * second, 1) / (2 * HALF)
        factor = tl.rsqrt(mean_square + epsilon)[:, None]
        first *= factor * tl.load(norm_weight + within_token, rotated, 0.0).to(tl.float32)
        second *= factor * tl.load(norm_weight + within_token + HALF, rotated, 0.0).to(tl.float32)
    position = tl.load(positions + token).to(tl.float32)
    angles = position * tl.load(frequencies + channels, channels < HALF, 0.0)
    cos = tl.cos(angles) * scale
    sin = tl.sin(angles) * scale
    new_first = tl.where(rotated, (first * cos - second * sin).to(old_first.dtype), old_first)
    new_second = tl.where(rotated, (second * cos + first * sin).to(old_first.dtype), old_second)
    tl.store(out + offsets, new_first, inside)
    tl.store(out + offsets + HALF, new_second, inside)

    if cache is not None:
        cache_heads = (heads - (HEADS - CACHED_HEADS)).to(tl.int64)
        cached = inside & (cache_heads >= 0)
        block = cache + tl.load(blocks + token) * cache_block_stride
        slots = cache_heads * CACHE_BLOCK + tl.load(block_offsets + token)
        places = block + slots * 2 * HALF + channels
        tl.store(places, new_first, cached)
        tl.store(places + HALF, new_second, cached)
