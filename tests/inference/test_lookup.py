"""Text lookup against a search by brute force, and its place in the tree."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from drafthead.inference import Engine
from drafthead.inference.drafting.heads import head_drafter
from drafthead.inference.drafting.ngram import NgramIndex
from drafthead.inference.drafting.search import Prices, search_tree
from drafthead.inference.drafting.topk import Shape, grow_tree
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.settings import Settings
from drafthead.targets.loading import load_target

SAMPLER = Sampler(Settings(), [], 48, torch.device("cpu"))


def suffixes(text):
    result = NgramIndex()
    result.extend(text)
    return result


def longest_match(text, ending):
    """The length of the longest end of `ending` that something follows in `text`, and all that does."""
    for n in range(len(ending), 0, -1):
        if follow := [text[i + n] for i in range(len(text) - n) if text[i : i + n] == ending[-n:]]:
            return n, list(dict.fromkeys(follow))
    return None


def paths(tree):
    return [
        {tuple(tokens[seen].tolist()) for seen in mask} for tokens, mask in zip(tree.tokens, tree.mask, strict=True)
    ]


@given(st.lists(st.integers(0, 2), max_size=40), st.lists(st.integers(0, 3), max_size=4))
def test_guesses_follow_the_longest_match(text, drafts):
    automaton = suffixes(text)
    guess = automaton.guess()
    expected = longest_match(text, text)
    assert (guess and (guess.length, guess.choices, guess.token)) == (
        expected and (expected[0], len(expected[1]), expected[1][-1])
    )
    for count, token in enumerate(drafts, 1):
        guess, expected = automaton.after(guess, token), longest_match(text, text + drafts[:count])
        assert (guess and (guess.length, guess.token)) == (expected and (expected[0], expected[1][-1]))


@pytest.mark.parametrize("text", [[0] * 3000, [0, 1] * 1500, torch.randint(3, (3000,)).tolist()], ids=range(3))
def test_the_automaton_grows_in_step_with_the_text(text):
    moves = suffixes(text)._next
    assert len(moves) < 2 * len(text) and sum(map(len, moves)) < 3 * len(text)


@pytest.mark.parametrize("way", ["search", "tensors"])
def test_a_long_match_outbids_a_doubtful_drafter_and_a_short_one_does_not(way):
    def tree(text, truth, ranks, sureness=1):
        drafter, shape = tiny.Scripted([text + truth], 48, ranks, sureness), Shape.of(5, True)
        drafter.prefill(0, text, None)
        if way == "search":
            return paths(search_tree(drafter, text[-1:], [suffixes(text)], shape, SAMPLER)[0])[0]
        found = [torch.tensor([part]) for part in suffixes(text).chain(4)]
        return paths(grow_tree(drafter, torch.tensor(text[-1:]), shape, SAMPLER, found))[0]

    copying = [*range(20), *range(12)]
    assert (11, 12, 13, 14) in tree(copying, [30] * 4, (1,), sureness=0.1)
    assert (11, 12, 13, 14, 15) in tree(copying, [12, 13, 14, 15], (0,))  # no node is spent twice
    assert (1, 30, 31, 32, 33) in tree([1, 2, 1, 3, 1, 4, 1], [30, 31, 32, 33], (0,))


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
@pytest.mark.parametrize("nodes", [2, 5, 12])
@torch.no_grad()
def test_both_ways_of_growing_give_the_likeliest_tree(kind, nodes):
    model, prompts = tiny.make_model(), [[1, 2, 3], [4, 5, 6, 7, 8]]
    drafter = head_drafter(tiny.random_head(model, kind).freeze(torch.float32), load_target(model))
    drafter.head.logits = lambda *inputs, plain=drafter.head.logits: 3 * plain(*inputs)
    for row, prompt in enumerate(prompts):
        drafter.prefill(row, prompt, torch.randn(1, len(prompt) - 1, 32 * len(drafter.taps)))
    shape = Shape(nodes, children=4, width=16, depth=3)  # wide enough to extend every node
    every = grow_tree(drafter, torch.tensor([3, 8]), shape, SAMPLER)
    found, _ = search_tree(drafter, [3, 8], None, shape, SAMPLER, Prices(level=0))
    shared = [len(mine & theirs) for mine, theirs in zip(paths(found), paths(every), strict=True)]
    assert min(shared) >= nodes - nodes // 4  # the search skips what is unlikely to get in
    assert torch.equal(found.mask, type(found)(found.tokens, found.parents).mask)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_lookup_drafts_what_a_useless_head_cannot(family):
    model = tiny.make_model(family, vocab_size=6, initializer_range=0.02)
    prompts = tiny.random_prompts(3, 6)
    expected = [tiny.reference(model, prompt, 60) for prompt in prompts]
    wrong = tiny.Scripted([p + e for p, e in zip(prompts, expected, strict=True)], 6, (None,), sureness=0.05)
    alone, helped = (tiny.engine_with(model, wrong, lookup=on).generate(prompts, 60) for on in (False, True))
    assert tiny.ids(alone) == tiny.ids(helped) == expected
    assert sum(done.steps for done in helped) < 0.6 * sum(done.steps for done in alone)


def test_lookup_is_on_by_default_for_a_head_only(toy_head, toy_model, cli):
    assert "lookup" in Engine.from_pretrained(toy_head).summary
    assert "lookup" not in Engine.from_pretrained(None, toy_model).summary
    assert "lookup" not in cli("generate", "w1", "--head", toy_head, "--no-lookup", "--max-new-tokens", 2)[2]
