"""Checks a loaded engine against the target's own forward and `generate`."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from drafthead.evaluation.bench import measure
from drafthead.evaluation.methods import core_method, transformers_method
from drafthead.evaluation.stock import Stock
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.select import logit_error, tolerance
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence

_TEMPERATURE = 0.9
_SAMPLED_TOKENS = 3
_BRANCHES = 3
_SIGNIFICANCE = 1e-4
# Of the recorded τ - 1; in another precision the answers drift apart, and τ with them.
_TAU_SHARE = 0.7


class Finding(NamedTuple):
    check: str
    passed: bool | None  # None: not run
    detail: str


@torch.inference_mode()
def node_logits(backend: Backend, stock: Stock, requests: Sequence[Request]) -> Finding:
    """Checks two random trees in a row, the second on a committed path of the first."""
    target = backend.target
    rng = random.Random(0)
    longest = max(1, min(backend.rope_threshold or target.context, target.context) - 8)
    parents = [0, 0, 0, 1, 2, 2, 5] if backend.supports_trees else [0, 0, 1, 2]
    errors = []
    for request in requests:
        request = replace(request, prompt=request.prompt[:longest])
        text = list(request.prompt)
        images = request.images
        sequence = KVSequence.alone(len(text) + 2 * len(parents))
        sequence.images = images and images.remembering()
        batch = HostBatch([sequence])
        likely = (
            backend.prefill(sequence, text, ())
            .logits[0, 0]
            .topk(min(32, target.vocab_size))
            .indices.tolist()
        )
        for _ in range(2):
            tokens = rng.choices(likely, k=len(parents))
            tree = Tree(
                torch.tensor([tokens], device=target.device),
                torch.tensor([parents], device=target.device),
            )
            logits = backend.verify(batch, tree.tokens, tree.mask, ()).logits[0]
            for leaf in set(range(len(parents))) - set(parents):
                path = tree.mask[0, leaf].nonzero()[:, 0].tolist()
                following = text[len(request.prompt) :] + [tokens[node] for node in path]
                expected = stock.logits(request, following)[-len(path) :]
                errors.append(logit_error(logits[path], expected))
            path = tree.mask[0, -2].nonzero()[:, 0].tolist()
            backend.commit(batch, [path])
            text = text + [tokens[node] for node in path]
    worst = float(torch.tensor(errors).max())  # NaN if any is
    allowed = tolerance(target)
    detail = f"{len(errors)} paths differ from fresh forwards by at most {worst:.1e} of the logits' spread"
    return Finding("node logits", worst <= allowed, f"{detail} ({allowed:.0e} allowed)")


@torch.inference_mode()
def greedy_equality(core: EngineCore, stock: Stock, requests: Sequence[Request]) -> Finding:
    ours = core_method(core)
    theirs = transformers_method(stock)
    passed = True
    notes = []
    for request in requests:
        got = ours(request).tokens
        expected = theirs(request).tokens
        if got == expected:
            continue
        at = next((i for i, (a, b) in enumerate(zip(got, expected, strict=False)) if a != b), None)
        if at is None:
            passed = False
            notes.append(f"prompt {request.id} ends after {len(got)} tokens, not {len(expected)}")
            continue
        logits = stock.logits(request, expected[:at])[-1].float()
        gap = abs(float(logits[expected[at]] - logits[got[at]]))
        tie = gap <= tolerance(core.target) * float(logits.std())
        passed &= tie
        verdict = "a tie within rounding" if tie else "more than rounding explains"
        notes.append(
            f"prompt {request.id} first differs at token {at}, with a logit gap of {gap:.2g}: {verdict}"
        )
    equal = f"{len(requests) - len(notes)} of {len(requests)} outputs equal those of transformers' generate"
    return Finding("greedy output", passed, "; ".join([equal, *notes]))


def plain_equality(core: EngineCore, requests: Sequence[Request]) -> Finding:
    """Compares a quantized target with its own plain decoding, and excuses no tie."""
    plain = core_method(core.without_drafter())
    expected = {request.id: plain(request).tokens for request in requests}
    batched = {
        output.request_id: output.completion.token_ids
        for output in core.run(requests)
        if output.completion
    }
    equal = sum(batched[id] == tokens for id, tokens in expected.items())
    detail = f"{equal} of {len(expected)} outputs, drafted in a batch, equal plain decoding of one prompt at a time"
    return Finding("quantized output", equal == len(expected), detail)


def _likely_sequences(stock: Stock, request: Request, length: int) -> dict[tuple[int, ...], float]:
    """Splits all outputs into classes by their beginning.

    A short one stands for what no longer one covers.
    """
    classes: dict[tuple[int, ...], float] = {(): 1.0}
    for depth in range(length):
        for start in [start for start in classes if len(start) == depth]:
            p = (stock.logits(request, start)[-1].cpu().double() / _TEMPERATURE).softmax(-1)
            top = p.topk(min(_BRANCHES, len(p)))
            shares = top.values.tolist()
            for token, share in zip(top.indices.tolist(), shares, strict=True):
                classes[*start, token] = classes[start] * share
            classes[start] *= max(1 - sum(shares), 0)
    return classes


def chi_square(observed: Sequence[float], expected: Sequence[float]) -> float | None:
    """Returns Pearson's p-value, with the rarest classes pooled until each expects five.

    None if that leaves one.
    """
    cells: list[tuple[float, float]] = []
    for mean, seen in sorted(zip(expected, observed, strict=True)):
        pooled = cells.pop() if cells and cells[-1][0] < 5 else (0, 0)
        cells.append((pooled[0] + mean, pooled[1] + seen))
    if len(cells) < 2:
        return None
    statistic = sum((seen - mean) ** 2 / mean for mean, seen in cells)
    halves = torch.tensor([len(cells) - 1, statistic], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))


@torch.inference_mode()
def sampled_distribution(core: EngineCore, stock: Stock, request: Request, samples: int) -> Finding:
    prompt = request.prompt[: core.target.context - _SAMPLED_TOKENS]
    images = request.images
    classes = _likely_sequences(stock, replace(request, prompt=prompt), _SAMPLED_TOKENS)
    requests = [
        Request(id, prompt, SamplingParams(_SAMPLED_TOKENS, _TEMPERATURE, seed=id), images=images)
        for id in range(samples)
    ]
    seen: Counter[tuple[int, ...]] = Counter()
    for output in core.with_config(max_batch_size=8).run(requests):
        if output.completion:
            starts = [
                tuple(output.completion.token_ids[:length]) for length in range(_SAMPLED_TOKENS + 1)
            ]
            seen[max((start for start in starts if start in classes), key=len)] += 1
    p_value = chi_square(
        [seen[start] for start in classes], [samples * share for share in classes.values()]
    )
    if p_value is None:
        return Finding(
            "sampled distribution", None, "no output is likely enough to count; give more --samples"
        )
    detail = f"{samples} samples of {_SAMPLED_TOKENS} tokens against exact probabilities: chi-square p = {p_value:.2g}"
    return Finding(
        "sampled distribution",
        p_value >= _SIGNIFICANCE,
        f"{detail} (fails below {_SIGNIFICANCE:.0e})",
    )


def recorded_tau(core: EngineCore) -> Finding:
    reference = core.drafter.provenance.get("reference") if core.drafter else None
    if not reference or not reference["prompts"]:
        return Finding("recorded τ", None, "no τ from training is on record")
    as_trained = core.with_config(
        tree_nodes=reference["tree_nodes"], acceptance="match", fixed_tree=False, lookup=False
    )
    run = core_method(as_trained)
    runs = []
    for ids, count in zip(reference["prompts"], reference["new_tokens"], strict=True):
        prompt = tuple(int(token) for token in ids.split())
        runs.append(run(Request(0, prompt, SamplingParams(count, eos_ids=core.target.eos_ids))))
    now = measure(runs)["tau"]
    passed = now - 1 >= _TAU_SHARE * (reference["tau"] - 1) - 0.02
    hint = "" if passed else "; the head was probably trained for other weights"
    detail = f"{now:.2f} now, {reference['tau']:.2f} in training, on the same prompts{hint}"
    return Finding("recorded τ", passed, detail)


def audit(core: EngineCore, requests: Sequence[Request], samples: int) -> Iterator[Finding]:
    """Runs every check. The requests must be greedy."""
    by_length = sorted(requests, key=lambda request: len(request.prompt))
    stock = Stock(core.target)
    # A fixed size, since the engine's own choice may be not to draft.
    drafting = core.with_config(tree_nodes=core.config.tree_nodes or 4)
    if core.lossy:
        yield Finding("acceptance rule", False, "typical acceptance is lossy by design")
    yield node_logits(core.backend, stock, [by_length[0], by_length[-1]])
    yield greedy_equality(drafting, stock, requests)
    if core.target.quantization:
        yield plain_equality(drafting, requests)
    yield sampled_distribution(drafting, stock, requests[0], samples)
    yield recorded_tau(core)
