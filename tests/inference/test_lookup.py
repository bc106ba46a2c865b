"""Prompt lookup against a search by brute force, and its place in the tree."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead import DraftheadError
from drafthead.inference import Engine
from drafthead.inference.sampling.sampler import SHARPNESS, Sampler
from drafthead.inference.spec_decode.ngram import NgramIndex, sigmoid
from drafthead.inference.spec_decode.plan import Builder, CostEstimates, DraftPlan
from drafthead.inference.spec_decode.search import Lookup, TreeSearch, Trust
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.inference.spec_decode.topk import LookupChains, top_k_tree
from drafthead.inference.spec_decode.tree import ancestor_mask
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal
from drafthead.targets.loading.pretrained import load_target

SAMPLER = Sampler([], 48, torch.device("cpu"))


def indexed(text):
    result = NgramIndex()
    result.extend(text)
    return result


def longest_match(text, ending):
    """The length of the longest end of `ending` that something follows in `text`, and all that
    does.
    """
    for n in range(len(ending), 0, -1):
        if follow := [text[i + n] for i in range(len(text) - n) if text[i : i + n] == ending[-n:]]:
            return n, list(dict.fromkeys(follow))
    return None


def paths(tree):
    return [
        {tuple(tokens[seen].tolist()) for seen in mask}
        for tokens, mask in zip(tree.tokens, tree.mask, strict=True)
    ]


@given(st.lists(st.integers(0, 2), max_size=40), st.lists(st.integers(0, 3), max_size=4))
def test_guesses_follow_the_longest_match(text, drafts):
    automaton = indexed(text)
    guess = automaton.guess()
    expected = longest_match(text, text)
    assert (guess and (guess.length, guess.choices, guess.token)) == (
        expected and (expected[0], len(expected[1]), expected[1][-1])
    )
    for count, token in enumerate(drafts, 1):
        guess, expected = automaton.after(guess, token), longest_match(text, text + drafts[:count])
        assert (guess and (guess.length, guess.token)) == (
            expected and (expected[0], expected[1][-1])
        )


@given(st.lists(st.integers(0, 2), max_size=20), st.integers(1, 3))
def test_a_continuation_is_one_guess_after_another(text, repeats):
    automaton = indexed(text * repeats)
    guess = automaton.guess()
    expected_score = 0
    for token, score in zip(*automaton.continuation(8), strict=True):
        expected_score += math.log(sigmoid(guess.odds)) if guess else -100
        assert (token, score) == (guess.token if guess else 0, pytest.approx(expected_score))
        guess = guess and automaton.after(guess, token)


@pytest.mark.parametrize(
    "text", [[0] * 3000, [0, 1] * 1500, torch.randint(3, (3000,)).tolist()], ids=range(3)
)
def test_the_automaton_grows_in_step_with_the_text(text):
    moves = indexed(text)._next
    assert len(moves) < 2 * len(text) and sum(map(len, moves)) < 3 * len(text)


@pytest.mark.parametrize("way", ["search", "tensors"])
def test_a_long_match_outbids_a_doubtful_drafter_and_a_short_one_does_not(way):
    def tree(text, truth, ranks, sureness=1):
        drafter = tiny.Scripted([text + truth], 48, ranks, sureness)
        plan = DraftPlan.of(Builder.SEARCH, 5, branching=True, lookup=True)
        batch = HostBatch([KVSequence.alone(0)])
        drafter.prefill(batch.sequences[0], text, None)
        if way == "search":
            return paths(
                TreeSearch(
                    drafter, batch, text[-1:], plan, SAMPLER, [Lookup(indexed(text), Trust())]
                ).tree
            )[0]
        chains = LookupChains(*(torch.tensor([part]) for part in indexed(text).continuation(4)))
        return paths(top_k_tree(drafter, batch, torch.tensor(text[-1:]), plan, SAMPLER, chains))[0]

    copying = [*range(20), *range(12)]
    assert (11, 12, 13, 14) in tree(copying, [30] * 4, (1,), sureness=0.1)
    assert (11, 12, 13, 14, 15) in tree(copying, [12, 13, 14, 15], (0,))  # no node is spent twice
    assert (1, 30, 31, 32, 33) in tree([1, 2, 1, 3, 1, 4, 1], [30, 31, 32, 33], (0,))


def likeliest_paths(drafter, sequence, root, count):
    """Of all paths of up to three drafts, each scored as a chain of its own."""
    scores = {(root,): 0.0}
    for picks in itertools.product(range(len(drafter.vocab)), repeat=2):
        level, path = drafter.begin(HostBatch([sequence]), torch.tensor([root])), (root,)
        for depth in range(3):
            logprobs = (level.logits[0, 0] / SHARPNESS).log_softmax(0).tolist()
            scores |= {
                (*path, t): scores[path] + x
                for t, x in zip(drafter.vocab_ids, logprobs, strict=True)
            }
            if depth < 2:
                path += (drafter.vocab_ids[picks[depth]],)
                token = torch.tensor([path[-1:]])
                level = drafter.extend(
                    level, token, token * 0, causal(1, depth + 1, token.device)[:, -1:]
                )
    return set(sorted(scores, key=scores.get, reverse=True)[:count])


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
@pytest.mark.parametrize("nodes", [2, 5, 12])
@torch.no_grad()
def test_both_builders_give_the_likeliest_tree_of_all(kind, nodes):
    model, prompts, roots = tiny.make_model(), [[1, 2, 3], [4, 5, 6, 7, 8]], [3, 8]
    cached = KVSequence.several([64, 64])
    batch = HostBatch(cached)
    head = tiny.random_head(model, kind, vocab=4)
    head.output_rows *= 2  # sure enough for deep paths
    drafter = head_drafter(head.freeze(torch.float32), load_target(model))
    for id, prompt in enumerate(prompts):
        drafter.prefill(cached[id], prompt, torch.randn(1, len(prompt) - 1, 32 * len(drafter.taps)))
    expected = [likeliest_paths(drafter, cached[id], root, nodes) for id, root in enumerate(roots)]
    # Wide enough to extend every node, and at no price.
    plan = DraftPlan(
        Builder.SEARCH, nodes, depth=3, children=4, width=16, costs=CostEstimates(level=0, gain=1)
    )
    searched = TreeSearch(drafter, batch, roots, plan, SAMPLER).tree
    assert (
        paths(searched)
        == paths(top_k_tree(drafter, batch, torch.tensor(roots), plan, SAMPLER))
        == expected
    )
    assert torch.equal(searched.mask, ancestor_mask(searched.parents))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("sureness", [0.05, 1], ids=["doubtful", "sure"])
def test_lookup_drafts_what_a_useless_head_cannot(family, sureness):
    model = tiny.make_model(family, vocab_size=6, initializer_range=0.02)
    prompts = tiny.random_prompts(3, 6)
    expected = [tiny.reference(model, prompt, 60) for prompt in prompts]
    wrong = tiny.Scripted(
        [p + e for p, e in zip(prompts, expected, strict=True)], 6, (None,), sureness
    )
    alone, helped = (
        tiny.engine_with(model, wrong, lookup=on).generate(prompts, 60) for on in (False, True)
    )
    assert tiny.ids(alone) == tiny.ids(helped) == expected
    assert sum(done.steps for done in helped) < 0.6 * sum(done.steps for done in alone)
    without_head = Engine.from_pretrained("lookup", model, tree_nodes=6).generate(prompts, 60)
    assert tiny.ids(without_head) == expected
    assert sum(done.steps for done in helped) <= sum(done.steps + 7 for done in without_head)


@pytest.mark.parametrize("rule", ["match", "ratio"])
def test_lookup_alone_needs_only_a_target(toy_model, cli, rule):
    engine = Engine.from_pretrained("lookup", toy_model, tree_nodes=4, acceptance=rule)
    (done,), (plain,) = (
        e.generate([1], 40, temperature=0.2, seed=0)
        for e in (engine, Engine.from_pretrained(None, toy_model))
    )
    assert (done.token_ids, done.steps < plain.steps) == (plain.token_ids, True)
    assert (
        "drafts from prompt lookup;"
        in cli("generate", "w1", "--head", "lookup", "--target", toy_model)[2]
    )
    with pytest.raises(DraftheadError, match="lookup needs a target"):
        Engine.from_pretrained("lookup")


def test_lookup_is_on_by_default_for_a_head_only(toy_head, toy_model, cli):
    assert "lookup" in Engine.from_pretrained(toy_head).summary
    assert "lookup" not in Engine.from_pretrained(None, toy_model).summary
    assert (
        "lookup"
        not in cli("generate", "w1", "--head", toy_head, "--no-lookup", "--max-new-tokens", 2)[2]
    )
