// A forward pass through the layers of a DecoderSpec. bindings.py mirrors the first three structs.
#pragma once

#include "attention.h"

struct Layer {
    Matrix q, k, v, out, gate, up, down;
    const float* mlp_norm;
    // These may be null.
    const float* attention_norm;
    const float* embeds_norm;  // with it, attention reads `input_embeds` in front of the state
    const float* q_norm;
    const float* k_norm;
    Int norm_before_residual;  // whether attention is added to the normed state
    Int window;                // positions that a token sees, with its own; 0 for all
    Int causal;                // whether later slots are hidden, whatever the mask says
};

struct Stack {
    const Layer* layers;
    const float* final_norm;   // may be null
    const float* frequencies;  // of RoPE, [head_dim / 2]
    Int num_layers;
    Int hidden;
    Int heads;
    Int kv_heads;
    Int head_dim;
    double epsilon;
    double rotary_scale;
};

// A row is a request. Its tokens past `counts` are padding, and are neither read nor computed.
struct Pass {
    float* cache;               // [blocks, layers, 2, kv_heads, PAGE, head_dim]
    const int32_t* tables;      // [rows, table_width]: each row's blocks
    const Int* starts;          // [rows]: committed tokens, which all new ones see
    const Int* counts;          // [rows]
    const bool* mask;           // [rows, num_new, scratch]; new tokens go into the last slots
    const Int* positions;       // [rows, num_new]; if null, a position is how many others it sees
    const float* x;             // [rows, num_new, hidden]
    const float* input_embeds;  // [rows, num_new, hidden], or null
    const Int* taps;            // layers whose input is wanted; then the output, normed and not
    float* states;              // [rows, num_new, num_taps, hidden]
    float* output;              // [rows, num_outputs, hidden]: the last tokens, normed
    Int table_width;
    Int rows;
    Int num_new;
    Int scratch;
    Int num_taps;
    Int num_outputs;
    Int is_context;  // whether every layer just caches the keys and values of x as it is
};

// Hands out parts of one allocation. With a null start it only counts.
struct Allocator {
    char* start;
    Int used = 0;

    template <class Item>
    Item* take(Int count) {
        Item* items = start ? (Item*)(start + used) : nullptr;
        used += divide_up(count * sizeof(Item), CACHE_LINE) * CACHE_LINE;
        return items;
    }
};

struct Token {
    Int row;
    Int padded;  // its index in [rows, num_new]
    Int slot;
    Int position;
    View view;
};

// The real tokens of all rows are numbered one after the other.
struct Forward {
    const Stack& s;
    const Pass& p;
    Int qkv_width = (s.heads + 2 * s.kv_heads) * s.head_dim;
    Int block_stride = s.num_layers * 2 * s.kv_heads * PAGE * s.head_dim;
    Int num_tokens = 0;
    Int workspace_size = 0;
    Int* first_tokens;   // [rows + 1]
    Token* tokens;       // [num_tokens]
    float* residual;     // [num_tokens, hidden]
    float* rotations;    // [num_tokens, head_dim]: cosines, then sines
    float* qkv;          // [num_tokens, qkv_width]
    float* attn_output;  // [num_tokens, heads * head_dim]
    char* input;         // of the next product
    char* inner;         // of the MLP's last product
    float* workspaces;   // [threads, workspace_size]

    void allocate(Allocator& allocator, Int threads) {
        first_tokens = allocator.take<Int>(p.rows + 1);
        Int longest = 0;
        num_tokens = 0;
        for (Int row = 0; row < p.rows; row++) {
            longest = larger(longest, p.starts[row] + p.scratch);
            if (first_tokens) first_tokens[row] = num_tokens;
            num_tokens += p.counts[row];
        }
        if (first_tokens) first_tokens[p.rows] = num_tokens;
        Int inner_width = 0;
        for (Int i = 0; i < s.num_layers; i++)
            inner_width = larger(inner_width, s.layers[i].down.inputs);
        workspace_size = larger(attention_workspace(s.head_dim, longest),
                                divide_up(2 * s.hidden, BLOCK) * BLOCK);
        tokens = allocator.take<Token>(num_tokens);
        residual = allocator.take<float>(num_tokens * s.hidden);
        rotations = allocator.take<float>(num_tokens * s.head_dim);
        qkv = allocator.take<float>(num_tokens * qkv_width);
        attn_output = allocator.take<float>(num_tokens * s.heads * s.head_dim);
        input = allocator.take<char>(
            Activations::bytes(num_tokens, larger(2 * s.hidden, s.heads * s.head_dim)));
        inner = allocator.take<char>(Activations::bytes(num_tokens, inner_width));
        workspaces = allocator.take<float>(threads * workspace_size);
    }

