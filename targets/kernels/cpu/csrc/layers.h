// A forward pass through decoder layers of the Llama shape. abi.py mirrors the first three structs.
#pragma once

#include "attention.h"

struct Layer {
    Matrix q, k, v, out, gate, up, down;
    const float* mlp_norm;
    // These may be null.
    const float* attention_norm;
    const float* beside_norm;  // with it, attention reads the pass's `beside` in front of the state
    const float* q_norm;
    const float* k_norm;
    Int norm_before_residual;  // whether attention is added to the normed state
    Int window;                // positions that a token sees, with its own; 0 for all
    Int causal;                // whether later slots are hidden, whatever the mask says
};

struct Stack {
    const Layer* layers;
    const float* final_norm;   // may be null
    const float* frequencies;  // of RoPE, [width / 2]
    Int layer_count;
    Int hidden;
    Int heads;
    Int kv_heads;
    Int width;
    double epsilon;
    double rotary_scale;
};

struct Pass {
    float* cache;          // [rows, layers, 2, kv_heads, slots, width]
    const Int* starts;     // [rows]: committed tokens, which all new ones see
    const bool* mask;      // [rows, fresh, scratch]; the new tokens go into the last `fresh` slots
    const Int* positions;  // [rows, fresh]; if null, a token's position is how many others it sees
    float* x;              // [rows, fresh, hidden], changed in place
    const float* beside;   // [rows, fresh, hidden], or null
    const Int* taps;       // layers whose input is wanted; then the output, normed and not
    float* states;         // [rows, fresh, tap_count, hidden]
    float* output;         // [rows, kept, hidden]: x after the final norm
    Int slots;
    Int rows;
    Int fresh;
    Int scratch;
    Int tap_count;
    Int kept;        // The last layer only caches earlier tokens. With several rows, all or none.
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

struct Forward {
    const Stack& s;
    const Pass& p;
    Int tokens = p.rows * p.fresh;
    Int qkv_width = (s.heads + 2 * s.kv_heads) * s.width;
    Int room_size = 0;
    View* views;       // [tokens]
    Int* positions;    // [tokens]
    float* rotations;  // [tokens, width]: cosines, then sines
    float* qkv;        // [tokens, qkv_width]
    float* mixed;      // [tokens, heads * width]
    char* input;       // of the next product
    char* inner;       // of the MLP's last product
    float* rooms;      // [threads, room_size]

    void allocate(Allocator& allocator, Int threads) {
        Int longest = 0;
        for (Int row = 0; row < p.rows; row++) longest = larger(longest, p.starts[row] + p.scratch);
        Int inner_width = 0;
        for (Int i = 0; i < s.layer_count; i++)
            inner_width = larger(inner_width, s.layers[i].down.inputs);
        room_size =
            larger(attention_room(s.width, longest), divide_up(2 * s.hidden, BLOCK) * BLOCK);
        views = allocator.take<View>(tokens);
        positions = allocator.take<Int>(tokens);
        rotations = allocator.take<float>(tokens * s.width);
        qkv = allocator.take<float>(tokens * qkv_width);
        mixed = allocator.take<float>(tokens * s.heads * s.width);
        input = allocator.take<char>(
            Activations::bytes(tokens, larger(2 * s.hidden, s.heads * s.width)));
        inner = allocator.take<char>(Activations::bytes(tokens, inner_width));
        rooms = allocator.take<float>(threads * room_size);
    }

    float* room(const Worker& worker) const { return rooms + worker.index * room_size; }

    // Plane 0 to kv_heads - 1 are a layer's keys, and the next as many its values.
    float* plane(Int row, Int layer, Int index) const {
        return p.cache +
               ((row * s.layer_count + layer) * 2 * s.kv_heads + index) * p.slots * s.width;
    }

    void norm_or_copy(const float* x, const float* weight, float* y) const {
        if (weight) rms_norm(x, weight, s.hidden, s.epsilon, y);
        else memcpy(y, x, s.hidden * sizeof(float));
    }

    void tap(Int layer, Int token, const float* state) const {
        for (Int i = 0; i < p.tap_count; i++)
            if (p.taps[i] == layer)
                memcpy(p.states + (token * p.tap_count + i) * s.hidden, state,
                       s.hidden * sizeof(float));
    }

    void locate(Int token) const {
        const bool* mask = p.mask + token * p.scratch;
        Int start = p.starts[token / p.fresh];
        views[token] = view_of(mask, start, p.scratch);
        Int position = start - 1;
        for (Int slot = 0; slot < p.scratch; slot++) position += mask[slot];
        if (p.positions) position = p.positions[token];
        positions[token] = position;
        Int half = s.width / 2;
        for (Int i = 0; i < half; i++) {
            double angle = float(position) * s.frequencies[i];  // rounded as transformers does
            rotations[token * s.width + i] = __builtin_cos(angle) * s.rotary_scale;
            rotations[token * s.width + half + i] = __builtin_sin(angle) * s.rotary_scale;
        }
    }

    Int slot_of(Int token) const {
        return p.starts[token / p.fresh] + p.scratch - p.fresh + token % p.fresh;
    }

