"""Drafts from predictions and from earlier answers, on a text that never repeats itself."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode import known, planner
from drafthead.inference.spec_decode.known import EarlierAnswers, KnownTexts, num_repeated

PROMPT = [1, 2, 3]
SAMPLING = {"temperature": 0.3, "seed": 0, "presence_penalty": 100, "eos_token_id": []}


def model_of(family="llama"):
    return tiny.make_model(family, vocab_size=200, max_position_embeddings=256)


def ask(engine, prompt=PROMPT, **settings):
    return engine.generate(prompt, 100, **SAMPLING | settings)[0]


@pytest.fixture(scope="module")
def model():
    return model_of()


@pytest.fixture(scope="module")
def answer(model):
    return ask(Engine.from_pretrained(None, model)).token_ids


@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("source", ["nothing", "lookup", "head", "head and lookup", "fixed size"])
def test_a_prediction_saves_steps_and_changes_no_token(
    model, answer, source, static_shapes, monkeypatch
):
    monkeypatch.setattr(planner, "needs_static_shapes", lambda device: static_shapes)
    monkeypatch.setattr(planner.CostModel, "record", lambda *_: None)  # which goes by the clock
    useless = tiny.Scripted([PROMPT + answer], 200, (None,))
    drafter = None if source in ("nothing", "lookup") else useless
    nodes = 16 if source == "fixed size" else None
    engine = tiny.engine_with(model, drafter, nodes, lookup="lookup" in source)
    edited = [9, 9, *answer[:30], 7, 7, 7, *answer[35:60], *answer[70:]]
    none, exact, changed, wrong = (
        ask(engine, prediction=one) for one in (None, answer, edited, answer[::-1])
    )
    assert tiny.ids([none, exact, changed, wrong]) == [answer] * 4
    assert none.steps > 80 and exact.steps <= 10 and changed.steps <= 40
    counts = [
        (one.accepted_prediction_tokens, one.rejected_prediction_tokens)
        for one in (none, exact, changed, wrong)
    ]
    assert counts == [(0, 0), (100, 0), (85, 5), (0, 100)]


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba2"])
def test_each_prompt_of_a_batch_follows_its_own_prediction(family):
    model = model_of(family)
    prompts = [PROMPT, [4, 5], [6]]
    expected = tiny.ids(Engine.from_pretrained(None, model).generate(prompts, 40, **SAMPLING))
    engine = Engine.from_pretrained("lookup", model, tree_nodes=8)
    predictions = [expected[0], None, expected[2][:20] + expected[2][:20]]
    done = engine.generate(prompts, 40, prediction=predictions, **SAMPLING)
    assert tiny.ids(done) == expected
    assert done[0].steps < 10 < done[2].steps < done[1].steps


@pytest.mark.parametrize(
    ("options", "first", "second", "is_shared"),
    [
        ({}, "a", "a", True),
        ({}, "a", "b", False),
        ({}, "a", None, False),
        ({}, None, None, False),
        ({}, "", "", False),
        ({"share_answers": True}, None, None, True),
        ({"share_answers": True}, "a", None, False),
        ({"share_answers": True}, None, "a", False),
    ],
)
def test_answers_are_shared_only_within_a_named_scope(
    model, answer, options, first, second, is_shared
):
    engine = Engine.from_pretrained("lookup", model, tree_nodes=32, **options)
    before, after = ask(engine, cache_salt=first), ask(engine, cache_salt=second)
    assert before.token_ids == after.token_ids == answer
    assert after.steps <= 6 if is_shared else after.steps == before.steps > 80


def test_part_of_an_answer_to_another_prompt_is_found():
    answers = EarlierAnswers(for_all=True)
    for first in 100, 200, 300:
        answers.add(Request(0, (first,), SamplingParams()), range(first, first + 50))
    request = Request(0, (1,), SamplingParams())
    texts = KnownTexts(request, answers.follower(request))
    assert not texts.chain([1, 7, 210]).tokens
    assert texts.chain([1, 7, *range(210, 220)]).tokens == list(range(220, 250))


def test_the_oldest_answers_and_scopes_are_forgotten(monkeypatch):
    monkeypatch.setattr(known, "_MOST_TOKENS", 25)
    monkeypatch.setattr(known, "_MOST_SCOPES", 2)
    answers = EarlierAnswers(for_all=True)
    asked = [("old", 10), ("a", 20), ("a", 30), ("b", 40), ("a", 50)]
    requests = [Request(0, (first,), SamplingParams(), (), salt) for salt, first in asked]
    for request, (_, first) in zip(requests, asked, strict=True):
        answers.add(request, range(first, first + 10))
    followers = map(answers.follower, requests)
    assert [bool(one and one.probability) for one in followers] == [False, False, True, True, True]


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=30)] * 2)
def test_a_lost_place_is_found_at_a_longest_match(text, ending):
    follower = known.Follower(known._as_text(text), None, 1, 0)
    follower.read("", known._as_text(ending))
    matches = [
        (length, end)
        for length in range(1, len(ending) + 1)
        for end in range(length, len(text) + 1)
        if text[end - length : end] == ending[-length:]
    ]
    assert (follower._place and (follower._run, follower._place)) == max(matches, default=None)
    assert 0 <= num_repeated(text, ending) <= min(len(text), len(ending))


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ([200], "a token id in prediction"),
        ({"type": "content"}, "a text or token ids, not dict"),
        ([[1], [2]], "a list of 1"),
        ("text", "no tokenizer"),
    ],
)
def test_a_bad_prediction_is_refused(model, prediction, message):
    with pytest.raises(DraftheadError, match=message):
        ask(Engine.from_pretrained(None, model), prediction=prediction)


@pytest.mark.parametrize(("head", "rule"), [(None, "match"), ("lookup", "typical")])
def test_sharing_answers_is_refused_where_it_would_do_nothing(model, head, rule):
    with pytest.raises(DraftheadError, match="needs prompt lookup"):
        Engine.from_pretrained(head, model, acceptance=rule, share_answers=True)
