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
    Int dense;         // every slot before this one,
    Int end;           // none from this one on,
    Int start;         // and in between, those for which mask[slot - start] is set
    const bool* mask;

    bool sees(Int slot) const { return slot < dense || (slot < end && mask[slot - start]); }
};

static View view_of(const bool* mask, Int start, Int scratch) {
    Int dense = 0;
    while (dense < scratch && mask[dense]) dense++;
    Int end = scratch;
    while (end > dense && !mask[end - 1]) end--;
    return {start + dense, start + end, start, mask};
}

struct Query {
    const float* vector;
    const View* view;
    float* result;
};

// The floats that `attend` needs, for queries that see `slots` slots.
static Int attention_room(Int width, Int slots) {
    Int padded = divide_up(width, BLOCK) * BLOCK;
    return (2 * MAX_QUERIES + 2 * BLOCK) * padded + MAX_QUERIES * divide_up(slots, BLOCK) * BLOCK;
}

// [BLOCK, width] -> [width, BLOCK], which makes 32 keys a panel of weights.
static void transpose_keys(const float* keys, Int width, float* panel) {
    for (Int slot = 0; slot < BLOCK; slot += LANES)
        for (Int i = 0; i < width; i += 4) {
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

// Turns one query's scores, whose blocks lie `stride` floats apart, into weights. Returns their sum.
static float softmax(float* scores, Int stride, Int blocks, const View& view) {
    auto score = [&](Int slot) -> float& { return scores[size_t(slot) / BLOCK * stride + size_t(slot) % BLOCK]; };
    Ints lane_numbers;
    for (int lane = 0; lane < LANES; lane++) lane_numbers[lane] = lane;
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

// For queries that share keys and values [slots, width]. The cache holds whole blocks of slots.
static void attend(const Query* queries, Int count, const float* keys, const float* values, Int width,
                   float* room) {
    constexpr Int RUN = 2 * BLOCK;  // slots whose values stay in the first-level cache
    Int padded = divide_up(width, BLOCK) * BLOCK;
    float* packed = room;                    // [padded / BLOCK, count, BLOCK]
    float* mixed = packed + count * padded;  // the same
    float* panel = mixed + count * padded;   // [width, BLOCK] of keys, or [RUN, padded] of values
    float* scores = panel + RUN * padded;    // [blocks, count, BLOCK]
    auto channels = [&](float* buffer, Int query, Int first) { return buffer + first * count + query * BLOCK; };

    Int end = 1;
    float scale = 1 / __builtin_sqrtf(width);
    for (Int q = 0; q < count; q++) {
        end = larger(end, queries[q].view->end);
        for (Int first = 0; first < width; first += BLOCK) {
            float* to = channels(packed, q, first);
            for (Int i = 0; i < smaller(BLOCK, width - first); i++) to[i] = queries[q].vector[first + i] * scale;
        }
    }

    for (Int first = 0; first < end; first += BLOCK) {
        transpose_keys(keys + first * width, width, panel);
        const float* next = first + BLOCK < end ? keys + (first + BLOCK) * width : values;
        for (Int strip = 0; strip < BLOCK; strip += STRIP)
            multiply_strip<FLOAT32>({
                .weights = (const char*)(panel + strip),
                .weight_stride = BLOCK * sizeof(float),
                .x = packed,
                .tokens = count,
                .inputs = width,
                .sums = scores + first * count + strip,
                .accumulate = false,
                .ahead = (const char*)(next + strip * width),
                .ahead_bytes = Int(STRIP * width * sizeof(float)),
            });
    }

    float totals[MAX_QUERIES];
    for (Int q = 0; q < count; q++)
        totals[q] = softmax(scores + q * BLOCK, count * BLOCK, divide_up(end, BLOCK), *queries[q].view);

    for (Int first = 0; first < end; first += RUN) {
        Int slots = smaller(RUN, end - first);
        Int next_slots = larger(0, smaller(RUN, end - first - RUN));
        const float* run = values + first * width;
        if (width != padded) {
            memset(panel, 0, slots * padded * sizeof(float));
            for (Int slot = 0; slot < slots; slot++)
                memcpy(panel + slot * padded, run + slot * width, width * sizeof(float));
            run = panel;
        }
        for (Int strip = 0; strip < width; strip += STRIP)
            multiply_strip<FLOAT32>({
                .weights = (const char*)(run + strip),
                .weight_stride = Int(padded * sizeof(float)),
                .x = scores + first * count,
                .tokens = count,
                .inputs = slots,
                .sums = channels(mixed, 0, strip / BLOCK * BLOCK) + strip % BLOCK,
                .accumulate = first > 0,
                .ahead = (const char*)(values + (first + RUN) * width + strip * next_slots),
                .ahead_bytes = Int(STRIP * next_slots * sizeof(float)),
            });
    }

    for (Int q = 0; q < count; q++) {
        float factor = 1 / totals[q];
        for (Int first = 0; first < width; first += BLOCK) {
            const float* from = channels(mixed, q, first);
            for (Int i = 0; i < smaller(BLOCK, width - first); i++) queries[q].result[first + i] = from[i] * factor;
        }
    }
}