    View view_in(const Layer& layer, Int token) const {
        View view = views[token];
        if (layer.causal) {
            view.end = smaller(view.end, slot_of(token) + 1);
            view.dense = smaller(view.dense, view.end);
        }
        if (layer.window) view.first = view.slot_of(larger(0, positions[token] + 1 - layer.window));
        return view;
    }

    void norm_and_rotate(float* __restrict head, const float* weight, Int token) const {
        if (weight) rms_norm(head, weight, s.width, s.epsilon, head);
        Int half = s.width / 2;
        const float* cos = rotations + token * s.width;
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
        Activations normed{input, tokens, layer.q.inputs, layer.q.quantized()};
        worker.share(tokens, [&](Int token) {
            float* x = p.x + token * s.hidden;
            float* joined = room(worker);
            float* own = joined + layer.q.inputs - s.hidden;
            tap(index, token, x);
            if (layer.beside_norm)
                norm_or_copy(p.beside + token * s.hidden, layer.beside_norm, joined);
            norm_or_copy(x, p.is_context ? nullptr : layer.attention_norm, own);
            if (layer.norm_before_residual) memcpy(x, own, s.hidden * sizeof(float));
            normed.put_row(token, joined);
        });
        product(worker, &layer.q, 3, normed, qkv, OVERWRITE);
        worker.share(tokens, [&](Int token) {
            Int row = token / p.fresh;
            Int slot = slot_of(token);
            float* head = qkv + token * qkv_width;
            for (Int i = 0; i < s.heads; i++, head += s.width)
                norm_and_rotate(head, layer.q_norm, token);
            for (Int i = 0; i < 2 * s.kv_heads; i++, head += s.width) {
                if (i < s.kv_heads) norm_and_rotate(head, layer.k_norm, token);
                memcpy(plane(row, index, i) + slot * s.width, head, s.width * sizeof(float));
            }
        });
    }

    // For the last `kept` tokens of each row. The queries, in the order [row, KV head, token, head
    // of the group], are cut into equal parts, since a model may have fewer KV heads than threads.
    void attention(Worker& worker, Int index, Int kept) const {
        Int group = s.heads / s.kv_heads;
        Int sharing = kept * group;
        Int total = p.rows * s.kv_heads * sharing;
        Int parts = divide_up(total, MAX_QUERIES * worker.count) * worker.count;
        worker.share(parts, [&](Int part) {
            Int end = total * (part + 1) / parts;
            for (Int next = total * part / parts; next < end;) {
                Int row = next / sharing / s.kv_heads;
                Int kv_head = next / sharing % s.kv_heads;
                Int first = next % sharing;
                Int count = smaller(sharing - first, end - next);
                Query queries[MAX_QUERIES];
                for (Int q = 0; q < count; q++) {
                    Int token = (row + 1) * p.fresh - kept + (first + q) / group;
                    Int head = kv_head * group + (first + q) % group;
                    queries[q].vector = qkv + token * qkv_width + head * s.width;
                    queries[q].view = view_in(s.layers[index], token);
                    queries[q].result = mixed + (token * s.heads + head) * s.width;
                }
                const float* keys = plane(row, index, kv_head);
                const float* values = plane(row, index, s.kv_heads + kv_head);
                attend(queries, count, keys, values, s.width, room(worker));
                next += count;
            }
        });
    }

    // Adds attention's output and then the MLP's to the tokens from `first` on.
    void finish_layer(Worker& worker, const Layer& layer, Int first) const {
        Int count = tokens - first;
        float* x = p.x + first * s.hidden;
        Activations attended{input, count, layer.out.inputs, layer.out.quantized()};
        worker.share(count,
                     [&](Int t) { attended.put_row(t, mixed + (first + t) * attended.width); });
        product(worker, &layer.out, 1, attended, x, ADD);

        Activations normed{input, count, s.hidden, layer.gate.quantized()};
        worker.share(count, [&](Int t) {
            rms_norm(x + t * s.hidden, layer.mlp_norm, s.hidden, s.epsilon, room(worker));
            normed.put_row(t, room(worker));
        });
        Activations gated{inner, count, layer.down.inputs, layer.down.quantized()};
        gated_product(worker, layer.gate, layer.up, normed, gated);
        product(worker, &layer.down, 1, gated, x, ADD);
    }

    void run(Worker& worker) const {
        worker.share(tokens, [&](Int token) { locate(token); });
        for (Int index = 0; index < s.layer_count; index++) {
            project(worker, index);
            Int kept = index + 1 == s.layer_count ? p.kept : p.fresh;
            if (p.is_context || kept == 0) continue;
            attention(worker, index, kept);
            finish_layer(worker, s.layers[index], p.fresh - kept);
        }
        worker.share(p.rows * p.kept, [&](Int t) {
            Int token = p.fresh - p.kept + t;
            norm_or_copy(p.x + token * s.hidden, s.final_norm, p.output + t * s.hidden);
            tap(s.layer_count + 1, token, p.x + token * s.hidden);
            tap(s.layer_count, token, p.output + t * s.hidden);
        });
    }
};
