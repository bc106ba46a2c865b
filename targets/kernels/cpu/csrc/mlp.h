// Gated MLPs, dense and as routed experts.
#pragma once

#include "forward.h"

// One panel of y = activation(x gate') * (x up'), written as the input of the next product.
static void gate_panel(const Mlp& mlp, Int panel, const Activations& x, Int group,
                       const Activations& y) {
    alignas(CACHE_LINE) float gates[GROUP * PANEL];
    alignas(CACHE_LINE) float ups[GROUP * PANEL];
    multiply_panel(mlp.gate, panel, x, group, gates);
    multiply_panel(mlp.up, panel, x, group, ups);
    Int tokens = x.group_size(group);
    for (Int i = 0; i < tokens * PANEL; i += LANES)
        store(ups + i, activate(mlp.activation, load(gates + i)) * load(ups + i));
    for (Int t = 0; t < tokens; t++) y.put_block(group * GROUP + t, panel, ups + t * PANEL);
}

// Returns the input of the MLP's last product.
static Activations gate(const Forward& f, Worker& worker, const Mlp& mlp, const Activations& x) {
    Activations y{f.inner, x.tokens, mlp.down.inputs, mlp.down.quantized()};
    Int panels = mlp.gate.panels();
    worker.share(x.groups() * panels,
                 [&](Int item) { gate_panel(mlp, item % panels, x, item / panels, y); });
    return y;
}

// Tokens are grouped by expert, so that each expert's weights are read once. A token adds up its
// experts in the order of their probabilities, so its bits do not depend on the other tokens.
struct ExpertsLayer {
    const Forward& f;
    const Experts& e;
    Span span;
    Int& num_batches;
    Int num_experts = e.routers[0].outputs;
    Int num_choices = span.count * e.top_k;
    Rows logits{f.projected, num_experts + e.num_routers - 1};

    void choose(Int t, float* weights) const {
        float peak = logits[t][0];
        for (Int i = 1; i < num_experts; i++) peak = logits[t][i] > peak ? logits[t][i] : peak;
        for_floats(num_experts, weights, logits[t], logits[t],
                   [&](Floats x, Floats) { return exponential(x - peak); });
        float total = 0;
        for (Int i = 0; !e.normalize && i < num_experts; i++) total += weights[i];
        Choice* choices = f.choices + t * e.top_k;
        for (Int rank = 0; rank < e.top_k; rank++) {
            Int best = -1;  // it ends on an expert even if all are NaN
            for (Int i = 0; i < num_experts; i++)
                if (weights[i] != -1 && (best < 0 || weights[i] > weights[best])) best = i;
            choices[rank] = {best, 0, 0, weights[best]};
            if (e.normalize) total += weights[best];
            weights[best] = -1;
        }
        for (Int rank = 0; rank < e.top_k; rank++)
            choices[rank].weight *= (e.scales ? e.scales[choices[rank].expert] : 1) / total;
    }

    // Sorts the choices by counting.
    void make_batches(Int* counts) const {
        Int* last_batches = counts + num_experts;
        memset(counts, 0, num_experts * sizeof(Int));
        for (Int i = 0; i < num_choices; i++) counts[f.choices[i].expert]++;
        Int made = 0;
        for (Int expert = 0, place = 0; expert < num_experts; place += counts[expert++]) {
            last_batches[expert] = made;
            for (Int done = 0; done < counts[expert]; done += GROUP)
                f.batches[made++] = {expert, place + done, 0};
        }
        for (Int i = 0; i < num_choices; i++) {
            Choice& choice = f.choices[i];
            ExpertBatch& batch = f.batches[choice.batch = last_batches[choice.expert]];
            choice.place = batch.first_place + batch.count++;
            if (batch.count == GROUP) last_batches[choice.expert]++;
        }
        num_batches = made;
    }

    static Activations part_for(const ExpertBatch& batch, char* memory, const Matrix& w) {
        char* data = memory + Activations::bytes(batch.first_place, w.inputs);
        return {data, batch.count, w.inputs, w.quantized()};
    }

    // Calls `body(batch, mlp, panel)` for each batch, and each panel of one of its matrices.
    template <class Body>
    void share_panels(Worker& worker, Int panels, Body body) const {
        worker.share(num_batches * panels, [&](Int item) {
            const ExpertBatch& batch = f.batches[item / panels];
            body(batch, e.each[batch.expert], item % panels);
        });
    }

    // Adds up a token's experts, and the dense MLP's output if `delta` holds one.
    void combine(Int t, bool has_dense, float* __restrict sum) const {
        Int hidden = f.s.hidden;
        memset(sum, 0, hidden * sizeof(float));
        for (Int rank = 0; rank < e.top_k; rank++) {
            Choice choice = f.choices[t * e.top_k + rank];
            for (Int i = 0; i < hidden; i++) sum[i] += choice.weight * f.routed[choice.place][i];
        }
        float* delta = f.delta[t];
        if (!has_dense) return f.norm_or_copy(sum, e.routed_norm, delta);
        f.norm_or_copy(sum, e.routed_norm, sum);
        f.norm_or_copy(delta, e.dense_norm, delta);
        float share = e.num_routers > 1 ? sigmoid(logits[t][num_experts]) : 1;
        for (Int i = 0; i < hidden; i++) delta[i] = sum[i] + share * delta[i];
    }

    // Leaves the output in `delta`.
    void run(Worker& worker, bool has_dense) const {
        Rows x{span.x, f.s.hidden};
        Activations normed = f.input_for(worker, e.routers[0], span.count, [&](Int t, float* row) {
            f.norm_or_copy(x[t], e.router_norm, row);
        });
        product(worker, e.routers, e.num_routers, normed, logits.data, OVERWRITE);
        worker.share(span.count, [&](Int t) { choose(t, f.workspace(worker)); });
        worker.share(1, [&](Int) { make_batches((Int*)f.workspace(worker)); });
        worker.share(span.count, [&](Int t) {
            f.norm_or_copy(x[t], e.norm, f.workspace(worker));
            for (Int rank = 0; rank < e.top_k; rank++) {
                const Choice& choice = f.choices[t * e.top_k + rank];
                const ExpertBatch& batch = f.batches[choice.batch];
                part_for(batch, f.input, e.each[batch.expert].gate)
                    .put_row(choice.place - batch.first_place, f.workspace(worker));
            }
        });
        share_panels(worker, e.each->gate.panels(), [&](auto& batch, auto& mlp, Int panel) {
            gate_panel(mlp, panel, part_for(batch, f.input, mlp.gate), 0,
                       part_for(batch, f.inner, mlp.down));
        });
        share_panels(worker, e.each->down.panels(), [&](auto& batch, auto& mlp, Int panel) {
            write_panel(mlp.down, panel, part_for(batch, f.inner, mlp.down), 0,
                        f.routed[batch.first_place], f.s.hidden, OVERWRITE);
        });
        worker.share(span.count, [&](Int t) { combine(t, has_dense, f.workspace(worker)); });
    }
};
