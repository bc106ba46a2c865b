// The recurrent mixers on a tree: the short convolution, and Gated DeltaNet.
//
// A node reads only its ancestors and the committed state. A prefill, a node of a tree and the
// replay of an accepted node all do the same arithmetic in the same order, so their bits are equal.
#pragma once

#include "forward.h"

constexpr Int CONV_CHANNELS = 256;  // in one item of work
constexpr Int MAX_CONV_SIZE = 8;    // as in packed_spec.py
constexpr Int PREFILL_RUN = 32;     // tokens that go through one strip of a state at a time

// y = conv(x) for some channels of a row.
static void convolve(const Forward& f, const Convolution& c, Int row, Int channel, Int count,
                     Rows x, Rows y) {
    const Recurrence& recurrence = f.p.recurrences[row];
    Rows tail{recurrence.state + c.state + channel, c.channels};
    auto record = [&](Int node) {
        return recurrence.records + node * f.s.record_size + c.record + channel;
    };
    auto push = [&](const float* input) {
        for (Int i = 0; i < c.size - 1; i++)
            memcpy(tail[i], i < c.size - 2 ? tail[i + 1] : input, count * sizeof(float));
    };
    for (Int i = 0; i < recurrence.path_length; i++) push(record(recurrence.path[i]));

    Int first = f.first_tokens[row];
    Int end = f.first_tokens[row + 1];
    for (Int token = first; token < end; token++) {
        const float* inputs[MAX_CONV_SIZE];
        Int ancestor = token;
        for (Int i = c.size - 1, committed = c.size - 1; i >= 0; i--) {
            inputs[i] = ancestor < 0 ? tail[--committed] : x[ancestor] + channel;
            if (ancestor >= 0) ancestor = f.tokens[ancestor].parent;
        }
        float* __restrict sums = y[token] + channel;
        if (c.bias) memcpy(sums, c.bias + channel, count * sizeof(float));
        else memset(sums, 0, count * sizeof(float));
        for (Int i = 0; i < c.size; i++) {
            const float* weights = c.weights + i * c.channels + channel;
            for (Int j = 0; j < count; j++) sums[j] += weights[j] * inputs[i][j];
        }
        if (!f.p.is_prefill)
            memcpy(record(token - first), x[token] + channel, count * sizeof(float));
    }
    for (Int token = larger(first, end - c.size); f.p.is_prefill && token < end; token++)
        push(x[token] + channel);
}

// Calls `body(row, channel, count)` for all rows and channels.
template <class Body>
static void share_channels(const Forward& f, Worker& worker, const Convolution& c, Body body) {
    Int parts = divide_up(c.channels, CONV_CHANNELS);
    worker.share(f.p.rows * parts, [&](Int item) {
        Int channel = item % parts * CONV_CHANNELS;
        body(item / parts, channel, smaller(CONV_CHANNELS, c.channels - channel));
    });
}

static Rows short_conv(const Forward& f, Worker& worker, const Convolution& c, Rows bcx) {
    Rows y{f.mixed, c.channels};
    share_channels(f, worker, c, [&](Int row, Int channel, Int count) {
        auto multiply = [&](Rows into, Int offset) {
            for (Int token = f.first_tokens[row]; token < f.first_tokens[row + 1]; token++)
                for (Int i = channel; i < channel + count; i++)
                    into[token][i] *= bcx[token][offset + i];
        };
        multiply(bcx, 2 * c.channels);
        convolve(f, c, row, channel, count, bcx, y);
        multiply(y, c.channels);
    });
    return y;
}

// How one token changes one head's state S to decay S + k u'. In memory, it is u, k and the decay.
struct Update {
    float* u;
    float* k;
    float* decay;
};

// What a strip's columns give for a token's key and query: S' k and S' q.
struct Reading {
    Floats of_key[2];
    Floats of_query[2];
};

