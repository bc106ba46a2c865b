// Llama-shaped layers on a CPU, for a few tokens at a time. kernel.py mirrors the structs.
//
// A decoding pass is bound by reading the weights. They are stored in 16 bits where that is exact, in the order in
// which they are read, and are fetched ahead while the arithmetic runs, so the first few tokens share one read.
// All arithmetic is float32. Each product sums in one order, whatever the number of tokens or threads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>
#ifdef __F16C__
#include <immintrin.h>
#endif

using Int = int64_t;
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int LANES = 8, PANEL = 2 * LANES;
constexpr int TILE_ROWS = 6;     // with two vectors each, as many sums as AVX2 has registers for
constexpr int BLOCK_ROWS = 72;   // of a long input, so that they stay in the second-level cache
constexpr int AHEAD = 2048;      // bytes

enum Storage : Int { FLOAT32, FLOAT16, BFLOAT16 };

struct Matrix {
    const char* panels;  // [outputs / PANEL, inputs, PANEL]
    const float* bias;   // may be null
    Int outputs, inputs, storage;
};

struct Layer {
    const float *attention_norm, *beside_norm, *q_norm, *k_norm, *mlp_norm;  // the middle three may be null
    Matrix qkv, out, gate_up, down;
};

struct Stack {
    const Layer* layers;
    const float *final_norm, *frequencies;
    Int count, hidden, heads, kv_heads, width;
    double epsilon, rotary_scale;
};

struct Pass {             // as in cache.py
    float* cache;         // [rows, layers, 2, kv_heads, slots, width]
    const Int* starts;    // [rows]
    const bool* visible;  // [rows, fresh, scratch]
    Int slots, rows, fresh, scratch;
};

static Floats& at(float* p) { return *(Floats*)p; }
static Floats at(const float* p) { return *(const Floats*)p; }
static Floats splat(float x) { return x - Floats{}; }
static Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the Taylor series is exact to float32 after eight terms.
static Floats exp_lanes(Floats x) {
    Floats bounded = -larger(-larger(splat(-87), x), splat(-87));
    Floats n = (bounded * 1.44269504f + 12582912.f) - 12582912.f;  // rounds to a whole number
    Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f, sum = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) sum = sum * r + term;
    return x < -87 ? Floats{} : sum * (Floats)((__builtin_convertvector(n, Ints) + 127) << 23);
}

// One input's weights for one half of a panel. In bfloat16 the two halves are interleaved.
template <Int S>
static inline Floats widen(const char* weights, int half) {
    if (S == FLOAT32) return at((const float*)weights + half * LANES);
    if (S == BFLOAT16) return (Floats)(half ? *(const Ints*)weights & -65536 : *(const Ints*)weights << 16);
#ifdef __F16C__
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)weights + half));
#else  // a float32 with the same bits is 2^112 times too small
    Ints bits;
    for (int i = 0; i < LANES; i++) bits[i] = ((const int16_t*)weights)[half * LANES + i];
    return (Floats)((bits * 8192) & int32_t(0x8fffe000)) * 0x1p112f;
#endif
}

// ROWS tokens times one panel. Meanwhile it fetches from `ahead` on, `pace` bytes for each input.
template <Int S, int ROWS>
static void tile(const char* weights, const float* x, Int inputs, float* y, const char* ahead, Int pace) {
    Floats sums[ROWS][2] = {};
    for (Int k = 0; k < inputs; k++, weights += PANEL * (S == FLOAT32 ? 4 : 2), ahead += pace) {
        __builtin_prefetch(ahead);
        Floats low = widen<S>(weights, 0), high = widen<S>(weights, 1);
#pragma GCC unroll 8
        for (int m = 0; m < ROWS; m++) sums[m][0] += low * x[m * inputs + k], sums[m][1] += high * x[m * inputs + k];
    }
#pragma GCC unroll 8
    for (int m = 0; m < ROWS; m++) at(y + m * PANEL) = sums[m][0], at(y + m * PANEL + LANES) = sums[m][1];
}

