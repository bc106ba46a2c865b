"""Tree sizes follow costs and acceptance.

The machines here are simulated, so nothing depends on a clock.
"""

import random
import statistics

import numpy as np
import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.core import model_runner as runner
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.costs import CostModel, Work
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.tuner import Choice, Outcome, Tuner
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.models.sizes import Sizes

MODEL = tiny.make_model(max_position_embeddings=1024, num_hidden_layers=1, initializer_range=1.0)


def machine(work, free=6):
    """A pass takes `free` positions at no cost, and then each at the same."""
    return max(1, work.batch * work.nodes / free) + 0.08 * work.levels * max(1, work.batch / free)


def simulated(drafter, **options):
    """An engine whose tuner is told `machine`'s timings, and the list of its steps' work."""
    core, steps = tiny.core_with(MODEL, drafter, nodes=None, **options), []
    record = core.runner.planner.tuner.record

    def timed(outcome):
        steps.append(outcome.work)
        record(outcome._replace(seconds=machine(outcome.work)))

    core.runner.planner.tuner.record = timed
    return Engine(core), steps


def test_a_useless_drafter_is_paused_and_comes_back_when_it_pays():
    text = [1, *tiny.reference(MODEL, [1], 700)]
    engine, steps = simulated(tiny.Scripted([text], 48, (None,) * 400 + (0,) * 400))
    assert tiny.ids(engine.generate([[1]], 700)) == [text[1:]]
    assert 2 < sum(work.levels > 0 for work in steps if 100 <= work.context < 400) < 40
    assert min(work.nodes for work in steps[-10:]) >= 6
    assert sum(work.context >= 400 for work in steps) < 150


def test_a_stretch_that_lookup_copies_is_not_held_against_a_good_drafter():
    model = tiny.make_model(vocab_size=4, max_position_embeddings=1024, initializer_range=0.02)
    text = [1, *tiny.reference(model, [1], 300)]  # it soon repeats itself
    core, outcomes = tiny.core_with(model, tiny.Scripted([text], 4), nodes=None, lookup=True), []
    core.runner.planner.tuner.record = outcomes.append
    assert tiny.ids(Engine(core).generate([[1]], 300)) == [text[1:]]
    assert outcomes[-1].guessed == outcomes[-1].accepted > 0


def test_trees_shrink_to_none_as_the_batch_fills_and_come_back_as_it_empties():
    prompts, lengths = [[token] for token in range(12)], [200] + [100] * 11
    expected = tiny.ids(Engine.from_pretrained(None, MODEL).generate(prompts, lengths))
    texts = [prompt + output for prompt, output in zip(prompts, expected, strict=True)]
    engine, steps = simulated(tiny.Scripted(texts, 48, (0, 0, None)))
    assert tiny.ids(engine.generate(prompts, lengths)) == expected
    assert statistics.median(work.nodes for work in steps if work.batch == 12) == 1
    assert statistics.median(work.nodes for work in steps if work.batch == 1) >= 4