    float* workspace(const Worker& worker) const {
        return workspaces + worker.index * workspace_size;
    }

    // In block 0. A layer's first kv_heads planes are its keys, and the next as many its values.
    float* plane(Int layer, Int index) const {
        return p.cache + (layer * 2 * s.kv_heads + index) * PAGE * s.head_dim;
    }

    const int32_t* table(Int row) const { return p.tables + row * p.table_width; }

    void norm_or_copy(const float* x, const float* weight, float* y) const {
        if (weight) rms_norm(x, weight, s.hidden, s.epsilon, y);
        else memmove(y, x, s.hidden * sizeof(float));
    }

    void tap(Int layer, Int token, const float* state) const {
        for (Int i = 0; i < p.num_taps; i++)
            if (p.taps[i] == layer)
                memcpy(p.states + (tokens[token].padded * p.num_taps + i) * s.hidden, state,
                       s.hidden * sizeof(float));
    }

    // Finds a token's place in the batch and in the cache, and reads its input.
    void prepare(Int token) const {
        Int row = 0;
        while (first_tokens[row + 1] <= token) row++;
        Int index = token - first_tokens[row];
        Int padded = row * p.num_new + index;
        const bool* mask = p.mask + padded * p.scratch;
        Int start = p.starts[row];
        Int position = start - 1;
        for (Int slot = 0; slot < p.scratch; slot++) position += mask[slot];
        if (p.positions) position = p.positions[padded];
        Int slot = start + p.scratch - p.num_new + index;
        tokens[token] = {row, padded, slot, position, view_of(mask, start, p.scratch)};
        memcpy(residual + token * s.hidden, p.x + padded * s.hidden, s.hidden * sizeof(float));
        Int half = s.head_dim / 2;
        for (Int i = 0; i < half; i++) {
            double angle = float(position) * s.frequencies[i];  // rounded as transformers does
            rotations[token * s.head_dim + i] = __builtin_cos(angle) * s.rotary_scale;
            rotations[token * s.head_dim + half + i] = __builtin_sin(angle) * s.rotary_scale;
        }
    }

    View view_in(const Layer& layer, const Token& token) const {
        View view = token.view;
        if (layer.causal) {
            view.end = smaller(view.end, token.slot + 1);
            view.dense = smaller(view.dense, view.end);
        }
        if (layer.window) view.first = view.slot_of(larger(0, token.position + 1 - layer.window));
        return view;
    }

    void norm_and_rotate(float* __restrict head, const float* weight, Int token) const {
        if (weight) rms_norm(head, weight, s.head_dim, s.epsilon, head);
        Int half = s.head_dim / 2;
        const float* cos = rotations + token * s.head_dim;
        const float* sin = cos + half;
        for (Int i = 0; i < half; i++) {
            float a = head[i];
            float b = head[half + i];
            head[i] = a * cos[i] - b * sin[i];
            head[half + i] = b * cos[i] + a * sin[i];
        }
    }

    // Leaves the queries in `qkv`, and the keys and values in the cache.
    void project(Worker& worker, Int index) const {
        const Layer& layer = s.layers[index];
        Activations normed{input, num_tokens, layer.q.inputs, layer.q.quantized()};
        worker.share(num_tokens, [&](Int token) {
            float* x = residual + token * s.hidden;
            float* joined = workspace(worker);
            float* own = joined + layer.q.inputs - s.hidden;
            tap(index, token, x);
            if (layer.embeds_norm)
                norm_or_copy(p.input_embeds + tokens[token].padded * s.hidden, layer.embeds_norm,
                             joined);
            norm_or_copy(x, p.is_context ? nullptr : layer.attention_norm, own);
            if (layer.norm_before_residual) memcpy(x, own, s.hidden * sizeof(float));
            normed.put_row(token, joined);
        });
        product(worker, &layer.q, 3, normed, qkv, OVERWRITE);
        worker.share(num_tokens, [&](Int token) {
            Int slot = tokens[token].slot;
            Int block = table(tokens[token].row)[slot / PAGE];
            Int offset = block * block_stride + slot % PAGE * s.head_dim;
            float* head = qkv + token * qkv_width;
            for (Int i = 0; i < s.heads; i++, head += s.head_dim)
                norm_and_rotate(head, layer.q_norm, token);
            for (Int i = 0; i < 2 * s.kv_heads; i++, head += s.head_dim) {
                if (i < s.kv_heads) norm_and_rotate(head, layer.k_norm, token);
                memcpy(plane(index, i) + offset, head, s.head_dim * sizeof(float));
            }
        });
    }

