"""Measures held-out τ, and saves the head whenever it is the best so far."""

import copy
import datetime
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from drafthead.evaluation.replay import NODES, Answer, replay
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import CONFIG, load_head, save_head
from drafthead.inference.drafters import HeadDrafter
from drafthead.targets.loading import DTYPES
from drafthead.training.data.corpus import Corpus
from drafthead.training.folder import RunState
from drafthead.training.recipe import Recipe


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "unknown"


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
            return replay(HeadDrafter(frozen, self.target), self.target, answers, self.corpus.scorer.trees)

        tau = measure(self.held_out)
        if tau >= self.best:
            self.best = tau
            save_head(head, self.folder, self._provenance(state, measure(self.reference)), dtype)
        return tau

    def _provenance(self, state: RunState, reference_tau: float) -> dict[str, Any]:
        data = self.recipe.data
        source = Path(data.source).name if data.source and Path(data.source).exists() else data.source
        return {
            "held_out_tau": self.best,
            "step": state.step,
            "minutes": round(state.seconds / 60, 1),
            "examples": len(self.corpus.anchors),
            "tokens": sum(self.corpus.anchors),
            "device": self.target.device.type,
            "date": datetime.date.today().isoformat(),
            "versions": {package: _version(package) for package in ("drafthead", "torch", "transformers")},
            "recipe": replace(self.recipe, data=replace(data, source=source)).portable(),
            # For `audit`. These are the built-in prompts, so nothing of the user's data is in a head's folder.
            "reference": {
                "tau": reference_tau,
                "tree_nodes": NODES,
                "prompts": [" ".join(map(str, answer.tokens[: answer.start].tolist())) for answer in self.reference],
                "new_tokens": [len(answer.tokens) - answer.start for answer in self.reference],
            },
        }
