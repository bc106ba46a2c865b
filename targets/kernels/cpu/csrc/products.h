// Matrix products. Each output is summed in the order of its inputs, in a lane of its own, so its
// bits depend neither on the other tokens nor on the thread.
//
// A pass of few tokens is bound by reading the weights. They are prefetched at an even pace while
// the arithmetic runs, so that the two overlap.
#pragma once

#include "matrix.h"
#include "threads.h"

constexpr Int CACHE_LINE = 64;
constexpr int TILE_TOKENS = REGISTERS == 32 ? 12 : 6;  // with two registers of sums for each
constexpr Int MANY_TOKENS = 16;          // beyond these, the inputs need prefetching too
constexpr Int PREFETCH_DISTANCE = 8192;  // in bytes

// Into the second-level cache, which takes more requests at once than the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// A strip of float weights times some tokens. Attention's products have this form too.
struct StripProduct {
    const char* weights;  // [inputs, STRIP]
    Int weight_stride;    // in bytes
    const float* x;       // [block, tokens, BLOCK]
    Int tokens;
    Int inputs;
    float* sums;        // [tokens, PANEL], of which STRIP are written
    bool accumulate;    // whether the sums go on from what they hold
    const char* ahead;  // what to prefetch meanwhile
    Int ahead_bytes;
};

template <Int STORAGE>
INLINE Floats widen(const char* weights, int half) {
    if (STORAGE == FLOAT32) return load(weights + half * sizeof(Floats));
    if (STORAGE == FLOAT16) return load_float16(weights + half * sizeof(Floats) / 2);
    Bits both = load<Bits>(weights);
    return (Floats)(half ? both & 0xffff0000 : both << 16);
}

// TOKENS tokens from `first` on, with their sums in registers. It prefetches `pace` bytes an input.
template <Int STORAGE, int TOKENS>
static void multiply_tile(const StripProduct& p, Int first, const char* ahead, Int pace) {
    float* out = p.sums + first * PANEL;
    Floats low_sums[TOKENS];
    Floats high_sums[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; t++) {
        low_sums[t] = p.accumulate ? load(out + t * PANEL) : Floats{};
        high_sums[t] = p.accumulate ? load(out + t * PANEL + LANES) : Floats{};
    }
    const char* weights = p.weights;
    for (Int done = 0; done < p.inputs; done += BLOCK) {
        const float* x = p.x + done * p.tokens + first * BLOCK;
        const float* end = x + smaller(BLOCK, p.inputs - done);
        if (p.tokens > MANY_TOKENS && done + BLOCK < p.inputs) {
            UNROLL for (Int i = 0; i < TOKENS * BLOCK; i += CACHE_LINE / FLOAT_BYTES)
                __builtin_prefetch(x + BLOCK * p.tokens + i);
        }
        do {
            prefetch(ahead);
            if (STRIP * float_bytes(STORAGE) > CACHE_LINE) prefetch(ahead + CACHE_LINE);
            Floats low = widen<STORAGE>(weights, 0);
            Floats high = widen<STORAGE>(weights, 1);
            UNROLL for (int t = 0; t < TOKENS; t++) {
                Floats input = splat(x[t * BLOCK]);
                low_sums[t] = multiply_add(low, input, low_sums[t]);
                high_sums[t] = multiply_add(high, input, high_sums[t]);
            }
            weights += p.weight_stride;
            ahead += pace;
        } while (++x < end);
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
        store(out + t * PANEL, low_sums[t]);
        store(out + t * PANEL + LANES, high_sums[t]);
    }
}

template <Int STORAGE, int TOKENS = TILE_TOKENS>
INLINE void multiply_tile_of(Int tokens, const StripProduct& p, Int first, const char* ahead,
                             Int pace) {
    if (tokens == TOKENS) multiply_tile<STORAGE, TOKENS>(p, first, ahead, pace);
    else if constexpr (TOKENS > 1)
        multiply_tile_of<STORAGE, TOKENS - 1>(tokens, p, first, ahead, pace);
}

