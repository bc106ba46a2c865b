"""Measures held-out τ, and saves the head whenever it is the best so far."""

import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from drafthead.evaluation.replay import NODES, Answer, replay
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import CONFIG, load_head, save_head
from drafthead.inference.drafting.heads import head_drafter
from drafthead.targets.loading import DTYPES
from drafthead.training.data.batches import collate
from drafthead.training.data.corpus import Corpus
from drafthead.training.folder import RunState
from drafthead.training.lora import merged_copy
from drafthead.training.recipe import Recipe
from drafthead.training.unroll import unroll

_DEPTHS, _RANKS, _FOLLOWED = 3, 10, 2


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"


class Validator:
    def __init__(self, corpus: Corpus, recipe: Recipe, folder: Path, resumed: bool) -> None:
        self.corpus, self.recipe, self.folder, self.target = corpus, recipe, folder, corpus.backend.target
        self._saved, self._examples = DTYPES[recipe.train.save_dtype], corpus.aside("held-out")
        self.held_out, self.reference = (
            [Answer(e.tokens, e.start, e.states.to(self.target.dtype)) for e in examples if e.states is not None]
            for examples in (self._examples, corpus.aside("reference"))
        )
        self.best = load_head(folder).provenance["held_out_tau"] if resumed and (folder / CONFIG).exists() else 0.0

    def _frozen(self, head: Head) -> Head:
        """As it will be loaded: rounded to the saved precision."""
        frozen = merged_copy(head)
        for weight in frozen.parameters():
            weight.data = weight.data.to(self._saved)
        return frozen.freeze(self.target.dtype)

    def _tau(self, frozen: Head, answers: list[Answer]) -> float:
        return replay(head_drafter(frozen, self.target), self.target, answers, self.corpus.backend.trees)

    def measure(self, head: Head) -> float:
        return self._tau(self._frozen(head), self.held_out)

    def __call__(self, head: Head, state: RunState) -> float:
        frozen = self._frozen(head)
        tau = self._tau(frozen, self.held_out)
        if tau >= self.best:
            self.best = tau
            provenance = self._provenance(head, state, self._tau(frozen, self.reference))
            save_head(merged_copy(head) if self.recipe.lora.rank else head, self.folder, provenance, self._saved)
        return tau

    @torch.no_grad()
    def _acceptance_by_rank(self, head: Head) -> list[list[float]]:
        """[depth, rank]: how often the true token has that rank, where the draft up to it could be in a tree."""
        hits, tries = torch.zeros(_DEPTHS, _RANKS), torch.zeros(_DEPTHS, 1)
        for example in (example for example in self._examples if example.anchors):
            batch = collate([example], self.target)
            reached = torch.ones_like(batch.anchors, dtype=torch.bool)
            for level in unroll(head, batch, _DEPTHS, _FOLLOWED):
                depth, anchors = level.depth, level.anchors
                ranked = head.vocab[level.logits.topk(min(_RANKS, len(head.vocab))).indices]
                found = (ranked == batch.tokens[batch.anchors[anchors] + depth + 1, None]) & reached[anchors, None]
                hits[depth, : found.shape[1]] += found.sum(0).cpu()
                tries[depth] += reached[anchors].sum().cpu()
                reached[anchors] = found[:, :_FOLLOWED].any(-1)
        return [[round(share, 4) for share in row] for row in (hits / tries)[tries[:, 0] > 0].tolist()]

    def _provenance(self, head: Head, state: RunState, reference_tau: float) -> dict[str, Any]:
        return {
            "held_out_tau": self.best,
            "step": state.step,
            "minutes": round(state.seconds / 60, 1),
            "examples": len(self.corpus.anchors),
            "tokens": sum(self.corpus.anchors),
            "device": self.target.device.type,
            "date": datetime.date.today().isoformat(),
            "versions": {package: _version(package) for package in ("drafthead", "torch", "transformers")},
            "recipe": self.recipe.shareable(),
            "acceptance_by_rank": self._acceptance_by_rank(head),
            # For `audit`. These are the built-in prompts, so nothing of the user's data is in a head's folder.
            "reference": {
                "tau": reference_tau,
                "tree_nodes": NODES,
                "prompts": [" ".join(map(str, answer.tokens[: answer.start].tolist())) for answer in self.reference],
                "new_tokens": [len(answer.tokens) - answer.start for answer in self.reference],
            },
        }
