"""The KV cache manager: prefixes, scopes, eviction, preemption and fair places."""

import random
from types import SimpleNamespace

import psutil
import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.plan import NO_DRAFT
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.torch_heads import torch_drafter
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target


def text(length, seed=0):
    return random.Random(seed).choices(range(1, 48), k=length)


def long_model(family="llama", **changes):
    model = tiny.make_model(family, **{"max_position_embeddings": 512} | changes)
    model.generation_config.eos_token_id = None
    return model


def drafted_core(model, kind="eagle3", make=head_drafter, head={}, **options):  # noqa: B006
    drafter = make(tiny.random_head(model, kind, **head).freeze(torch.float32), load_target(model))
    return tiny.core_with(model, drafter, 4, **options)


def cached(engine, prompt, **settings):
    return engine.generate([prompt], 1, **settings)[0].cached_tokens


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "lfm2"])
@pytest.mark.parametrize("drafts", ["head", "model"])
def test_three_chats_in_turn_each_reuse_their_own_history(family, drafts):
    model = long_model(family)
    core = drafted_core(model)
    if drafts == "model":
        core = load_core(None, model, draft_model=long_model("mistral", seed=1), tree_nodes=3)
    engine = Engine(core)
    chats = [text(40, seed) for seed in range(3)]
    for turn in range(3):
        for chat in chats:
            (done,) = engine.generate([chat], 20)
            assert done.token_ids == tiny.reference(model, chat, 20)
            # A recurrent state is saved 8 tokens before a prompt's end, and keys all through the answer.
            known = len(chat) - 5 - (20 + 8 if family == "lfm2" else 0)
            assert done.cached_tokens == ((known - 1) // 16 * 16 if turn else 0)
            chat += [*done.token_ids, *text(5, turn)]


def test_a_guess_at_anothers_prompt_must_get_a_whole_block_right_and_be_in_its_scope():
    engine = Engine(load_core(None, long_model()))
    secret = text(40)
    assert cached(engine, secret, cache_salt="a") == 0
    guesses = [[*secret[:right], *[0] * 24] for right in (15, 16, 17, 32, 33)]
    assert [cached(engine, guess, cache_salt="a") for guess in guesses] == [0, 0, 16, 16, 32]
    assert [cached(engine, secret, cache_salt=salt) for salt in ("b", "", None)] == [0, 0, 0]
    # The same tokens behind another beginning are another block.
    assert cached(engine, [0] * 16 + secret[16:], cache_salt="a") == 0
    with pytest.raises(DraftheadError, match="cache_salt must be a string"):
        cached(engine, secret, cache_salt=7)


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine = Engine(load_core(None, long_model(), kv_cache_tokens=256))  # 18 blocks
    first, second, third = (text(97, seed) for seed in range(3))  # six full blocks, and two more
    assert [cached(engine, prompt) for prompt in (first, second, first, third)] == [0, 0, 96, 0]
    assert [cached(engine, prompt) for prompt in (first, second)] == [96, 64]


def test_choices_of_one_prompt_compute_and_hold_its_full_blocks_once():
    model, prompt = long_model(), text(130)
    core = drafted_core(model)
    core.add(Request(id, tuple(prompt), SamplingParams(6)) for id in range(4))
    assert [len(tiny.step(core)) for _ in range(2)] == [1, 3]
    assert core.kv_cache_manager.pool.num_held == 8 + 4 * 2
    done = [output.completion for output in tiny.finish(core).values()]
    assert sorted(one.cached_tokens for one in done) == [0, 128, 128, 128]
    assert tiny.ids(done) == [tiny.reference(model, prompt, 6)] * 4


def test_a_long_prompt_beside_short_ones_touches_only_the_blocks_that_they_need():
    core = load_core(None, long_model())
    prompts = [text(400), *(text(5, seed) for seed in range(15))]
    Engine(core).generate(prompts, 8)
    (buffer,) = core.kv_cache_manager.target_cache.buffers.values()
    assert buffer[:1000].flatten(1).any(1).sum() == 26 + 15


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "longrope", "dynamic_rope"])
def test_requests_that_outgrow_the_cache_are_preempted_and_lose_nothing(family, monkeypatch):
    model = long_model(family)
    if "rope" in family:  # their thresholds are short
        model = tiny.make_model(family)
    core = load_core("lookup", model, tree_nodes=3, kv_cache_tokens=256)
    preempt, preempted = core.scheduler._preempt, []

    def counted(sequence):
        preempted.append(sequence.target_kv.length != core.backend.reread_at)
        preempt(sequence)

    monkeypatch.setattr(core.scheduler, "_preempt", counted)
    prompts = [text(3 + seed, seed) for seed in range(6)]
    length = min(50, core.target.context - 8)
    settings = {"temperature": [0, 1] * 3, "seed": 5, "presence_penalty": 0.3, "logprobs": 1}
    done = Engine(core).generate(prompts, length, **settings)
    alone = Engine(load_core(None, model)).generate(prompts, length, batch_size=1, **settings)
    assert any(preempted) and tiny.is_idle(core)
    assert tiny.ids(done) == tiny.ids(alone)
    for ours, theirs in zip(done, alone, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


def test_a_prompt_beyond_the_cache_is_refused_and_an_answer_ends_with_it():
    model = long_model()
    core = load_core(None, model, kv_cache_tokens=256)
    capacity = core.kv_cache_manager.max_length
    assert 256 <= capacity < 272 and f"a KV cache of {capacity} tokens" in core.summary
    with pytest.raises(DraftheadError, match=r"300 tokens.*the KV cache.*kv_cache_tokens"):
        Engine(core).generate([text(300)])
    (done,) = Engine(core).generate([text(250)], 100)
    assert done.finish_reason == "length"
    assert done.token_ids == tiny.reference(model, text(250), capacity - 250)


def test_the_cache_is_sized_from_the_memory_or_the_variable_or_the_keyword(monkeypatch):
    model = long_model()
    config = model.config
    token_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    def capacity(**options):
        return load_core(None, model, **options).kv_cache_manager.max_length // 16 * 16

    memory = SimpleNamespace(total=4 * 640 * token_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert capacity() == 640
    monkeypatch.setenv("DRAFTHEAD_KV_TOKENS", "320")
    assert (capacity(), capacity(kv_cache_tokens=480)) == (320, 480)
    monkeypatch.setenv("DRAFTHEAD_KV_TOKENS", "8k")
    with pytest.raises(DraftheadError, match="DRAFTHEAD_KV_TOKENS must be a number"):
        capacity()


def test_a_call_with_many_requests_gives_up_places_to_another():
    model = long_model()
    core = load_core(None, model, max_batch_size=4)
    core.add(Request(id, (id + 1,), SamplingParams(30)) for id in range(12))
    core.step()
    core.add(Request(id, (id,), SamplingParams(30)) for id in range(20, 23))
    *_, decoded = (tiny.step(core) for _ in range(2))
    assert [output.request_id for output in decoded] == [0, 1, 20, 21]
    done = tiny.finish(core)
    assert done[3].completion.token_ids == tiny.reference(model, [4], 30)
    assert len(done) == 15


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.float32), ("llama", torch.bfloat16), ("gpt2", torch.float32)],
)
def test_one_requests_nans_reach_no_other(family, dtype):
    model = long_model(family, tie_word_embeddings=False).to(dtype)
    core = load_core(None, model, kv_cache_tokens=256)
    engine, sound = Engine(core), [text(3), text(11, 1), text(20, 2)]
    expected = tiny.ids(engine.generate(sound, 10))
    core.clear()
    model.get_input_embeddings().weight.data[0] = torch.inf
    core.target.watch = None
    for _ in range(3):
        assert tiny.ids(engine.generate([[0] * 18, *sound], 10))[1:] == expected
        engine.generate([[0] * 100] * 2, 30)
    (buffer, *_) = core.kv_cache_manager.target_cache.buffers.values()
    assert buffer.isnan().any()


