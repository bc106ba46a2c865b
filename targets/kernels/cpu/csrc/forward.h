// The tokens of a pass, and the buffers that its layers share.
#pragma once

#include "attention.h"
#include "model.h"

struct Token {
    Int row;
    Int padded;  // its index in [rows, num_new]
    Int slot;
    Int position;
    Int parent;  // a token of this pass, or -1 if it follows the committed ones
    View view;
};

// The tokens that a layer computes: all of them, or only those of `output`.
struct Span {
    float* x;  // their residual stream, [count, hidden]
    Int count;
    bool all;
};

// A vector for each token.
struct Rows {
    float* data;
    Int stride;

    float* operator[](Int token) const { return data + token * stride; }
};

// One of the experts that a token has chosen.
struct Choice {
    Int expert;
    Int batch;
    Int place;  // among all choices, in the order of their experts
    float weight;
};

// At most GROUP choices of one expert.
struct ExpertBatch {
    Int expert;
    Int first_place;
    Int count;
};

// The real tokens of all rows are numbered one after the other.
struct Forward {
    const Stack& s;
    const Pass& p;
    Int num_tokens;
    Int* first_tokens;    // [rows + 1]
    Token* tokens;        // [num_tokens]
    float* residual;      // [num_tokens, hidden]
    Rows rotations;       // for each RoPE and token: cosines, then sines
    float* layer_inputs;  // [num_tokens, layers, width]
    float* projected;     // what a mixer's inputs, a router or a gate give
    float* mixed;         // what attention or a convolution gives
    float* predicted;     // what a BlockConv's projection gives
    Rows delta;           // what a sublayer gives, where that is not added as it is
    char* input;          // of the next product
    char* inner;          // of an MLP's last product
    Choice* choices;      // [num_tokens, top_k]
    ExpertBatch* batches;
    // For each layer, since a thread that lags behind may read it much later.
    Int* num_batches;
    Rows routed;      // what each choice's expert gives, by place
    Rows workspaces;  // by thread

    float* workspace(const Worker& worker) const { return workspaces[worker.index]; }

    Int first_of(const Span& span, Int row) const {
        return span.all ? first_tokens[row] : row * p.num_outputs;
    }

    Int token_of(const Span& span, Int t) const {
        if (span.all) return t;
        return first_tokens[t / p.num_outputs + 1] - p.num_outputs + t % p.num_outputs;
    }

    // Where token t of `span` is among those of `wider`, which holds them all.
    Int within(const Span& wider, const Span& span, Int t) const {
        return wider.all ? token_of(span, t) : t;
    }

    void norm_or_copy(const float* x, const float* weight, float* y) const {
        if (weight) rms_norm(x, weight, s.hidden, s.epsilon, y);
        else memmove(y, x, s.hidden * sizeof(float));
    }

    // Makes the input of a product by `w`. `fill(t, row)` writes one token's floats.
    template <class Fill>
    Activations input_for(Worker& worker, const Matrix& w, Int count, Fill fill) const {
        Activations activations{input, count, w.inputs, w.quantized()};
        worker.share(count, [&](Int t) {
            fill(t, workspace(worker));
            activations.put_row(t, workspace(worker));
        });
        return activations;
    }
};

// y = function(a, b) for `count` floats, a vector at a time.
template <class Function>
INLINE void for_floats(Int count, float* y, const float* a, const float* b, Function function) {
    Int i = 0;
    for (; i + LANES <= count; i += LANES) store(y + i, function(load(a + i), load(b + i)));
    if (i == count) return;
    Floats a_rest = {}, b_rest = {};
    memcpy(&a_rest, a + i, (count - i) * sizeof(float));
    memcpy(&b_rest, b + i, (count - i) * sizeof(float));
    Floats rest = function(a_rest, b_rest);
    memcpy(y + i, &rest, (count - i) * sizeof(float));
}

INLINE float sigmoid(float x) { return 1 / (1 + __builtin_exp(-x)); }
INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (1 + exponential(-gate)); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// (1 + tanh(z)) / 2 is sigmoid(2z).
INLINE Floats activate(Int activation, Floats x) {
    if (activation == SILU) return silu(x);
    return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x));
}
