"""Holds an engine's rounds of drafting against ours on the same text."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

from drafts import Chains

from drafthead.heads.base import Head
from drafthead.heads.checkpoint import StoredHead
from drafthead.heads.formats.export.write import export
from drafthead.targets.target import Target

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@dataclass(frozen=True)
class Run:
    text: list[int]  # prompt and answer
    # Each round's root, as an index into the text, and the ids drafted behind it.
    drafts: list[tuple[int, list[int]]]

    def agreeing(self, head: Head, target: Target) -> int:
        chains = Chains(head, target, self.text)
        return sum(chains.at(root, len(ids))[0] == ids for root, ids in self.drafts)


def with_taps_moved(head: Head) -> Head:
    moved = copy.copy(head)
    moved.config = replace(head.config, taps=tuple(tap - 1 for tap in head.config.taps))
    return moved


def exported(head: Head, target: Target, engine: str, out: Path) -> Path:
    """Exports the head in float32.

    An engine rounds its activations to the type of the weights, which would flip near-ties.
    """
    export(StoredHead(out.name, head, {}), target, engine, out, target.dtype)
    return out


def verdict(name: str, run: Run, agreeing: int, control: int | None = None) -> bool:
    """Prints and returns whether a check passed.

    `control` counts the rounds that agree when the two sides' taps lie one layer apart.
    """
    rounds = len(run.drafts)
    passed = rounds >= 8 and agreeing == rounds and (control is None or control < rounds)
    moved = "" if control is None else f"; with the taps moved, {control}"
    print(
        f"{'ok  ' if passed else 'FAIL'} {name}: {agreeing} of {rounds} rounds drafted our ids{moved}",
        flush=True,
    )
    return passed
