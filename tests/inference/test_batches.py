"""Rows do not affect each other, and the engine's caches survive reuse and interruption."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.sampling import acceptance
from drafthead.inference.tree import Tree, ancestor_mask


@pytest.fixture
def engine(toy_head):
    return Engine.from_pretrained(toy_head, device="cpu", tree_nodes=6)


def test_ragged_batches_equal_solo_runs_in_any_order(engine):
    prompts, model = tiny.random_prompts(40, vocab=12, longest=25), engine._target.model
    eos = tiny.reference(model, prompts[0], 9)[-1]
    expected = [tiny.reference(model, prompt, 20, eos_token_id=eos, pad_token_id=eos) for prompt in prompts]
    assert len({len(output) for output in expected}) > 4
    solo = engine.generate(prompts, 20, eos_token_id=eos, batch_size=1)
    assert tiny.ids(solo) == expected
    assert engine.generate(prompts, 20, eos_token_id=eos, batch_size=7) == solo  # the steps too
    assert engine.generate(prompts[::-1], 20, eos_token_id=eos, batch_size=3) == solo[::-1]


def test_thousands_of_prompts_use_the_rows_of_one_batch():
    model = tiny.make_model(num_hidden_layers=1)
    engine = Engine.from_pretrained(None, model)
    assert len(engine.generate(tiny.random_prompts(2000), 2, batch_size=8)) == 2000
    assert [buffer.shape[0] for buffer in engine._loop.backend.cache.buffers.values()] == [8]


def test_a_chat_reads_only_its_new_turn(chat_model, monkeypatch):
    engine, read = Engine.from_pretrained(None, chat_model, device="cpu", draft_model=chat_model), []
    backend, ascii_only = engine._loop.backend, dict.fromkeys(range(94, 257), -100.0)
    prefill = backend.prefill
    monkeypatch.setattr(backend, "prefill", lambda *a: read.append(len(a[1]) - a[2]) or prefill(*a))
    messages = [{"role": "user", "content": "a rather long first question"}]
    (first,) = engine.generate([messages], 20, logit_bias=ascii_only)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "ok"}]
    reused = engine.generate([messages], 20)
    assert read[1] == 1 + len(engine._target.tokenize("<end>u:ok<end>a:"))
    engine._loop.forget()
    assert engine.generate([messages], 20) == reused


def test_an_abandoned_stream_leaves_the_engine_usable(engine):
    expected = engine.generate([[1, 2], [3]], 20)
    stream = engine.stream([[1, 2], [4, 5, 6]], 20)
    for _ in range(5):
        next(stream)
    assert engine.generate([[1, 2], [3]], 20) == expected
    with pytest.raises(DraftheadError, match="cut off by a later call"):
        list(stream)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def test_ctrl_c_in_the_middle_of_a_step_leaves_the_engine_usable(engine, monkeypatch):
    text = [1, 2, *engine.generate([[1, 2]], 20)[0].token_ids]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine._loop.backend, "commit", interrupt)
        engine.generate([[1, 2]], 20)
    assert tiny.ids(engine.generate([text[:12]], 10)) == [text[12:]]


def test_decoding_far_past_the_training_length(toy_model, tmp_path, cli):
    cli("train", "--cpu", "--target", toy_model, "--out", tmp_path, "data.max_length=12", "train.max_steps=60")
    engine = Engine.from_pretrained(tmp_path, device="cpu", tree_nodes=8)
    chunks = list(engine.stream([[3, 1]], 999))
    assert chunks[-1].completion.token_ids == tiny.reference(engine._target.model, [3, 1], 46)
    assert sum(chunk.drafted for chunk in chunks[-20:]) >= 5


def test_a_lone_prompt_counts_as_a_list_of_one(engine):
    assert engine.generate("w1 w2", 5) == engine.generate([1, 2], 5) == engine.generate([[1, 2]], 5)
    assert engine.generate([]) == []
    # A stream that has given its last token has nothing left to be cut off from.
    assert [len(engine.generate([[1]], 2)) for chunk in engine.stream([[1]], 3) if chunk.completion] == [1]


@given(st.lists(st.integers(0, 99), max_size=30))
def test_ancestor_mask(draws):
    parents = [0] + [max(node - draw % 3, 0) for node, draw in enumerate(draws)]
    paths = []
    for node, parent in enumerate(parents):
        paths.append({node} | (paths[parent] if node else set()))
    assert [set(row.nonzero()[:, 0].tolist()) for row in ancestor_mask(torch.tensor([parents]))[0]] == paths


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12))
def test_the_host_and_the_device_accept_the_same_path(nodes):
    parents = torch.tensor([[0] + [max(node - back, 0) for node, (back, _) in enumerate(nodes)]])
    stands, tokens = torch.tensor([[False] + [stands for _, stands in nodes]]), torch.arange(len(nodes) + 1)[None]
    on_host = acceptance.longest_path(Tree(tokens + 20, parents), stands, tokens + 50)[0]
    with mock.patch.object(acceptance, "may_look", return_value=False):
        on_device = acceptance.longest_path(Tree(tokens + 20, parents), stands, tokens + 50)[0]
    assert torch.equal(on_host[:, : on_host[2, 0]], on_device[:, : on_device[2, 0]])
