// The mixer of an attention layer: norms, RoPE, writes to the KV cache, and attention itself.
#pragma once

#include "forward.h"

static void compute_rotations(const Forward& f, Int token) {
    for (Int index = 0; index < f.s.num_ropes; index++) {
        const Rope& rope = f.s.ropes[index];
        float* rotations = f.rotations[index * f.num_tokens + token];
        for (Int i = 0; i < rope.pairs; i++) {
            Int position = f.tokens[token].position;
            if (f.p.frequency_positions)
                position = f.p.frequency_positions[f.tokens[token].padded * rope.pairs + i];
            // It is rounded as transformers does.
            double angle = float(position) * rope.frequencies[i];
            rotations[i] = __builtin_cos(angle) * rope.scale;
            rotations[rope.pairs + i] = __builtin_sin(angle) * rope.scale;
        }
    }
}

struct AttentionLayer {
    const Forward& f;
    const Attention& a;
    Span span;  // the tokens of `qkv`
    Rows qkv;
    const KVGroup& group = f.p.groups[a.group];
    Int query_stride = a.head_dim * (1 + a.gated);

    // In block 0.
    float* plane(Int index) const { return group.cache + (a.plane + index) * PAGE * a.head_dim; }
    const int32_t* table(Int row) const { return group.tables + row * group.table_width; }

    void norm_and_rotate(float* __restrict head, const float* weight, Int token) const {
        if (weight) rms_norm(head, weight, a.head_dim, f.s.epsilon, head);
        Int pairs = f.s.ropes[a.rope].pairs;
        const float* cos = f.rotations[a.rope * f.num_tokens + token];
        const float* sin = cos + pairs;
        for (Int i = 0; i < pairs; i++) {
            float first = head[i];
            float second = head[pairs + i];
            head[i] = first * cos[i] - second * sin[i];
            head[pairs + i] = second * cos[i] + first * sin[i];
        }
    }

    // Readies the queries where they lie, and puts the keys and values into the cache.
    void cache(Worker& worker) const {
        worker.share(span.count, [&](Int t) {
            Int token = f.token_of(span, t);
            for (Int i = 0; i < a.heads; i++)
                norm_and_rotate(qkv[t] + i * query_stride, a.q_norm, token);
            if (!a.has_kv) return;
            Int slot = f.tokens[token].slot;
            Int block = table(f.tokens[token].row)[slot / PAGE];
            Int offset = block * group.block_stride + slot % PAGE * a.head_dim;
            for (Int i = 0; i < a.kv_heads; i++) {
                float* key = qkv[t] + a.heads * query_stride + i * a.head_dim;
                const float* value = a.keys_as_values ? key : key + a.kv_heads * a.head_dim;
                float* cached = plane(a.kv_heads + i) + offset;
                if (a.v_norm) rms_norm(value, a.v_norm, a.head_dim, f.s.epsilon, cached);
                else memcpy(cached, value, a.head_dim * sizeof(float));
                norm_and_rotate(key, a.k_norm, token);
                memcpy(plane(i) + offset, key, a.head_dim * sizeof(float));
            }
        });
    }

    View view_of(const Token& token) const {
        View view = token.view;
        if (a.causal) {
            view.end = smaller(view.end, token.slot + 1);
            view.dense = smaller(view.dense, view.end);
        }
        if (f.p.ahead && (a.window || f.p.ahead_without_window))
            view.dense = view.end = token.slot + 1 + f.p.ahead[token.padded];
        if (a.window) view.first = view.slot_of(larger(0, token.position + 1 - a.window));
        return view;
    }

    // Attends for the tokens of `wanted`, and numbers the results as those of `span`.
    // The queries, in the order [row, KV head, token, head of the group], are cut into equal parts,
    // since a model may have fewer KV heads than there are threads.
    Rows attend_for(Worker& worker, const Span& wanted) const {
        Rows results{f.mixed, a.heads * a.head_dim};
        auto first_of = [&](Int row) { return f.first_of(wanted, row); };
        Int sharing = a.heads / a.kv_heads;
        Int total = wanted.count * a.heads;
        Int parts = divide_up(total, MAX_QUERIES * worker.count) * worker.count;
        worker.share(parts, [&](Int part) {
            Int end = total * (part + 1) / parts;
            Int row = 0;
            for (Int next = total * part / parts; next < end;) {
                while (first_of(row + 1) * a.heads <= next) row++;
                Int per_kv_head = (first_of(row + 1) - first_of(row)) * sharing;
                Int kv_head = (next - first_of(row) * a.heads) / per_kv_head;
                Int first = (next - first_of(row) * a.heads) % per_kv_head;
                Int count = smaller(per_kv_head - first, end - next);
                Query queries[MAX_QUERIES];
                for (Int q = 0; q < count; q++) {
                    Int t = first_of(row) + (first + q) / sharing;
                    Int place = f.within(span, wanted, t);
                    Int head = kv_head * sharing + (first + q) % sharing;
                    queries[q].vector = qkv[place] + head * query_stride;
                    queries[q].view = view_of(f.tokens[f.token_of(wanted, t)]);
                    queries[q].result = results[place] + head * a.head_dim;
                }
                PagedHead paged{plane(kv_head), plane(a.kv_heads + kv_head), table(row),
                                group.block_stride};
                attend(queries, count, paged, a.head_dim, a.scale, f.workspace(worker));
                for (Int q = 0; a.gated && q < count; q++)
                    for_floats(a.head_dim, queries[q].result, queries[q].result,
                               queries[q].vector + a.head_dim,
                               [](Floats x, Floats gate) { return times_sigmoid(x, gate); });
                next += count;
            }
        });
        return results;
    }
};
