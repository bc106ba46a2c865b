"""The shortcuts that make a step cheaper."""

import pytest
import torch

import tiny
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.sampled_softmax import sample_softmax
from drafthead.training.recipe import TrainRecipe

MODEL = tiny.make_model()
TARGET = load_target(MODEL)
RECIPE = TrainRecipe(depth=2, depth_decay=0.5, follow_top=0)
START = 20


def example(head):
    tokens = torch.randint(48, [30], generator=torch.Generator().manual_seed(0))
    output = MODEL(tokens[None, :-1], output_hidden_states=True)
    log_probs, ids = output.logits[0, START - 1 :].log_softmax(-1).topk(48)
    states = torch.cat([output.hidden_states[tap][0] for tap in head.config.taps], -1)
    return Example(tokens, START, ids, log_probs, states)


def test_over_many_shortlists_the_gradient_is_that_of_the_whole_vocabulary():
    head = tiny.random_head(MODEL, vocab=40)
    head.norm.weight.data *= 0.3  # the estimate is biased where one unlisted token dominates
    examples = [example(head)]
    batch = collate(examples, TARGET)

    def gradient(listed):
        return torch.autograd.grad(Objective(head, RECIPE)(batch, listed), head.fc.weight)[0]

    whole = gradient(None)
    sampled = torch.stack(
        [gradient(sample_softmax(head, examples, 32, seed)) for seed in range(200)]
    )
    assert (sampled[0] - whole).norm() > 0.1 * whole.norm()
    assert (sampled.mean(0) - whole).norm() < 0.05 * whole.norm()


@pytest.mark.parametrize(
    ("kind", "size"), [("eagle3", 0), ("eagle3", 40), ("dspark", 16), ("dflash2", 16)]
)
def test_there_is_no_shortlist_where_it_would_save_nothing_or_miss_a_term(kind, size):
    head = tiny.random_head(MODEL, kind, vocab=40)
    assert sample_softmax(head, [example(head)], size, 0) is None


def test_a_stretch_moves_part_of_the_prompt_away_and_stays_within_the_context():
    head = tiny.random_head(MODEL)
    batch = collate([example(head)] * 200, TARGET, stretch_share=0.25)
    positions = batch.rope_positions.view(200, -1)
    assert (positions[:, 0] == 0).all() and (positions.diff() >= 1).all()
    assert (positions[:, START - 1 :].diff() == 1).all()
    assert 0.9 * TARGET.context < positions.max() < TARGET.context
    assert 30 < (positions[:, -1] > 28).sum() < 70


@torch.no_grad()
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "mtp", "dflash"])
def test_a_stretch_changes_the_distances_and_not_what_a_draft_sees(kind):
    options = {"zero_first_embedding": False} if kind == "mtp" else {}
    head = tiny.random_head(MODEL, kind, **options)
    plain, stretched = (collate([example(head)] * 3, TARGET, stretch_share=s) for s in (0, 1))
    objective = Objective(head, RECIPE)
    expected = objective(plain)
    assert not torch.isclose(objective(stretched), expected)
    stretched.rope_positions.copy_(plain.positions + 50)  # RoPE knows only distances
    torch.testing.assert_close(objective(stretched), expected)


def test_folding_the_tap_norm_changes_no_gradient():
    head = tiny.random_head(MODEL)
    taps = example(head).states
    weights = head.fc.weight, head.tap_norms[0].weight
    folded, plain = (
        torch.autograd.grad(state.square().sum(), weights)
        for state in (head.fuse(taps), head.fc(head.tap_norms[0](taps)))
    )
    torch.testing.assert_close(folded, plain, atol=1e-4, rtol=1e-4)
