"""Tree sizes follow costs and acceptance. The costs are given here, so nothing depends on a clock."""

import json
import statistics

import pytest
import torch

import tiny
from drafthead.inference import Engine
from drafthead.inference.drafting.heads import head_drafter
from drafthead.inference.tuning import costs, planner
from drafthead.inference.tuning.costs import SIZES, Costs
from drafthead.inference.tuning.tuner import Tuner

MODEL = tiny.make_model(max_position_embeddings=1024, num_hidden_layers=1, initializer_range=1.0)


def machine(rows, free=6):
    """A pass takes `free` positions at no cost, and then each at the same."""
    return Costs({n: max(1, rows * n / free) for n in SIZES[:8]}, level=0.08 * max(1, rows / free))


@pytest.fixture
def measured(monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path))
    calls = []
    monkeypatch.setattr(planner, "measure", lambda backend, drafter, rows: calls.append(rows) or machine(rows))
    return calls


def trace(engine, prompts, count, **options):
    """The outputs, and the (rows, nodes) of each pass."""
    passes, score = [], engine._loop.backend.score
    engine._loop.backend.score = lambda tokens, *rest: passes.append(tuple(tokens.shape)) or score(tokens, *rest)
    return tiny.ids(engine.generate(prompts, count, **options)), passes


def test_a_useless_drafter_rests_and_comes_back_when_it_pays(measured):
    text = [1, *tiny.reference(MODEL, [1], 700)]
    drafter, drafts = tiny.Scripted([text], 48, (None,) * 400 + (0,) * 400), []
    drafter.begin = lambda roots, begin=drafter.begin: drafts.append(len(drafter.rows[0])) or begin(roots)
    outputs, passes = trace(tiny.engine_with(MODEL, drafter, nodes=None), [[1]], 700)
    assert outputs == [text[1:]]
    assert 2 < sum(100 <= position < 400 for position in drafts) < 30
    assert min(nodes for _, nodes in passes[-10:]) >= 6


def test_trees_shrink_to_none_as_the_batch_fills_and_come_back_as_it_empties(measured):
    prompts = [[1, 2, 3]] + [[token] * 1010 for token in range(11)]  # all but the first soon reach the context's end
    expected = tiny.ids(Engine.from_pretrained(None, MODEL).generate(prompts, 80))
    texts = [prompt + output for prompt, output in zip(prompts, expected, strict=True)]
    outputs, passes = trace(tiny.engine_with(MODEL, tiny.Scripted(texts, 48), nodes=None), prompts, 80)
    assert outputs == expected
    assert {nodes for rows, nodes in passes if rows == 12} == {1}
    assert statistics.median(nodes for rows, nodes in passes if rows == 1) >= 4


@torch.inference_mode()
def test_a_head_that_has_rested_drafts_as_one_that_never_did(measured):
    model = tiny.make_model()
    head, target = tiny.random_head(model).freeze(torch.float32), Engine.from_pretrained(None, model)._target
    engine = tiny.engine_with(model, head_drafter(head, target), nodes=None)
    loop, prompts = engine._loop, [[1, 2, 3, 4, 5, token] for token in range(40)]
    # In a full batch the head rests, while rows end and their beginnings are reused.
    stream = engine.stream(prompts, 9, eos_token_id=[3, 7, 11, 20], batch_size=12)
    next(chunk for chunk in stream if chunk.index == 39)
    rows, fresh = [loop._held[place] for place in range(12)], head_drafter(head, target)
    assert all(row.unread for row in rows)
    for place, row in enumerate(rows):
        row.catch_up(loop.drafter, place)
        fresh.prefill(place, row.tokens, loop.backend.fresh().prefill(0, row.tokens[:-1], 0, head.config.taps).states)
    roots = torch.tensor([row.tokens[-1] for row in rows])
    torch.testing.assert_close(loop.drafter.begin(roots), fresh.begin(roots), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("accepted", "free", "smallest", "largest"), [(0.0, 6, 1, 1), (1.0, 6, 4, 6), (3.0, 64, 16, 16), (1.0, 1, 1, 1)]
)
def test_plans_for_graphs(accepted, free, smallest, largest):
    tuner, table, plans = Tuner(drafts=True, lookup=False), machine(1, free), []
    for _ in range(300):
        plans.append(tuner.choose(table))
        tuner.record(min(accepted, plans[-1].depth), 0, None)
    usual = max(plans[100:], key=plans[100:].count)
    assert smallest <= usual.nodes <= largest and usual.depth >= min(accepted, usual.nodes - 1)


def test_costs_are_measured_once_and_again_if_the_cache_is_damaged(measured, tmp_path):
    def run():
        tiny.engine_with(MODEL, tiny.Scripted([], 48), nodes=None).generate([[1]], 3)
        return len(measured)

    assert (run(), run()) == (1, 1)
    (path,) = tmp_path.glob("costs-*.json")
    for count, content in enumerate(["{", "[]", json.dumps({"format_version": 1, "passes": [[1, 0]], "level": 0})], 2):
        path.write_text(content)
        assert run() == count


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "mamba2"])
def test_measuring_leaves_the_rows_as_they_were(family, monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path))
    monkeypatch.setattr(costs, "SIZES", (1, 2, 4))
    model, prompts = tiny.make_model(family), [[1, 2, 3], [4]]
    drafter = head_drafter(tiny.random_head(model).freeze(torch.float32), Engine.from_pretrained(None, model)._target)
    outputs = tiny.ids(tiny.engine_with(model, drafter, nodes=None, lookup=True).generate(prompts, 12))
    assert outputs == [tiny.reference(model, prompt, 12) for prompt in prompts]
    path = next(tmp_path.glob("costs-*.json"))
    assert [nodes for nodes, _ in json.loads(path.read_text())["passes"]] == [1, 2, 4]
