import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from drafthead.training.objective.losses import LOSSES, pace_weights
from drafthead.training.objective.optimizer import _newton_schulz, orthogonalise


@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient_equal_the_dense_formula(name):
    torch.manual_seed(0)
    p, logits = torch.randn(5, 9).mul(2).softmax(-1), torch.randn(5, 9, requires_grad=True)
    tv = (p - logits.softmax(-1)).abs().sum(-1) / 2
    share = (-3 * (1 - tv.detach())).exp()
    expected = {
        "soft_ce": cross_entropy(logits, p, reduction="none"),
        "hard_ce": cross_entropy(logits, p.argmax(-1), reduction="none"),
        "tv": tv,
        "lk": share * kl_div(logits.log_softmax(-1), p, reduction="none").sum(-1)
        + (1 - share) * tv,
    }[name]
    ranked, order = p.sort(descending=True)
    got = LOSSES[name](ranked, logits.log_softmax(-1).gather(1, order))
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), logits) for loss in (got, expected))
    )


def test_pace_weights_are_the_gradient_of_the_expected_length():
    overlaps = torch.tensor([[0.9], [0.2], [0.6]])
    log_rates = (0.5 + overlaps / 2).log().requires_grad_()
    first, second, third = log_rates.exp()
    (first + first * second + first * second * third).backward()
    torch.testing.assert_close(pace_weights(overlaps, torch.ones(3, 1)), log_rates.grad)


@pytest.mark.parametrize("shape", [(20, 60), (60, 20)])
def test_muons_update_is_close_to_the_polar_factor(shape):
    update = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        -3, -2, shape[1]
    )
    u, _, v = torch.linalg.svd(update, full_matrices=False)
    torch.testing.assert_close(u.T @ orthogonalise(update) @ v.T, torch.eye(20), atol=0.35, rtol=0)


def test_on_a_cpu_each_block_of_a_large_update_is_close_to_its_own_polar_factor():
    update = torch.randn(900, 300, generator=torch.Generator().manual_seed(0))
    for block, result in zip(update.chunk(2, 1), orthogonalise(update).chunk(2, 1), strict=True):
        u, _, v = torch.linalg.svd(block, full_matrices=False)
        torch.testing.assert_close(u.T @ result @ v.T, torch.eye(150), atol=0.35, rtol=0)


@pytest.mark.parametrize("rank", [0, 3, 64])
@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_iterating_on_the_gram_matrix_gives_the_same_update(rank, scale):
    torch.manual_seed(0)
    update = torch.randn(64, rank) @ torch.randn(rank, 200) * scale
    expected = _newton_schulz(update.double()).float()
    torch.testing.assert_close(orthogonalise(update), expected, atol=1e-4, rtol=0)