def run_tuner(tuner, accepted, seconds, count):
    """The most usual (nodes, depth) of the last half."""
    shapes = []
    for _ in range(count):
        nodes, depth, _ = tuner.choose(1, 100)
        work = Work(1, 100, nodes, depth)
        tuner.record(
            Outcome(
                work, seconds(work), min(accepted * np.log(nodes) / 2, depth, nodes - 1), 0, None
            )
        )
        shapes.append((nodes, depth))
    return statistics.mode(shapes[count // 2 :])


@pytest.mark.parametrize("cpu", [True, False])
@pytest.mark.parametrize(
    ("accepted", "free", "smallest", "largest"),
    [(0.0, 6, 1, 1), (1.5, 6, 4, 8), (3.0, 64, 16, 64), (1.0, 1, 1, 1)],
)
def test_shapes_for_graphs_fit_the_machine_whatever_was_first_believed(
    accepted, free, smallest, largest, cpu
):
    tuner, rng = Tuner(CostModel(cpu), drafts=True, lookup=False), random.Random(0)
    nodes, _ = run_tuner(
        tuner, accepted, lambda work: machine(work, free) * rng.lognormvariate(0, 0.03), 600
    )
    assert smallest <= nodes <= largest


def speedup_on_experts(accepted, alike, batch=1, steps=150, routed=0.35, share=1 / 32):
    """Against plain decoding. The share `alike` of a pass's positions choose no new experts."""
    sizes = Sizes(round(1e9 * (1 - routed)), round(1e9 * routed / share), round(1e9 * routed), 0)
    tuner, rng = Tuner(CostModel(cpu=True, sizes=sizes), drafts=True, lookup=True), random.Random(0)

    def seconds(work):
        positions = work.batch * work.nodes
        experts = (1 - (1 - share) ** (1 + (positions - 1) * (1 - alike))) / share
        return (1 - routed) * max(1, positions / 8) + routed * experts + 0.08 * work.levels

    tokens = total = 0
    for _ in range(steps):
        nodes, depth, _ = tuner.choose(batch, 100)
        work = Work(batch, 100, nodes, depth)
        reach = accepted * np.log(2 * nodes - 1)
        drafts = min(reach * (1 - (reach / (1 + reach)) ** depth), nodes - 1)
        tuner.record(Outcome(work, seconds(work) * rng.lognormvariate(0, 0.04), drafts, 0, None))
        tokens += 1 + drafts
        total += seconds(work)
    return tokens / total * seconds(Work(batch, 100, 1, 0))


@pytest.mark.parametrize("accepted", [0, 0.3, 0.8])
@pytest.mark.parametrize(("routed", "share"), [(0.35, 1 / 32), (0.6, 1 / 16), (0.85, 1 / 4)])
def test_drafts_that_read_more_experts_than_they_are_worth_lose_little(accepted, routed, share):
    assert speedup_on_experts(accepted, alike=0, routed=routed, share=share) > 0.95


def test_drafts_pay_where_nodes_share_experts_or_a_batch_reads_them_all_anyway():
    assert speedup_on_experts(1.1, alike=0.4) > 1.2
    assert speedup_on_experts(0.8, alike=0, batch=8, routed=0.85, share=1 / 4) > 1.3


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2"])
def test_an_engine_prices_its_targets_experts_and_recurrent_state(family):
    model = tiny.make_model(family)
    core = load_core("lookup", model)
    sizes = core.target.sizes
    matrices = [
        weight.numel()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not name.endswith(("gate.weight", "conv.weight", "conv1d.weight"))
    ]
    assert sizes.dense + sizes.experts == sum(matrices) - 48 * 32  # less the embedding
    work = Work(1, 100, 4, 0)
    assert core.runner.planner.tuner._costs.cost(work) > CostModel(cpu=True).cost(work)


def test_a_drafter_that_was_slow_for_a_while_is_timed_again():
    tuner, rng = Tuner(CostModel(cpu=True), drafts=True, lookup=True), random.Random(0)

    def share_drafted(count, level_cost):
        drafted = 0
        for _ in range(count):
            nodes, depth, _ = tuner.choose(1, 100)
            work = Work(1, 100, nodes, depth)
            seconds = (machine(work) + level_cost * depth) * rng.lognormvariate(0, 0.03)
            accepted = min(0.6 * np.log(nodes), depth, nodes - 1)
            tuner.record(Outcome(work, seconds, accepted, 0, None))
            drafted += depth > 0
        return drafted / count

    share_drafted(400, level_cost=3)
    assert share_drafted(300, level_cost=3) < 0.15
    share_drafted(200, level_cost=0)
    assert share_drafted(100, level_cost=0) > 0.8


def test_costs_are_learned_from_noisy_steps_and_survive_a_busy_spell():
    costs, rng, sizes = CostModel(cpu=True), random.Random(0), np.array([2.0, 4, 8, 12])

    def truth(nodes, levels):
        return 1 + 0.15 * (nodes - 1) + 0.1 * levels

    def error_after(count, slowdown):
        for _ in range(count):
            work = Work(1, 100, rng.randint(1, 12), rng.randint(0, 3))
            costs.record(work, 0.01 * truth(work.nodes, work.levels) * slowdown())
        learned = costs.cost(Work(1, 100, sizes, 2)) / costs.cost(Work(1, 100, 1, 0))
        return abs(learned / truth(sizes, 2) - 1).max()

    def quiet():
        return rng.lognormvariate(0, 0.04)

    assert error_after(0, quiet) > 0.25
    assert error_after(150, quiet) < 0.08
    assert error_after(300, lambda: 3 * rng.lognormvariate(0, 0.7)) < 0.2
    assert error_after(150, quiet) < 0.08


def paused_core(model):
    drafter = head_drafter(tiny.random_head(model).freeze(torch.float32), load_target(model))
    core = tiny.core_with(model, drafter, nodes=None)
    core.runner.planner.tuner.choose = lambda *_: Choice(1, 0)
    return core


@torch.inference_mode()
def test_a_head_that_was_paused_drafts_as_one_that_never_was():
    core = paused_core(tiny.make_model())
    params = SamplingParams(9, eos_ids=frozenset([3, 7, 11, 20]))
    outputs = core.run([Request(id, (1, 2, 3, 4, 5, id), params) for id in range(40)])
    next(output for output in outputs if output.request_id == 39)
    running, drafter = core.scheduler.running, core.drafter
    assert len(running) > 8 and sum(bool(sequence.pending) for sequence in running) > 8
    fresh = KVSequence.several([32] * len(running))
    for sequence, alone in zip(running, fresh, strict=True):
        sequence.flush_pending(drafter)
        output, _ = tiny.prefill(core.backend, sequence.tokens[:-1], drafter.taps)
        drafter.prefill(alone, sequence.tokens, output.hidden_states)
    roots = torch.tensor([sequence.tokens[-1] for sequence in running])
    resumed = [sequence.drafter_kv for sequence in running]
    logits = [drafter.begin(HostBatch(cached), roots).logits for cached in (resumed, fresh)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_a_paused_head_holds_a_bounded_copy_of_each_requests_own_states(monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_CHUNK", 16)
    core, held = paused_core(tiny.make_model()), []
    for _ in core.run([Request(id, (id,), SamplingParams(100)) for id in range(8)]):
        held += [
            sum(x.untyped_storage().nbytes() for x in state.pending)
            for state in core.scheduler.running
        ]
    assert max(held) == 15 * 3 * 32 * 4  # tokens, taps, hidden size, bytes
