// Matrix products. Each output is summed in the order of its inputs, in a lane of its own, so its
// bits depend neither on the other tokens nor on the thread.
//
// A pass of few tokens is bound by reading the weights. They are prefetched at an even pace while
// the arithmetic runs, so that the two overlap.
#pragma once

#include "matrix.h"
#include "threads.h"

#ifndef HINT
#define HINT 3
#endif
#ifndef RUN_
#define RUN_ 128
#endif
#ifndef AHEAD_
#define AHEAD_ 4096
#endif
constexpr Int CACHE_LINE = 64;
constexpr int TILE_TOKENS = REGISTERS == 32 ? 12 : 6;  // with two registers of sums for each

// A strip of float weights times some tokens. Attention's products have this form too.
struct StripProduct {
    const char* weights;  // [inputs, STRIP]
    Int weight_stride;    // in bytes
    const float* x;       // [block, tokens, BLOCK]
    Int tokens;
    Int inputs;
    float* sums;          // [tokens, PANEL], of which STRIP are written
    bool accumulate;      // whether the sums go on from what they hold
    const char* ahead;    // what to prefetch meanwhile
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
        do {
            __builtin_prefetch(ahead, 0, HINT);
            if (STRIP * float_bytes(STORAGE) > CACHE_LINE) __builtin_prefetch(ahead + CACHE_LINE, 0, HINT);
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
INLINE void multiply_tile_of(Int tokens, const StripProduct& p, Int first, const char* ahead, Int pace) {
    if (tokens == TOKENS) multiply_tile<STORAGE, TOKENS>(p, first, ahead, pace);
    else if constexpr (TOKENS > 1) multiply_tile_of<STORAGE, TOKENS - 1>(tokens, p, first, ahead, pace);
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
static void multiply_floats(const char* weights, const float* x, Int tokens, Int inputs, float* sums) {
    constexpr Int RUN = RUN_;  // inputs whose weights stay in the first-level cache for all tiles
    constexpr Int STRIDE = STRIP * float_bytes(STORAGE);
    for (Int strip = 0; strip < PANEL; strip += STRIP)
        for (Int done = 0; done < inputs; done += RUN) {
            Int count = smaller(RUN, inputs - done);
            multiply_strip<STORAGE>({
                .weights = weights,
                .weight_stride = STRIDE,
                .x = x + done * tokens,
                .tokens = tokens,
                .inputs = count,
                .sums = sums + strip,
                .accumulate = done > 0,
                .ahead = weights + (tokens > TILE_TOKENS ? RUN * STRIDE : AHEAD_),
                .ahead_bytes = count * STRIDE,
            });
            weights += count * STRIDE;
        }
}

// Here the weights of a block stay in registers while the tokens go by.
template <Int STORAGE>
static void multiply_quantized(const char* tile, const QuantizedBlock* x, Int tokens, Int blocks,
                               float* sums) {
    constexpr int VECTORS = REGISTERS / 16;
    constexpr Int AHEAD = AHEAD_;
    constexpr Int TILE_BYTES = tile_bytes(STORAGE);
    memset(sums, 0, tokens * PANEL * sizeof(float));
    for (Int block = 0; block < blocks; block++, tile += TILE_BYTES, x += tokens) {
        UNROLL for (Int line = 0; line < TILE_BYTES; line += CACHE_LINE)
            __builtin_prefetch(tile + AHEAD + line, 0, HINT);
        for (Int first = 0; first < PANEL; first += VECTORS * LANES) {
            Ints weights[VECTORS][STEPS];
            Floats scales[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                Int output = first + v * LANES;
                scales[v] = load_float16(tile + tile_value_bytes(STORAGE) + output * 2);
                UNROLL for (int step = 0; step < STEPS; step++) {
                    int stored_step = STORAGE == INT8 ? step : step % (STEPS / 2);
                    Ints bytes = load<Ints>(tile + (stored_step * PANEL + output) * 4);
                    if (STORAGE == INT4) bytes = (step == stored_step ? bytes : bytes >> 4) & 0x0f0f0f0f;
                    weights[v][step] = bytes;
                }
            }
            for (Int t = 0; t < tokens; t++) {
                const QuantizedBlock& input = x[t];
                Floats results[VECTORS];
                float* out = sums + t * PANEL + first;
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Ints dots = STORAGE == INT8
                        ? dot_int8((INT8_BIAS ? input.int8_start : 0) + Ints{}, weights[v], input.values)
                        : dot_int4(input.int4_start + Ints{}, weights[v], input.values);
                    Floats products = __builtin_convertvector(dots, Floats);
                    results[v] = multiply_add(products, scales[v] * input.scale, load(out + v * LANES));
                }
                UNROLL for (int v = 0; v < VECTORS; v++) store(out + v * LANES, results[v]);
            }
        }
    }
}

// sums [tokens of the group, PANEL] = x W' + bias, for one panel of W.
static void multiply_panel(const Matrix& w, Int panel, const Activations& x, Int group, float* sums) {
    const char* weights = w.panel(panel);
    const float* floats = (const float*)x.at(group * GROUP, 0);
    const QuantizedBlock* blocks = (const QuantizedBlock*)floats;
    Int tokens = x.group_size(group);
    switch (w.storage) {
        case FLOAT32: multiply_floats<FLOAT32>(weights, floats, tokens, w.inputs, sums); break;
        case FLOAT16: multiply_floats<FLOAT16>(weights, floats, tokens, w.inputs, sums); break;
        case BFLOAT16: multiply_floats<BFLOAT16>(weights, floats, tokens, w.inputs, sums); break;
        case INT8: multiply_quantized<INT8>(weights, blocks, tokens, w.inputs / BLOCK, sums); break;
        case INT4: multiply_quantized<INT4>(weights, blocks, tokens, w.inputs / BLOCK, sums); break;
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
static void product(Worker& worker, const Matrix* matrices, int count, const Activations& x, float* y,
                    Writing writing) {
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

// y = silu(x gate') * (x up'), written as the input of the next product.
static void gated_product(Worker& worker, const Matrix& gate, const Matrix& up, const Activations& x,
                          const Activations& y) {
    worker.share(x.groups() * gate.panels(), [&](Int item) {
        Int group = item / gate.panels();
        Int panel = item % gate.panels();
        alignas(CACHE_LINE) float gates[GROUP * PANEL];
        alignas(CACHE_LINE) float ups[GROUP * PANEL];
        multiply_panel(gate, panel, x, group, gates);
        multiply_panel(up, panel, x, group, ups);
        Int tokens = x.group_size(group);
        for (Int i = 0; i < tokens * PANEL; i += LANES) {
            Floats gated = load(gates + i);
            store(ups + i, gated / (1 + exponential(-gated)) * load(ups + i));
        }
        for (Int t = 0; t < tokens; t++) y.put_block(group * GROUP + t, panel, ups + t * PANEL);
    });
}
