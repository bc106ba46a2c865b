// The block formats of quantized weights, and how GGUF lays out each one's bytes.
#pragma once

#include "blocks.h"

// INT8 is GGUF's Q8_0, and INT4 its Q4_0.
enum Storage : Int { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, Q5_0, Q4_K, Q5_K, Q6_K };

// A weight is scale * (code - ZERO), less a minimum in Q4_K and Q5_K. In the plain formats a block
// has a scale in float16. In the K formats eight blocks share such a factor, and each has two small
// multiples: of the scale's and the minimum's factors, or in Q6_K for the scale of either half.
template <Int STORAGE>
struct Format {
    static constexpr Int ID = STORAGE;
    static constexpr bool IS_K = STORAGE >= Q4_K;
    static constexpr bool HAS_MINIMUM = STORAGE == Q4_K || STORAGE == Q5_K;
    static constexpr int BITS = STORAGE == INT8                      ? 8
                                : STORAGE == Q6_K                    ? 6
                                : STORAGE == Q5_0 || STORAGE == Q5_K ? 5
                                                                     : 4;
    static constexpr int ZERO = HAS_MINIMUM ? 0 : 1 << (BITS - 1);
    static constexpr int PARTS = STORAGE == Q6_K ? 2 : 1;  // of a block, with a scale each
    static constexpr int BLOCKS = IS_K ? 8 : 1;            // in a superblock
    static constexpr int FACTORS = HAS_MINIMUM ? 2 : 1;
    static constexpr int MULTIPLE_BITS = !IS_K ? 0 : HAS_MINIMUM ? 6 : 8;
    static constexpr Int SCALE_BYTES = 2 * FACTORS + 2 * MULTIPLE_BITS;
    static constexpr Int BYTES = SCALE_BYTES + BLOCKS * BLOCK * BITS / 8;
    static constexpr Int WIDTH = BLOCKS * BLOCK;
};

// Returns `body(Format<storage>())`.
template <Int STORAGE = INT8, class Body>
INLINE auto with_format(Int storage, Body body) {
    if constexpr (STORAGE < Q6_K)
        if (storage != STORAGE) return with_format<STORAGE + 1>(storage, body);
    return body(Format<STORAGE>());
}

static float read_float(const void* from, Int storage) {
    if (storage == FLOAT32) return load<float>(from);
    Bits first = {load<uint16_t>(from)};
    return storage == FLOAT16 ? load_float16(&first)[0] : ((Floats)(first << 16))[0];
}

// The weights of one output that share their factors, with a byte for every number.
template <class F>
struct Superblock {
    uint16_t factors[2];
    int8_t multiples[F::BLOCKS][2];
    uint8_t codes[F::BLOCKS][BLOCK];

    // From GGUF's bytes.
    void read(const uint8_t* __restrict from) {
        if constexpr (F::ID == Q6_K) read_q6_k(from);
        else if constexpr (F::IS_K) read_q4_k_or_q5_k(from);
        else read_plain(from);
    }

    // The scale, Q5_0's fifth bits, and bytes that hold code i below code i + 16.
    void read_plain(const uint8_t* __restrict from) {
        memcpy(factors, from, 2);
        const uint8_t* last = from + F::BYTES - BLOCK / 2;
        for (int i = 0; i < BLOCK / 2; i++) {
            codes[0][i] = F::BITS == 8 ? from[2 + i] ^ 128 : last[i] & 15;
            codes[0][i + BLOCK / 2] = F::BITS == 8 ? last[i] ^ 128 : last[i] >> 4;
        }
        uint32_t fifths = F::BITS == 5 ? load<uint32_t>(from + 2) : 0;
        for (int i = 0; i < BLOCK; i++) codes[0][i] |= (fifths >> i & 1) << 4;
    }

    // The factors, the multiples, Q5_K's fifth bits, and bytes that hold two blocks each. The later
    // four blocks' multiples have their top bits above those of the first four.
    void read_q4_k_or_q5_k(const uint8_t* __restrict from) {
        memcpy(factors, from, 4);
        for (int block = 0; block < 4; block++)
            for (int which = 0; which < 2; which++) {
                uint8_t early = from[4 + 4 * which + block];
                uint8_t late = from[12 + block] >> 4 * which & 15;
                multiples[block][which] = early & 63;
                multiples[block + 4][which] = late | early >> 6 << 4;
            }
        const uint8_t* fifths = from + F::SCALE_BYTES;
        const uint8_t* nibbles = from + F::BYTES - F::WIDTH / 2;
        UNROLL for (int block = 0; block < F::BLOCKS; block++)
            for (int i = 0; i < BLOCK; i += 8) {
                uint64_t eight = bit_fields(nibbles + block / 2 * BLOCK + i, block % 2, 4);
                if (F::BITS == 5) eight |= bit_fields(fifths + i, block, 1) << 4;
                memcpy(codes[block] + i, &eight, 8);
            }
    }