template <Int S>
constexpr decltype(&tile<S, 1>) TILES[] = {tile<S, 1>, tile<S, 2>, tile<S, 3>, tile<S, 4>, tile<S, 5>, tile<S, 6>};

// y = x W' + bias, or y += that. Like all that follows, it is called by every thread and shares out its work.
static void product(const Matrix& w, const float* x, Int tokens, float* y, bool add) {
    auto tiles = w.storage == BFLOAT16 ? TILES<BFLOAT16> : w.storage == FLOAT16 ? TILES<FLOAT16> : TILES<FLOAT32>;
    Int stride = PANEL * (w.storage == FLOAT32 ? 4 : 2), size = stride * w.inputs;
    for (Int first = 0; first < tokens; first += BLOCK_ROWS) {
        Int rows = std::min<Int>(tokens - first, BLOCK_ROWS), parts = (rows + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp for schedule(static) nowait
        for (Int column = 0; column < w.outputs; column += PANEL) {
            const char* panel = w.panels + column / PANEL * size;
            for (Int part = 0; part < parts; part++) {
                Int begin = first + rows * part / parts, end = first + rows * (part + 1) / parts;
                // Several tiles read one panel, so they share the fetching of the next.
                const char* ahead = panel + AHEAD + size * (parts - 1 + part) / parts;
                float sums[TILE_ROWS][PANEL];
                tiles[end - begin - 1](panel, x + begin * w.inputs, w.inputs, *sums, ahead, (stride - 1) / parts + 1);
                Int columns = std::min<Int>(PANEL, w.outputs - column);
                for (Int m = begin; m < end; m++) {
                    float *__restrict to = y + m * w.outputs + column, *sum = sums[m - begin];
                    if (w.bias) for (Int j = 0; j < columns; j++) sum[j] += w.bias[column + j];
                    for (Int j = 0; j < columns; j++) to[j] = add ? to[j] + sum[j] : sum[j];
                }
            }
        }
    }
#pragma omp barrier
}

static void norm(const float* x, const float* weight, Int width, float epsilon, float* y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Int i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / std::sqrt(squares / width + epsilon);
    for (Int i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

// Rotates each token's queries and keys, and puts its keys and values into its slot.
static void place(const Stack& s, const Pass& p, Int layer, float* qkv, const float* rotation) {
    Int half = s.width / 2, heads = s.heads + 2 * s.kv_heads;
#pragma omp for
    for (Int token = 0; token < p.rows * p.fresh; token++) {
        Int row = token / p.fresh, slot = p.starts[row] + p.scratch - p.fresh + token % p.fresh;
        const float *cos = rotation + token * s.width, *sin = cos + half;
        for (Int head = 0; head < heads; head++) {
            float* x = qkv + (token * heads + head) * s.width;
            if (head < s.heads + s.kv_heads) {
                const float* weight = head < s.heads ? s.layers[layer].q_norm : s.layers[layer].k_norm;
                if (weight) norm(x, weight, s.width, s.epsilon, x);
                for (Int i = 0; i < half; i++) {
                    float a = x[i], b = x[half + i];
                    x[i] = a * cos[i] - b * sin[i], x[half + i] = b * cos[i] + a * sin[i];
                }
            }
            Int plane = (row * s.count + layer) * 2 * s.kv_heads + head - s.heads;
            if (head >= s.heads) std::copy_n(x, s.width, p.cache + (plane * p.slots + slot) * s.width);
        }
    }
}

// y[m] += sum over k of x[m * across + k * along] * w[k], for LANES values of m. It fetches a line for each k.
static inline void mix(const float* x, Int across, Int along, const float* w, Int count, float* y, const float* ahead) {
    Floats sums[LANES];
#pragma GCC unroll 8
    for (int m = 0; m < LANES; m++) sums[m] = at(y + m * LANES);
    for (Int k = 0; k < count; k++) {
        __builtin_prefetch(ahead + k * LANES);
#pragma GCC unroll 8
        for (int m = 0; m < LANES; m++) sums[m] += at(w + k * LANES) * x[m * across + k * along];
    }
#pragma GCC unroll 8
    for (int m = 0; m < LANES; m++) at(y + m * LANES) = sums[m];
}

// A lane for each query that shares the keys, so that softmax needs no step across lanes. Slots go by in runs.
static void attention(const Stack& s, const Pass& p, Int layer, const float* qkv, float* mixed) {
    constexpr Int RUN = 32;
    Int width = s.width, group = s.heads / s.kv_heads, queries = p.fresh * group, packs = (queries - 1) / LANES + 1;
    float query[width * LANES], sums[width * LANES], scores[RUN * LANES];
#pragma omp for schedule(dynamic)
    for (Int item = 0; item < p.rows * s.kv_heads * packs; item++) {
        Int row = item / packs / s.kv_heads, kv_head = item / packs % s.kv_heads, start = p.starts[row], end = 0;
        const float* keys = p.cache + ((row * s.count + layer) * 2 * s.kv_heads + kv_head) * p.slots * width;
        const float* values = keys + s.kv_heads * p.slots * width;
        Int tokens[LANES], heads[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            Int index = std::min(item % packs * LANES + lane, queries - 1);  // spare lanes repeat the last query
            tokens[lane] = row * p.fresh + index / group, heads[lane] = kv_head * group + index % group;
            const float* q = qkv + (tokens[lane] * (s.heads + 2 * s.kv_heads) + heads[lane]) * width;
            for (Int i = 0; i < width; i++) query[i * LANES + lane] = q[i] / std::sqrt(float(width));
            Int seen = p.scratch;
            while (seen && !p.visible[tokens[lane] * p.scratch + seen - 1]) seen--;
            end = std::max(end, start + seen);
        }
        Floats peak = splat(-1e30f), total = {};
        std::fill_n(sums, width * LANES, 0);
        for (Int first = 0; first < end; first += RUN) {
            Int count = std::min(RUN, end - first);
            std::fill_n(scores, RUN * LANES, 0);
            for (Int i = 0; i < count; i += LANES) {  // `slots` is a multiple of LANES
                Int offset = (first + i) * width;
                mix(keys + offset, width, 1, query, width, scores + i * LANES, values + offset);
            }
            for (Int slot = std::max(first, start); slot < first + count; slot++)
                for (int lane = 0; lane < LANES; lane++)
                    if (!p.visible[tokens[lane] * p.scratch + slot - start])
                        scores[(slot - first) * LANES + lane] = -INFINITY;
            Floats before = peak;
            for (Int i = 0; i < count; i++) peak = larger(peak, at(scores + i * LANES));
            Floats shrink = exp_lanes(before - peak);
            total *= shrink;
            for (Int i = 0; i < count; i++) total += at(scores + i * LANES) = exp_lanes(at(scores + i * LANES) - peak);
            for (Int i = 0; i < width; i++) at(sums + i * LANES) *= shrink;
            for (Int i = 0; i < width; i += LANES)
                mix(values + first * width + i, 1, width, scores, count, sums + i * LANES,
                    keys + (first + RUN) * width + i * RUN);
        }
        for (Int i = 0; i < width; i++) at(sums + i * LANES) /= total;
        for (int lane = 0; lane < LANES; lane++)
            for (Int i = 0; i < width; i++)
                mixed[(tokens[lane] * s.heads + heads[lane]) * width + i] = sums[i * LANES + lane];
    }
}

static void mlp(const Stack& s, const Layer& layer, Int tokens, float* x, float* input, float* output) {
    Int inner = layer.down.inputs;
#pragma omp for
    for (Int t = 0; t < tokens; t++) norm(x + t * s.hidden, layer.mlp_norm, s.hidden, s.epsilon, input + t * s.hidden);
    product(layer.gate_up, input, tokens, output, false);
#pragma omp for collapse(2)
    for (Int t = 0; t < tokens; t++)
        for (Int i = 0; i < inner; i += LANES) {
            Floats gate = at(output + 2 * t * inner + i), up = at(output + (2 * t + 1) * inner + i);
            at(input + t * inner + i) = gate / (1 + exp_lanes(-gate)) * up;
        }
    product(layer.down, input, tokens, x, true);
}

// With `norm_weight`, x first goes through an RMS norm.
extern "C" void linear(const Matrix* w, const float* norm_weight, double epsilon, const float* x, Int tokens, float* y,
                       int threads) {
    std::vector<float> normed(norm_weight ? tokens * w->inputs : 0);
    for (Int t = 0; norm_weight && t < tokens; t++)
        norm(x + t * w->inputs, norm_weight, w->inputs, epsilon, &normed[t * w->inputs]);
#pragma omp parallel num_threads(threads)
    product(*w, norm_weight ? normed.data() : x, tokens, y, false);
}

// Takes x [tokens, hidden] through the layers, in place. `beside`, for a layer with a norm for it, goes in front of
// the attention's input. `states` [tokens, tap_count, hidden] gets what enters the layers listed in `taps`, and
// `normed` gets x after the final norm. If `normed` is null, work ends once the last keys and values are cached.
// `room` holds three times `tokens` times the largest side of any matrix.
extern "C" void forward(const Stack* stack, const Pass* pass, float* x, const float* beside, const Int* taps,
                        Int tap_count, float* states, float* normed, float* room, Int side, int threads) {
    const Stack& s = *stack;
    const Pass& p = *pass;
    Int tokens = p.rows * p.fresh, hidden = s.hidden, half = s.width / 2;
    float *input = room, *output = room + tokens * side, *rotation = output + tokens * side;
#pragma omp parallel num_threads(threads)
    {
        auto tap = [&](Int index, Int t, const float* state) {
            Int place = std::find(taps, taps + tap_count, index) - taps;
            if (place < tap_count) std::copy_n(state, hidden, states + (t * tap_count + place) * hidden);
        };
#pragma omp for
        for (Int t = 0; t < tokens; t++) {
            const bool* seen = p.visible + t * p.scratch;
            float position = p.starts[t / p.fresh] + std::count(seen, seen + p.scratch, true) - 1;
            for (Int i = 0; i < half; i++) {
                rotation[t * s.width + i] = std::cos(position * s.frequencies[i]) * s.rotary_scale;
                rotation[t * s.width + half + i] = std::sin(position * s.frequencies[i]) * s.rotary_scale;
            }
        }
        for (Int index = 0; index < s.count; index++) {
            const Layer& layer = s.layers[index];
#pragma omp for
            for (Int t = 0; t < tokens; t++) {
                float* joined = input + t * layer.qkv.inputs;
                tap(index, t, x + t * hidden);
                if (layer.beside_norm) norm(beside + t * hidden, layer.beside_norm, hidden, s.epsilon, joined);
                norm(x + t * hidden, layer.attention_norm, hidden, s.epsilon, joined + layer.qkv.inputs - hidden);
            }
            product(layer.qkv, input, tokens, output, false);
            place(s, p, index, output, rotation);
            if (!normed && index + 1 == s.count) break;
            attention(s, p, index, output, input);
            product(layer.out, input, tokens, x, true);
            mlp(s, layer, tokens, x, input, output);
        }
#pragma omp for
        for (Int t = 0; t < (normed ? tokens : 0); t++) {
            norm(x + t * hidden, s.final_norm, hidden, s.epsilon, normed + t * hidden);
            tap(s.count, t, normed + t * hidden);
        }
    }
}
