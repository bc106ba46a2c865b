"""Checks a loaded loop against the target's own forward and `generate`."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from drafthead.evaluation.bench import loop_contender, measure, transformers_contender
from drafthead.inference.loop import Loop
from drafthead.inference.rows import Request
from drafthead.inference.sampling.acceptance import match, typical
from drafthead.inference.settings import Settings
from drafthead.inference.tree import Tree
from drafthead.targets.backends.probe import logit_error, plain_logits, tolerance
from drafthead.targets.backends.tree import Backend
from drafthead.targets.target import Target

_TEMPERATURE, _SAMPLED_TOKENS, _BRANCHES = 0.9, 3, 3
_SIGNIFICANCE = 1e-4
_TAU_SHARE = 0.7  # of the recorded τ - 1; in another precision the answers drift apart, and τ with them


class Finding(NamedTuple):
    check: str
    passed: bool | None  # None: not run
    detail: str


@torch.inference_mode()
def node_logits(backend: Backend, prompts: Sequence[list[int]]) -> Finding:
    """Two random trees in a row, the second on a committed path of the first."""
    backend, target, rng, errors = backend.fresh(), backend.target, random.Random(0), []
    for prompt in prompts:
        text = prompt[: max(1, min(backend.threshold or target.context, target.context) - 8)]
        likely = backend.prefill(0, text, 0, ()).logits[0, 0].topk(min(32, target.vocab_size)).indices.tolist()
        parents = [0, 0, 0, 1, 2, 2, 5] if backend.trees else [0, 0, 1, 2]
        for _ in range(2):
            tokens = rng.choices(likely, k=len(parents))
            tree = Tree(*torch.tensor([[tokens], [parents]], device=target.device))
            logits = backend.score(tree.tokens, tree.mask, ()).logits[0]
            for leaf in set(range(len(parents))) - set(parents):
                path = tree.mask[0, leaf].nonzero()[:, 0].tolist()
                expected = plain_logits(target, text + [tokens[node] for node in path])[len(text) :]
                errors.append(logit_error(logits[path], expected))
            path = tree.mask[0, -2].nonzero()[:, 0].tolist()
            backend.commit([path])
            text = text + [tokens[node] for node in path]
    worst, allowed = float(torch.tensor(errors).max()), tolerance(target)
    detail = f"{len(errors)} paths differ from fresh forwards by at most {worst:.1e} of the logits' spread"
    return Finding("node logits", worst <= allowed, f"{detail} ({allowed:.0e} allowed)")


@torch.inference_mode()
def greedy_equality(loop: Loop, settings: Settings, requests: Sequence[Request]) -> Finding:
    target, passed, notes = loop.target, True, []
    ours, theirs = loop_contender(loop, settings), transformers_contender(target, settings)
    for request in requests:
        got, expected = ours(request).tokens, theirs(request).tokens
        if got == expected:
            continue
        at = next((i for i, pair in enumerate(zip(got, expected, strict=False)) if pair[0] != pair[1]), None)
        if at is None:
            passed = False
            notes.append(f"prompt {request.index} ends after {len(got)} tokens, not {len(expected)}")
            continue
        logits = plain_logits(target, request.prompt + expected[:at])[-1].float()
        gap = abs(float(logits[expected[at]] - logits[got[at]]))
        tie = gap <= tolerance(target) * float(logits.std())
        passed &= tie
        verdict = "a tie within rounding" if tie else "more than rounding explains"
        notes.append(f"prompt {request.index} first differs at token {at}, with a logit gap of {gap:.2g}: {verdict}")
    equal = f"{len(requests) - len(notes)} of {len(requests)} outputs equal those of transformers' generate"
    return Finding("greedy output", passed, "; ".join([equal, *notes]))


def _likely_sequences(target: Target, prompt: list[int], length: int) -> dict[tuple[int, ...], float]:
    """Splits all outputs into classes by their beginning. A short one stands for what no longer one covers."""
    classes: dict[tuple[int, ...], float] = {(): 1.0}
    for depth in range(length):
        for start in [start for start in classes if len(start) == depth]:
            p = (plain_logits(target, [*prompt, *start])[-1].cpu().double() / _TEMPERATURE).softmax(-1)
            shares, tokens = (part.tolist() for part in p.topk(min(_BRANCHES, len(p))))
            classes |= {(*start, token): classes[start] * share for token, share in zip(tokens, shares, strict=True)}
            classes[start] *= max(1 - sum(shares), 0)
    return classes


def chi_square(observed: Sequence[float], expected: Sequence[float]) -> float:
    """Pearson's p-value. The rarest classes are pooled until each expects at least five."""
    cells: list[tuple[float, float]] = []
    for mean, seen in sorted(zip(expected, observed, strict=True)):
        pooled = cells.pop() if cells and cells[-1][0] < 5 else (0, 0)
        cells.append((pooled[0] + mean, pooled[1] + seen))
    statistic = sum((seen - mean) ** 2 / mean for mean, seen in cells)
    halves = torch.tensor([max(len(cells) - 1, 1), statistic], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))


