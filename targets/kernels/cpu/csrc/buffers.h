// Sizes the buffers of a pass, and lays them out in one allocation.
#pragma once

#include <initializer_list>

#include "recurrent.h"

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

    Rows rows(Int count, Int width) { return {take<float>(count * width), width}; }
};

// The most that any layer needs: for each token, but for the last two. All but `top_k` and
// `experts` count floats.
struct Widths {
    Int rotations = 0, projected = 0, mixed = 0, predicted = 0, input = 0, inner = 0, top_k = 0;
    Int experts = 0, workspace = 0;

    static void raise(Int& width, Int needed) { width = larger(width, needed); }
    static Int padded(Int width) { return divide_up(width, BLOCK) * BLOCK; }

    Widths(const Stack& s, const Pass& p) {
        Int slots = 0;
        for (Int row = 0; row < p.rows; row++) raise(slots, p.starts[row] + p.scratch);
        for (Int i = 0; i < s.num_ropes; i++) raise(rotations, 2 * s.ropes[i].pairs);
        for (const Layer* layer = s.layers; layer < s.layers + s.num_layers; layer++) {
            raise(projected, layer->input_width);
            raise(mixed, larger(layer->out.inputs, layer->conv.channels));
            raise(input, larger(layer->inputs[0].inputs, layer->out.inputs));
            if (layer->mixer == ATTENTION)
                raise(workspace, attention_workspace(layer->attention.head_dim, slots));
            if (layer->mixer == DELTA_NET)
                raise(workspace, DeltaSizes{layer->delta_net}.workspace(p));
            for (const BlockConv* conv : {layer->around_mixer.conv, layer->around_mlp.conv})
                if (conv) raise(predicted, conv->projection.outputs);
            if (layer->mlp) raise(inner, layer->mlp->down.inputs);
            if (const LayerInput* own = layer->layer_input) {
                raise(projected, own->gate.outputs);
                raise(input, own->gate.outputs);
            }
            if (const Experts* e = layer->experts) {
                raise(top_k, e->top_k);
                raise(experts, e->routers[0].outputs);
                raise(inner, e->top_k * padded(e->each->down.inputs));
            }
        }
        raise(projected, experts + 1);
        raise(workspace, larger(input, 4 * experts));
        raise(input, top_k * padded(s.hidden));
    }
};

static void allocate(Forward& f, const Widths& widths, Allocator& allocator, Int threads) {
    const Stack& s = f.s;
    f.first_tokens = allocator.take<Int>(f.p.rows + 1);
    Int count = 0;
    for (Int row = 0; row < f.p.rows; count += f.p.counts[row++])
        if (f.first_tokens) f.first_tokens[row] = count;
    if (f.first_tokens) f.first_tokens[f.p.rows] = count;
    f.num_tokens = count;
    f.tokens = allocator.take<Token>(count);
    f.residual = allocator.take<float>(count * s.hidden);
    f.rotations = allocator.rows(s.num_ropes * count, widths.rotations);
    f.layer_inputs =
        allocator.take<float>(s.layer_projection ? count * s.layer_projection->outputs : 0);
    f.projected = allocator.take<float>(count * widths.projected);
    f.mixed = allocator.take<float>(count * widths.mixed);
    f.predicted = allocator.take<float>(count * widths.predicted);
    f.delta = allocator.rows(count, s.hidden);
    f.input = allocator.take<char>(Activations::bytes(count, widths.input));
    f.inner = allocator.take<char>(Activations::bytes(count, widths.inner));
    f.choices = allocator.take<Choice>(count * widths.top_k);
    f.batches = allocator.take<ExpertBatch>(count * widths.top_k);
    f.num_batches = allocator.take<Int>(s.num_layers);
    f.routed = allocator.rows(count * widths.top_k, s.hidden);
    f.workspaces = allocator.rows(threads, Widths::padded(widths.workspace));
}
