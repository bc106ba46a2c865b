"""Measures held-out τ, and saves the head whenever it is the best so far."""

import datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from torch import Tensor

from drafthead.evaluation.replay import NODES, Answer, replay
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.training.checkpoint import RunState
from drafthead.training.data.dataset import Corpus
from drafthead.training.data.store import Example
from drafthead.training.init.lora import merged_copy
from drafthead.training.recipe import Recipe
from drafthead.training.run_folder import RunFolder
from drafthead.training.statistics import acceptance_by_rank, chain_tau, true_token_ranks
from drafthead.training.step import Diverged
from drafthead.utils.device import DTYPES


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"


class Validator:
    """Replays a head's drafts against the held-out answers, and keeps the best head."""

    def __init__(self, corpus: Corpus, recipe: Recipe, folder: RunFolder) -> None:
        self.corpus = corpus
        self.recipe = recipe
        self.folder = folder
        self.target = corpus.target
        self._saved = DTYPES[recipe.train.save_dtype]
        self._examples = corpus.aside("held-out")
        self.held_out = self._answers(self._examples)
        self.reference = self._answers(corpus.aside("reference"))
        # The provenance of the head in the folder. One from an earlier attempt stays until it is
        # beaten.
        self.best: dict[str, Any] = load_head(folder.path).provenance if folder.has_head else {}

    def _answers(self, examples: list[Example]) -> list[Answer]:
        dtype = self.target.dtype
        return [
            Answer(e.tokens, e.start, e.states.to(dtype)) for e in examples if e.states is not None
        ]

    def _frozen(self, head: Head) -> Head:
        """Returns the head as it will be loaded, rounded to the saved precision."""
        frozen = merged_copy(head)
        for weight in frozen.parameters():
            weight.data = weight.data.to(self._saved)
            if not weight.isfinite().all():
                raise Diverged(
                    f"the head's weights are not finite in {self.recipe.train.save_dtype}"
                )
        return frozen.freeze(self.target.dtype)

    def _tau(self, frozen: Head | None, answers: list[Answer], lookup: bool = False) -> float:
        drafter = None if frozen is None else head_drafter(frozen, self.target, quantized=True)
        return replay(drafter, self.target, answers, self.corpus.teacher.supports_trees, lookup)

    def measure(self, head: Head) -> dict[str, float]:
        frozen = self._frozen(head)
        return {
            "held_out": self._tau(frozen, self.held_out),
            "reference": self._tau(frozen, self.reference),
        }

    def lookup_taus(self) -> tuple[float, float]:
        """Returns held-out τ of prompt lookup alone, and of the saved head with it."""
        saved = load_head(self.folder.path).head.bind(self.target).freeze(self.target.dtype)
        return self._tau(None, self.held_out, True), self._tau(saved, self.held_out, True)

    def __call__(self, head: Head, state: RunState) -> dict[str, float]:
        """Measures the head, saves it if it is the best so far, and returns the figures to log."""
        frozen = self._frozen(head)
        tau = self._tau(frozen, self.held_out)
        ranks = [
            true_token_ranks(head, example, self.target)
            for example in self._examples
            if example.anchors
        ]
        if tau >= self.best.get("held_out_tau", 0):
            provenance = self._provenance(ranks, state, tau, self._tau(frozen, self.reference))
            del frozen  # makes room for the copy that is loaded back
            save_head(
                merged_copy(head) if self.recipe.lora.rank else head,
                self.folder.path,
                provenance,
                self._saved,
            )
            self.best = load_head(self.folder.path).provenance
        by_depth = enumerate(acceptance_by_rank(ranks), 1)
        return {"held_out_tau": tau} | {f"acceptance_{depth}": row[0] for depth, row in by_depth}

    def _provenance(
        self, ranks: list[Tensor], state: RunState, tau: float, reference_tau: float
    ) -> dict[str, Any]:
        return {
            "held_out_tau": tau,
            "chain_tau": chain_tau(ranks),
            "held_out_prompts": len(self._examples),
            "step": state.step,
            "minutes": round(state.seconds / 60, 1),
            "examples": len(self.corpus.anchors),
            "tokens": sum(self.corpus.anchors),
            "device": self.target.device.type,
            **({"target_revision": self.target.revision} if self.target.revision else {}),
            "date": datetime.date.today().isoformat(),
            "versions": {
                package: _version(package) for package in ("drafthead", "torch", "transformers")
            },
            "recipe": self.recipe.shareable(),
            **self.folder.provenance,
            "acceptance_by_rank": acceptance_by_rank(ranks),
            # For `audit`. These are the built-in prompts, so nothing of the user's data is in a
            # head's folder.
            "reference": {
                "tau": reference_tau,
                "tree_nodes": NODES,
                "prompts": [
                    " ".join(map(str, answer.tokens[: answer.start].tolist()))
                    for answer in self.reference
                ],
                "new_tokens": [len(answer.tokens) - answer.start for answer in self.reference],
            },
        }
