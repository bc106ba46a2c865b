// A DecoderSpec with its weights, and one pass through it. bindings.py mirrors these structs, and
// spec.py says what each part computes. Norms, biases and optional parts may be null.
#pragma once

#include "matrix.h"

enum Mixer : Int { ATTENTION, DELTA_NET, SHORT_CONV };
enum Activation : Int { SILU, GELU };

struct Rope {
    const float* frequencies;
    Int pairs;
    double scale;
};

struct Attention {
    const float* q_norm;
    const float* k_norm;
    const float* v_norm;
    Int heads;
    Int kv_heads;
    Int head_dim;
    Int rope;    // an index into the stack's
    Int group;   // an index into the pass's
    Int plane;   // of its first key head in a block; the value heads follow the key heads
    Int has_kv;  // or it reads another layer's planes
    Int window;  // 0 for none
    Int causal;
    Int gated;
    Int keys_as_values;
    double scale;
};

// `state` and `record` are offsets, in floats, into those of a Recurrence.
struct Convolution {
    const float* weights;  // [size, channels], for the oldest input first
    const float* bias;
    Int channels;
    Int size;
    Int state;   // of the last committed inputs, [size - 1, channels]
    Int record;  // of a node's input
};

struct DeltaNet {
    const float* rates;  // exp(a_log)
    const float* dt_bias;
    const float* norm;
    Int key_heads;
    Int value_heads;
    Int key_dim;
    Int value_dim;
    Int state;   // [value head, strip, key_dim, STRIP], with value_dim padded to whole blocks
    Int record;  // an Update for each value head
};

struct Mlp {
    Matrix gate, up, down;
    Int activation;
};

struct Experts {
    const Mlp* each;
    Matrix routers[2];  // the second, if there is one, gives the dense MLP's gate
    const float* router_norm;
    const float* norm;
    const float* scales;
    const float* routed_norm;
    const float* dense_norm;
    Int num_routers;
    Int top_k;
    Int normalize;
};

struct LayerInput {
    Matrix gate, out;
    const float* norm;
    Int activation;
};

struct BlockConv {
    Matrix projection;  // gives [2, size, groups]
    const float* base;  // [2, size, hidden]
    Int size;
    Int group_size;
};

// What stands around a mixer or an MLP.
struct Sublayer {
    const float* norm;
    const float* post_norm;
    const BlockConv* conv;
};

struct Layer {
    Sublayer around_mixer, around_mlp;
    Matrix inputs[4];
    Matrix out;
    Attention attention;
    Convolution conv;
    DeltaNet delta_net;
    const Mlp* mlp;
    const Experts* experts;
    const LayerInput* layer_input;
    const float* scalar;
    const float* embeds_norm;
    Int norm_before_residual;
    Int mixer;
    Int num_inputs;
    Int input_width;  // of all `inputs` together
};

struct Stack {
    const Layer* layers;
    const Rope* ropes;
    const float* final_norm;
    const Matrix* layer_projection;  // with these two, layers have inputs of their own
    const float* layer_norm;
    Int num_layers;
    Int num_ropes;
    Int hidden;
    Int record_size;  // in floats, over all layers
    double epsilon;
};

// The KV cache of the layers that have one window and one head_dim.
struct KVGroup {
    float* cache;           // [blocks, planes, PAGE, head_dim]
    const int32_t* tables;  // [rows, table_width]: each row's blocks
    Int table_width;
    Int block_stride;  // in floats
};

// What the recurrent layers keep of a row. A pass over a draft does not apply its nodes to the
// state, but records how each would change it. The next pass first replays the accepted ones.
struct Recurrence {
    float* state;
    float* records;   // [nodes, record_size]
    const Int* path;  // the accepted nodes of the last pass
    Int path_length;
};

// A row is a request. Its tokens past `counts` are padding, and are neither read nor computed.
struct Pass {
    const KVGroup* groups;
    const Recurrence* recurrences;  // [rows]
    const Int* starts;              // [rows]: committed tokens, which all new ones see
    const Int* counts;              // [rows]
    const bool* mask;               // [rows, num_new, scratch]; new tokens go into the last slots
    const Int* positions;           // [rows, num_new]; if null, each is how many others it sees
    const float* x;                 // [rows, num_new, hidden]
    const float* input_embeds;      // [rows, num_new, hidden], for EAGLE-3
    const float* layer_embeds;      // [rows, num_new, layers, width], for the layers' own inputs
    const Int* frequency_positions; // [rows, num_new, pairs], for M-RoPE in place of `positions`
    const Int* ahead;               // [rows, num_new]: later tokens that each sees, in an image
    const Int* taps;                // layers whose input is wanted; then the output, normed and not
    float* states;                  // [rows, num_new, num_taps, hidden]
    float* output;                  // [rows, num_outputs, hidden]: the last tokens, normed
    Int rows;
    Int num_new;
    Int scratch;
    Int num_taps;
    Int num_outputs;
    Int is_prefill;  // whether each row is a plain run, which goes into the recurrent state at once
    Int is_context;  // whether every layer just caches the keys and values of x as it is
    Int ahead_without_window;  // whether `ahead` holds in all layers, or just in those with one
};
