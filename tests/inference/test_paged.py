"""The engine on a paged KV cache: with plain kernels, in Triton's interpreter, and on CUDA."""

import gc
import random
from dataclasses import replace

import pytest
import torch

import as_gpu
import tiny
from as_gpu import HEADS, Recording, interpreted, needs_cuda, parts
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.batch import PLAIN as PLAIN_STEP
from drafthead.inference.batch import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda import prefill_graphs
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.inference.cuda.head_kernels import use_kernels
from drafthead.inference.cuda.setup import prepare
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode import planner
from drafthead.inference.spec_decode.head_drafter import forward_drafter
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kernels.select import PLAIN, TRITON
from drafthead.targets.kernels.triton import launch as gpu
from drafthead.targets.kv_cache.paged import PAGE, PagePool
from drafthead.targets.loading.pretrained import load_target

SAMPLING = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    as_gpu.no_cpu_shortcuts(monkeypatch)
    monkeypatch.setattr(planner, "needs_static_shapes", lambda device: True)
    monkeypatch.setattr(prefill_graphs, "LENGTHS", (8, 80))


def small(layers=2, **changes):
    return tiny.make_model(
        vocab_size=8, max_position_embeddings=256, num_hidden_layers=layers, **changes
    )


def config_with(pages, kernels=PLAIN, nodes=5, **changes):
    pool = PagePool(pages, torch.device("cpu"), kernels.attend_pages)
    config = EngineConfig(
        nodes, True, max_batch_size=4, prefill_chunk=70, copy_prefixes=True, pool=pool
    )
    return replace(config, **changes)


@pytest.mark.parametrize("kind", HEADS)
def test_pages_give_the_tokens_and_the_steps_of_the_dense_cache(kind):
    model = small()
    backend, drafter = parts(model, kind, PLAIN)
    shared = tiny.random_prompts(1, 8, seed=1)[0] * 130
    prompts = [shared[:120], [*shared[:90], 7, 1], [2], shared[:58], [5, 1, 4]]  # trees cross pages
    config = config_with(12, capture=Recording if kind in ("eagle3", "mtp", "dflash") else None)
    core = EngineCore(backend, drafter, config)
    done = Engine(core).generate(prompts, 10)
    assert done == Engine(core.with_config(pool=None, capture=None)).generate(prompts, 10)
    assert tiny.ids(done[:2]) == [tiny.reference(model, prompt, 10) for prompt in prompts[:2]]
    if config.capture:
        assert core.runner.captured and core.runner.graphs.num_late_captures == 0
        assert sorted(core.backend.prefill_forward.replays) == [8, 80]
    assert core.runner.room.num_pages_in_use == 0
    core.clear()
    assert config.pool.num_free == 12


def test_a_request_waits_for_room_and_one_that_can_never_fit_is_refused_alone():
    model = small()
    core = EngineCore(*parts(model, "eagle3", PLAIN), config_with(3))
    prompts = {0: [1] * 70, 1: [2] * 70, 2: [3] * 200, 3: [4]}  # two pages, two, four and one
    for id, prompt in prompts.items():
        core.add(Request(id, tuple(prompt), SamplingParams(6)))
    outputs = [output for step in iter(core.step, []) for output in step]
    order = [output.request_id for output in outputs]
    assert 0 not in order[order.index(1) :]
    ended = {output.request_id: output for output in outputs if output.is_last}
    assert "200 tokens with max_new_tokens=6 can never fit" in str(ended.pop(2).error)
    assert {id: output.completion.token_ids for id, output in ended.items()} == {
        id: tiny.reference(model, prompts[id], 6) for id in (0, 1, 3)
    }


