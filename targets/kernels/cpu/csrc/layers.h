// A forward pass through the layers of a DecoderSpec.
#pragma once

#include "attention_layer.h"
#include "mlp.h"
#include "recurrent.h"

enum Side { BEFORE, AFTER };  // of a sublayer

// One thread's way through the pass.
struct Decoder {
    const Forward& f;
    Worker& worker;
    const Stack& s = f.s;
    const Pass& p = f.p;

    void tap(Int layer, Int token, const float* state) const {
        for (Int i = 0; i < p.num_taps; i++)
            if (p.taps[i] == layer)
                memcpy(p.states + (f.tokens[token].padded * p.num_taps + i) * s.hidden, state,
                       s.hidden * sizeof(float));
    }

    // Finds a token's place in the batch, in its tree and in the cache, and reads its input.
    void prepare(Int token) const {
        Int row = 0;
        while (f.first_tokens[row + 1] <= token) row++;
        Int index = token - f.first_tokens[row];
        Int padded = row * p.num_new + index;
        const bool* mask = p.mask + padded * p.scratch;
        Int start = p.starts[row];
        Int position = start - 1;
        for (Int slot = 0; slot < p.scratch; slot++) position += mask[slot];
        if (p.positions) position = p.positions[padded];
        Int first_new = p.scratch - p.num_new;
        Int parent = index - 1;
        while (parent >= 0 && !mask[first_new + parent]) parent--;
        f.tokens[token] = {
            .row = row,
            .padded = padded,
            .slot = start + first_new + index,
            .position = position,
            .parent = parent < 0 ? -1 : f.first_tokens[row] + parent,
            .view = view_of(mask, start, p.scratch),
        };
        memcpy(f.residual + token * s.hidden, p.x + padded * s.hidden, s.hidden * sizeof(float));
        compute_rotations(f, token);
    }

    void prepare_layer_inputs() const {
        const Matrix& projection = *s.layer_projection;
        Activations x = f.input_for(worker, projection, f.num_tokens, [&](Int t, float* row) {
            f.norm_or_copy(f.residual + t * s.hidden, nullptr, row);
        });
        product(worker, &projection, 1, x, f.layer_inputs, OVERWRITE);
        Int width = projection.outputs / s.num_layers;
        float scale = __builtin_sqrtf(width);
        worker.share(f.num_tokens, [&](Int t) {
            float* inputs = f.layer_inputs + t * projection.outputs;
            const float* embeds = p.layer_embeds + f.tokens[t].padded * projection.outputs;
            // A larger epsilon stands for the division by sqrt(hidden).
            for (Int i = 0; i < projection.outputs; i += width)
                rms_norm(inputs + i, s.layer_norm, width, s.epsilon * s.hidden, inputs + i);
            for (Int i = 0; i < projection.outputs; i++)
                inputs[i] = (inputs[i] + embeds[i] * scale) * 0.70710678f;
        });
    }

    // Mixes a token's `delta` with that of the slots before it in its row.
    void convolve_block(const BlockConv& conv, Side side, Int token, float* y) const {
        Int groups = s.hidden / conv.group_size;
        Int lags = smaller(conv.size, token - f.first_tokens[f.tokens[token].row] + 1);
        memset(y, 0, s.hidden * sizeof(float));
        for (Int lag = 0; lag < lags; lag++) {
            Int line = side * conv.size + lag;
            const float* base = conv.base + line * s.hidden;
            const float* predicted = f.predicted + token * conv.projection.outputs + line * groups;
            const float* x = f.delta[token - lag];
            for (Int group = 0, i = 0; group < groups; group++)
                for (; i < (group + 1) * conv.group_size; i++)
                    y[i] += (base[i] + predicted[group]) * x[i];
        }
    }

    // Makes a sublayer's input from the rows that `norm(t, row)` writes.
    template <class Norm>
    Activations enter(const BlockConv* conv, const Matrix& w, const Span& span, Norm norm) const {
        if (!conv) return f.input_for(worker, w, span.count, norm);
        Activations x = f.input_for(worker, conv->projection, span.count, [&](Int t, float* row) {
            norm(t, row);
            f.norm_or_copy(row, nullptr, f.delta[t]);
        });
        product(worker, &conv->projection, 1, x, f.predicted, OVERWRITE);
        return f.input_for(worker, w, span.count,
                           [&](Int t, float* row) { convolve_block(*conv, BEFORE, t, row); });
    }

    void add_delta(const Sublayer& around, const Span& span) const {
        worker.share(span.count, [&](Int t) {
            float* __restrict delta = f.workspace(worker);
            if (around.conv) convolve_block(*around.conv, AFTER, t, delta);
            f.norm_or_copy(around.conv ? delta : f.delta[t], around.post_norm, delta);
            for (Int i = 0; i < s.hidden; i++) span.x[t * s.hidden + i] += delta[i];
        });
    }

    // Adds a sublayer's last product to the residual stream.
    void leave(const Sublayer& around, const Matrix& w, const Activations& x,
               const Span& span) const {
        if (!around.conv && !around.post_norm) return product(worker, &w, 1, x, span.x, ADD);
        product(worker, &w, 1, x, f.delta.data, OVERWRITE);
        add_delta(around, span);
    }

