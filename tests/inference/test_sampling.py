"""Sampled output follows the target's distribution, by a chi-square test that wrong rules fail."""

import itertools
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers.generation import logits_process as hf

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling import noise
from drafthead.inference.sampling.sampler import Sampler, SamplingState
from drafthead.inference.spec_decode import rejection as acceptance
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.loading.pretrained import load_target

PROMPT, LENGTH, SIGNIFICANCE = [0, 1, 1], 4, 1e-3
SETTINGS = {
    "hot": {"temperature": 1.4},
    "truncated": {"temperature": 0.8, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
    "penalised": {
        "temperature": 0.7,
        "repetition_penalty": 1.6,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.4,
    }
    | {"logit_bias": {2: 0.7}},
}


def small_model(vocab_size=4):
    return tiny.make_model(vocab_size=vocab_size, num_hidden_layers=1, initializer_range=0.15)


def processed(logits, prompt, output, settings):
    """By transformers' processors, and by OpenAI's formula for its two penalties."""
    ids, scores, get = torch.tensor([[*prompt, *output]]), logits[None].clone(), settings.get
    for token, bias in get("logit_bias", {}).items():
        scores[0, token] += bias
    scores = hf.RepetitionPenaltyLogitsProcessor(get("repetition_penalty", 1.0))(ids, scores)
    for token, count in Counter(output).items():
        scores[0, token] -= get("presence_penalty", 0) + count * get("frequency_penalty", 0)
    warpers = [
        hf.TemperatureLogitsWarper(get("temperature", 1.0)),
        hf.TopKLogitsWarper(get("top_k") or len(logits)),
    ]
    warpers += [hf.TopPLogitsWarper(get("top_p", 1.0)), hf.MinPLogitsWarper(get("min_p", 0.0))]
    return hf.LogitsProcessorList(warpers)(ids, scores)[0]


def p_value(engine, model, settings, samples):
    distribution = {(): 1.0}
    for _ in range(LENGTH):
        nexts = {
            s: processed(model(torch.tensor([[*PROMPT, *s]])).logits[0, -1], PROMPT, s, settings)
            for s in distribution
        }
        distribution = {
            (*s, t): distribution[s] * p
            for s in distribution
            for t, p in enumerate(nexts[s].double().softmax(0).tolist())
            if p
        }
    completions = engine.generate([PROMPT] * samples, LENGTH, seed=1, batch_size=256, **settings)
    assert sum(completion.steps for completion in completions) < (LENGTH - 1) * samples, (
        "no draft was accepted"
    )
    seen = Counter(tuple(completion.token_ids) for completion in completions)
    if not seen.keys() <= distribution.keys():
        return 0
    common = [sequence for sequence in distribution if distribution[sequence] * samples >= 5]
    observed, expected = [seen[s] for s in common], [distribution[s] * samples for s in common]
    if len(common) < len(distribution):
        observed, expected = (
            [*observed, samples - sum(observed)],
            [*expected, samples - sum(expected)],
        )
    return stats.chisquare(observed, expected).pvalue


@pytest.mark.parametrize("rule", ["match", "ratio"])
@pytest.mark.parametrize(
    ("name", "sign"), [("hot", -1), ("hot", 1), ("truncated", -1), ("penalised", -1)]
)
def test_joint_distribution(rule, name, sign):
    model, drafter = small_model(), small_model()
    drafter.lm_head.weight *= sign  # identical or opposed
    engine = Engine.from_pretrained(None, model, tree_nodes=4, draft_model=drafter, acceptance=rule)
    assert p_value(engine, model, SETTINGS[name], 2000) > SIGNIFICANCE


def test_typical_acceptance_is_lossy_and_says_so():
    model, drafter = small_model(), small_model()
    drafter.lm_head.weight *= -1
    engine = Engine.from_pretrained(
        None, model, tree_nodes=4, draft_model=drafter, acceptance="typical"
    )
    assert p_value(engine, model, SETTINGS["hot"], 1000) < 1e-6
    assert "LOSSY" in engine.summary
    assert engine.generate([PROMPT], 4, temperature=1)[0].lossy


P, Q = torch.tensor([0.1, 0.5, 0.4]), torch.tensor([0.6, 0.3, 0.1])


def drawn(rng, count):
    """Without replacement, in the order of the draws."""
    return sorted(range(3), key=lambda token: rng.expovariate(float(Q[token])))[:count]


# name: (the root's children, whether q is renormalised after each rejection)
SIBLING_RULES = {
    "correct": (lambda rng: drawn(rng, 2), True),
    "top-k through the ratio rule": (lambda rng: [0, 1], True),
    "q not renormalised": (lambda rng: drawn(rng, 2), False),
    "pruned by draft score": (lambda rng: sorted(drawn(rng, 2))[:1], True),
    "re-sorted by draft score": (lambda rng: sorted(drawn(rng, 2)), True),
    "duplicates skipped": (
        lambda rng: list(dict.fromkeys(rng.choices(range(3), Q.tolist(), k=2))),
        False,
    ),
}


@pytest.mark.parametrize("name", SIBLING_RULES)
def test_the_test_fails_wrong_rules(name, monkeypatch):
    (choose, renormalise), rng, children = SIBLING_RULES[name], random.Random(0), []

    def draft(drafter, batch, roots, *_):
        children[:] = [choose(rng) for _ in roots]
        tokens = [[root, *mine, *mine][:3] for root, mine in zip(roots, children, strict=True)]
        return Tree(torch.tensor(tokens), torch.zeros(len(roots), 3, dtype=torch.long)), None

    def rule(tree, logits, sampler):
        logits = sampler.process(logits, tree)
        accepted, next_token = (
            torch.zeros_like(tree.tokens, dtype=torch.bool),
            sampler.draw(logits, tree.depths),
        )
        for row, mine in enumerate(children):
            p, q = logits[row, 0].softmax(0), Q.clone()
            for node, token in enumerate(mine, 1):
                if rng.random() * q[token] < p[token]:
                    accepted[row, node] = True
                    break
                p = (p - q).clamp(min=0) / (p - q).clamp(min=0).sum()
                if renormalise:
                    q[token] = 0
                    q /= q.sum()
            next_token[row, 0] = rng.choices(range(3), p.tolist())[0]
        return acceptance.Decisions(accepted, next_token)

    model = small_model(3)
    model.lm_head.weight.zero_()  # the bias alone sets p
    core = load_core("lookup", model, tree_nodes=3)
    monkeypatch.setattr("drafthead.inference.core.model_runner.propose", draft)
    monkeypatch.setitem(acceptance.RULES, "match", rule)
    value = p_value(
        Engine(core),
        model,
        {"temperature": 1.0, "logit_bias": dict(enumerate(P.log().tolist()))},
        3000,
    )
    assert (value > SIGNIFICANCE) == (name == "correct")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_seed_gives_the_same_tokens_whatever_the_drafter_tree_or_batch(name):
    model, prompts, settings = (
        tiny.make_model(vocab_size=12),
        tiny.random_prompts(6, 12),
        SETTINGS[name],
    )
    plain = Engine.from_pretrained(None, model)
    expected = [
        plain.generate([prompt], 20, seed=7 + i, **settings)[0].token_ids
        for i, prompt in enumerate(prompts)
    ]
    head = tiny.random_head(model, vocab=8).freeze(torch.float32)
    for nodes, batch in itertools.product([2, 20], [1, 4]):
        by_model = Engine.from_pretrained(None, model, tree_nodes=nodes, draft_model=model)
        for engine in (
            by_model,
            tiny.engine_with(model, head_drafter(head, load_target(model)), nodes),
        ):
            assert (
                tiny.ids(engine.generate(prompts, 20, seed=7, batch_size=batch, **settings))
                == expected
            )
    assert (
        tiny.ids(by_model.generate(prompts[::-1], 20, seed=list(range(12, 6, -1)), **settings))
        == expected[::-1]
    )
    assert tiny.ids(plain.generate(prompts, 20, seed=8, **settings)) != expected


MIXED = {
    "max_new_tokens": [20, 5, 12, 20, 9, 20],
    "temperature": [0, 1.3, 0.7, 0.9, None, 2.0],
    "top_k": [1, 3, None, 9, 2, 0],
    "top_p": [0.1, 1, 0.6, 0.9, 0.5, 1],
    "min_p": [0.9, 0, 0, 0.2, 0, 0],
    "repetition_penalty": [1, 1, 1.5, 1, 1.3, 1],
    "presence_penalty": [0, 0.4, 0, 0, 0, 0],
    "frequency_penalty": [0, 0, 0, -0.3, 0, 0],
    "seed": [5, 4, 3, 2, 1, 0],
}


@pytest.mark.parametrize("rule", ["match", "ratio", "typical"])
def test_each_prompt_of_a_batch_has_its_own_settings(rule):
    model, prompts = tiny.make_model(vocab_size=12), tiny.random_prompts(6, 12)
    engine = Engine.from_pretrained(
        None, model, tree_nodes=4, draft_model=small_model(12), acceptance=rule
    )
    together = tiny.ids(engine.generate(prompts, **MIXED))
    for index, prompt in enumerate(prompts):
        assert [together[index]] == tiny.ids(
            engine.generate([prompt], **{k: v[index] for k, v in MIXED.items()})
        )
    # Greedy prompts stay greedy, and lossless, beside sampled ones.
    assert together[0] == tiny.reference(model, prompts[0], 20)
    assert together[4] == tiny.reference(model, prompts[4], 9, repetition_penalty=1.3)


@pytest.mark.parametrize(
    "setting", ["temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"]
)
def test_a_setting_past_float32_never_emits_a_banned_token(setting):
    bias = {0: -torch.inf, 1: -torch.inf, 2: 1e39}
    settings = {"temperature": 1.0, "logit_bias": bias, "seed": 0} | {setting: 1e39}
    (done,) = Engine.from_pretrained(None, small_model()).generate([PROMPT], 30, **settings)
    assert set(done.token_ids) <= {2, 3}


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_logprobs_are_the_stock_models_whatever_the_settings(family):
    model, prompts, ks = tiny.make_model(family), tiny.random_prompts(4), [3, None, 0, 48]
    settings = {
        "temperature": [0, 0, 0.7, 0],
        "repetition_penalty": 1.2,
        "logit_bias": {5: 1.0},
        "seed": 0,
    }
    texts = tiny.ids(Engine.from_pretrained(None, model).generate(prompts, 14, **settings))
    drafter = tiny.Scripted(
        [prompt + text for prompt, text in zip(prompts, texts, strict=True)], 48, (0, 1, 0, None)
    )
    completions = tiny.engine_with(model, drafter).generate(prompts, 14, logprobs=ks, **settings)
    assert tiny.ids(completions) == texts and completions[0].tau > 1.4
    assert (completions[1].logprobs, completions[1].top_logprobs) == (None, None)
    for index in 0, 2, 3:
        done, prompt = completions[index], prompts[index]
        stock = (
            model(torch.tensor([prompt + done.token_ids]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(-1)
        )
        assert done.logprobs == pytest.approx(stock[range(14), done.token_ids].tolist(), abs=1e-4)
        for top, row in zip(done.top_logprobs, stock, strict=True):
            values, ids = row.topk(ks[index])
            assert top == pytest.approx(
                dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4
            )


def test_a_config_that_samples_without_top_k_draws_from_the_tokens_that_generate_does():
    model = tiny.make_model(vocab_size=200, initializer_range=0.02)
    model.generation_config.do_sample = True
    torch.manual_seed(0)
    stock = model.generate(torch.ones(900, 1, dtype=torch.long), max_new_tokens=1)[:, 1]
    ours = Engine.from_pretrained(None, model).generate([[1]] * 900, 1, seed=0)
    assert {done.token_ids[0] for done in ours} == set(stock.tolist())


def test_a_drafter_that_shares_the_noise_and_the_logits_is_always_right():
    model = tiny.make_model()
    engine = Engine.from_pretrained(None, model, tree_nodes=2, draft_model=model)
    assert engine.generate([[1]], 41, temperature=1.5, seed=0)[0].tau == 2


@given(
    st.integers(0, 10**6),
    st.sampled_from([6, 3000]),
    st.floats(0.2, 3),
    st.integers(0, 9),
    st.floats(0.05, 1),
    st.floats(0, 0.5),
)
def test_truncation_equals_transformers(seed, size, temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(size, generator=torch.Generator().manual_seed(seed))
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    state = SamplingState(Request(0, (0,), SamplingParams(**settings)), size, logits.device)
    ours = Sampler([state], size, logits.device).process(logits[None, None])[0, 0]
    theirs = processed(logits, [0], [], settings)
    assert (ours.softmax(0) - theirs.softmax(0)).abs().sum() < 1e-3


def test_noise_is_uniform_independent_and_pinned():
    draws = [
        noise.uniform(torch.arange(20), s, torch.arange(25).expand(20, -1), torch.arange(40))
        for s in noise.Stream
    ]
    u = torch.stack(draws)
    assert stats.kstest(u.flatten(), "uniform").pvalue > SIGNIFICANCE
    for axis in range(4):
        assert abs(stats.pearsonr(u.flatten(), u.roll(1, axis).flatten()).statistic) < 0.015

    def mix(x):  # in Python's own integers; seeded outputs depend on these very numbers
        x = (x % 2**64 ^ x % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        return (x ^ x >> 27) * 0x94D049BB133111EB % 2**64

    golden = 0x9E3779B97F4A7C15
    assert float(u[0, 3, 5, 7]) == pytest.approx(
        mix(mix(mix(3 + golden) + 21 * golden) + 8 * golden) / 2**64
    )


def test_defaults_follow_the_generation_config():
    model = tiny.make_model()
    engine, given = (
        Engine.from_pretrained(None, model, draft_model=model),
        {"temperature": 0.6, "top_k": 5, "top_p": 0.9},
    )
    sampled = tiny.ids(engine.generate([[1]], 20, seed=3, **given))
    model.generation_config.update(do_sample=True, **given)
    assert tiny.ids(engine.generate([[1]], 20, seed=3)) == sampled
    model.generation_config.update(
        repetition_penalty=1.5, suppress_tokens=[1, 2, 3], sequence_bias=[[[7], 2.0]]
    )
    assert tiny.ids(engine.generate([[1]], 30, temperature=0)) == [tiny.reference(model, [1], 30)]


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 2},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.5},
        {"sequence_bias": [[[1, 2], 1.0]]},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(setting):
    engine = Engine.from_pretrained(None, tiny.make_model())
    vars(engine.generation_config).update(setting)
    with pytest.raises(DraftheadError, match=next(iter(setting))):
        engine.generate([[1]], temperature=1)


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"seed": [1, 2]},
        {"stop": ""},
        {"max_new_tokens": 0},
        {"batch_size": 0},
        {"logit_bias": {99: 1}},
        {"eos_token_id": 99},
        {"temperature": [1, 1]},
        {"top_p": [2]},
        {"max_new_tokens": [None]},
        {"logprobs": 49},
        {"logprobs": True},
        {"logit_bias": [1]},
        {"stop": 3},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(DraftheadError, match=next(iter(bad))):
        Engine.from_pretrained(None, tiny.make_model()).stream([[1]], **bad)