    // The codes' low four bits, their top two bits, the multiples and the factor.
    void read_q6_k(const uint8_t* __restrict from) {
        UNROLL for (int block = 0; block < F::BLOCKS; block++) {
            const uint8_t* nibbles = from + (block / 4 * 2 + block % 2) * BLOCK;
            const uint8_t* tops = from + F::WIDTH / 2 + block / 4 * BLOCK;
            for (int i = 0; i < BLOCK; i += 8) {
                uint64_t eight = bit_fields(nibbles + i, block / 2 % 2, 4);
                eight |= bit_fields(tops + i, block % 4, 2) << 4;
                memcpy(codes[block] + i, &eight, 8);
            }
        }
        memcpy(multiples, from + F::BYTES - F::SCALE_BYTES, sizeof multiples);
        memcpy(factors, from + F::BYTES - 2, 2);
    }

    // Field `index` of each of eight bytes, where a field has `bits` bits.
    static uint64_t bit_fields(const uint8_t* bytes, int index, int bits) {
        return load<uint64_t>(bytes) >> index * bits & ((1 << bits) - 1) * 0x0101010101010101u;
    }

    void dequantize(float* __restrict weights) const {
        float factor = read_float(factors, FLOAT16);
        float minimum_factor = F::HAS_MINIMUM ? read_float(factors + 1, FLOAT16) : 0;
        ROLLED for (int block = 0; block < F::BLOCKS; block++)
            for (int part = 0; part < F::PARTS; part++) {
                constexpr int SIZE = BLOCK / F::PARTS;
                float scale = F::IS_K ? factor * multiples[block][part] : factor;
                float minimum = F::HAS_MINIMUM ? minimum_factor * multiples[block][1] : 0;
                const uint8_t* from = codes[block] + part * SIZE;
                ROLLED for (int i = 0; i < SIZE; i++)
                    *weights++ = scale * (from[i] - F::ZERO) - minimum;
            }
    }
};

// A row of GGUF's bytes in float32.
template <class F>
static void dequantize_row(F, const uint8_t* from, Int inputs, float* row) {
    for (Int input = 0; input < inputs; input += F::WIDTH, from += F::BYTES) {
        Superblock<F> superblock;
        superblock.read(from);
        superblock.dequantize(row + input);
    }
}

INLINE float inverse_or_zero(float x) { return __builtin_fabsf(x) > 0x1p-128f ? 1 / x : 0; }

// These round a block as llama.cpp does, and return its scale.
INLINE float round_to_int8(const float* weights, int8_t* bytes) {
    constexpr float ALMOST_HALF = 0.5f - 0x1p-25f;  // adding it and truncating is roundf
    float scale = block_peak(weights) / 127;
    UNROLL for (Int i = 0; i < BLOCK; i += LANES) {
        Floats scaled = load(weights + i) * inverse_or_zero(scale);
        scaled += scaled < 0 ? splat(-ALMOST_HALF) : splat(ALMOST_HALF);
        store_int8(bytes + i, __builtin_convertvector(scaled, Ints));
    }
    return scale;
}

// The first weight of the largest magnitude becomes -8.
INLINE float round_to_int4(const float* weights, int8_t* bytes) {
    float peak = block_peak(weights);
    if (peak != peak) return peak;
    const float* extreme = weights;
    while (__builtin_fabsf(*extreme) < peak) extreme++;
    float scale = *extreme / -8;
    int8_t codes[BLOCK];
    UNROLL for (Int i = 0; i < BLOCK; i += LANES) {
        Floats scaled = load(weights + i) * inverse_or_zero(scale) + 8.5f;
        store_int8(codes + i, __builtin_convertvector(smaller(scaled, splat(15)), Ints));
    }
    for (Int i = 0; i < BLOCK / 2; i++) bytes[i] = codes[i] | codes[i + BLOCK / 2] << 4;
    return scale;
}
