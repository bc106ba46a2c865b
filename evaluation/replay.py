"""A head's own τ, without the target: its trees are replayed against known greedy answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drafthead.heads.layers import select
from drafthead.inference.batch import Builder, DraftPlan, EngineConfig
from drafthead.inference.drafting.drafter import Drafter
from drafthead.inference.drafting.search import TreeSearch
from drafthead.inference.drafting.topk import top_k_tree
from drafthead.inference.sampling.acceptance import Decisions, longest_paths
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.tuning.planner import choose_builder, fixed_depth, needs_static_shapes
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
    answers = [answer for answer in answers if len(answer.tokens) > answer.start + 1]
    if not answers:
        return 1.0
    device = target.device
    builder = choose_builder(
        EngineConfig(), sampling=False, static_shapes=needs_static_shapes(device)
    )
    plan = DraftPlan.of(builder, NODES, branching, fixed_depth(device, branching))
    greedy = Sampler([], target.vocab_size, device)
    tokens = pad_sequence([answer.tokens for answer in answers], batch_first=True).to(device)
    states = pad_sequence([answer.states for answer in answers], batch_first=True).to(device)
    for id, answer in enumerate(answers):
        drafter.prefill(
            id, answer.tokens[: answer.start + 1].tolist(), states[id : id + 1, : answer.start]
        )

    ids = list(range(len(answers)))
    root_positions = [answer.start for answer in answers]
    steps = 0
    while ids:
        rows = torch.tensor(ids, device=device)[:, None]
        starts = torch.tensor([root_positions[id] for id in ids], device=device)[:, None]
        roots = tokens[rows, starts][:, 0]
        if builder is Builder.SEARCH:
            tree = TreeSearch(drafter, ids, roots.tolist(), plan, greedy).tree
        else:
            tree = top_k_tree(drafter, ids, roots, plan, greedy)
        positions = (starts + tree.depths).clamp(max=states.shape[1] - 1)
        next_token = tokens[rows, positions + 1]
        paths = longest_paths(
            tree, Decisions(next_token.gather(1, tree.parents) == tree.tokens, next_token)
        )
        remaining = [len(answers[id].tokens) - 1 - root_positions[id] for id in ids]
        counts = list(map(min, paths.lengths.tolist(), remaining))
        drafter.commit(ids, paths.tokens, states[rows, select(positions, paths.nodes)], counts)
        steps += len(ids)
        for place in reversed(range(len(ids))):
            root_positions[ids[place]] += counts[place]
            # The last one takes its place, so that no other moves.
            if counts[place] == remaining[place]:
                drafter.free(ids[place])
                ids[place] = ids[-1]
                ids.pop()
    return tau(sum(len(answer.tokens) - 1 - answer.start for answer in answers), steps)
