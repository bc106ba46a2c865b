"""Computes Gated DeltaNet's recurrence in torch, for all nodes of a tree at once.

`DeltaNetSpec` gives the rule for one token. Let g_i be the product of the decays on the path to
node i, and D_ij = g_i / g_j for each j on that path. With S the state before the tree,

    u_i + strength_i sum(D_ij (k_i . k_j) u_j, j < i) = strength_i (v_i - g_i S' k_i)
    output_i = g_i S' q_i + sum(D_ij (k_j . q_i) u_j)         S_i = g_i S + sum(D_ij k_j u_j')

Parents precede their children, so the first line is a triangular system. All is in float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_CHUNK = 64  # tokens of a text that are solved together


class DeltaTokens(NamedTuple):
    """The inputs, each [batch, heads, tokens, width]. The last two are 1 wide, and 0 in padding."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor


class Updates(NamedTuple):
    """What the nodes of a tree do to a state [batch, heads, key_dim, value_dim]."""

    key: Tensor
    u: Tensor
    decays: Tensor  # D
    root_decays: Tensor  # g

    def applied(self, state: Tensor, leaves: Tensor) -> Tensor:
        """Takes a state along the path to each row's leaf, in place."""
        rows = torch.arange(len(leaves), device=leaves.device)
        keys = self.key.mT * self.decays[rows, :, leaves, None]
        state *= self.root_decays[rows, :, leaves, None]
        state.flatten(0, 1).baddbmm_(keys.flatten(0, 1), self.u.flatten(0, 1))
        return state


class _Solution(NamedTuple):
    """All that does not depend on the state S. With it, u = values - probes S."""

    values: Tensor
    probes: Tensor
    query: Tensor  # g q
    scores: Tensor  # D (q . k)
    key: Tensor
    decays: Tensor
    root_decays: Tensor

    def read(self, state: Tensor) -> tuple[Tensor, Updates]:
        erased, recalled = (torch.cat([self.probes, self.query], -2) @ state).chunk(2, -2)
        u = self.values - erased
        return recalled + self.scores @ u, Updates(self.key, u, self.decays, self.root_decays)


def _solve(tokens: DeltaTokens, paths: Tensor) -> _Solution:
    query, key, value, log_decay, strength = tokens
    logs = torch.where(paths, log_decay.mT, 0).sum(-1, keepdim=True)
    decays = torch.where(paths, logs - logs.mT, -torch.inf).exp()
    root_decays = logs.exp()
    solved = strength * torch.cat([value, root_decays * key], -1)
    if paths.shape[-1] > 1:
        system = strength * decays * (key @ key.mT)
        solved = torch.linalg.solve_triangular(system, solved, upper=False, unitriangular=True)
    values, probes = solved.split_with_sizes([value.shape[-1], key.shape[-1]], -1)
    scores = decays * (query @ key.mT)
    return _Solution(values, probes, root_decays * query, scores, key, decays, root_decays)


def on_tree(state: Tensor, tokens: DeltaTokens, mask: Tensor) -> tuple[Tensor, Updates]:
    """Returns the outputs of nodes whose paths are `mask` [batch, nodes, nodes]. It forms no state."""
    return _solve(tokens, mask[:, None]).read(state)


def on_text(state: Tensor, tokens: DeltaTokens) -> Tensor:
    """Takes a state through a plain run of tokens, in place, and returns their outputs."""
    length = tokens.key.shape[2]
    size = min(length, _CHUNK)
    padding = (0, 0, 0, -length % size)
    chunks = DeltaTokens(*(nn.functional.pad(x, padding).unflatten(2, (-1, size)) for x in tokens))
    solution = _solve(chunks, state.new_ones(size, size, dtype=torch.bool).tril())
    last = state.new_full((len(state),), size - 1, dtype=torch.long)
    outputs = []
    for parts in zip(*(x.unbind(2) for x in solution), strict=True):
        output, updates = _Solution(*parts).read(state)
        updates.applied(state, last)
        outputs.append(output)
    return torch.cat(outputs, 2)[:, :, :length]
