// All that differs between instruction sets. The other files describe each algorithm once.
//
// The kernel is built without contraction, and sums across lanes go by blocks of 32 in a fixed
// order. So every instruction set with a fused multiply-add computes the same bits.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define USE_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define USE_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#define USE_NEON
#include <arm_neon.h>
#endif

#define INLINE_METHOD inline __attribute__((always_inline))
#define INLINE static INLINE_METHOD
#define UNROLL _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")

using Int = int64_t;

#if defined(USE_AVX512)
constexpr int LANES = 16;
constexpr int REGISTERS = 32;
#elif defined(USE_AVX2)
constexpr int LANES = 8;
constexpr int REGISTERS = 16;
#elif defined(USE_NEON)
constexpr int LANES = 4;
constexpr int REGISTERS = 32;
#else
constexpr int LANES = 4;
constexpr int REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float* to, Floats vector) { memcpy(to, &vector, sizeof vector); }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints a) { return __builtin_convertvector(a, Floats); }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Int smaller(Int a, Int b) { return a < b ? a : b; }
INLINE Int larger(Int a, Int b) { return a > b ? a : b; }
INLINE Int divide_up(Int a, Int b) { return (a + b - 1) / b; }

constexpr Int CACHE_LINE = 64;
constexpr Int PREFETCH_DISTANCE = 8192;  // in bytes

// Into the second-level cache, which takes more requests at once than the first.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Each instruction set defines:
//   multiply_add(a, b, c)      a * b + c
//   load_float16(from)         LANES float16 values, widened
//   load_quads(from, stride)   four floats from each of LANES / 4 places
//   zip_low, zip_high          interleave two vectors, within each quad
//   store_int8(to, values)     narrows values that fit
//   relax()                    a hint inside a spin loop

#if defined(USE_AVX512)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Floats zip_low(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }
INLINE void relax() { _mm_pause(); }

INLINE Floats load_quads(const float* from, Int stride) {
    __m512 quads = _mm512_castps128_ps512(_mm_loadu_ps(from));
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps(from + stride), 1);
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(quads, _mm_loadu_ps(from + 3 * stride), 3);
}

INLINE void store_int8(int8_t* to, Ints values) {
    _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8((__m512i)values));
}