// Goes through a strip [key_dim, STRIP]. If UPDATING, it writes the updated strip to `to`, which may
// be `from`. If READING, it reads the strip after that. Even and odd rows are summed apart.
template <bool UPDATING, bool READING>
static Reading sweep(const float* from, float* to, Int key_dim, const Update& update, Int column,
                     const float* k, const float* q) {
    Floats decay = {}, u[2] = {};
    const float* update_key = update.k;
    if (UPDATING) {
        decay = splat(*update.decay);
        UNROLL for (int v = 0; v < 2; v++) u[v] = load(update.u + column + v * LANES);
    }
    Floats of_key[2][2] = {}, of_query[2][2] = {};
    for (Int pair = 0; pair < key_dim; pair += 2)
        UNROLL for (int odd = 0; odd < 2; odd++) {
            Int i = pair + odd;
            Floats written = UPDATING ? splat(update_key[i]) : Floats{};
            Floats key = READING ? splat(k[i]) : Floats{};
            Floats query = READING ? splat(q[i]) : Floats{};
            UNROLL for (int v = 0; v < 2; v++) {
                Floats row = load(from + i * STRIP + v * LANES);
                if (UPDATING) {
                    row = multiply_add(written, u[v], decay * row);
                    store(to + i * STRIP + v * LANES, row);
                }
                if (READING) {
                    of_key[odd][v] = multiply_add(row, key, of_key[odd][v]);
                    of_query[odd][v] = multiply_add(row, query, of_query[odd][v]);
                }
            }
        }
    return {{of_key[0][0] + of_key[1][0], of_key[0][1] + of_key[1][1]},
            {of_query[0][0] + of_query[1][0], of_query[0][1] + of_query[1][1]}};
}

// The sizes of a DeltaNet's memory, in floats. packed_spec.py repeats the first two.
struct DeltaSizes {
    const DeltaNet& d;
    Int columns = divide_up(d.value_dim, BLOCK) * BLOCK;
    Int update = columns + divide_up(d.key_dim + 1, BLOCK) * BLOCK;
    Int step = 2 * update + BLOCK;
    Int strip = d.key_dim * STRIP;

    Int workspace(const Pass& p) const {
        return p.is_prefill ? PREFILL_RUN * step : p.num_new * (step + strip);
    }
};

// One value head of one row.
struct DeltaHead {
    // A token's part in the recurrence.
    struct Step {
        Update update;  // u holds v at first
        float* output;
        float* q;
        float* strength;
        float* q_dot_k;
    };

    const Forward& f;
    const DeltaNet& d;
    Rows projected;  // whose z gives way to the output
    Rows qkv;        // after the convolution
    Int row;
    Int head;
    float* workspace;
    DeltaSizes sizes{d};
    const Recurrence& recurrence = f.p.recurrences[row];
    Int z_offset = qkv.stride + head * d.value_dim;

    Update update_at(float* memory) const {
        return {memory, memory + sizes.columns, memory + sizes.columns + d.key_dim};
    }

    float* record(Int node) const {
        return recurrence.records + node * f.s.record_size + d.record + head * sizes.update;
    }

    Step step(Int index) const {
        float* memory = workspace + index * sizes.step;
        float* rest = memory + sizes.update;
        return {update_at(memory), rest, rest + sizes.columns, rest + sizes.update,
                rest + sizes.update + 1};
    }

    float* strip(Int column) const {
        return recurrence.state + d.state + (head * sizes.columns + column) * d.key_dim;
    }

    void apply(const Update& update, Int column) const {
        sweep<true, false>(strip(column), strip(column), d.key_dim, update, column, 0, 0);
    }

    void to_length(const float* x, float length, float* y) const {
        float factor = length / __builtin_sqrtf(dot(x, x, d.key_dim) + 1e-6f);
        for (Int i = 0; i < d.key_dim; i++) y[i] = x[i] * factor;
    }