    // Attends for all tokens, or only for those of `output`, and numbers the results likewise.
    // The queries, in the order [row, KV head, token, head of the group], are cut into equal parts,
    // since a model may have fewer KV heads than there are threads.
    void attention(Worker& worker, Int index, bool all) const {
        auto first_of = [&](Int row) { return all ? first_tokens[row] : row * p.num_outputs; };
        Int group = s.heads / s.kv_heads;
        Int total = first_of(p.rows) * s.heads;
        Int parts = divide_up(total, MAX_QUERIES * worker.count) * worker.count;
        worker.share(parts, [&](Int part) {
            Int end = total * (part + 1) / parts;
            Int row = 0;
            for (Int next = total * part / parts; next < end;) {
                while (first_of(row + 1) * s.heads <= next) row++;
                Int in_row = first_of(row + 1) - first_of(row);
                Int sharing = in_row * group;
                Int kv_head = (next - first_of(row) * s.heads) / sharing;
                Int first = (next - first_of(row) * s.heads) % sharing;
                Int count = smaller(sharing - first, end - next);
                Query queries[MAX_QUERIES];
                for (Int q = 0; q < count; q++) {
                    Int place = (first + q) / group;
                    Int token = first_tokens[row + 1] - in_row + place;
                    Int head = kv_head * group + (first + q) % group;
                    queries[q].vector = qkv + token * qkv_width + head * s.head_dim;
                    queries[q].view = view_in(s.layers[index], tokens[token]);
                    queries[q].result =
                        attn_output + ((first_of(row) + place) * s.heads + head) * s.head_dim;
                }
                PagedHead paged{plane(index, kv_head), plane(index, s.kv_heads + kv_head),
                                table(row), block_stride};
                attend(queries, count, paged, s.head_dim, workspace(worker));
                next += count;
            }
        });
    }

    // Adds attention's output and then the MLP's to x [count, hidden].
    void finish_layer(Worker& worker, const Layer& layer, float* x, Int count) const {
        Activations attended{input, count, layer.out.inputs, layer.out.quantized()};
        worker.share(count, [&](Int t) { attended.put_row(t, attn_output + t * attended.width); });
        product(worker, &layer.out, 1, attended, x, ADD);

        Activations normed{input, count, s.hidden, layer.gate.quantized()};
        worker.share(count, [&](Int t) {
            rms_norm(x + t * s.hidden, layer.mlp_norm, s.hidden, s.epsilon, workspace(worker));
            normed.put_row(t, workspace(worker));
        });
        Activations gated{inner, count, layer.down.inputs, layer.down.quantized()};
        gated_product(worker, layer.gate, layer.up, normed, gated);
        product(worker, &layer.down, 1, gated, x, ADD);
    }

    // Copies the residual stream of each row's last tokens to `output`, through a norm if given.
    void select_outputs(Worker& worker, const float* norm) const {
        worker.share(p.rows * p.num_outputs, [&](Int t) {
            Int token = first_tokens[t / p.num_outputs + 1] - p.num_outputs + t % p.num_outputs;
            norm_or_copy(residual + token * s.hidden, norm, p.output + t * s.hidden);
        });
    }

    void run(Worker& worker) const {
        bool taps_output = false;
        for (Int i = 0; i < p.num_taps; i++) taps_output |= p.taps[i] >= s.num_layers;
        // Of the other tokens, the last layer need only cache the keys and values.
        bool ends_early = !taps_output && p.rows * p.num_outputs < num_tokens;
        worker.share(num_tokens, [&](Int token) { prepare(token); });
        for (Int index = 0; index < s.num_layers; index++) {
            project(worker, index);
            if (p.is_context || (ends_early && index + 1 == s.num_layers)) continue;
            attention(worker, index, true);
            finish_layer(worker, s.layers[index], residual, num_tokens);
        }
        if (!ends_early) {
            select_outputs(worker, s.final_norm);
            worker.share(taps_output ? num_tokens : 0, [&](Int token) {
                float* x = residual + token * s.hidden;
                tap(s.num_layers + 1, token, x);
                norm_or_copy(x, s.final_norm, x);
                tap(s.num_layers, token, x);
            });
        } else if (Int count = p.rows * p.num_outputs) {
            select_outputs(worker, nullptr);
            attention(worker, s.num_layers - 1, false);
            finish_layer(worker, s.layers[s.num_layers - 1], p.output, count);
            worker.share(count, [&](Int t) {
                norm_or_copy(p.output + t * s.hidden, s.final_norm, p.output + t * s.hidden);
            });
        }
    }
};
