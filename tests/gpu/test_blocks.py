"""Graphs and Triton's kernels on the paged KV cache, whose blocks are shared and used again."""

import random

import pytest
import torch

import tiny
from as_gpu import HEADS, Recording, interpreted, parts, random_drafter, references, small
from drafthead.inference import Engine
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda import prefill_graphs
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode import planner
from drafthead.inference.spec_decode.plan import NO_DRAFT
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kernels.select import REFERENCE, TRITON
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import NULL_BLOCK, KVSequence
from drafthead.targets.loading.pretrained import load_target
from fake_cuda import KERNELS

pytestmark = pytest.mark.usefixtures("cpu_as_gpu")
on_each_attention = pytest.mark.parametrize(
    "kernels",
    [pytest.param(KERNELS, id="torch"), pytest.param(TRITON, id="triton", marks=interpreted)],
)
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter is slow


def core_of(backend, drafter, nodes=5, **changes):
    settings = {"max_batch_size": 4, "prefill_chunk": 70, "kv_cache_tokens": 400}
    config = EngineConfig(nodes, True, **settings | {"capture": Recording} | changes)
    return EngineCore(backend, drafter, config)


def text(length, seed=0):
    return random.Random(seed).choices(range(8), k=length)


@pytest.mark.parametrize("kind", HEADS)
def test_graphs_on_reused_prefixes_give_the_tokens_and_the_steps_of_requests_alone(
    kind, monkeypatch, caplog
):
    monkeypatch.setattr(planner, "needs_static_shapes", lambda device: True)
    model, shared = small(), text(120)
    prompts = [shared, [*shared[:90], 7, 1], [2], shared[:61]]  # trees lie across blocks
    core = core_of(*parts(model, kind, KERNELS))
    done = Engine(core).generate(prompts, 10)
    eager = Engine(core.with_config(capture=None))
    assert done == [eager.generate([one], 10, cache_salt=str(one))[0] for one in prompts]
    assert tiny.ids(done[:2]) == references(model, prompts[:2], 10)
    assert [one.cached_tokens for one in done] == [0, 80, 0, 48]
    assert {64, 128} <= {length for length, _ in core.runner.graphs.prefills.graphs}
    assert tiny.is_idle(core) and not caplog.messages


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5"])
def test_requests_that_are_preempted_under_graphs_lose_nothing(family):
    model = small(family)
    backend = (
        choose_backend(load_target(model)) if family == "gpt2" else parts(model, None, KERNELS)[0]
    )
    core = core_of(backend, random_drafter(model, "eagle3", backend.target), 3, kv_cache_tokens=200)
    prompts = [text(18 + seed, seed) for seed in range(4)]
    core.add(Request(id, tuple(one), SamplingParams(36)) for id, one in enumerate(prompts))
    outputs = [output for step in iter(lambda: tiny.step(core), []) for output in step]
    done = {output.request_id: output.completion.token_ids for output in outputs if output.is_last}
    assert done == dict(enumerate(references(model, prompts, 36)))
    assert sum(output.phase == "prefill" and bool(output.tokens) for output in outputs) > 4
    assert core.runner.captured and not core.target.fallbacks.dropped


