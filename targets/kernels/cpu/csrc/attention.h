// Attention over a paged KV cache, for trees and for plain runs of tokens.
//
// A token's result has the same bits whichever slots and pages its ancestors lie in. A score
// depends on its key alone. The softmax subtracts the maximum of all scores, and adds up its
// denominator by position. Values are added in the order of their slots, which is that of their
// positions, and a hidden slot adds exactly zero.
#pragma once

#include "products.h"

constexpr Int MAX_QUERIES = 72;  // that share one read of a head's keys and values
constexpr Int PAGE = BLOCK / 2;   // slots in a block of the KV cache, as BLOCK_SIZE in cache.py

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

// Turns a page of keys [PAGE, head_dim] into half of a panel of weights [head_dim, BLOCK]. It
// prefetches half as many bytes as it reads.
static void transpose_keys(const float* keys, Int head_dim, float* panel, const float* ahead) {
    for (Int slot = 0; slot < PAGE; slot += LANES)
        for (Int i = 0; i < head_dim; i += 4) {
            prefetch(ahead);
            if (LANES == 16) prefetch(ahead + LANES);
            ahead += 2 * LANES;
            Floats rows[4];
            UNROLL for (int r = 0; r < 4; r++)
                rows[r] = load_quads(keys + (slot + r) * head_dim + i, 4 * head_dim);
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

constexpr Int RUN_PAGES = 4;  // of values, which stay in the first-level cache for all queries
constexpr int MIX_QUERIES = 6;
constexpr int MIX_VECTORS = REGISTERS / 8;  // so that the sums fill three quarters of the registers
constexpr Int MIX_CHANNELS = MIX_VECTORS * LANES;

// Some channels of a run of values, times the weights of some queries.
struct MixProduct {
    const float* const* pages;  // [2 * RUN_PAGES]: those of this run, and then those of the next
    Int head_dim;
    Int slots;
    Int channel;
    const float* weights;  // [blocks, count, BLOCK]
    float* sums;           // likewise
    Int count;
    bool accumulate;  // whether the sums go on from what they hold
};

// Adds to the sums of QUERIES queries from `first` on. The first ones prefetch the next run.
template <int VECTORS, int QUERIES = MIX_QUERIES>
static void mix_tile(const MixProduct& p, Int first) {
    if constexpr (QUERIES > 1)
        if (p.count - first < QUERIES) return mix_tile<VECTORS, QUERIES - 1>(p, first);
    auto sum = [&](int q, int v) {
        size_t channel = p.channel + v * LANES;
        return p.sums + (channel / BLOCK * p.count + first + q) * BLOCK + channel % BLOCK;
    };
    Floats sums[QUERIES][VECTORS];
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++)
            sums[q][v] = p.accumulate ? load(sum(q, v)) : Floats{};
    for (size_t done = 0; Int(done) < p.slots; done += PAGE) {
        const float* values = p.pages[done / PAGE] + p.channel;
        const float* ahead = first ? values : p.pages[done / PAGE + RUN_PAGES] + p.channel;
        const float* weight = p.weights + (done / BLOCK * p.count + first) * BLOCK + done % BLOCK;
        const float* end = weight + smaller(PAGE, p.slots - Int(done));
        for (; weight < end; weight++, values += p.head_dim, ahead += p.head_dim) {
            Floats row[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                if (v * sizeof(Floats) % CACHE_LINE == 0) prefetch(ahead + v * LANES);
                row[v] = load(values + v * LANES);
            }
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    sums[q][v] = multiply_add(row[v], splat(weight[q * BLOCK]), sums[q][v]);
        }
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(sum(q, v), sums[q][v]);
}

// Where one KV head of one request lies in the cache.
struct PagedHead {
    const float* keys;  // [PAGE, head_dim], in block 0
    const float* values;
    const int32_t* table;  // the block of each page
    Int block_stride;      // in floats
};

// Queries that share a KV head. While some slots are multiplied, the next ones are prefetched.
struct SharedHead {
    PagedHead paged;
    Int head_dim;
    Int count;  // of queries
    Int end;    // no query sees a slot from this one on

    // Past the end, the last page stands in. Its scores there are never used.
    const float* page(const float* plane, Int slot) const {
        return plane + paged.table[smaller(slot, end - 1) / PAGE] * paged.block_stride;
    }

    Int padded_dim() const { return divide_up(head_dim, BLOCK) * BLOCK; }

    // Where a query's channel or slot lies in [blocks, count, BLOCK], as a product reads it.
    Int place(Int query, Int index) const {
        return index / BLOCK * BLOCK * count + query * BLOCK + index % BLOCK;
    }

    void score(const float* queries, float* panel, float* scores) const {
        for (Int first = 0; first < end; first += BLOCK) {
            bool is_last = first + BLOCK >= end;
            const float* next_plane = is_last ? paged.values : paged.keys;
            Int next = is_last ? 0 : first + BLOCK;
            for (Int half = 0; half < BLOCK; half += PAGE)
                transpose_keys(page(paged.keys, first + half), head_dim, panel + half,
                               page(next_plane, next) + half / 2 * head_dim);
            for (Int strip = 0; strip < BLOCK; strip += STRIP)
                multiply_strip<FLOAT32>({
                    .weights = (const char*)(panel + strip),
                    .weight_stride = BLOCK * FLOAT_BYTES,
                    .x = queries,
                    .tokens = count,
                    .inputs = head_dim,
                    .sums = scores + place(0, first + strip),
                    .accumulate = false,
                    .ahead = (const char*)(page(next_plane, next + PAGE) + strip / 2 * head_dim),
                    .ahead_bytes = STRIP / 2 * head_dim * FLOAT_BYTES,
                });
        }
    }

    void mix(const float* weights, float* panel, float* mixed) const {
        // A last vector that reaches past a head would read on into another slot, so such heads are
        // first copied, with zeros behind them.
        Int stride = divide_up(head_dim, LANES) * LANES;
        for (Int first = 0; first < end; first += RUN_PAGES * PAGE) {
            const float* pages[2 * RUN_PAGES];
            for (Int i = 0; i < 2 * RUN_PAGES; i++) pages[i] = page(paged.values, first + i * PAGE);
            Int slots = smaller(RUN_PAGES * PAGE, end - first);
            if (stride != head_dim) {
                memset(panel, 0, slots * stride * FLOAT_BYTES);
                for (Int slot = 0; slot < slots; slot++)
                    memcpy(panel + slot * stride, pages[slot / PAGE] + slot % PAGE * head_dim,
                           head_dim * FLOAT_BYTES);
                for (Int i = 0; i < RUN_PAGES; i++) pages[i] = panel + i * PAGE * stride;
            }
            MixProduct p{pages, stride, slots, 0, weights + first * count, mixed, count, first > 0};
            for (; p.channel + MIX_CHANNELS <= stride; p.channel += MIX_CHANNELS)
                for (Int q = 0; q < count; q += MIX_QUERIES) mix_tile<MIX_VECTORS>(p, q);
            for (; p.channel < stride; p.channel += LANES)
                for (Int q = 0; q < count; q += MIX_QUERIES) mix_tile<1>(p, q);
        }
    }
};

// The floats that `attend` needs, for queries that see `slots` slots.
static Int attention_workspace(Int head_dim, Int slots) {
    Int channels = divide_up(head_dim, BLOCK) * BLOCK;
    return (2 * MAX_QUERIES + RUN_PAGES * PAGE) * channels +
           MAX_QUERIES * divide_up(slots, BLOCK) * BLOCK;
}

static void attend(const Query* queries, Int count, PagedHead paged, Int head_dim, float scale,
                   float* workspace) {
    Int first = INT64_MAX;
    Int end = 1;
    for (Int q = 0; q < count; q++) {
        first = smaller(first, smaller(queries[q].view.first, queries[q].view.dense));
        end = larger(end, queries[q].view.end);
    }
    Int skipped = first / BLOCK * BLOCK;  // slots that lie before every query's window
    paged.table += skipped / PAGE;
    SharedHead head{paged, head_dim, count, end - skipped};
    float* scaled = workspace;
    float* mixed = scaled + count * head.padded_dim();
    float* panel = mixed + count * head.padded_dim();
    float* scores = panel + RUN_PAGES * PAGE * head.padded_dim();

    for (Int q = 0; q < count; q++)
        for (Int i = 0; i < head_dim; i += BLOCK)
            scale_block(queries[q].vector + i, scale, head_dim - i, scaled + head.place(q, i));
    head.score(scaled, panel, scores);
    float totals[MAX_QUERIES];
    for (Int q = 0; q < count; q++)
        totals[q] = softmax(scores + q * BLOCK, count * BLOCK, divide_up(head.end, BLOCK),
                            queries[q].view.without_first(skipped));
    head.mix(scores, panel, mixed);
    for (Int q = 0; q < count; q++)
        for (Int i = 0; i < head_dim; i += BLOCK)
            scale_block(mixed + head.place(q, i), 1 / totals[q], head_dim - i,
                        queries[q].result + i);
}