@torch.inference_mode()
def sampled_distribution(loop: Loop, prompt: list[int], samples: int) -> Finding:
    prompt = prompt[: loop.target.context - _SAMPLED_TOKENS]
    classes = _likely_sequences(loop.target, prompt, _SAMPLED_TOKENS)
    requests = [Request(index, prompt, _SAMPLED_TOKENS, seed=index) for index in range(samples)]
    outputs: list[list[int]] = [[] for _ in requests]
    for step in loop.run(requests, Settings(temperature=_TEMPERATURE), 8):
        outputs[step.row.request.index] += step.tokens
    starts = ([tuple(output[:n]) for n in range(_SAMPLED_TOKENS + 1)] for output in outputs)
    seen = Counter(max((start for start in mine if start in classes), key=len) for mine in starts)
    p_value = chi_square([seen[start] for start in classes], [samples * share for share in classes.values()])
    detail = f"{samples} samples of {_SAMPLED_TOKENS} tokens against exact probabilities: chi-square p = {p_value:.2g}"
    return Finding("sampled distribution", p_value >= _SIGNIFICANCE, f"{detail} (fails below {_SIGNIFICANCE:.0e})")


def recorded_tau(loop: Loop, reference: Mapping[str, Any] | None) -> Finding:
    if not reference or not reference["prompts"]:
        return Finding("recorded τ", None, "no τ from training is on record")
    sized = loop.like(tree_nodes=reference["tree_nodes"], rule=match, rank_scores=None, lookup=False)
    run = loop_contender(sized, Settings(eos_ids=loop.target.eos_ids))
    pairs = zip(reference["prompts"], reference["new_tokens"], strict=True)
    now = measure([run(Request(0, [int(token) for token in ids.split()], count)) for ids, count in pairs])["tau"]
    passed = now - 1 >= _TAU_SHARE * (reference["tau"] - 1) - 0.02
    hint = "" if passed else "; the head was probably trained for other weights"
    return Finding(
        "recorded τ", passed, f"{now:.2f} now, {reference['tau']:.2f} in training, on the same prompts{hint}"
    )


def audit(
    loop: Loop, settings: Settings, requests: Sequence[Request], reference: Mapping[str, Any] | None, samples: int
) -> Iterator[Finding]:
    by_length = sorted((request.prompt for request in requests), key=len)
    # A fixed size, since the engine's own choice may be not to draft.
    drafting = loop.like(tree_nodes=loop.tree_nodes or 4)
    if loop.rule is typical:
        yield Finding("acceptance rule", False, "typical acceptance is lossy by design")
    yield node_logits(loop.backend, [by_length[0], by_length[-1]])
    yield greedy_equality(drafting, replace(settings, temperature=0), requests)
    yield sampled_distribution(drafting, requests[0].prompt, samples)
    yield recorded_tau(loop, reference)
    loop.forget()  # other loops have written to its drafter's cache