def test_requests_that_begin_alike_hold_the_full_pages_of_their_prefix_once():
    model = small()
    config = config_with(6)  # each request needs three pages, of which two are the prefix's
    core = EngineCore(*parts(model, "eagle3", PLAIN), replace(config, prefill_chunk=None))
    prefix = random.Random(0).choices(range(8), k=140)
    for id in range(2):
        core.add(Request(id, (*prefix, id), SamplingParams(6)))
    outputs = core.step() + core.step()
    assert core.runner.room.num_pages_in_use == 4
    core.abort(0)
    assert core.runner.room.num_pages_in_use == 3
    core.add(Request(2, (7,) * 140, SamplingParams(6)))  # takes over the aborted one's table
    outputs += [output for step in iter(core.step, []) for output in step]
    done = {output.request_id: output.completion for output in outputs if output.is_last}
    assert done[1].cached_tokens == 139
    assert done[1].token_ids == tiny.reference(model, [*prefix, 1], 6)
    assert done[2].token_ids == tiny.reference(model, [7] * 140, 6)


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "dflash"])
def test_shared_pages_hold_what_dense_rows_do_under_aborts_pauses_and_a_full_pool(kind):
    backend, drafter = parts(small(), kind, PLAIN)
    config = config_with(7, capture=Recording if kind == "eagle3" else None)
    core = EngineCore(backend, drafter, config)
    drafting = core.runner.planner.plan(1, 0, False, True)
    rng = random.Random(1)
    # While the head is paused, its part of a page lags behind the target's.
    core.runner.planner.plan = lambda *_: drafting if rng.random() < 0.15 else PLAIN_STEP
    texts = [rng.choices(range(8), k=length) for length in (122, 60)]
    most_shared = 0
    waited = False
    for id in range(60):
        running = core.runner.states
        if len(core.scheduler.unfinished) < 4:
            text = rng.choice(texts + [state.tokens for state in running.values()])
            prompt = text[: rng.choice([64, 65, 100, 129, 170])] + rng.choices(range(8), k=2)
            core.add(Request(id, tuple(prompt), SamplingParams(rng.randint(2, 20))))
        if rng.random() < 0.1:
            core.abort(rng.choice(core.scheduler.unfinished))
        assert not any(output.error for output in core.step())
        pages = [page for id in running for page in core.backend.cache.pages(id).tolist()]
        assert core.runner.room.num_pages_in_use == len(set(pages))
        most_shared = max(most_shared, len(pages) - len(set(pages)))
        waited |= not core.runner.has_room(Request(99, (0,) * 130, SamplingParams(2)))
        if id % 4 == 0:
            for state in running.values():
                _assert_caches_as_dense(core, state)
    assert most_shared > 1 and waited
    core.clear()
    assert sorted(config.pool.take(7)) == list(range(1, 8))


@torch.inference_mode()
def _assert_caches_as_dense(core, state):
    """Against a dense prefill of the request's text alone."""
    backend = core.backend.fresh()
    drafter = core.drafter.fresh()
    output = backend.prefill(0, state.tokens[: state.num_read], 0, drafter.taps)
    drafter.prefill(0, state.tokens[: state.num_read + 1], output.hidden_states)
    head_keys_values = [drafter.cache.buffers[0, name][0] for name in ("keys", "values")]
    pages = torch.from_numpy(core.backend.cache.pages(state.request.id))
    for paged, dense, length in [
        (core.backend.cache.buffers["all"], backend.cache.buffers["all"][0], state.num_read),
        (
            core.drafter.cache.buffers[0],
            torch.cat(head_keys_values),
            state.num_read - state.num_pending,
        ),
    ]:
        held = paged.unflatten(1, (-1, PAGE))[:, pages].flatten(1, 2)
        torch.testing.assert_close(held[:, :length], dense[:, :length], atol=1e-3, rtol=1e-3)


def test_cores_share_a_pool_and_lose_no_page():
    model = small()
    config = config_with(2)
    first = EngineCore(*parts(model, "eagle3", PLAIN), config)
    second = first.without_drafter()
    for core in first, second, first:  # each needs the pages that the other's ended request holds
        assert tiny.ids(Engine(core).generate([[1] * 70], 3)) == [
            tiny.reference(model, [1] * 70, 3)
        ]
    assert config.pool.num_free == 0
    del first, second, core
    gc.collect()
    assert config.pool.num_free == 2


@pytest.mark.parametrize("capture", [None, Recording])
def test_a_dense_cache_makes_requests_wait_and_shrinks_again(capture, monkeypatch):
    model = tiny.make_model("gpt2", vocab_size=8, max_position_embeddings=512)
    backend = choose_backend(load_target(model))
    drafter = forward_drafter(
        tiny.random_head(model, "eagle3", 6).freeze(model.dtype), backend.target
    )
    monkeypatch.setattr("drafthead.inference.cuda.setup.has_triton", lambda: False)
    slot_bytes = 2 * 4 * model.config.num_hidden_layers * model.config.hidden_size
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5 * 600 * slot_bytes, 0))
    config = prepare(backend, drafter, EngineConfig(3, max_batch_size=4, capture=capture))
    assert 200 < config.dense_slots < 600  # the head takes its part
    core = EngineCore(backend, drafter, replace(config, dense_slots=600))
    lengths = [3, 4, 5, 6, 280, 7, 8, 9, 10, 11]
    prompts = [random.Random(length).choices(range(8), k=length) for length in lengths]
    limits = [4, 4, 4, 4, 3, 12, 6, 6, 6, 6]
    for id, prompt in enumerate(prompts):
        core.add(Request(id, tuple(prompt), SamplingParams(limits[id])))
    done = {}
    batches = []
    for outputs in iter(core.step, []):
        done |= {one.request_id: one.completion.token_ids for one in outputs if one.is_last}
        batches.append({one.request_id for one in outputs})
        rows, _, slots, _ = next(iter(core.backend.cache.buffers.values())).shape
        assert rows <= 2 or slots < 280 or capture  # a graph has 256 slots at least, and spare ones
    assert max(len(batch) for batch in batches if 4 in batch) == 2
    assert max(len(batch) for batch in batches if 8 in batch) == 4
    assert done == {id: tiny.reference(model, prompts[id], limits[id]) for id in range(10)}


