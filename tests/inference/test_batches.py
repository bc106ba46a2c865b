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
from drafthead.targets.kv_cache.dense import DenseKVCache
from drafthead.targets.kv_cache.layout import causal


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


def test_thousands_of_prompts_use_the_rows_of_one_batch():
    core = load_core(None, tiny.make_model(num_hidden_layers=1))
    assert len(Engine(core).generate(tiny.random_prompts(2000), 2, batch_size=8)) == 2000
    assert [buffer.shape[0] for buffer in core.backend.cache.buffers.values()] == [8]


def test_a_chat_reads_only_its_new_turn_also_among_other_chats(chat_model, monkeypatch):
    core, read = load_core(None, chat_model, device="cpu", draft_model=chat_model), []
    engine, prefill, ascii_only = (
        Engine(core),
        core.backend.prefill,
        dict.fromkeys(range(94, 257), -100.0),
    )
    monkeypatch.setattr(
        core.backend, "prefill", lambda *a: read.append(len(a[1]) - a[2]) or prefill(*a)
    )
    messages = [{"role": "user", "content": "a rather long first question"}]
    _, first, _ = engine.generate(["another", messages, "a third"], 20, logit_bias=ascii_only)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "ok"}]
    reused = tiny.ids(engine.generate([messages], 20))
    assert read[3] == 1 + len(engine.tokenizer.encode("<end>u:ok<end>a:"))
    core.clear()
    assert tiny.ids(engine.generate([messages], 20)) == reused


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(core, engine, monkeypatch):
    text = [1, 2, *engine.generate([[1, 2]], 20)[0].token_ids]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(core.backend, "commit", mock.Mock(side_effect=KeyboardInterrupt))
        engine.generate([[1, 2]], 20)
    assert len(core.backend.cache) == 0
    assert tiny.ids(engine.generate([text[:12]], 10)) == [text[12:]]


def test_each_request_gets_its_own_taps_whatever_the_drafter_reads(core):
    assert core.drafter.taps == (1, 2, 3)
    # The later ones reuse a prefix, with and without its states.
    taps = [(0, 4), (), (2,), (2,), (0, 4)]
    requests = [
        Request(id, (1, 2, 3, 4, 5, id), SamplingParams(9 + id), own) for id, own in enumerate(taps)
    ]
    outputs = list(core.with_config(max_batch_size=3).run(requests))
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


@given(
    st.lists(st.tuples(st.permutations(range(5)), st.integers(1, 5), st.booleans()), max_size=12)
)
def test_the_dense_cache_keeps_each_requests_text_in_any_order(steps):
    cache, texts = DenseKVCache(), {}
    for number, (order, size, frees) in enumerate(steps):
        ids = list(order[:size])
        for id in set(ids) - texts.keys():
            cache.truncate(id, 0)
            texts[id] = []
        nodes = torch.tensor([[10 * number + id, -1, 100 + id] for id in ids])
        stored = cache.layout(ids, causal(size, 3, nodes.device)).store(
            "keys", nodes[:, None, :, None]
        )
        assert [stored[row, 0, : len(texts[id]), 0].tolist() for row, id in enumerate(ids)] == [
            texts[id] for id in ids
        ]
        cache.commit(ids, [[0, 2]] * size)
        for id in ids:
            texts[id] += [10 * number + id, 100 + id]
        if frees:
            cache.free(ids[0])
            del texts[ids[0]]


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