// The tokens go in tiles of nearly equal size, which share the prefetching.
template <Int STORAGE>
__attribute__((noinline)) static void multiply_strip(const StripProduct& p) {
    Int tiles = divide_up(p.tokens, TILE_TOKENS);
    Int pace = divide_up(p.ahead_bytes, tiles * p.inputs);
    Int size = divide_up(p.tokens, tiles);
    const char* ahead = p.ahead;
    for (Int first = 0; first < p.tokens; first += size) {
        multiply_tile_of<STORAGE>(smaller(size, p.tokens - first), p, first, ahead, pace);
        ahead += pace * p.inputs;
    }
}

template <Int STORAGE>
static void multiply_floats(const char* weights, const float* x, Int tokens, Int inputs,
                            float* sums) {
    constexpr Int RUN = 1024;  // inputs whose weights stay in the cache for all tiles
    constexpr Int STRIDE = STRIP * float_bytes(STORAGE);
    for (Int strip = 0; strip < PANEL; strip += STRIP)
        for (Int done = 0; done < inputs; done += RUN) {
            Int count = smaller(RUN, inputs - done);
            // The first of several tiles reads the whole run, so prefetching leads by a run.
            Int lead = tokens > TILE_TOKENS ? count * STRIDE : 0;
            multiply_strip<STORAGE>({
                .weights = weights,
                .weight_stride = STRIDE,
                .x = x + done * tokens,
                .tokens = tokens,
                .inputs = count,
                .sums = sums + strip,
                .accumulate = done > 0,
                .ahead = weights + lead + PREFETCH_DISTANCE,
                .ahead_bytes = count * STRIDE,
            });
            weights += count * STRIDE;
        }
}

// A slice of a quantized tile stays in registers while the tokens go by.
template <Int STORAGE>
struct Slice {
    Floats scales[SLICE_VECTORS];
    Ints values[STEPS][SLICE_VECTORS];
};

// The loads are volatile to keep their order: the hardware prefetches only what is read in order.
template <bool PREFETCHING, Int STORAGE>
INLINE void load_slice(Slice<STORAGE>& slice, const char* tile, Int first_output) {
    if (PREFETCHING && first_output == 0) prefetch(tile + PREFETCH_DISTANCE);
    UNROLL for (int v = 0; v < SLICE_VECTORS; v++)
        slice.scales[v] = load_float16(tile + (first_output + v * LANES) * 2);
    constexpr int STORED_STEPS = stored_steps(STORAGE);
    auto* stored = (const volatile Ints*)(tile + quad_offset(STORAGE, first_output, 0));
    UNROLL for (int step = 0; step < STORED_STEPS; step++)
        UNROLL for (int v = 0; v < SLICE_VECTORS; v++) {
            bool new_line = (step * SLICE_VECTORS + v) * sizeof(Ints) % CACHE_LINE == 0;
            if (PREFETCHING && new_line) prefetch((const char*)stored + PREFETCH_DISTANCE);
            Ints bytes = *stored++;
            if constexpr (STORAGE == INT8) {
                slice.values[step][v] = bytes;
            } else {
                slice.values[step][v] = bytes & 0x0f0f0f0f;
                slice.values[step + STORED_STEPS][v] = (bytes >> 4) & 0x0f0f0f0f;
            }
        }
}

// Adds one token's products to its sums. Those within a block are exact integers.
template <Int STORAGE>
INLINE void multiply_slice(const Slice<STORAGE>& slice, const QuantizedBlock& x, float* sums) {
    Ints dots[SLICE_VECTORS] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
        Ints inputs = load<int32_t>(x.values + 4 * step) + Ints{};
        UNROLL for (int v = 0; v < SLICE_VECTORS; v++) {
            if (STORAGE == INT8) dots[v] = int8_step(dots[v], slice.values[step][v], inputs);
            else dots[v] = int4_step(dots[v], slice.values[step][v], inputs);
        }
    }
    UNROLL for (int v = 0; v < SLICE_VECTORS; v++) {
        if (STORAGE == INT4) dots[v] = int4_total(dots[v]) + x.int4_start;
        else if (INT8_BIAS) dots[v] += x.int8_start;
    }
    float scale = x.scale;
    UNROLL for (int v = 0; v < SLICE_VECTORS; v++) {
        Floats products = __builtin_convertvector(dots[v], Floats);
        float* out = sums + v * LANES;
        store(out, multiply_add(products, slice.scales[v] * scale, load(out)));
    }
}

