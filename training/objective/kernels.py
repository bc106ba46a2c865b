"""Chooses the faster parts of a training pass on a GPU, and checks each against the plain one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.embedding import TokenTables
from drafthead.targets.kernels.select import exact_float32
from drafthead.training.data.collate import Batch, collate
from drafthead.training.data.store import Example
from drafthead.training.objective.flex_attention import (
    FlexAttentionWithFallback,
    FlexDraftAttention,
)
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.unroll import (
    REFERENCE_KERNELS,
    Kernels,
    PickLogProbs,
    log_probs_at,
)
from drafthead.training.recipe import TrainRecipe

_TRIAL_LENGTHS = (150, 3, 140)  # they cross blocks of the mask, and one is shorter than a draft
_TRIAL_TOP = 8


@cache
def _compiled_log_probs() -> PickLogProbs:
    return torch.compile(log_probs_at)


def compiled_log_probs_at(logits: Tensor, ids: Tensor) -> Tensor:
    """Does `log_probs_at` without ever storing the logits in float32."""
    for x in logits, ids:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return _compiled_log_probs()(logits, ids)


def gradient_tolerance(recipe: TrainRecipe, device: torch.device) -> float:
    """Returns the `gradient_error` that rounding alone explains."""
    exact = recipe.precision != "bfloat16" and exact_float32(device)
    return 2e-3 if exact else 0.1


def gradient_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the worst relative error of any weight's gradient, and NaN if there is one."""
    errors = torch.stack(
        [(ours - theirs).norm() for ours, theirs in zip(got, expected, strict=True)]
    )
    sizes = torch.stack([gradient.norm() for gradient in expected])
    # A gradient far smaller than the others is mostly rounding.
    return float((errors / sizes.clamp(min=sizes.max() / 100)).max())


def gradients(
    head: Head, recipe: TrainRecipe, batch: Batch, kernels: Kernels
) -> tuple[Tensor, ...]:
    """Returns the gradients of one pass, and leaves the head's own `.grad` as it is."""
    with torch.autocast(
        batch.tokens.device.type, torch.bfloat16, enabled=recipe.precision == "bfloat16"
    ):
        loss = Objective(head, recipe, kernels)(batch) / len(batch.anchors)
    trained = [weight for weight in head.parameters() if weight.requires_grad]
    return torch.autograd.grad(loss, trained, materialize_grads=True)


def random_example(
    head: Head, target: TokenTables, length: int, start: int, generator: torch.Generator
) -> Example:
    vocab = head.vocab.cpu()
    tokens = torch.randint(target.vocab_size, [length], generator=generator)
    top_ids = vocab[torch.randint(len(vocab), [length - start, _TRIAL_TOP], generator=generator)]
    top_log_probs = torch.randn(top_ids.shape, generator=generator).log_softmax(-1)
    width = len(head.config.taps) * target.hidden_size
    states = torch.randn(length - 1, width, generator=generator)
    return Example(tokens, start, top_ids, top_log_probs, states.bfloat16())


def _trial_batch(head: Head, target: TokenTables) -> Batch:
    generator = torch.Generator().manual_seed(0)
    examples = [random_example(head, target, length, 1, generator) for length in _TRIAL_LENGTHS]
    return collate(examples, target)


def checked_kernels(head: Head, target: TokenTables, recipe: TrainRecipe) -> Kernels:
    """Returns the fast kernels that give this head the plain gradients, and plain ones otherwise."""
    recipe = replace(recipe, follow_top=0)  # rounding could end a draft in one pass alone
    batch = _trial_batch(head, target)
    expected = gradients(head, recipe, batch, REFERENCE_KERNELS)

    def passes(name: str, candidate: Kernels) -> bool:
        return target.fallbacks.passes(
            name,
            lambda: gradient_error(gradients(head, recipe, batch, candidate), expected),
            gradient_tolerance(recipe, target.device),
        )

    kernels = REFERENCE_KERNELS
    if passes("flex_attention", replace(REFERENCE_KERNELS, attention=FlexDraftAttention)):
        kernels = replace(kernels, attention=FlexAttentionWithFallback)
    if passes("the compiled loss", replace(REFERENCE_KERNELS, log_probs_at=compiled_log_probs_at)):
        kernels = replace(kernels, log_probs_at=compiled_log_probs_at)
    return kernels


def prepare_for_device(head: Head, target: TokenTables, recipe: TrainRecipe) -> Kernels:
    """Readies a bound head for training on the target's device."""
    if target.device.type != "cuda":
        return REFERENCE_KERNELS
    if recipe.precision == "bfloat16" and target.dtype == torch.bfloat16:
        # Autocast would convert them for every chunk.
        head.output_rows = head.output_rows.bfloat16()
    return checked_kernels(head, target, recipe)
