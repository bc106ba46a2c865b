"""Recurrent targets reuse prefixes from snapshots of their state, whose memory is bounded."""

import random
from types import SimpleNamespace

import psutil
import pytest

import tiny
from drafthead.inference import Engine
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.torch import TorchBackend

MODEL = tiny.make_model("qwen3_5", max_position_embeddings=512)


@pytest.fixture(params=["fastest", "torch"])
def make_core(request):
    def make(**options):
        core = load_core("lookup", MODEL, tree_nodes=3, **options)
        if request.param == "torch":
            return EngineCore(TorchBackend(core.target), None, core.config)
        return core

    return make


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 48), k=length)


def cached(core, prompts, count=3, **settings):
    """Checks the answers, and says how much of each prompt was reused."""
    done = Engine(core).generate(prompts, count, **settings)
    assert tiny.ids(done) == [tiny.reference(MODEL, prompt, count) for prompt in prompts]
    assert tiny.is_idle(core)
    return [one.cached_tokens for one in done]


@pytest.mark.parametrize(("length", "reused"), [(65, 48), (72, 48), (73, 64)])
def test_the_next_turn_reuses_a_prompt_whose_end_the_template_rewrites(length, reused, make_core):
    core, prompt = make_core(), text(length)
    assert cached(core, [prompt]) == [0]
    assert cached(core, [prompt[:-8] + [0] * 30]) == [reused]


def test_requests_behind_one_system_prompt_reuse_it_from_the_third_on(make_core):
    core = make_core(max_batch_size=4)
    prompts = [text(50) + text(30, seed) for seed in range(1, 23)]  # more than there are snapshots
    done = Engine(core).generate(prompts, 3)
    assert [one.cached_tokens for one in done] == [0, 0, *[48] * 20]
    assert tiny.ids(done[:4]) == [tiny.reference(MODEL, prompt, 3) for prompt in prompts[:4]]
    assert len(core.kv_cache_manager.states.snapshots) == 16


def test_short_prompts_share_their_passes_and_each_gets_a_snapshot(make_core):
    core = make_core()
    # One block in common is not worth waiting for.
    prompts = [text(18) + text(length, length) for length in (24, 27, 30)]
    core.add(Request(id, tuple(prompt), SamplingParams(1)) for id, prompt in enumerate(prompts))
    assert [len(tiny.step(core)) for _ in range(3)] == [3, 3, 0]
    assert cached(core, [[*prompt, 1] for prompt in prompts]) == [32] * 3


def test_a_call_may_ask_for_a_larger_batch_than_the_engines(make_core):
    core = make_core(max_batch_size=2).with_config(max_batch_size=5)
    core.add(Request(id, (id,), SamplingParams(3)) for id in range(5))
    assert [len(tiny.step(core)) for _ in range(2)] == [5, 5]


def test_a_shared_pass_that_fails_late_advances_no_state_twice(make_core, monkeypatch):
    core, failures = make_core(), []
    forward = core.backend.forward

    def failing(tokens, layout, *rest):
        output = forward(tokens, layout, *rest)
        if layout.is_prefill and len(tokens) > 1:
            failures.append(layout.batch.sequences[0].length)
            raise MemoryError
        return output

    monkeypatch.setattr(core.backend, "forward", failing)
    cached(core, [text(27), text(28, 1)], 8)
    assert failures == [0, 16]


def test_a_preempted_request_resumes_from_its_snapshot(make_core):
    core, starts = make_core(kv_cache_tokens=256), []
    allocate = core.kv_cache_manager.allocate

    def watched(sequence, spare):
        admitted = allocate(sequence, spare)
        if admitted and sequence.num_generated:
            starts.append(sequence.target_kv.length)
        return admitted

    core.kv_cache_manager.allocate = watched
    cached(core, [text(45, seed) for seed in range(3)], 45)
    assert starts and min(starts) >= 32


def test_states_and_snapshots_take_at_most_half_of_the_caches_memory(make_core, monkeypatch):
    state_bytes = 2 * (3 * 64 + 4 * 8 * 8) * 4  # layers, a convolution's tail, the heads' states
    token_bytes = 2 * 2 * 2 * 32 * 4
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * 7 * state_bytes)
    )
    core = make_core(kv_cache_tokens=999)
    assert "recurrent states for a batch of 2" in core.summary
    core.add(Request(id, tuple(text(30, id)), SamplingParams(4)) for id in range(5))
    assert max(map(len, iter(lambda: tiny.step(core), []))) == 2
    assert len(core.kv_cache_manager.states.snapshots) == 3

    room = 64 * state_bytes + 320 * token_bytes + 1
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=4 * room))
    assert make_core().kv_cache_manager.max_length // 16 * 16 == 320
