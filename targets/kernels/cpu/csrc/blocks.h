// Arithmetic on blocks of 32 floats, and the layout in which products read their inputs.
#pragma once

#include "vectors.h"

constexpr Int BLOCK = 32;
constexpr int BLOCK_VECTORS = BLOCK / LANES;
constexpr Int FLOAT_BYTES = sizeof(float);

// Adding this to a float of modest size rounds it to a whole number, which lands in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// Combines a block's values by halves, which is the same order for every vector width.
template <class Value, class Combine>
INLINE Value fold(const void* block, Combine combine) {
    typedef Value Quad __attribute__((vector_size(16)));
    Quad quads[BLOCK / 4];
    memcpy(quads, block, sizeof quads);
    UNROLL for (int half = BLOCK / 8; half > 0; half /= 2)
        UNROLL for (int i = 0; i < half; i++) quads[i] = combine(quads[i], quads[i + half]);
    Quad quad = quads[0];
    return combine(combine(Value(quad[0]), Value(quad[2])),
                   combine(Value(quad[1]), Value(quad[3])));
}

template <class Value>
INLINE Value block_sum(const void* block) {
    return fold<Value>(block, [](auto a, auto b) { return a + b; });
}

template <class Value>
INLINE Value block_max(const void* block) {
    return fold<Value>(block, [](auto a, auto b) { return a > b ? a : b; });
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where eight Taylor terms are exact to float32.
// It is zero below -60, which keeps slow denormals out of later products.
INLINE Floats exponential(Floats x) {
    Floats bounded = smaller(splat(87), x);
    Floats rounded = multiply_add(bounded, splat(1.44269504f), splat(ROUNDER));
    Floats n = rounded - ROUNDER;
    Floats r = multiply_add(n, splat(-0.693359375f), bounded);
    r = multiply_add(n, splat(2.12194440e-4f), r);
    constexpr float TERMS[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    Floats series = splat(1.f / 5040);
    UNROLL for (float term : TERMS) series = multiply_add(series, r, splat(term));
    Floats power = (Floats)(((Bits)rounded + 127) << 23);
    return x < -60 ? Floats{} : series * power;
}

// y = x * factor, for a block or the `left` floats that are left.
INLINE void scale_block(const float* x, float factor, Int left, float* y) {
    if (left < BLOCK) {
        for (Int i = 0; i < left; i++) y[i] = x[i] * factor;
        return;
    }
    UNROLL for (Int i = 0; i < BLOCK; i += LANES) store(y + i, load(x + i) * factor);
}

INLINE float dot(const float* a, const float* b, Int width) {
    Floats sums[BLOCK_VECTORS] = {};
    auto add = [&](const float* a, const float* b) {
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++)
            sums[v] = multiply_add(load(a + v * LANES), load(b + v * LANES), sums[v]);
    };
    Int whole = width / BLOCK * BLOCK;
    for (Int i = 0; i < whole; i += BLOCK) add(a + i, b + i);
    if (whole < width) {
        float rest[2][BLOCK] = {};
        memcpy(rest[0], a + whole, (width - whole) * sizeof(float));
        memcpy(rest[1], b + whole, (width - whole) * sizeof(float));
        add(rest[0], rest[1]);
    }
    return block_sum<float>(sums);
}

// `y` may be `x`.
static void rms_norm(const float* x, const float* weight, Int width, float epsilon, float* y) {
    float scale = 1 / __builtin_sqrtf(dot(x, x, width) / width + epsilon);
    for (Int i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

// 32 inputs of one token, as multiples of `scale` from -127 to 127.
struct QuantizedBlock {
    int8_t values[BLOCK];
    float scale;
    float sum;  // of the values
    // These cancel the bias with which weights are stored: in 8 bits, and then in 4, in 5, and in 6
    // for either half of the block.
    int32_t int8_start;
    int32_t starts[4];
    int32_t pairs[SUMS_PAIRS ? BLOCK / 2 : 1];  // the values' `even_bytes`, and then `odd_bytes`
};

// The largest magnitude in a block. They are compared as integers, so that a NaN wins.
INLINE float block_peak(const float* x) {
    Ints bits[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) bits[v] = load<Ints>(x + v * LANES) & 0x7fffffff;
    int32_t peak = block_max<int32_t>(bits);
    return load<float>(&peak);
}

__attribute__((noinline)) static void quantize(const float* x, QuantizedBlock& block) {
    float peak = block_peak(x);
    float factor = peak > 1e-30f ? 127 / peak : 0;
    Ints values[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        Floats rounded = load(x + v * LANES) * factor + ROUNDER;
        values[v] = (Ints)((Bits)rounded - (Bits)splat(ROUNDER));
        store_int8(block.values + v * LANES, values[v]);
    }
    uint32_t sums[2][2] = {};  // for either half of the block, and either pair of a quad
    typedef uint32_t Quad __attribute__((vector_size(16)));
    Quad quads[2][4];
    memcpy(quads, values, sizeof quads);
    UNROLL for (int half = 0; half < 2; half++) {
        Quad quad = quads[half][0] + quads[half][1] + quads[half][2] + quads[half][3];
        UNROLL for (int i = 0; i < 4; i++) sums[half][i / 2] += quad[i];
        block.starts[2 + half] = narrow_start(-32 * sums[half][0], -32 * sums[half][1]);
    }
    uint32_t first = sums[0][0] + sums[1][0];
    uint32_t second = sums[0][1] + sums[1][1];
    block.starts[0] = narrow_start(-8 * first, -8 * second);
    block.starts[1] = narrow_start(-16 * first, -16 * second);
    block.int8_start = -INT8_BIAS * (first + second);
    block.sum = int32_t(first + second);
    block.scale = peak / 127;
    if constexpr (SUMS_PAIRS) {
        Ints bytes = {};
        memcpy(&bytes, block.values, smaller(BLOCK, sizeof bytes));
        Ints halves[] = {even_bytes(bytes), odd_bytes(bytes)};
        for (int i = 0; i < 2; i++) memcpy(block.pairs + i * BLOCK / 4, halves + i, BLOCK);
    }
}

// So many tokens share one read of the weights. Their inputs stay in the cache meanwhile.
constexpr Int GROUP = 96;

// The input of a product: [group, block, token of the group], of 32 floats or a QuantizedBlock.
struct Activations {
    char* data;
    Int tokens;
    Int width;
    bool quantized;

    static Int bytes(Int tokens, Int width) {
        return tokens * divide_up(width, BLOCK) * BLOCK * sizeof(float);
    }

    Int groups() const { return divide_up(tokens, GROUP); }
    Int group_size(Int group) const { return smaller(GROUP, tokens - group * GROUP); }

    char* at(Int token, Int block) const {
        Int group = token / GROUP;
        Int index = group * GROUP * divide_up(width, BLOCK) + block * group_size(group);
        Int size = quantized ? sizeof(QuantizedBlock) : BLOCK * sizeof(float);
        return data + (index + token % GROUP) * size;
    }

    void put_block(Int token, Int block, const float* values) const {
        if (quantized) quantize(values, *(QuantizedBlock*)at(token, block));
        else memcpy(at(token, block), values, BLOCK * sizeof(float));
    }

    // Only floats can have a width that is not a multiple of the block.
    void put_row(Int token, const float* row) const {
        Int whole = width / BLOCK;
        for (Int block = 0; block < whole; block++) put_block(token, block, row + block * BLOCK);
        if (width % BLOCK)
            memcpy(at(token, whole), row + whole * BLOCK, width % BLOCK * sizeof(float));
    }
};