#ifdef USE_PAIRS

// Without VNNI, the signs of int8 weights cost as much as their products. So for several tokens a
// tile is first widened to 16 bits, or in int4 to 8. The integer sums are the same.
template <Int STORAGE>
struct WideTile {
    static constexpr int ROWS = STORAGE == INT8 ? 2 * STEPS : STEPS;
    Floats scales[BLOCK_VECTORS];
    Ints rows[ROWS][BLOCK_VECTORS];
};

template <Int STORAGE>
INLINE void widen_tile(WideTile<STORAGE>& wide, const char* tile) {
    constexpr int HALF = stored_steps(STORAGE);
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        wide.scales[v] = load_float16(tile + v * LANES * 2);
        UNROLL for (int step = 0; step < HALF; step++) {
            Ints bytes = load<Ints>(tile + quad_offset(STORAGE, v * LANES, step));
            wide.rows[step][v] = STORAGE == INT8 ? even_bytes(bytes) : bytes & 0x0f0f0f0f;
            wide.rows[HALF + step][v] =
                STORAGE == INT8 ? odd_bytes(bytes) : (bytes >> 4) & 0x0f0f0f0f;
        }
    }
}

template <Int STORAGE, int TOKENS>
INLINE void multiply_wide(const WideTile<STORAGE>& wide, const QuantizedBlock* x, float* sums) {
    Ints dots[TOKENS][BLOCK_VECTORS] = {};
    UNROLL for (int row = 0; row < wide.ROWS; row++) {
        Ints inputs[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const void* from = STORAGE == INT8 ? (const void*)x[t].pairs : x[t].values;
            inputs[t] = load<int32_t>((const int32_t*)from + row) + Ints{};
        }
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            Ints weights = *(const volatile Ints*)&wide.rows[row][v];
            UNROLL for (int t = 0; t < TOKENS; t++) {
                if (STORAGE == INT8) dots[t][v] += short_pairs(weights, inputs[t]);
                else dots[t][v] = int4_step(dots[t][v], weights, inputs[t]);
                asm("" : "+v"(dots[t][v]));  // or GCC reorders the sums, and runs out of registers
            }
        }
    }
    UNROLL for (int t = 0; t < TOKENS; t++)
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            Ints total = STORAGE == INT8 ? dots[t][v] : int4_total(dots[t][v]) + x[t].int4_start;
            Floats products = __builtin_convertvector(total, Floats);
            float* out = sums + t * PANEL + v * LANES;
            store(out, multiply_add(products, wide.scales[v] * x[t].scale, load(out)));
        }
}

template <Int STORAGE>
static void multiply_widened(const char* tile, const QuantizedBlock* x, Int tokens, Int blocks,
                             float* sums) {
    constexpr Int TILE_BYTES = tile_bytes(STORAGE);
    Int lines = divide_up(TILE_BYTES / CACHE_LINE, tokens / 2);
    memset(sums, 0, tokens * PANEL * sizeof(float));
    for (Int block = 0; block < blocks; block++, tile += TILE_BYTES, x += tokens) {
        const char* ahead = tile + PREFETCH_DISTANCE;
        const char* end = ahead + TILE_BYTES;
        WideTile<STORAGE> wide;
        widen_tile(wide, tile);
        Int t = 0;
        for (; t + 2 <= tokens; t += 2) {
            for (Int line = 0; line < lines && ahead < end; line++, ahead += CACHE_LINE)
                prefetch(ahead);
            multiply_wide<STORAGE, 2>(wide, x + t, sums + t * PANEL);
        }
        if (t < tokens) multiply_wide<STORAGE, 1>(wide, x + t, sums + t * PANEL);
    }
}

#endif

