"""A head's own τ, without the target: its trees are replayed against known greedy answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drafthead.heads.embedding import TokenTables
from drafthead.heads.layers import select
from drafthead.inference.config import EngineConfig
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.planner import Planner
from drafthead.inference.spec_decode.proposer import propose
from drafthead.inference.spec_decode.rejection import Decisions, longest_paths
from drafthead.inference.spec_decode.search import Lookup
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence

NODES = 8


class Answer(NamedTuple):
    tokens: Tensor  # prompt and answer
    start: int  # of the answer
    states: Tensor  # [len(tokens) - 1, taps * hidden]


def tau(tokens: int, steps: int) -> float:
    """Returns the acceptance length, for a count of tokens that leaves out each answer's first."""
    return tokens / steps if steps else 1.0


@torch.inference_mode()
def replay(
    drafter: Drafter | None,
    target: TokenTables,
    answers: Sequence[Answer],
    branching: bool,
    lookup: bool = False,
) -> float:
    """Returns the τ that the engine would have with trees of 8 nodes, and perhaps with lookup."""
    answers = [answer for answer in answers if len(answer.tokens) > answer.start + 1]
    if not answers:
        return 1.0
    device = target.device
    planner = Planner(EngineConfig(tree_nodes=NODES, lookup=lookup), drafter, device, branching)
    plan = planner.plan(len(answers), context=0, sampling=False, captured=False)
    lookups = [Lookup.empty() for _ in answers]
    lookahead = planner.num_lookahead_slots
    cached = KVSequence.several([len(answer.tokens) + lookahead for answer in answers])
    greedy = Sampler([], target.vocab_size, device)
    tokens = pad_sequence([answer.tokens for answer in answers], batch_first=True).to(device)
    states = pad_sequence([answer.states for answer in answers], batch_first=True).to(device)
    for id, answer in enumerate(answers):
        known = answer.tokens[: answer.start + 1].tolist()
        if drafter:
            drafter.prefill(cached[id], known, states[id : id + 1, : answer.start])
        if plan.lookup:
            lookups[id].ngrams.extend(known)

    ids = list(range(len(answers)))
    root_positions = [answer.start for answer in answers]
    steps = 0
    while ids:
        rows = torch.tensor(ids, device=device)[:, None]
        starts = torch.tensor([root_positions[id] for id in ids], device=device)[:, None]
        batch = HostBatch([cached[id] for id in ids])
        roots = tokens[rows, starts][:, 0].tolist()
        own_lookups = [lookups[id] for id in ids] if plan.lookup else None
        tree, search = propose(drafter, batch, roots, plan, greedy, own_lookups)
        positions = (starts + tree.depths).clamp(max=states.shape[1] - 1)
        next_token = tokens[rows, positions + 1]
        paths = longest_paths(
            tree, Decisions(next_token.gather(1, tree.parents) == tree.tokens, next_token)
        )
        remaining = [len(answers[id].tokens) - 1 - root_positions[id] for id in ids]
        counts = list(map(min, paths.lengths.tolist(), remaining))
        if drafter:
            drafter.commit(
                batch, paths.tokens, states[rows, select(positions, paths.nodes)], counts
            )
        if own_lookups:
            emitted = [path.tokens for path in paths.read()]
            if search:
                search.observe(emitted)
            for own, new_tokens in zip(own_lookups, emitted, strict=True):
                own.ngrams.extend(new_tokens)
        steps += len(ids)
        for id, count in zip(ids, counts, strict=True):
            root_positions[id] += count
        ids = [id for id in ids if root_positions[id] < len(answers[id].tokens) - 1]
    return tau(sum(len(answer.tokens) - 1 - answer.start for answer in answers), steps)