    void begin(const Step& step, Int token) const {
        Int keys = d.key_heads * d.key_dim;
        const float* q = qkv[token] + head / (d.value_heads / d.key_heads) * d.key_dim;
        to_length(q, 1 / __builtin_sqrtf(d.key_dim), step.q);
        to_length(q + keys, 1, step.update.k);
        *step.q_dot_k = dot(step.q, step.update.k, d.key_dim);
        memcpy(step.update.u, qkv[token] + 2 * keys + head * d.value_dim,
               d.value_dim * sizeof(float));
        memset(step.update.u + d.value_dim, 0, (sizes.columns - d.value_dim) * sizeof(float));
        const float* b = projected[token] + qkv.stride + d.value_heads * d.value_dim + head;
        *step.strength = sigmoid(*b);
        double time = b[d.value_heads] + d.dt_bias[head];
        if (time < 20) time = __builtin_log1p(__builtin_exp(time));
        *step.update.decay = exponential(splat(-d.rates[head] * time))[0];
    }

    // Takes one strip through the tokens. A node's state before its own update is its parent's
    // after that, so one sweep applies the parent's update and reads the result.
    void walk(Int first, Int count, Int column) const {
        auto state_before = [&](Int index) {
            bool is_committed = f.p.is_prefill || f.tokens[first + index].parent < 0;
            return is_committed ? strip(column)
                                : workspace + count * sizes.step + index * sizes.strip;
        };
        for (Int index = 0; index < count; index++) {
            Step own = step(index);
            Int parent = f.tokens[first + index].parent - first;
            Reading reading =
                parent < 0
                    ? sweep<false, true>(strip(column), 0, d.key_dim, {}, 0, own.update.k, own.q)
                    : sweep<true, true>(state_before(parent), state_before(index), d.key_dim,
                                        step(parent).update, column, own.update.k, own.q);
            float decay = *own.update.decay;
            UNROLL for (int v = 0; v < 2; v++) {
                Int at = column + v * LANES;
                Floats u = (load(own.update.u + at) - decay * reading.of_key[v]) * *own.strength;
                store(own.update.u + at, u);
                store(own.output + at, decay * reading.of_query[v] + *own.q_dot_k * u);
            }
        }
        if (f.p.is_prefill) apply(step(count - 1).update, column);
    }

    void run() const {
        for (Int column = 0; column < sizes.columns; column += STRIP)
            for (Int i = 0; i < recurrence.path_length; i++)
                apply(update_at(record(recurrence.path[i])), column);
        Int end = f.first_tokens[row + 1];
        Int run = f.p.is_prefill ? PREFILL_RUN : f.p.num_new;
        for (Int first = f.first_tokens[row]; first < end; first += run) {
            Int count = smaller(run, end - first);
            for (Int index = 0; index < count; index++) begin(step(index), first + index);
            for (Int column = 0; column < sizes.columns; column += STRIP)
                walk(first, count, column);
            for (Int index = 0; index < count; index++) {
                float* output = step(index).output;
                float* z = projected[first + index] + z_offset;
                rms_norm(output, d.norm, d.value_dim, f.s.epsilon, output);
                for_floats(d.value_dim, z, output, z, [](Floats x, Floats z) { return x * silu(z); });
                if (!f.p.is_prefill)
                    memcpy(record(index), step(index).update.u, sizes.update * sizeof(float));
            }
        }
    }
};

static Rows delta_net(const Forward& f, Worker& worker, const Layer& layer, Rows projected) {
    const DeltaNet& d = layer.delta_net;
    Rows qkv{f.mixed, layer.conv.channels};
    share_channels(f, worker, layer.conv, [&](Int row, Int channel, Int count) {
        convolve(f, layer.conv, row, channel, count, projected, qkv);
        for (Int token = f.first_tokens[row]; token < f.first_tokens[row + 1]; token++) {
            float* x = qkv[token] + channel;
            for_floats(count, x, x, x, [](Floats x, Floats) { return silu(x); });
        }
    });
    worker.share(f.p.rows * d.value_heads, [&](Int item) {
        Int row = item / d.value_heads;
        DeltaHead{f, d, projected, qkv, row, item % d.value_heads, f.workspace(worker)}.run();
    });
    return {projected.data + qkv.stride, projected.stride};
}
