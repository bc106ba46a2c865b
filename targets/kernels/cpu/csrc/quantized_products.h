// Products of a panel of quantized weights. Within a block they are exact integers, and the blocks
// are added up in order, so every path here gives the same bits.
#pragma once

#include "tiles.h"

// AMD's processors, which alone have SSE4a, stream faster into the first-level cache.
INLINE void prefetch_weights(const char* address) {
#ifdef __SSE4A__
    __builtin_prefetch(address + PREFETCH_DISTANCE);
#else
    prefetch(address + PREFETCH_DISTANCE);
#endif
}

// For one block of a panel: the scales, and then Q6_K's second scales or what is added to a weight.
using BlockScales = Floats[2][BLOCK_VECTORS];

// Products take the codes less this. The centring lets sums of five or six bits fit in 16.
template <class F>
constexpr int CENTRE = F::ID == Q4_K ? 0 : 1 << (F::BITS - 1);

template <class F>
INLINE void load_scales(BlockScales* scales, Tile<F> tile) {
    using Multiples = typename Tile<F>::Multiples;
    if constexpr (!F::IS_K) {
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            scales[0][0][v] = load_float16(tile.factor(0, v * LANES));
    } else {
        ROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            Floats factor = load_float16(tile.factor(0, v * LANES));
            Floats second_factor = factor;
            if (F::HAS_MINIMUM) second_factor = -load_float16(tile.factor(1, v * LANES));
            Bits words[4];
            UNROLL for (int i = 0; i < Multiples::WORDS; i++)
                words[i] = load<Bits>(tile.multiples(i, v * LANES));
            Multiples::expand(words);
            auto multiple = [&](int i) {
                return to_floats((Ints)(words[i / 4] << (24 - i % 4 * 8)) >> 24);
            };
            UNROLL for (int block = 0; block < F::BLOCKS; block++) {
                Floats scale = factor * multiple(2 * block);
                Floats second = second_factor * multiple(2 * block + 1);
                if (F::HAS_MINIMUM && CENTRE<F>) second += scale * float(CENTRE<F>);
                scales[block][0][v] = scale;
                scales[block][1][v] = second;
            }
        }
    }
}

// One block's codes for VECTORS vectors of outputs, which are unpacked once for all tokens.
//
// Without VNNI, the signs of int8 weights cost as much as their products. So for more than a FEW
// tokens they are widened to 16 bits.
template <class F, int VECTORS, bool FEW>
struct Unpacked {
    static constexpr bool IN_SHORTS = SUMS_PAIRS && F::BITS == 8 && !FEW;
    static constexpr int ROWS = IN_SHORTS ? 2 * STEPS : STEPS;
    Ints rows[ROWS][VECTORS];

    // The loads are volatile to keep their order: hardware prefetches only what is read in order.
    INLINE_METHOD Unpacked(const char* codes) {
        using Codes = typename Tile<F>::Codes;
        auto* stored = (const volatile Bits*)codes;
        UNROLL for (int first = 0; first < VECTORS; first += SLICE_VECTORS) {
            Bits words[SLICE_VECTORS][STEPS];
            UNROLL for (int i = 0; i < Codes::WORDS * SLICE_VECTORS; i++) {
                if (FEW && i * sizeof(Bits) % CACHE_LINE == 0)
                    prefetch_weights((const char*)stored);
                words[i % SLICE_VECTORS][i / SLICE_VECTORS] = *stored++;
            }
            UNROLL for (int v = 0; v < SLICE_VECTORS; v++) {
                Codes::expand(words[v]);
                UNROLL for (int step = 0; step < STEPS; step++) {
                    Ints quads = (Ints)words[v][step];
                    rows[step][first + v] = IN_SHORTS ? even_bytes(quads) : quads;
                    if constexpr (IN_SHORTS) rows[STEPS + step][first + v] = odd_bytes(quads);
                }
            }
        }
    }

    // What does not fit the registers is loaded once for the tokens that go together.
    INLINE_METHOD Ints weights(int row, int v) const {
        if constexpr (ROWS * VECTORS > REGISTERS / 2) return *(const volatile Ints*)&rows[row][v];
        return rows[row][v];
    }

    INLINE Ints start(const QuantizedBlock& x, int part) {
        if (F::BITS == 8) return (INT8_BIAS ? x.int8_start : 0) + Ints{};
        return (CENTRE<F> ? x.starts[F::BITS - 4 + part] : 0) + Ints{};
    }

    INLINE Ints inputs(const QuantizedBlock& x, int row) {
        if constexpr (IN_SHORTS) return x.pairs[row] + Ints{};
        return load<int32_t>(x.values + 4 * row) + Ints{};
    }