INLINE Ints byte_pairs(Ints a, Ints b) {
    return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE Ints short_pairs(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Ints magnitudes(Ints a) { return (Ints)_mm512_abs_epi8((__m512i)a); }

INLINE Ints times_sign(Ints a, Ints signs) {
    __mmask64 negative = _mm512_movepi8_mask((__m512i)signs);
    return (Ints)_mm512_mask_sub_epi8((__m512i)a, negative, __m512i{}, (__m512i)a);
}

#ifdef __AVX512VNNI__
#define USE_VNNI
#define INSTRUCTION_SET "avx512-vnni"
INLINE Ints byte_quads(Ints sum, Ints a, Ints b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}
#else
#define INSTRUCTION_SET "avx512"
#endif

#elif defined(USE_AVX2)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Floats zip_low(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }
INLINE void relax() { _mm_pause(); }

INLINE Floats load_quads(const float* from, Int stride) {
    __m256 quads = _mm256_castps128_ps256(_mm_loadu_ps(from));
    return _mm256_insertf128_ps(quads, _mm_loadu_ps(from + stride), 1);
}

INLINE void store_int8(int8_t* to, Ints values) {
    __m128i low = _mm256_castsi256_si128((__m256i)values);
    __m128i shorts = _mm_packs_epi32(low, _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}

INLINE Ints byte_pairs(Ints a, Ints b) {
    return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints short_pairs(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Ints magnitudes(Ints a) { return (Ints)_mm256_abs_epi8((__m256i)a); }
INLINE Ints times_sign(Ints a, Ints b) { return (Ints)_mm256_sign_epi8((__m256i)a, (__m256i)b); }

#ifdef __AVXVNNI__
#define USE_VNNI
#define INSTRUCTION_SET "avx2-vnni"
INLINE Ints byte_quads(Ints sum, Ints a, Ints b) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}
#else
#define INSTRUCTION_SET "avx2"
#endif

#elif defined(USE_NEON)

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Floats load_quads(const float* from, Int) { return load(from); }
INLINE Floats zip_low(Floats a, Floats b) { return vzip1q_f32(a, b); }
INLINE Floats zip_high(Floats a, Floats b) { return vzip2q_f32(a, b); }
INLINE void relax() { asm volatile("yield"); }

INLINE void store_int8(int8_t* to, Ints values) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = values[lane];
}

#ifdef __ARM_FEATURE_DOTPROD
#define INSTRUCTION_SET "neon-dotprod"
INLINE Ints byte_quads(Ints sum, Ints a, Ints b) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#else
#define INSTRUCTION_SET "neon"
INLINE Ints byte_quads(Ints sum, Ints a, Ints b) {
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
    int16x8_t high = vmull_high_s8((int8x16_t)a, (int8x16_t)b);
    return (Ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(low, high));
}
#endif

#else

#define INSTRUCTION_SET "portable"
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats load_quads(const float* from, Int) { return load(from); }
INLINE Floats zip_low(Floats a, Floats b) { return Floats{a[0], b[0], a[1], b[1]}; }
INLINE Floats zip_high(Floats a, Floats b) { return Floats{a[2], b[2], a[3], b[3]}; }
INLINE void relax() {}

// A float32 with the same exponent and mantissa bits is 2^112 times too small.
INLINE Floats load_float16(const void* from) {
    typedef int16_t Halves __attribute__((vector_size(2 * LANES)));
    Bits bits = (Bits) __builtin_convertvector(load<Halves>(from), Ints);
    return (Floats)((bits << 13) & 0x8fffe000) * 0x1p112f;
}

INLINE void store_int8(int8_t* to, Ints values) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = values[lane];
}

INLINE Ints byte_quads(Ints sum, Ints a, Ints b) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += ((Ints)((Bits)a << shift) >> 24) * ((Ints)((Bits)b << shift) >> 24);
    return sum;
}

#endif

#ifdef USE_VNNI
constexpr int INT8_BIAS = 128;  // VNNI multiplies unsigned bytes with signed ones
#else
constexpr int INT8_BIAS = 0;
#endif

// The first and third byte of each quad, and the second and fourth, in 16 bits each.
INLINE Ints even_bytes(Ints quads) { return (Ints)((Shorts)((Bits)quads << 8) >> 8); }
INLINE Ints odd_bytes(Ints quads) { return (Ints)((Shorts)quads >> 8); }

// A step adds, in each lane, the products of four weights with four inputs. In int8 the weights are
// signed values plus INT8_BIAS. Narrow ones have up to six bits and no sign. Their steps begin from
// `narrow_start`, with the sums for a quad's first and second pair, and end in `narrow_total`.
#if (defined(USE_AVX512) || defined(USE_AVX2)) && !defined(USE_VNNI)

constexpr bool SUMS_PAIRS = true;  // products are summed in pairs, and not in quads

INLINE Ints add_pairs(Ints a) { return short_pairs(a, (Ints)(Shorts{} + 1)); }
INLINE Ints int16_step(Ints sum, Ints weights, Ints inputs) {
    return sum + short_pairs(weights, inputs);
}

// Pairs of products are summed in 16 bits, which unsigned weights up to 255 would overflow.
INLINE Ints int8_step(Ints sum, Ints weights, Ints inputs) {
    return sum + add_pairs(byte_pairs(magnitudes(weights), times_sign(inputs, weights)));
}

// These sums wrap around, so only their totals must fit in 16 bits. Those of 16 products of at most
// 16 * 127 do, and those of 8 products of at most 32 * 127.
INLINE Ints narrow_step(Ints sum, Ints weights, Ints inputs) {
    typedef uint16_t Wrapping __attribute__((vector_size(4 * LANES)));
    return (Ints)((Wrapping)sum + (Wrapping)byte_pairs(weights, inputs));
}

INLINE int32_t narrow_start(uint16_t first, uint32_t second) { return first | second << 16; }
INLINE Ints narrow_total(Ints sum) { return add_pairs(sum); }

// Keeps GCC from reordering a chain of sums, with which it runs out of registers.
INLINE Ints in_order(Ints sum) {
    asm("" : "+v"(sum));
    return sum;
}

#else

constexpr bool SUMS_PAIRS = false;

Ints int16_step(Ints sum, Ints weights, Ints inputs);  // only for sums of pairs
INLINE Ints int8_step(Ints sum, Ints weights, Ints inputs) {
    return byte_quads(sum, weights, inputs);
}
INLINE Ints narrow_step(Ints sum, Ints weights, Ints inputs) {
    return byte_quads(sum, weights, inputs);
}
INLINE int32_t narrow_start(uint32_t first, uint32_t second) { return first + second; }
INLINE Ints narrow_total(Ints sum) { return sum; }
INLINE Ints in_order(Ints sum) { return sum; }

#endif
