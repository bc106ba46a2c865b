// Attention over a dense KV cache, for trees and for plain runs of tokens.
//
// A token's result has the same bits whichever slots its ancestors lie in. A score depends on its
// key alone. The softmax subtracts the maximum of all scores, and adds up its denominator by
// position. Values are added in the order of their slots, which is that of their positions, and
// a hidden slot adds exactly zero.
#pragma once

#include "products.h"

constexpr Int MAX_QUERIES = 72;  // that share one read of a head's keys and values

// What one token sees.
struct View {
    Int dense;  // every slot before this one,
    Int end;    // none from this one on,
    Int start;  // and in between, those for which mask[slot - start] is set
    const bool* mask;
    Int first;  // but none before this one, where a sliding window ends

    Int slot_of(Int position) const {
        Int slot = smaller(position, dense);
        for (Int left = position - slot; left > 0 && slot < end; slot++) left -= mask[slot - start];
        return slot;
    }

    View without_first(Int slots) const {
        return {dense - slots, end - slots, start - slots, mask, first - slots};
    }
};

static View view_of(const bool* mask, Int start, Int scratch) {
    Int dense = 0;
    while (dense < scratch && mask[dense]) dense++;
    Int end = scratch;
    while (end > dense && !mask[end - 1]) end--;
    return {start + dense, start + end, start, mask, 0};
}

struct Query {
    const float* vector;
    View view;
    float* result;
};

// [BLOCK, width] -> [width, BLOCK], which makes 32 keys a panel of weights. It prefetches half as
// many bytes as it reads.
static void transpose_keys(const float* keys, Int width, float* panel, const float* ahead) {
    for (Int slot = 0; slot < BLOCK; slot += LANES)
        for (Int i = 0; i < width; i += 4) {
            prefetch(ahead);
            if (LANES == 16) prefetch(ahead + LANES);
            ahead += 2 * LANES;
            Floats rows[4];
            UNROLL for (int r = 0; r < 4; r++)
                rows[r] = load_quads(keys + (slot + r) * width + i, 4 * width);
            Floats even_low = zip_low(rows[0], rows[2]);
            Floats odd_low = zip_low(rows[1], rows[3]);
            Floats even_high = zip_high(rows[0], rows[2]);
            Floats odd_high = zip_high(rows[1], rows[3]);
            float* to = panel + i * BLOCK + slot;
            store(to, zip_low(even_low, odd_low));
            store(to + BLOCK, zip_high(even_low, odd_low));
            store(to + 2 * BLOCK, zip_low(even_high, odd_high));
            store(to + 3 * BLOCK, zip_high(even_high, odd_high));
        }
}

// Turns a query's scores, whose blocks lie `stride` floats apart, into weights. Returns their sum.
static float softmax(float* scores, Int stride, Int blocks, const View& view) {
    auto score = [&](Int slot) -> float& {
        return scores[size_t(slot) / BLOCK * stride + size_t(slot) % BLOCK];
    };
    Ints lane_numbers;
    for (int lane = 0; lane < LANES; lane++) lane_numbers[lane] = lane;
    for (Int slot = 0; slot < view.first; slot++) score(slot) = -__builtin_inff();
    for (Int slot = view.dense; slot < view.end; slot++)
        score(slot) = view.mask[slot - view.start] ? score(slot) : -__builtin_inff();
    for (Int slot = view.end / LANES * LANES; slot < blocks * BLOCK; slot += LANES) {
        Ints seen = lane_numbers < int32_t(view.end - slot);
        store(&score(slot), seen ? load(&score(slot)) : splat(-__builtin_inff()));
    }

    Floats peaks[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) peaks[v] = splat(-__FLT_MAX__);
    for (Int block = 0; block < blocks; block++)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            peaks[v] = larger(peaks[v], load(scores + block * stride + v * LANES));
    float peak = block_max<float>(peaks);

    // Position p is added to total p % 32. Before `dense`, slots are positions.
    Floats sums[BLOCK_VECTORS] = {};
    for (Int block = 0; block < blocks; block++)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            float* at = scores + block * stride + v * LANES;
            Floats weights = exponential(load(at) - peak);
            store(at, weights);
            Ints dense = lane_numbers < int32_t(view.dense - block * BLOCK - v * LANES);
            sums[v] += dense ? weights : Floats{};
        }
    float totals[BLOCK];
    memcpy(totals, sums, sizeof totals);
    size_t position = view.dense;
    for (Int slot = view.dense; slot < view.end; slot++)
        if (view.mask[slot - view.start]) totals[position++ % BLOCK] += score(slot);
    return block_sum<float>(totals);
}

