"""Computes tree attention over a paged KV cache in Triton.

A request's slots are split over several programs, whose partial results `combine` joins. Lengths
are read on the device, so one captured launch serves contexts of every length. Offsets into the
cache are int64, as a pool has more than 2^31 elements.
"""

import triton
import triton.language as tl

_UNSEEN = tl.constexpr(-1e30)  # finite, so that a split which sees nothing gives no NaN


@triton.jit(
    do_not_specialize=[
        "num_queries",
        "table_stride",
        "mask_row_stride",
        "mask_query_stride",
    ]
)
def attend_split(
    query: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    mask: tl.tensor,
    first: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    num_queries: int,
    query_row_stride: int,
    query_token_stride: int,
    query_head_stride: int,
    cache_block_stride: int,
    table_stride: int,
    mask_row_stride: int,
    mask_query_stride: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Attends from a block of lines to one split of a request's slots.

    A line is one query in one of the GROUP heads that share this program's keys.
    """
    row = (tl.program_id(1) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(1) % KV_HEADS).to(tl.int64)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    lines = tl.program_id(0) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    tokens = lines // GROUP
    heads = kv_head * GROUP + lines % GROUP
    real = tokens < num_queries
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = channels < HEAD_DIM

    query_offsets = row * query_row_stride + tokens * query_token_stride + heads * query_head_stride
    queries = tl.load(query + query_offsets[:, None] + channels, real[:, None] & in_head, 0.0)
    mask_lines = (mask + row * mask_row_stride + tokens * mask_query_stride)[:, None]
    start = tl.load(starts + row).to(tl.int32)
    end = tl.load(ends + row).to(tl.int32)
    lowest = 0
    if first is not None:
        firsts = tl.load(first + row * num_queries + tokens, real, 0).to(tl.int32)
        first_seen = firsts[:, None]
        lowest = tl.maximum(tl.minimum(tl.min(tl.where(real, firsts, start), 0), start), 0)
    num_tiles = (end + TILE - 1) // TILE
    tiles_per_split = (num_tiles - lowest // TILE + num_splits - 1) // num_splits
    first_tile = lowest // TILE + split * tiles_per_split
    end_tile = tl.minimum(first_tile + tiles_per_split, num_tiles)

    highest = tl.full([BLOCK_LINES], _UNSEEN, tl.float32)
    total = tl.full([BLOCK_LINES], 0, tl.float32)
    attn_output = tl.full([BLOCK_LINES, BLOCK_DIM], 0, tl.float32)
    for tile in range(first_tile, end_tile):
        slots = tile * TILE + tl.arange(0, TILE)
        # A slot past the end or behind the window may hold another request's NaN.
        written = slots < end
        if first is not None:
            written = written & (slots >= lowest)
        blocks = tl.load(tables + row * table_stride + slots // CACHE_BLOCK, written, 0)
        offsets = blocks.to(tl.int64) * cache_block_stride + slots % CACHE_BLOCK * HEAD_DIM
        places = cache + offsets[:, None] + channels
        inside = written[:, None] & in_head
        keys = tl.load(places + kv_head * CACHE_BLOCK * HEAD_DIM, inside, 0.0)
        values = tl.load(places + (KV_HEADS + kv_head) * CACHE_BLOCK * HEAD_DIM, inside, 0.0)

        nodes = (slots - start)[None, :]
        in_scratch = (nodes >= 0) & written[None, :]
        on_path = tl.load(mask_lines + nodes, real[:, None] & in_scratch, 0) != 0
        committed = nodes < 0
        if first is not None:
            committed = committed & (slots[None, :] >= first_seen)
        seen = committed | on_path

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen, scores, _UNSEEN)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.where(seen, tl.exp(scores - new_highest[:, None]), 0.0)
        decay = tl.exp(highest - new_highest)
        total = total * decay + tl.sum(weights, 1)
        attn_output = attn_output * decay[:, None]
        attn_output += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        highest = new_highest

    total = tl.where(total == 0, 1.0, total)
    outputs = ((row * num_queries + tokens) * KV_HEADS * GROUP + heads) * num_splits + split
    tl.store(log_sums + outputs, highest + tl.log(total), real)
    attn_output = attn_output / total[:, None]
    tl.store(partial + outputs[:, None] * HEAD_DIM + channels, attn_output, real[:, None] & in_head)


@triton.jit(do_not_specialize=["num_lines", "num_splits"])
def combine(
    partial: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    num_lines: int,
    num_splits: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Weighs each split's result by its share of the softmax."""
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
    channels = tl.arange(0, BLOCK_DIM)[None, :]
    real = lines < num_lines
    inside = real & (channels < HEAD_DIM)
    highest = tl.full([BLOCK_LINES, 1], _UNSEEN, tl.float32)
    total = tl.full([BLOCK_LINES, 1], 0, tl.float32)
    attn_output = tl.full([BLOCK_LINES, BLOCK_DIM], 0, tl.float32)
    for split in range(num_splits):
        inputs = lines * num_splits + split
        log_sum = tl.load(log_sums + inputs, real, 0.0)
        new_highest = tl.maximum(highest, log_sum)
        decay = tl.exp(highest - new_highest)
        weight = tl.exp(log_sum - new_highest)
        total = total * decay + weight
        attn_output = attn_output * decay + weight * tl.load(
            partial + inputs * HEAD_DIM + channels, inside, 0.0
        )
        highest = new_highest
    tl.store(
        out + lines * HEAD_DIM + channels, (attn_output / total).to(out.dtype.element_ty), inside
    )
