"""A sampled softmax (Jean et al., 2015): a step computes logits for part of the draft vocabulary.

In a small head, the output rows are about half of a step's arithmetic.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.heads.base import Head
from drafthead.training.data.dataset import token_mass
from drafthead.training.data.store import Example

_CERTAIN_SHARE = 0.75  # of the list; the rest is a sample of all other tokens


class SampledSoftmax(NamedTuple):
    vocab: Tensor  # [size] the target's ids
    rows: Tensor  # [size, hidden]
    weights: Tensor  # [size] how many draft tokens each stands for
    places: Tensor  # for each of the target's ids, its place in the list or -1

    def logits(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.rows, self.weights.log().to(features.dtype))


def sample_softmax(
    head: Head, examples: Iterable[Example], size: int | None, seed: int
) -> SampledSoftmax | None:
    """Draws the tokens for a step, or returns None if the step must compute all logits.

    That is so unless the logits are just a product with frozen rows.
    """
    is_plain = type(head).logits is Head.logits and not head.config.own_outputs
    if not (is_plain and size and size < len(head.vocab)):
        return None
    mass = token_mass(examples, head.config.target.vocab_size)
    ranked = mass[head.vocab.cpu()].argsort(descending=True, stable=True)
    num_certain = int(size * _CERTAIN_SHARE)
    certain = ranked[:num_certain]
    others = ranked[num_certain:]
    order = torch.randperm(len(others), generator=torch.Generator().manual_seed(seed))
    sampled = others[order[: size - num_certain]]
    columns = torch.cat([certain, sampled]).to(head.vocab.device)

    rows = head.output_rows[columns]
    weights = torch.ones(size, device=rows.device)
    weights[num_certain:] = len(others) / len(sampled)
    vocab = head.vocab[columns]
    places = vocab.new_full(mass.shape, -1)
    places[vocab] = torch.arange(size, device=vocab.device)
    return SampledSoftmax(vocab, rows, weights, places)