// Queries that share keys and values [slots, width]. The cache holds whole blocks of slots. While a
// block is multiplied, the next one is prefetched.
struct SharedHead {
    const float* keys;
    const float* values;
    Int width;
    Int count;  // of queries
    Int end;    // no query sees a slot from this one on

    Int padded_width() const { return divide_up(width, BLOCK) * BLOCK; }

    // Where a query's channel or slot lies in [blocks, count, BLOCK], as a product reads it.
    Int place(Int query, Int index) const {
        return index / BLOCK * BLOCK * count + query * BLOCK + index % BLOCK;
    }

    void score(const float* queries, float* panel, float* scores) const {
        Int half_block = BLOCK / 2 * width;
        for (Int first = 0; first < end; first += BLOCK) {
            const float* next = first + BLOCK < end ? keys + (first + BLOCK) * width : values;
            transpose_keys(keys + first * width, width, panel, next);
            for (Int strip = 0; strip < BLOCK; strip += STRIP)
                multiply_strip<FLOAT32>({
                    .weights = (const char*)(panel + strip),
                    .weight_stride = BLOCK * FLOAT_BYTES,
                    .x = queries,
                    .tokens = count,
                    .inputs = width,
                    .sums = scores + place(0, first + strip),
                    .accumulate = false,
                    .ahead = (const char*)(next + half_block + strip / 2 * width),
                    .ahead_bytes = STRIP / 2 * width * FLOAT_BYTES,
                });
        }
    }

    void mix(const float* weights, float* panel, float* mixed) const {
        Int stride = padded_width();
        for (Int first = 0; first < end; first += BLOCK) {
            Int slots = smaller(BLOCK, end - first);
            Int next_slots = smaller(BLOCK, end - first - slots);
            const float* block = values + first * width;
            if (stride != width) {
                memset(panel, 0, slots * stride * FLOAT_BYTES);
                for (Int slot = 0; slot < slots; slot++)
                    memcpy(panel + slot * stride, block + slot * width, width * FLOAT_BYTES);
                block = panel;
            }
            for (Int strip = 0; strip < width; strip += STRIP)
                multiply_strip<FLOAT32>({
                    .weights = (const char*)(block + strip),
                    .weight_stride = stride * FLOAT_BYTES,
                    .x = weights + place(0, first),
                    .tokens = count,
                    .inputs = slots,
                    .sums = mixed + place(0, strip),
                    .accumulate = first > 0,
                    .ahead = (const char*)(values + (first + BLOCK) * width + strip * next_slots),
                    .ahead_bytes = STRIP * next_slots * FLOAT_BYTES,
                });
        }
    }
};

// The floats that `attend` needs, for queries that see `slots` slots.
static Int attention_room(Int width, Int slots) {
    Int channels = divide_up(width, BLOCK) * BLOCK;
    return (2 * MAX_QUERIES + BLOCK) * channels + MAX_QUERIES * divide_up(slots, BLOCK) * BLOCK;
}

static void attend(const Query* queries, Int count, const float* keys, const float* values,
                   Int width, float* room) {
    Int first = INT64_MAX;
    Int end = 1;
    for (Int q = 0; q < count; q++) {
        first = smaller(first, smaller(queries[q].view.first, queries[q].view.dense));
        end = larger(end, queries[q].view.end);
    }
    Int skipped = first / BLOCK * BLOCK;  // slots that lie before every query's window
    SharedHead head{keys + skipped * width, values + skipped * width, width, count, end - skipped};
    float* scaled = room;
    float* mixed = scaled + count * head.padded_width();
    float* panel = mixed + count * head.padded_width();
    float* scores = panel + BLOCK * head.padded_width();

    float scale = 1 / __builtin_sqrtf(width);
    for (Int q = 0; q < count; q++)
        for (Int i = 0; i < width; i += BLOCK)
            scale_block(queries[q].vector + i, scale, width - i, scaled + head.place(q, i));
    head.score(scaled, panel, scores);
    float totals[MAX_QUERIES];
    for (Int q = 0; q < count; q++)
        totals[q] = softmax(scores + q * BLOCK, count * BLOCK, divide_up(head.end, BLOCK),
                            queries[q].view.without_first(skipped));
    head.mix(scores, panel, mixed);
    for (Int q = 0; q < count; q++)
        for (Int i = 0; i < width; i += BLOCK)
            scale_block(mixed + head.place(q, i), 1 / totals[q], width - i, queries[q].result + i);
}
