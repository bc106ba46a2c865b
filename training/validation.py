"""Measures held-out τ, and saves the head whenever it is the best so far."""

import copy
import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from drafthead.evaluation.replay import NODES, Answer, replay
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import CONFIG, load_head, save_head
from drafthead.inference.head_drafters import head_drafter
from drafthead.targets.loading import DTYPES
from drafthead.training.data.batches import collate
from drafthead.training.data.corpus import Corpus
from drafthead.training.folder import RunState
from drafthead.training.recipe import Recipe
from drafthead.training.unroll import unroll

_DEPTHS, _RANKS, _FOLLOWED = 3, 10, 2


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"


def _name(source: str | None) -> str | None:
    """Without the folders that it lies in on this machine."""
    return Path(source).name if source and Path(source).exists() else source


class Validator:
    def __init__(self, corpus: Corpus, recipe: Recipe, folder: Path, resumed: bool) -> None:
        self.corpus, self.recipe, self.folder, self.target = corpus, recipe, folder, corpus.scorer.target
        self.held_out, self.reference = (
            [
                Answer(e.tokens, e.start, e.states.to(self.target.dtype))
                for e in corpus.aside(name)
                if e.states is not None
            ]
            for name in ("held-out", "reference")
        )
        self.best = load_head(folder).provenance["held_out_tau"] if resumed and (folder / CONFIG).exists() else 0.0

    def __call__(self, head: Head, state: RunState) -> float:
        # Measured as it will be loaded: rounded to the saved precision.
        dtype, frozen = DTYPES[self.recipe.train.save_dtype], copy.deepcopy(head)
        for weight in frozen.parameters():
            weight.data, weight.grad = weight.data.to(dtype), None
        frozen.freeze(self.target.dtype)

        def measure(answers: list[Answer]) -> float:
            return replay(head_drafter(frozen, self.target), self.target, answers, self.corpus.scorer.trees)

        tau = measure(self.held_out)
        if tau >= self.best:
            self.best = tau
            save_head(head, self.folder, self._provenance(head, state, measure(self.reference)), dtype)
        return tau

    @torch.no_grad()
    def _acceptance_by_rank(self, head: Head) -> list[list[float]]:
        """[depth, rank]: how often the true token has that rank, where the draft up to it could be in a tree."""
        hits, tries = torch.zeros(_DEPTHS, _RANKS), torch.zeros(_DEPTHS, 1)
        for example in (example for example in self.corpus.aside("held-out") if example.anchors):
            batch = collate([example], self.target)
            reached = torch.ones_like(batch.anchors, dtype=torch.bool)
            for depth, anchors, _, logits in unroll(head, batch, _DEPTHS, _FOLLOWED):
                ranked = head.vocab[logits.topk(min(_RANKS, len(head.vocab))).indices]
                found = (ranked == batch.tokens[batch.anchors[anchors] + depth + 1, None]) & reached[anchors, None]
                hits[depth, : found.shape[1]] += found.sum(0).cpu()
                tries[depth] += reached[anchors].sum().cpu()
                reached[anchors] = found[:, :_FOLLOWED].any(-1)
        return [[round(share, 4) for share in row] for row in (hits / tries)[tries[:, 0] > 0].tolist()]

    def _provenance(self, head: Head, state: RunState, reference_tau: float) -> dict[str, Any]:
        data = self.recipe.data
        recipe = self.recipe.portable() | {"data.source": _name(data.source), "head.init": _name(self.recipe.head.init)}
        return {
            "held_out_tau": self.best,
            "step": state.step,
            "minutes": round(state.seconds / 60, 1),
            "examples": len(self.corpus.anchors),
            "tokens": sum(self.corpus.anchors),
            "device": self.target.device.type,
            "date": datetime.date.today().isoformat(),
            "versions": {package: _version(package) for package in ("drafthead", "torch", "transformers")},
            "recipe": recipe,
            "acceptance_by_rank": self._acceptance_by_rank(head),
            # For `audit`. These are the built-in prompts, so nothing of the user's data is in a head's folder.
            "reference": {
                "tau": reference_tau,
                "tree_nodes": NODES,
                "prompts": [" ".join(map(str, answer.tokens[: answer.start].tolist())) for answer in self.reference],
                "new_tokens": [len(answer.tokens) - answer.start for answer in self.reference],
            },
        }
