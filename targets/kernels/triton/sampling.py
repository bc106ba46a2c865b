"""Samples in Triton, as inference/sampling/sampler.py and noise.py do in torch.

Nothing is sorted. A cut is found by a search on the bits of the logits, four bits in each pass.
"""

import triton
import triton.language as tl

_GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
_LOWEST_RANK = tl.constexpr(-(2**31))
_MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    return (x ^ (x >> 27)) * 0x94D049BB133111EB


@triton.jit
def _noise_key(keys: tl.tensor, depth: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    """Returns the noise's key, from a request's seed and number of generated tokens at `keys`."""
    seed = tl.load(keys).to(tl.uint64)
    position = (tl.load(keys + 1) + depth).to(tl.uint64)
    return _mix(_mix(seed + _GOLDEN) + (position * 4 + (stream + 1)) * _GOLDEN)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(key + (tokens + 1).to(tl.uint64) * _GOLDEN) >> 24
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    # log1p(-uniform), which Triton lacks: the quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    rounded = tl.where(rest == 1, 1.0, 1 - rest)
    exponential = tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / rounded))
    return -tl.log(exponential)


@triton.jit(do_not_specialize=["depth"])
def gumbel(
    keys: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    depth: int,
    STREAM: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes one request's noise for a block of `tokens`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    key = _noise_key(keys + 2 * row, depth, STREAM)
    noise = _gumbel(key, tl.load(tokens + columns, inside, 0))
    tl.store(out + row * SIZE + columns, noise, inside)


@triton.jit
def _load(logits: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, tokens < SIZE, _MINUS_INFINITY).to(tl.float32)


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """Maps floats to int32 values that have the same order."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _cut(
    logits: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Finds the highest rank that keeps `wanted` tokens, or that share of the mass over `floor`."""
    digits = tl.arange(0, 16)
    cut = tl.full([], _LOWEST_RANK, tl.int64)
    step = tl.full([], 2**28, tl.int64)
    for search in range(BITS // 4):
        candidates = (cut + digits * step).to(tl.int32)[:, None]
        kept = tl.full([16, BLOCK], 0, tl.float32)
        for offset in range(0, SIZE, BLOCK):
            x = _load(logits, offset + tl.arange(0, BLOCK)[None, :], SIZE)
            ranks = _rank(x)
            if BY_MASS:
                weights = tl.where(ranks >= floor, tl.exp((x - highest) / temperature), 0.0)
            else:
                weights = tl.full([1, BLOCK], 1, tl.float32)
            kept += tl.where(ranks >= candidates, weights, 0.0)
        sums = tl.sum(kept, 1)
        if BY_MASS:  # the first pass's lowest candidate keeps everything
            wanted = tl.where(search == 0, wanted * tl.max(sums, 0), wanted)
        cut += tl.max(tl.where(sums >= wanted, digits, 0), 0) * step
        step = step >> 4
    return tl.maximum(cut.to(tl.int32), floor)


@triton.jit(do_not_specialize=["num_nodes"])
def sample(
    all_logits: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    depths: tl.tensor,
    drawn: tl.tensor,
    processed: tl.tensor,
    num_nodes: int,
    SETTINGS: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
) -> None:
    """Stores one node's drawn token, or else its processed logits."""
    node = tl.program_id(0).to(tl.int64)
    row = node // num_nodes
    logits = all_logits + node * SIZE
    temperature = tl.load(settings + row * SETTINGS)
    top_k = tl.load(settings + row * SETTINGS + 1)
    top_p = tl.load(settings + row * SETTINGS + 2)
    min_p = tl.load(settings + row * SETTINGS + 3)
    sampled = temperature > 0
    temperature = tl.where(sampled, temperature, 1.0)
    lanes = tl.arange(0, BLOCK)

    highest_by_lane = tl.full([BLOCK], _MINUS_INFINITY, tl.float32)
    for offset in range(0, SIZE, BLOCK):
        highest_by_lane = tl.maximum(highest_by_lane, _load(logits, offset + lanes, SIZE))
    highest = tl.max(highest_by_lane, 0)
    cut = tl.full([], _LOWEST_RANK, tl.int32)
    if top_k > 0:
        cut = _cut(logits, highest, temperature, cut, top_k, False, SIZE, BITS, SEARCH_BLOCK)
    if top_p < 1:
        cut = _cut(logits, highest, temperature, cut, top_p, True, SIZE, BITS, SEARCH_BLOCK)
    cut = tl.minimum(cut, _rank(highest))

    if drawn is not None:
        key = _noise_key(keys + 2 * row, tl.load(depths + node), 0)
    best_scores = tl.full([BLOCK], _MINUS_INFINITY, tl.float32)
    best_tokens = tl.full([BLOCK], 0, tl.int32)
    for offset in range(0, SIZE, BLOCK):
        tokens = offset + lanes
        x = _load(logits, tokens, SIZE)
        scores = (x - highest) / temperature
        kept = (_rank(x) >= cut) & (tl.exp(scores) >= min_p)
        scores = tl.where(kept, scores, _MINUS_INFINITY)
        if drawn is not None:
            if sampled:
                scores += _gumbel(key, tokens)
            best_tokens = tl.where(scores > best_scores, tokens, best_tokens)
            best_scores = tl.maximum(scores, best_scores)
        else:
            tl.store(processed + node * SIZE + tokens, scores, tokens < SIZE)
    if drawn is not None:
        # The lowest token wins a tie, as in argmax. Whatever the logits, it is a token that exists.
        winners = tl.where(best_scores == tl.max(best_scores, 0), best_tokens, SIZE - 1)
        tl.store(drawn + node, tl.min(winners, 0).to(tl.int64))