def test_without_triton_a_graphs_tables_are_as_long_as_its_batch_needs():
    model = small("gpt2")
    core = core_of(choose_backend(load_target(model)), None, 3, kv_cache_tokens=600)
    graphs, widths = core.runner.graphs, []
    run = graphs._run
    graphs._run = lambda key, sequences: widths.append(key.table_width) or run(key, sequences)
    for prompt, slots in (text(3), 256), (text(280), 384), (text(4), 256):
        widths.clear()
        assert tiny.ids(Engine(core).generate([prompt], 4)) == references(model, [prompt], 4)
        assert set(widths) == {slots // 16}


def test_a_head_without_triton_does_not_copy_tables_of_the_whole_context():
    backend, drafter = parts(small(), "eagle3", KERNELS)
    for kernels, slots in (KERNELS, 512), (REFERENCE, 256):
        drafter.use_kernels(kernels)
        core = core_of(backend, drafter, kv_cache_tokens=600)
        Engine(core).generate([[1]], 2)
        assert [key.table_width * 16 // 256 * 256 for key in core.runner.graphs.steps] == [slots]


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
@torch.inference_mode()
def test_graphs_cache_what_a_prefill_would_under_aborts_pauses_and_a_full_pool(kind):
    core = core_of(*parts(small(), kind, KERNELS), kv_cache_tokens=200)
    drafting = core.runner.planner.plan(1, 0, False, True)
    rng = random.Random(1)
    core.runner.planner.plan = lambda *_: drafting if rng.random() < 0.5 else NO_DRAFT
    for id in range(30):
        running, groups = core.scheduler.running, core.scheduler.groups
        if len(groups) < 4:
            source = rng.choice([text(60), *(sequence.tokens for sequence in running)])
            prompt = source[: rng.choice([16, 17, 33, 100])] + text(2, id)
            core.add([Request(id, tuple(prompt), SamplingParams(rng.randint(2, 30)))])
        if rng.random() < 0.1:
            core.abort(rng.choice(groups))
        assert not any(output.error for output in tiny.step(core))
        for sequence in running if id % 4 == 3 else ():
            target_kv, drafter_kv = (KVSequence.alone(200) for _ in range(2))
            tokens = sequence.tokens[: sequence.target_kv.length + 1]
            output = core.backend.prefill(target_kv, tokens[:-1], core.drafter.taps)
            core.drafter.prefill(drafter_kv, tokens, output.hidden_states)
            for name, kept, fresh in (
                (*core.target.spec.kv_groups, sequence.target_kv, target_kv),
                (0, sequence.drafter_kv, drafter_kv),
            ):
                first = 0
                if window := kept.cache.window:
                    first, kept = max(kept.length - window, 0), kept.in_window()
                slots = [
                    one.cache.buffers[name][list(one.blocks)]
                    .transpose(0, 1)
                    .flatten(1, 2)[:, first : kept.length]
                    for one in (kept, fresh)
                ]
                torch.testing.assert_close(*slots, atol=1e-3, rtol=1e-3)
    assert len(core.runner.graphs.steps) > 1 and not core.target.fallbacks.dropped


@on_each_attention
def test_nans_that_others_left_in_stale_slots_and_the_null_block_change_nothing(
    kernels, caplog, monkeypatch
):
    monkeypatch.setattr(prefill_graphs, "LENGTHS", (4,))
    model = small(num_hidden_layers=1, **NARROW)
    core = core_of(*parts(model, "eagle3", kernels), 2, kv_cache_tokens=100)
    prompts = [[1, 5], [2], [3, 4, 6]]  # three requests run as four
    expected = Engine(core).generate(prompts, 3)
    manager = core.kv_cache_manager
    with torch.inference_mode():
        for cache in manager.target_cache, manager.drafter_cache:
            for buffer in cache.buffers.values():
                buffer.fill_(torch.nan)
    assert Engine(core).generate(prompts, 3) == expected and not caplog.messages
    assert tiny.ids(expected) == references(model, prompts, 3)
    assert all(one[NULL_BLOCK].isnan().any() for one in manager.target_cache.buffers.values())


@on_each_attention
@torch.inference_mode()
def test_padded_prefills_through_a_window_give_the_states_and_logits_of_transformers(
    kernels, monkeypatch
):
    monkeypatch.setattr(prefill_graphs, "LENGTHS", (12,))
    model = small("mistral", **NARROW)
    backend, _ = parts(model, None, kernels)
    texts = [text(19), text(9, 1)]
    rows = KVSequence.several([19, 9])  # a graph's padding reaches past their blocks
    rows[0].cache.buffer(*backend.spec.kv_groups, torch.empty(16), 4).fill_(torch.nan)
    graphs = prefill_graphs.PrefillGraphs(backend, rows[0].cache, 32, Recording)

    def check(output, tokens, count):
        expected = model(torch.tensor([tokens]), output_hidden_states=True)
        wanted = expected.logits[:, -1:], expected.hidden_states[1][:, -count:]
        torch.testing.assert_close(tuple(output), wanted, atol=1e-4, rtol=1e-4)

    beginnings = [texts[0][:8], texts[1][:2]]
    together = backend.prefill_together(HostBatch(rows), beginnings, (1,))
    for output, tokens in zip(together, beginnings, strict=True):
        check(output, tokens, len(tokens))
    graphs.run(rows[0], texts[0][:9], (1,))
    (graph,) = graphs.graphs.values()
    graph.checks_left = 0  # so that no eager pass can stand in for a replay
    check(graphs.run(rows[1], texts[1], (1,)), texts[1], 7)
    check(graphs.run(rows[0], texts[0], (1,)), texts[0], 10)


@interpreted
@pytest.mark.parametrize("kind", HEADS)
def test_the_whole_engine_on_triton_gives_the_tokens_of_generate(kind):
    model = small("mistral", sliding_window=3, **NARROW)
    engine = Engine(core_of(*parts(model, kind, TRITON), 3, capture=None, kv_cache_tokens=64))
    assert tiny.ids(engine.generate([[1, 5]], 4)) == references(model, [[1, 5]], 4)
