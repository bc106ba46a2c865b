"""A head's own τ, without the target: its trees are replayed against known greedy answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from drafthead.heads.layers import select
from drafthead.inference.batch import Builder, DraftPlan, EngineConfig
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.ngram import NgramIndex
from drafthead.inference.spec_decode.planner import choose_builder, fixed_depth, needs_static_shapes
from drafthead.inference.spec_decode.rejection import Decisions, longest_paths
from drafthead.inference.spec_decode.search import Lookup, TreeSearch, Trust
from drafthead.inference.spec_decode.topk import LookupChains, top_k_tree
from drafthead.targets.target import Target

NODES = 8


class Answer(NamedTuple):
    tokens: Tensor  # prompt and answer
    start: int  # of the answer
    states: Tensor  # [len(tokens) - 1, taps * hidden]


def tau(tokens: int, steps: int) -> float:
    """`tokens` leaves out each answer's first."""
    return tokens / steps if steps else 1.0


def _chains(lookups: list[Lookup], plan: DraftPlan, device: torch.device) -> LookupChains:
    found = [lookup.ngrams.continuation(plan.lookup_length) for lookup in lookups]
    return LookupChains(
        tokens=torch.tensor([chain.tokens for chain in found], device=device),
        scores=torch.tensor([chain.scores for chain in found], device=device),
    )


@torch.inference_mode()
def replay(
    drafter: Drafter | None,
    target: Target,
    answers: Sequence[Answer],
    branching: bool,
    lookup: bool = False,
) -> float:
    """With `lookup`, prompt lookup drafts too."""
    answers = [answer for answer in answers if len(answer.tokens) > answer.start + 1]
    if not answers:
        return 1.0
    device = target.device
    builder = choose_builder(
        EngineConfig(), sampling=False, static_shapes=needs_static_shapes(device)
    )
    depth = fixed_depth(device, branching) if drafter else 0
    # In a top-k tree, lookup's chain branches off the drafter's nodes.
    lookup = lookup and (branching or builder is Builder.SEARCH or not drafter)
    plan = DraftPlan.of(builder, NODES, branching, depth, lookup)
    lookups = [Lookup(NgramIndex(), Trust()) for _ in answers]
    greedy = Sampler([], target.vocab_size, device)
    tokens = pad_sequence([answer.tokens for answer in answers], batch_first=True).to(device)
    states = pad_sequence([answer.states for answer in answers], batch_first=True).to(device)
    for id, answer in enumerate(answers):
        known = answer.tokens[: answer.start + 1].tolist()
        if drafter:
            drafter.prefill(id, known, states[id : id + 1, : answer.start])
        if lookup:
            lookups[id].ngrams.extend(known)

    ids = list(range(len(answers)))
    root_positions = [answer.start for answer in answers]
    steps = 0
    while ids:
        rows = torch.tensor(ids, device=device)[:, None]
        starts = torch.tensor([root_positions[id] for id in ids], device=device)[:, None]
        roots = tokens[rows, starts][:, 0]
        search = None
        own_lookups = [lookups[id] for id in ids] if lookup else None
        if builder is Builder.SEARCH:
            search = TreeSearch(drafter, ids, roots.tolist(), plan, greedy, own_lookups)
            tree = search.tree
        else:
            chains = _chains(own_lookups, plan, device) if own_lookups else None
            tree = top_k_tree(drafter, ids, roots, plan, greedy, chains)
        positions = (starts + tree.depths).clamp(max=states.shape[1] - 1)
        next_token = tokens[rows, positions + 1]
        paths = longest_paths(
            tree, Decisions(next_token.gather(1, tree.parents) == tree.tokens, next_token)
        )
        remaining = [len(answers[id].tokens) - 1 - root_positions[id] for id in ids]
        counts = list(map(min, paths.lengths.tolist(), remaining))
        if drafter:
            drafter.commit(ids, paths.tokens, states[rows, select(positions, paths.nodes)], counts)
        if lookup:
            emitted = [path.tokens for path in paths.read()]
            if search:
                search.observe(emitted)
            for id, new_tokens in zip(ids, emitted, strict=True):
                lookups[id].ngrams.extend(new_tokens)
        steps += len(ids)
        for place in reversed(range(len(ids))):
            root_positions[ids[place]] += counts[place]
            # The last one takes its place, so that no other moves.
            if counts[place] == remaining[place]:
                if drafter:
                    drafter.free(ids[place])
                ids[place] = ids[-1]
                ids.pop()
    return tau(sum(len(answer.tokens) - 1 - answer.start for answer in answers), steps)
