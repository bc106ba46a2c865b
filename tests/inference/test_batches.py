"""Requests do not affect each other, and the engine's caches survive reuse and interruption."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode import rejection as acceptance
from drafthead.inference.spec_decode.tree import Tree, ancestor_mask


@pytest.fixture
def core(toy_head):
    return load_core(toy_head, device="cpu", tree_nodes=6)


@pytest.fixture
def engine(core):
    return Engine(core)


def test_ragged_batches_equal_solo_runs_in_any_order(core, engine):
    prompts, model = tiny.random_prompts(40, vocab=12, longest=25), core.target.model
    eos = tiny.reference(model, prompts[0], 9)[-1]
    expected = [
        tiny.reference(model, prompt, 20, eos_token_id=eos, pad_token_id=eos) for prompt in prompts
    ]
    assert len({len(output) for output in expected}) > 4
    solo = engine.generate(prompts, 20, eos_token_id=eos, batch_size=1)
    assert tiny.ids(solo) == expected
    assert engine.generate(prompts, 20, eos_token_id=eos, batch_size=7) == solo  # the steps too
    assert engine.generate(prompts[::-1], 20, eos_token_id=eos, batch_size=3) == solo[::-1]


def test_thousands_of_short_prompts_reuse_the_blocks_of_one_batch():
    core = load_core(None, tiny.make_model(num_hidden_layers=1))
    assert len(Engine(core).generate(tiny.random_prompts(2000), 2, batch_size=8)) == 2000
    (buffer,) = core.kv_cache_manager.target_cache.buffers.values()
    assert not buffer[1 + 8 * 2 : 1000].any()


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(core, engine, monkeypatch):
    text = [1, 2, *engine.generate([[1, 2]], 20)[0].token_ids]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(core.backend, "commit", mock.Mock(side_effect=KeyboardInterrupt))
        engine.generate([[1, 2]], 20)
    assert tiny.is_idle(core)
    assert tiny.ids(engine.generate([text[:12]], 10)) == [text[12:]]


def test_each_request_gets_its_own_taps_whatever_the_drafter_reads(core):
    assert core.drafter.taps == (1, 2, 3)
    # The later ones reuse a prefix, with and without its states.
    taps = [(0, 4), (), (2,), (2,), (0, 4)]
    requests = [
        Request(id, (*range(1, 7),) * 3 + (id,), SamplingParams(9 + id), own)
        for id, own in enumerate(taps)
    ]
    outputs = list(core.with_config(max_batch_size=3).run(requests))
    assert [one.completion.cached_tokens for one in outputs if one.completion].count(16) == 2
    assert any(output.num_drafted for output in outputs)
    for request in requests:
        own = [output for output in outputs if output.request_id == request.id]
        if not request.taps:
            assert [output.hidden_states for output in own] == [None] * len(own)
            continue
        text = torch.tensor([[*request.prompt, *own[-1].completion.token_ids[:-1]]])
        fresh = core.target.model(text, output_hidden_states=True).hidden_states
        expected = torch.cat([fresh[tap][0] for tap in request.taps], -1)
        torch.testing.assert_close(
            torch.cat([output.hidden_states for output in own]), expected, atol=1e-4, rtol=1e-4
        )


def test_decoding_far_past_the_training_length(toy_model, tmp_path, cli):
    cli(
        "train",
        "--cpu",
        "--target",
        toy_model,
        "--out",
        tmp_path,
        "data.max_length=12",
        "train.max_steps=60",
    )
    engine = Engine.from_pretrained(tmp_path, device="cpu", tree_nodes=8)
    chunks = list(engine.stream([[3, 1]], 999))
    assert chunks[-1].completion.token_ids == tiny.reference(
        load_core(None, toy_model).target.model, [3, 1], 46
    )
    assert sum(chunk.drafted for chunk in chunks[-20:]) >= 5


def test_a_lone_prompt_counts_as_a_list_of_one(engine):
    assert engine.generate("w1 w2", 5) == engine.generate([1, 2], 5) == engine.generate([[1, 2]], 5)
    assert engine.generate([]) == []


@given(st.lists(st.integers(0, 99), max_size=30))
def test_ancestor_mask(draws):
    parents = [0] + [max(node - draw % 3, 0) for node, draw in enumerate(draws)]
    paths = []
    for node, parent in enumerate(parents):
        paths.append({node} | (paths[parent] if node else set()))
    assert [
        set(row.nonzero()[:, 0].tolist()) for row in ancestor_mask(torch.tensor([parents]))[0]
    ] == paths


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12))
def test_the_host_and_the_device_accept_the_same_path(nodes):
    parents = torch.tensor([[0] + [max(node - back, 0) for node, (back, _) in enumerate(nodes)]])
    accepted = torch.tensor([[False] + [is_accepted for _, is_accepted in nodes]])
    tokens = torch.arange(len(nodes) + 1)[None]
    tree, decisions = Tree(tokens + 20, parents), acceptance.Decisions(accepted, tokens + 50)
    on_host = acceptance.longest_paths(tree, decisions).read()
    with mock.patch.object(acceptance, "may_look", return_value=False):
        assert acceptance.longest_paths(tree, decisions).read() == on_host
