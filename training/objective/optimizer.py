"""Muon on the matrices with AdamW on the rest, or AdamW on all; and the learning-rate schedule."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.training.recipe import TrainRecipe

_WARM_UP, _DECAY = 0.03, 0.7  # shares of the run
_BLOCK_ROWS = 256
_MOST_BLOCKS = 4
_ITERATIONS = 4
_LINEAR = 3.4445


def orthogonalise(update: Tensor) -> Tensor:
    """Moves the singular values towards 1, by Newton-Schulz iteration (Jordan et al., 2024)."""
    tall = update.shape[0] > update.shape[1]
    x = update.T if tall else update
    if update.is_cuda:
        x = _newton_schulz(x.bfloat16())
    else:  # whole matrices would take a quarter of a step's time
        num_blocks = min(math.ceil(len(x) / _BLOCK_ROWS), _MOST_BLOCKS)
        x = torch.cat([_gram_newton_schulz(block) for block in x.float().chunk(num_blocks)])
    return x.T if tall else x


def _factor(gram: Tensor) -> Tensor:
    """Returns what an iteration multiplies the matrix by, less `_LINEAR` times the identity."""
    return torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)


def _newton_schulz(x: Tensor) -> Tensor:
    x = x / x.norm().clamp(min=1e-12)
    for step in range(_ITERATIONS):
        gram = x @ x.T
        # A tighter bound on the largest singular value, worth about one more iteration.
        if step == 0:
            bound = gram.norm().clamp(min=1e-12)
            x = x / bound.sqrt()
            gram = gram / bound
        x = torch.addmm(x, _factor(gram), x, beta=_LINEAR)
    return x


def _gram_newton_schulz(x: Tensor) -> Tensor:
    """Iterates on the small Gram matrix alone, in half the arithmetic. It needs float32."""
    x = x / x.norm().clamp(min=1e-12)
    gram = x @ x.T
    bound = gram.norm().clamp(min=1e-12)
    gram = gram / bound
    factors: list[Tensor] = []
    for step in range(_ITERATIONS):
        if step:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(_factor(gram))
        factors[-1].diagonal().add_(_LINEAR)
    product: Tensor = reduce(torch.matmul, factors) / bound.sqrt()
    return product @ x


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates, for matrices.

    torch's own always iterates in bfloat16, which is about eight times slower on a CPU without
    units for it.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalise(weight.grad.lerp(average, group["momentum"]))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                # Scaled to the size of an AdamW update, so that one learning rate serves both.
                weight.sub_(update, alpha=group["lr"] * 0.2 * math.sqrt(max(weight.shape)))


def _trained(head: Head) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in head.named_parameters() if weight.requires_grad}


def hidden_matrices(head: Head) -> list[str]:
    """Returns the names of the trained maps between hidden states, which are what Muon suits.

    That leaves out each table with a row for each token, and LoRA's factors for such a table.
    """
    tables = [*head.token_tables(), *head.draft_vocab_tables(), "own_rows"]
    tables += [name for name, module in head.named_modules() if isinstance(module, nn.Embedding)]
    prefixes = tuple(f"{name.removesuffix('.weight')}." for name in tables)
    matrices = [name for name, weight in _trained(head).items() if weight.ndim == 2]
    return [name for name in matrices if not f"{name}.".startswith(prefixes)]


def matrices_by_shape(head: Head) -> list[str]:
    """Returns the matrices of a version 1 checkpoint, which knew a draft table by its rows."""
    table_rows = (len(head.vocab), len(head.vocab) + 1)
    return [
        name
        for name, weight in _trained(head).items()
        if weight.ndim == 2 and len(weight) not in table_rows and name not in head.token_tables()
    ]


def make_optimizers(
    head: Head, recipe: TrainRecipe, matrices: Collection[str] | None = None
) -> list[torch.optim.Optimizer]:
    """Returns the recipe's optimizer for the weights in `matrices`, and AdamW for the rest."""
    assert recipe.learning_rate
    names = hidden_matrices(head) if matrices is None else matrices
    decayed = [weight for name, weight in _trained(head).items() if name in names]
    others = [weight for name, weight in _trained(head).items() if name not in names]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95))
    first = Muon if recipe.optimizer == "muon" else adamw
    groups = [(first, decayed, recipe.weight_decay), (adamw, others, 0.0)]
    return [
        kind(weights, lr=recipe.learning_rate, weight_decay=decay)
        for kind, weights, decay in groups
        if weights
    ]


def rate_factor(progress: float) -> float:
    """Returns the schedule's factor at a progress from 0 to 1: up, level, then linearly down."""
    return max(0.02, min(0.1 + progress / _WARM_UP, 1, (1 - progress) / _DECAY))
