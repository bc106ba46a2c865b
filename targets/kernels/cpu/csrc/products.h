// Matrix products. Each output is summed in the order of its inputs, in a lane of its own, so its
// bits depend neither on the other tokens nor on the thread.
//
// A pass of few tokens is bound by reading the weights. They are prefetched at an even pace while
// the arithmetic runs, so that the two overlap.
#pragma once

#include "matrix.h"
#include "quantized_products.h"
#include "threads.h"

constexpr int TILE_TOKENS = REGISTERS == 32 ? 12 : 6;  // with two registers of sums for each
constexpr Int MANY_TOKENS = 16;  // beyond these, the inputs need prefetching too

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

// sums [tokens of the group, PANEL] = x W' + bias, for one panel of W.
static void multiply_panel(const Matrix& w, Int panel, const Activations& x, Int group,
                           float* sums) {
    const char* weights = w.float_panel(panel);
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
        default:
            with_format(w.storage, [&](auto format) {
                multiply_quantized(w.tile(format, panel, 0), w.inputs, blocks, tokens, sums);
            });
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