template <Int STORAGE>
static void multiply_quantized(const char* tile, const QuantizedBlock* x, Int tokens, Int blocks,
                               float* sums) {
#ifdef USE_PAIRS
    if (tokens >= 4) return multiply_widened<STORAGE>(tile, x, tokens, blocks, sums);
#endif
    constexpr Int TILE_BYTES = tile_bytes(STORAGE);
    // The processor drops the prefetches of a long burst. So each goes with a load if there are few
    // tokens, and otherwise they are spread over the tokens.
    bool few = tokens <= 4;
    Int lines = divide_up(TILE_BYTES / CACHE_LINE, PANEL / SLICE * tokens);
    memset(sums, 0, tokens * PANEL * sizeof(float));
    for (Int block = 0; block < blocks; block++, tile += TILE_BYTES, x += tokens) {
        const char* ahead = tile + PREFETCH_DISTANCE;
        const char* end = few ? ahead : ahead + TILE_BYTES;
        for (Int first = 0; first < PANEL; first += SLICE) {
            Slice<STORAGE> slice;
            if (few) load_slice<true>(slice, tile, first);
            else load_slice<false>(slice, tile, first);
            for (Int t = 0; t < tokens; t++) {
                for (Int line = 0; line < lines && ahead < end; line++, ahead += CACHE_LINE)
                    prefetch(ahead);
                multiply_slice(slice, x[t], sums + t * PANEL + first);
            }
        }
    }
}

// sums [tokens of the group, PANEL] = x W' + bias, for one panel of W.
static void multiply_panel(const Matrix& w, Int panel, const Activations& x, Int group,
                           float* sums) {
    const char* weights = w.panel(panel);
    const float* floats = (const float*)x.at(group * GROUP, 0);
    const QuantizedBlock* blocks = (const QuantizedBlock*)floats;
    Int tokens = x.group_size(group);
    switch (w.storage) {
        case FLOAT32:
            multiply_floats<FLOAT32>(weights, floats, tokens, w.inputs, sums);
            break;
        case FLOAT16:
            multiply_floats<FLOAT16>(weights, floats, tokens, w.inputs, sums);
            break;
        case BFLOAT16:
            multiply_floats<BFLOAT16>(weights, floats, tokens, w.inputs, sums);
            break;
        case INT8:
            multiply_quantized<INT8>(weights, blocks, tokens, w.inputs / BLOCK, sums);
            break;
        case INT4:
            multiply_quantized<INT4>(weights, blocks, tokens, w.inputs / BLOCK, sums);
            break;
    }
    if (!w.bias) return;
    for (Int t = 0; t < tokens; t++)
        for (Int i = 0; i < PANEL; i += LANES) {
            float* out = sums + t * PANEL + i;
            store(out, load(out) + load(w.bias + panel * PANEL + i));
        }
}

enum Writing { OVERWRITE, ADD };

// Writes one panel of x W' + bias to y, whose tokens lie `stride` floats apart.
static void write_panel(const Matrix& w, Int panel, const Activations& x, Int group, float* y,
                        Int stride, Writing writing) {
    alignas(CACHE_LINE) float sums[GROUP * PANEL];
    multiply_panel(w, panel, x, group, sums);
    Int columns = smaller(PANEL, w.outputs - panel * PANEL);
    for (Int t = 0; t < x.group_size(group); t++) {
        float* to = y + (group * GROUP + t) * stride + panel * PANEL;
        const float* from = sums + t * PANEL;
        Int i = 0;
        for (; i + LANES <= columns; i += LANES)
            store(to + i, writing == ADD ? load(to + i) + load(from + i) : load(from + i));
        for (; i < columns; i++) to[i] = writing == ADD ? to[i] + from[i] : from[i];
    }
}

// The outputs of `count` matrices, side by side in y.
static void product(Worker& worker, const Matrix* matrices, int count, const Activations& x,
                    float* y, Writing writing) {
    Int panels = 0;
    Int stride = 0;
    for (int i = 0; i < count; i++) {
        panels += matrices[i].panels();
        stride += matrices[i].outputs;
    }
    worker.share(x.groups() * panels, [&](Int item) {
        const Matrix* w = matrices;
        Int panel = item % panels;
        Int column = 0;
        for (; panel >= w->panels(); w++) {
            panel -= w->panels();
            column += w->outputs;
        }
        write_panel(*w, panel, x, item / panels, y + column, stride, writing);
    });
}