    INLINE Ints step(Ints sum, Ints weights, Ints inputs) {
        if constexpr (IN_SHORTS) return int16_step(sum, weights, inputs);
        return F::BITS == 8 ? int8_step(sum, weights, inputs) : narrow_step(sum, weights, inputs);
    }

    // Adds the products of TOKENS tokens to their sums, from vector `first` of the panel on.
    template <int TOKENS>
    INLINE_METHOD void multiply(const BlockScales& scales, int first, const QuantizedBlock* x,
                                float* sums) const {
        Floats totals[TOKENS][VECTORS];
        UNROLL for (int part = 0; part < F::PARTS; part++) {
            Ints dots[TOKENS][VECTORS];
            UNROLL for (int t = 0; t < TOKENS; t++)
                UNROLL for (int v = 0; v < VECTORS; v++) dots[t][v] = start(x[t], part);
            UNROLL for (int i = 0; i < ROWS / F::PARTS; i++) {
                int row = part * ROWS / F::PARTS + i;
                Ints quads[TOKENS];
                UNROLL for (int t = 0; t < TOKENS; t++) quads[t] = inputs(x[t], row);
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Ints own = weights(row, v);
                    UNROLL for (int t = 0; t < TOKENS; t++)
                        dots[t][v] = in_order(step(dots[t][v], own, quads[t]));
                }
            }
            UNROLL for (int t = 0; t < TOKENS; t++)
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    Floats dot = to_floats(F::BITS == 8 ? dots[t][v] : narrow_total(dots[t][v]));
                    Floats scale = scales[part][first + v];
                    totals[t][v] = part ? multiply_add(dot, scale, totals[t][v]) : dot * scale;
                }
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            Floats input_scale = splat(x[t].scale);
            Floats input_sum = splat(x[t].sum);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                Floats total = totals[t][v];
                if (F::HAS_MINIMUM) total = multiply_add(scales[1][first + v], input_sum, total);
                float* out = sums + t * PANEL + (first + v) * LANES;
                store(out, multiply_add(total, input_scale, load(out)));
            }
        }
    }
};

// The processor drops the prefetches of a long burst. So each goes with a load if there are FEW
// tokens, and otherwise they are spread over the tokens.
template <class F, bool FEW>
__attribute__((noinline)) static void multiply_tiles(Tile<F> tile, Int tiles,
                                                     const QuantizedBlock* x, Int tokens,
                                                     float* __restrict sums) {
    constexpr int VECTORS = SUMS_PAIRS && !FEW ? BLOCK_VECTORS : SLICE_VECTORS;
    constexpr int TOGETHER = FEW ? 1 : SUMS_PAIRS || REGISTERS < 32 ? 2 : 4;  // tokens
    Int pace = tile.BLOCK_BYTES / (BLOCK_VECTORS / VECTORS * tokens) + 1;  // in bytes for a token
    for (; tiles > 0; tiles--, tile.start += tile.BYTES) {
        UNROLL for (Int i = 0; i < PANEL * F::SCALE_BYTES; i += CACHE_LINE)
            prefetch_weights(tile.start + i);
        BlockScales scales[F::BLOCKS];
        load_scales(scales, tile);
        ROLLED for (Int block = 0; block < F::BLOCKS; block++, x += tokens) {
            const char* fetched = tile.codes(block, 0, 0);
            const char* due = fetched - CACHE_LINE;
            const char* last = due + tile.BLOCK_BYTES;
            auto keep_pace = [&](Int count) {
                due += count * pace;
                for (; !FEW && fetched <= due && fetched <= last; fetched += CACHE_LINE)
                    prefetch_weights(fetched);
            };
            const BlockScales& own = scales[block];
            UNROLL for (int first = 0; first < BLOCK_VECTORS; first += VECTORS) {
                Unpacked<F, VECTORS, FEW> codes(tile.codes(block, 0, first * LANES));
                Int t = 0;
                ROLLED for (; t + TOGETHER <= tokens; t += TOGETHER) {
                    keep_pace(TOGETHER);
                    codes.template multiply<TOGETHER>(own, first, x + t, sums + t * PANEL);
                }
                ROLLED for (; !FEW && t < tokens; t++) {
                    keep_pace(1);
                    codes.template multiply<1>(own, first, x + t, sums + t * PANEL);
                }
            }
        }
    }
}

template <class F>
static void multiply_quantized(Tile<F> first, Int inputs, const QuantizedBlock* x, Int tokens,
                               float* sums) {
    memset(sums, 0, tokens * PANEL * sizeof(float));
    if (tokens < 4) multiply_tiles<F, true>(first, inputs / F::WIDTH, x, tokens, sums);
    else multiply_tiles<F, false>(first, inputs / F::WIDTH, x, tokens, sums);
}
