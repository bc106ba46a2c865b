"""A head's own τ, without the target: drafts the engine's own trees against greedy answers whose states are known."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drafthead.heads.layers import select
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.search import search_tree
from drafthead.inference.drafting.topk import Shape, grow_tree
from drafthead.inference.sampling.acceptance import longest_path
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.settings import Settings
from drafthead.inference.tuning.planner import fixed_depth
from drafthead.targets.target import Target

NODES = 8


class Answer(NamedTuple):
    tokens: Tensor  # prompt and answer
    start: int  # of the answer
    states: Tensor  # [len(tokens) - 1, taps * hidden]


def tau(tokens: int, steps: int) -> float:
    """`tokens` leaves out each answer's first."""
    return tokens / steps if steps else 1.0


@torch.inference_mode()
def replay(drafter: Drafter, target: Target, answers: Sequence[Answer], branching: bool) -> float:
    device, shape = target.device, Shape.of(NODES, branching, fixed_depth(target.device, branching))
    answers = [answer for answer in answers if len(answer.tokens) > answer.start + 1]
    if not answers:
        return 1.0
    tokens = pad_sequence([answer.tokens for answer in answers], batch_first=True).to(device)
    states = pad_sequence([answer.states for answer in answers], batch_first=True).to(device)
    for row, answer in enumerate(answers):
        drafter.prefill(row, answer.tokens[: answer.start + 1].tolist(), states[row : row + 1, : answer.start])
    sampler = Sampler(Settings(), [], target.vocab_size, device)
    live, roots, steps = list(range(len(answers))), [answer.start for answer in answers], 0
    while live:
        rows, at = torch.tensor([[index, roots[index]] for index in live], device=device).T[..., None]
        newest = tokens[rows, at][:, 0]
        if newest.is_cpu:
            tree, _ = search_tree(drafter, newest.tolist(), None, shape, sampler)
        else:
            tree = grow_tree(drafter, newest, shape, sampler)
        positions = (at + tree.depths).clamp(max=states.shape[1] - 1)
        follows = tokens[rows, positions + 1]
        path, emitted, lengths = longest_path(tree, follows.gather(1, tree.parents) == tree.tokens, follows).unbind(1)
        left = [len(answers[index].tokens) - 1 - roots[index] for index in live]
        counts = list(map(min, lengths[:, 0].tolist(), left))
        drafter.observe(emitted, states[rows, select(positions, path)], counts)
        steps += len(live)
        for row in reversed(range(len(live))):
            roots[live[row]] += counts[row]
            if counts[row] == left[row]:
                drafter.move(len(live) - 1, row)
                live[row] = live[-1]
                live.pop()
    return tau(sum(len(answer.tokens) - 1 - answer.start for answer in answers), steps)
