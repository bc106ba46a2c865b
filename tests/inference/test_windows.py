"""Layers with a window let go of what lies behind it, and prefixes are reused all the same."""

import random
from types import SimpleNamespace

import psutil
import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.core import capacity
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.kv_cache.cache import NULL_BLOCK
from drafthead.targets.loading.pretrained import load_target


def text(length, seed=0):
    return random.Random(seed).choices(range(48), k=length)


def windowed(family="gemma3", window=40, **changes):
    return tiny.make_model(family, sliding_window=window, max_position_embeddings=8192, **changes)


def poison_unused_blocks(core):
    """Puts NaN into the null block and the free ones, as another request might have."""
    manager = core.kv_cache_manager
    caches = [one.windowed for one in (manager.target_cache, manager.drafter_cache) if one.windowed]
    for pool, cache in zip(manager.window_pools, caches, strict=True):
        for buffer in cache.buffers.values():
            with torch.inference_mode():
                buffer[[NULL_BLOCK, *pool._free]] = torch.nan


def is_idle(core):
    return tiny.is_idle(core) and not any(
        one.num_held for one in core.kv_cache_manager.window_pools
    )


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gemma4"])
def test_a_long_text_holds_only_its_window_and_reads_nothing_behind_it(family, in_torch):
    model, prompt = windowed(family), text(1300)
    expected = tiny.reference(model, prompt, 70)
    core = tiny.core_with(model, tiny.Scripted([prompt + expected], 48, (0, 1, 0, None)))
    if in_torch:
        core = EngineCore(TorchBackend(core.target), core.drafter, core.config)
    core = core.with_config(prefill_chunk=None)
    (pool,) = core.kv_cache_manager.window_pools
    core.add([Request(0, tuple(prompt), SamplingParams(70))])
    held, tokens = [], []
    while outputs := tiny.step(core):
        held.append(pool.num_held)
        tokens += outputs[0].tokens
        poison_unused_blocks(core)
    assert tokens == expected and is_idle(core)
    assert max(held) <= (40 + 32 + 32) // 16 + 2


def test_the_memory_that_a_window_touches_does_not_grow_with_the_text():
    def touched(length):
        core = load_core(None, windowed())
        Engine(core).generate([text(length)], 1)
        (buffer,) = core.kv_cache_manager.target_cache.windowed.buffers.values()
        return int(buffer.flatten(1).any(1).sum())

    assert touched(2100) == touched(4200) < 1200 // 16


@pytest.mark.parametrize("keeps_answers", [True, False])
def test_three_chats_in_turn_each_reuse_their_history_past_the_window(keeps_answers):
    model = windowed()
    engine = Engine(load_core("lookup", model, tree_nodes=3, max_batch_size=1))
    whole = Engine(load_core(None, model))
    chats, known = [text(700, seed) for seed in range(3)], 0
    for turn in range(3):
        for chat in chats:
            length = len(chat)
            (done,) = engine.generate([chat], 60)
            assert [done.token_ids] == tiny.ids(whole.generate([chat], 60, cache_salt=str(chat)))
            assert done.cached_tokens == max(known - 1, 0) // 16 * 16
            chat += [*(done.token_ids if keeps_answers else ()), *text(650, turn + 9)]
        known = length + 60 * keeps_answers
    assert done.token_ids == tiny.reference(model, chat[:length], 60)


def test_a_system_prompt_is_kept_once_a_request_has_left_it_whatever_follows():
    engine = Engine(load_core(None, windowed()))
    prompts = [text(100) + text(length, length) for length in (900, 901, 902, 5)]
    assert [engine.generate([one], 1)[0].cached_tokens for one in prompts] == [0, 0, 96, 96]
    # Behind a short question, it is kept from the first request on.
    prompts = [text(100, 1) + text(length, length) for length in (300, 301)]
    assert [engine.generate([one], 1)[0].cached_tokens for one in prompts] == [0, 96]


@pytest.mark.parametrize(
    ("kind", "make"),
    [("eagle3", head_drafter), ("dflash", head_drafter), ("dflash", torch_drafter)],
)
def test_a_windowed_head_frees_its_blocks_and_drafts_as_it_would_with_all(kind, make):
    model = tiny.make_model(vocab_size=8, max_position_embeddings=2048)
    head = tiny.random_head(model, kind, 6, sliding_window=20).freeze(torch.float32)
    prompt = tuple(token % 8 for token in text(700))

    def draft_logits(frees):
        drafter, found = make(head, load_target(model)), []
        drafter.window *= frees
        logits = drafter.step.logits
        drafter.step.logits = lambda *inputs: found.append(logits(*inputs)) or found[-1]
        core = tiny.core_with(model, drafter, 4)
        pools = core.kv_cache_manager.window_pools
        for reused in 0, 688:
            core.add([Request(0, prompt, SamplingParams(50))])
            while outputs := tiny.step(core):
                done = outputs[0].completion
                assert all(one.num_held < 8 for one in pools)
                poison_unused_blocks(core)
            assert done.cached_tokens == reused
        assert len(pools) == frees and is_idle(core) and found
        return found

    torch.testing.assert_close(draft_logits(True), draft_logits(False))


def test_requests_that_outgrow_the_windows_blocks_wait_or_are_preempted(monkeypatch):
    model = windowed(window=200)
    prompts = [text(length, length) for length in (*range(90, 98), 900)]
    roomy = tiny.ids(Engine(load_core(None, model)).generate(prompts, 130))
    monkeypatch.setattr(capacity, "_IDLE_WINDOWS", 1)
    core = load_core(None, model, max_batch_size=1)  # whose windows hold 1,424 tokens
    preempt, preempted = core.scheduler._preempt, []
    core.scheduler._preempt = lambda sequence: preempt(sequence) or preempted.append(sequence)
    assert tiny.ids(Engine(core).generate(prompts, 130, batch_size=9)) == roomy
    assert preempted and is_idle(core)


def test_the_cache_holds_more_tokens_by_what_the_windows_save(monkeypatch):
    layer_bytes = 2 * 2 * 16 * 4  # keys and values, heads, head_dim and float32
    memory = SimpleNamespace(total=4 * 40_000 * 4 * layer_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    core = load_core(None, windowed(head_dim=16), max_batch_size=2)
    Engine(core).generate([[1]], 1)
    cache = core.kv_cache_manager.target_cache
    used = sum(one.nbytes for part in (cache, cache.windowed) for one in part.buffers.values())
    assert used == pytest.approx(memory.total / 4, rel=0.01)
    assert core.kv_cache_manager.max_length > 74_000
    assert not load_core(None, windowed(window=8192)).kv_cache_manager.window_pools
