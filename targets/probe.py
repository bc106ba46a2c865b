"""Decides at load how drafts can be verified on a target, by comparing each way with plain forwards."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from drafthead._errors import DraftheadError, first_line
from drafthead.targets import lean, native
from drafthead.targets.cache import causal
from drafthead.targets.fused import FusedForward
from drafthead.targets.packed import can_pack
from drafthead.targets.scorers import ChainScorer, Scorer, TreeScorer
from drafthead.targets.stock import StockForward, StockModel, layer_windows
from drafthead.targets.target import Target

_PROMPT, _TEXT = 4, 8


def tolerance(target: Target) -> float:
    """The `logit_error` that rounding alone explains."""
    exact = target.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return 3e-4 if exact else 0.1


def logit_error(got: Tensor, expected: Tensor) -> float:
    """Root mean square difference, relative to the spread of the logits."""
    got, expected = got.float(), expected.float()
    return float((got - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm().clamp(min=1e-12))


def plain_logits(target: Target, tokens: list[int]) -> Tensor:
    """[tokens, vocabulary] from the model's own forward, with no cache and nothing of ours in it."""
    logits: Tensor = target.model(input_ids=torch.tensor([tokens], device=target.device), use_cache=False).logits
    return logits[0].to(target.device)


def _probe(scorer: Scorer, text: list[int], decoy: int) -> Tensor:
    """The logits of `text` from the prompt's last token on, reached by way of rejected nodes and a commit."""
    device = scorer.target.device
    first = scorer.prefill(0, text[:_PROMPT], 0, ()).logits[0]
    a, b, c, d = text[_PROMPT:]
    if scorer.trees:
        # Unused slots before the nodes expose models that go by slot and not by position, such as ALiBi's.
        gap = min(1024, scorer.target.context - 2 * _TEXT) if scorer.target.context > 2 * _TEXT else 0
        nodes, path = [a, decoy, b, decoy], [0, 2]
        tree = torch.tensor([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]], device=device).bool()
        visible = torch.nn.functional.pad(tree, (gap, 0))
    else:
        gap, nodes, path, visible = 0, [a, b, decoy, decoy], [0, 1], causal(1, 4, device)
    second = scorer.score(torch.tensor([nodes], device=device), visible, ()).logits[0, path]
    scorer.commit([[gap + node for node in path]])
    third = scorer.score(torch.tensor([[c, d]], device=device), causal(1, 2, device), ()).logits[0]
    return torch.cat([first, second, third])


def _candidates(target: Target) -> Iterator[Callable[[], Scorer]]:
    """Fastest first."""
    stock = cache(lambda: StockModel(target))
    try:
        layer_windows(target.config)
        reason = "the model is stateful" if getattr(target.model, "_is_stateful", False) else None
    except KeyError as kind:
        reason = f"its {kind.args[0]} layers cannot branch"
    if reason is None:
        reason = "a tree pass fails the probe"
        if lean.fits(target) and target.device.type == "cuda":
            yield lambda: TreeScorer(target, FusedForward(target))
        elif lean.fits(target) and can_pack(target.output_weight):
            if native.fits(target):
                yield lambda: TreeScorer(target, native.NativeForward(target))
            yield lambda: TreeScorer(target, lean.LeanForward(target))
        yield lambda: TreeScorer(target, StockForward(stock()))
    yield lambda: ChainScorer(stock(), False, reason)
    yield lambda: ChainScorer(stock(), True, reason)


@torch.inference_mode()
def choose_scorer(target: Target) -> Scorer:
    draws = torch.randperm(max(target.vocab_size, _TEXT + 1), generator=torch.Generator().manual_seed(0))
    decoy, *text = (draws[: _TEXT + 1] % min(target.vocab_size, 4096)).tolist()
    expected = plain_logits(target, text)[_PROMPT - 1 :]
    failure = ""
    for build in _candidates(target):
        try:
            scorer = build()
            forward = getattr(scorer, "forward", None)
            if isinstance(forward, StockForward):
                forward.reported_length = 1 << 20
            error = logit_error(_probe(scorer, text, decoy), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:  # an unknown family may fail in any way
            failure = f"{type(problem).__name__}: {first_line(problem)}"
            continue
        if error <= tolerance(target):
            if isinstance(forward, StockForward):
                forward.reported_length = 0
            return scorer.fresh()
        failure = f"its logits differ from a plain forward's by {error:.2%}"
    raise DraftheadError(f"{target.name} cannot verify drafts exactly, neither as trees nor as chains ({failure}).")