    Rows project(Int index, const Span& span) const {
        const Layer& layer = s.layers[index];
        const Matrix& w = layer.inputs[0];
        const BlockConv* conv = p.is_context ? nullptr : layer.around_mixer.conv;
        Activations normed = enter(conv, w, span, [&](Int t, float* row) {
            Int token = f.token_of(span, t);
            float* x = span.x + t * s.hidden;
            float* own = row + w.inputs - s.hidden;
            tap(index, token, x);
            if (layer.embeds_norm)
                f.norm_or_copy(p.input_embeds + f.tokens[token].padded * s.hidden,
                               layer.embeds_norm, row);
            f.norm_or_copy(x, p.is_context ? nullptr : layer.around_mixer.norm, own);
            if (layer.norm_before_residual) f.norm_or_copy(own, nullptr, x);
        });
        product(worker, layer.inputs, layer.num_inputs, normed, f.projected, OVERWRITE);
        return {f.projected, layer.input_width};
    }

    // Reads the tokens of `span`, and adds the mixer's output for those of `wanted`.
    void mix(Int index, const Span& span, const Span& wanted) const {
        const Layer& layer = s.layers[index];
        Rows projected = project(index, span);
        Rows mixed;
        if (layer.mixer == ATTENTION) {
            AttentionLayer attention{f, layer.attention, span, projected};
            attention.cache(worker);
            if (p.is_context) return;
            mixed = attention.attend_for(worker, wanted);
        } else if (layer.mixer == DELTA_NET) {
            mixed = delta_net(f, worker, layer, projected);
        } else {
            mixed = short_conv(f, worker, layer.conv, projected);
        }
        if (wanted.all != span.all) select_outputs(span, nullptr);
        Activations x{f.input, wanted.count, layer.out.inputs, layer.out.quantized()};
        worker.share(wanted.count, [&](Int t) { x.put_row(t, mixed[f.within(span, wanted, t)]); });
        leave(layer.around_mixer, layer.out, x, wanted);
    }

    void feed_forward(Int index, const Span& span) const {
        const Layer& layer = s.layers[index];
        const Sublayer& around = layer.around_mlp;
        if (const Mlp* mlp = layer.mlp) {
            Activations normed = enter(around.conv, mlp->gate, span, [&](Int t, float* row) {
                f.norm_or_copy(span.x + t * s.hidden, around.norm, row);
            });
            Activations gated = gate(f, worker, *mlp, normed);
            if (!layer.experts) return leave(around, mlp->down, gated, span);
            product(worker, &mlp->down, 1, gated, f.delta.data, OVERWRITE);
        }
        ExpertsLayer{f, *layer.experts, span, f.num_batches[index]}.run(worker, layer.mlp);
        add_delta(around, span);
    }

    void add_layer_input(Int index, const Span& span) const {
        const LayerInput& own = *s.layers[index].layer_input;
        Int width = own.gate.outputs;
        Activations x = f.input_for(worker, own.gate, span.count, [&](Int t, float* row) {
            f.norm_or_copy(span.x + t * s.hidden, nullptr, row);
        });
        product(worker, &own.gate, 1, x, f.projected, OVERWRITE);
        Activations gated = f.input_for(worker, own.out, span.count, [&](Int t, float* row) {
            const float* input = f.layer_inputs + (f.token_of(span, t) * s.num_layers + index) * width;
            for_floats(width, row, f.projected + t * width, input,
                       [&](Floats gate, Floats x) { return activate(own.activation, gate) * x; });
        });
        leave({nullptr, own.norm, nullptr}, own.out, gated, span);
    }

    // Copies the residual stream of each row's last tokens to `output`, through a norm if given.
    void select_outputs(const Span& span, const float* norm) const {
        Span outputs{p.output, p.rows * p.num_outputs, false};
        worker.share(outputs.count, [&](Int t) {
            const float* x = span.x + f.within(span, outputs, t) * s.hidden;
            f.norm_or_copy(x, norm, p.output + t * s.hidden);
        });
    }

    // The last layer that has to read all tokens, for a cache, a state or a tap.
    Int last_with_all_tokens() const {
        if (p.is_context || p.rows * p.num_outputs == f.num_tokens) return s.num_layers;
        Int last = 0;
        for (Int index = 0; index < s.num_layers; index++) {
            const Layer& layer = s.layers[index];
            if (layer.around_mixer.conv || layer.around_mlp.conv) return s.num_layers;
            if (layer.mixer != ATTENTION || layer.attention.has_kv) last = index;
        }
        for (Int i = 0; i < p.num_taps; i++) last = larger(last, p.taps[i]);
        return last;
    }

    void run() const {
        worker.share(f.num_tokens, [&](Int token) { prepare(token); });
        if (s.layer_projection) prepare_layer_inputs();
        Int narrows_at = last_with_all_tokens();
        Span span{f.residual, f.num_tokens, true};
        for (Int index = 0; index < s.num_layers; index++) {
            const Layer& layer = s.layers[index];
            Span read = span;
            if (index == narrows_at) span = {p.output, p.rows * p.num_outputs, false};
            mix(index, read, span);
            if (p.is_context) continue;
            feed_forward(index, span);
            if (layer.layer_input) add_layer_input(index, span);
            if (layer.scalar)
                worker.share(span.count, [&, scalar = *layer.scalar](Int t) {
                    for (Int i = 0; i < s.hidden; i++) span.x[t * s.hidden + i] *= scalar;
                });
        }
        select_outputs(span, s.final_norm);
        bool taps_output = false;
        for (Int i = 0; i < p.num_taps; i++) taps_output |= p.taps[i] >= s.num_layers;
        worker.share(taps_output ? f.num_tokens : 0, [&](Int token) {
            float* x = f.residual + token * s.hidden;
            tap(s.num_layers + 1, token, x);
            f.norm_or_copy(x, s.final_norm, x);
            tap(s.num_layers, token, x);
        });
    }
};