def test_the_tuner_asks_only_for_shapes_that_were_captured_at_load():
    model = small()
    core = EngineCore(
        *parts(model, "eagle3", PLAIN),
        config_with(8, nodes=None, capture=Recording, max_batch_size=1),
    )
    assert tiny.ids(Engine(core).generate([[1, 2]], 60)) == [tiny.reference(model, [1, 2], 60)]
    assert core.runner.captured and core.runner.graphs.num_late_captures == 0


@interpreted
@pytest.mark.parametrize("kind", HEADS)
def test_the_whole_engine_on_triton_gives_the_tokens_of_generate(kind):
    model = small(num_attention_heads=2, num_key_value_heads=1)
    backend, drafter = parts(model, kind, TRITON)
    use_kernels(drafter.head, TRITON)
    engine = Engine(EngineCore(backend, drafter, config_with(2, TRITON, nodes=3)))
    assert tiny.ids(engine.generate([[1, 5]], 4)) == [tiny.reference(model, [1, 5], 4)]


@interpreted
def test_any_settings_run_in_the_graphs_captured_at_load():
    backend, drafter = parts(small(), "eagle3", PLAIN)
    config = config_with(4, nodes=3, capture=Recording, fused_sampling=True, max_batch_size=2)
    core = EngineCore(backend, drafter, config)
    eager = Engine(EngineCore(backend, None, EngineConfig()))
    for settings in {"temperature": [0, 1.2], "top_p": 0.8, "seed": 1}, SAMPLING | {"logprobs": 2}:
        ours, theirs = (
            engine.generate([[1, 2], [3]], 5, **settings) for engine in (Engine(core), eager)
        )
        assert tiny.ids(ours) == tiny.ids(theirs)
    assert ours[0].logprobs == pytest.approx(theirs[0].logprobs, abs=1e-4)
    assert core.runner.captured and core.runner.graphs.num_late_captures == 0


@interpreted
def test_loading_keeps_what_works_and_names_what_does_not(monkeypatch, caplog):
    backend, drafter = parts(small(num_attention_heads=2, num_key_value_heads=1), "eagle3", PLAIN)
    backend.forward.kernels = replace(PLAIN, attend_pages=gpu.attend_pages)
    monkeypatch.setenv("DRAFTHEAD_KV_TOKENS", "300")
    config = prepare(backend, drafter, EngineConfig())
    assert (config.pool.num_pages, config.fused_sampling, caplog.messages) == (5, True, [])

    backend.forward.kernels = replace(PLAIN, attend_pages=lambda query, *_: query)
    monkeypatch.setattr(gpu, "sample", lambda *_: 1 / 0)
    assert prepare(backend, drafter, EngineConfig()) == EngineConfig(dense_slots=300)
    assert [message.split(" is not used")[0] for message in caplog.messages] == [
        "the Triton kernel sample",
        "the paged KV cache",
    ]


def test_a_pool_size_that_is_no_number_is_refused(monkeypatch):
    backend, _ = parts(
        small(), None, replace(PLAIN, attend_pages=lambda *inputs: PLAIN.attend_pages(*inputs))
    )
    monkeypatch.setenv("DRAFTHEAD_KV_TOKENS", "8k")
    with pytest.raises(DraftheadError, match="DRAFTHEAD_KV_TOKENS must be a number"):
        prepare(backend, None, EngineConfig())


@needs_cuda
@pytest.mark.parametrize("kind", HEADS)
def test_on_cuda(kind, caplog):
    model = small().cuda()
    prompts = [*tiny.random_prompts(3, 8), [1, 2, 3] * 40, [1, 2, 3] * 30]  # two share a page
    backend, drafter = parts(model, kind, TRITON)
    capture = cuda_capture(model.device)
    config = EngineConfig(6, True, max_batch_size=2, copy_prefixes=True, capture=capture)
    core = EngineCore(backend, drafter, prepare(backend, drafter, config))
    engine = Engine(core)
    eager = Engine(EngineCore(backend, None, EngineConfig()))
    assert tiny.ids(engine.generate(prompts, 24)) == [
        tiny.reference(model, prompt, 24) for prompt in prompts
    ]
    ours, theirs = (each.generate(prompts, 24, logprobs=2, **SAMPLING) for each in (engine, eager))
    assert tiny.ids(ours) == tiny.ids(theirs)
    assert ours[0].logprobs == pytest.approx(theirs[0].logprobs, abs=1e-3)
    assert core.runner.room and core.runner.graphs.num_late_captures == 0
    assert "is not used" not in caplog.text and core.runner.captured