def test_cores_that_share_a_pool_share_no_prefix_and_lose_no_block():
    first = drafted_core(long_model(), kv_cache_tokens=256)
    second = first.without_drafter()
    prompt = text(200)
    assert [cached(Engine(core), prompt) for core in (first, second, second)] == [0, 0, 192]
    assert tiny.is_idle(first)


@pytest.mark.parametrize(
    ("family", "kind", "make", "head"),
    [
        ("llama", "eagle3", head_drafter, {}),
        ("llama", "dflash", head_drafter, {}),
        ("llama", "eagle3", torch_drafter, {"sliding_window": 20}),
        ("llama", "mtp", torch_drafter, {"modules": 2}),
        ("gemma3", "dflash", head_drafter, {"sliding_window": 20}),
        ("qwen3_5", "eagle3", head_drafter, {"sliding_window": 20}),
    ],
)
@torch.inference_mode()
def test_shared_blocks_serve_as_a_whole_prefill_would_under_aborts_pauses_and_a_full_pool(
    family, kind, make, head
):
    core = drafted_core(long_model(family), kind, make, head, kv_cache_tokens=300)
    core = core.with_config(prefill_chunk=40)
    drafting = core.runner.planner.plan(1, 0, False, False)
    rng = random.Random(1)
    # While the head is paused, its part of a block lags behind the target's.
    core.runner.planner.plan = lambda *_: drafting if rng.random() < 0.3 else NO_DRAFT
    texts, most_shared, waited = [text(122), text(60, 1)], 0, False
    for id in range(120):
        running, groups = core.scheduler.running, core.scheduler.groups
        if len(groups) < 5:
            source = rng.choice(texts + [sequence.tokens for sequence in running])
            prompt = source[: rng.choice([16, 17, 33, 100, 170])] + text(rng.randrange(3), id)
            core.add([Request(id, tuple(prompt), SamplingParams(rng.randint(2, 40)))])
        if rng.random() < 0.1:
            core.abort(rng.choice(groups))
        assert not any(output.error for output in tiny.step(core))
        blocks = [block for sequence in running for block in sequence.target_kv.blocks]
        assert core.kv_cache_manager.pool.num_held == len(set(blocks))
        most_shared = max(most_shared, len(blocks) - len(set(blocks)))
        waited |= len(running) + 1 < len(groups)
        for sequence in running if id % 5 == 0 else ():
            if sequence.is_prefilled:
                sequence.flush_pending(core.drafter)
                kept = next_logits(core, sequence.tokens, sequence.target_kv, sequence.drafter_kv)
                target_kv, drafter_kv = (KVSequence.alone(300) for _ in range(2))
                output = core.backend.prefill(target_kv, sequence.tokens[:-1], core.drafter.taps)
                core.drafter.prefill(drafter_kv, sequence.tokens, output.hidden_states)
                fresh = next_logits(core, sequence.tokens, target_kv, drafter_kv)
                torch.testing.assert_close(kept, fresh, atol=1e-3, rtol=1e-3)
    assert most_shared > 4 and waited
    core.clear()
    assert sorted(core.kv_cache_manager.pool.take((), 21)) == list(range(1, 22))
    assert not any(pool.num_held for pool in core.kv_cache_manager.window_pools)


def next_logits(core, tokens, target_kv, drafter_kv):
    """The target's, and the head's for two levels."""
    root, itself = torch.tensor([tokens[-1:]]), torch.ones(1, 1, 1, dtype=torch.bool)
    level = core.drafter.begin(HostBatch([drafter_kv]), root[0])
    deeper = core.drafter.extend(level, root, root * 0, itself)
    return (
        core.backend.verify(HostBatch([target_kv]), root, itself, ()).logits,
        level.logits,
        deeper.logits,
    )
