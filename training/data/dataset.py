"""The examples of a run, served from their shards with the states that the head reads."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from drafthead.training.data.generation.teacher import Teacher
from drafthead.training.data.store import Example, Shard, Store
from drafthead.training.recipe import Recipe
from drafthead.utils.errors import DraftheadError

_MASS_TOKENS = 20_000_000  # enough to rank a vocabulary


def token_mass(examples: Iterable[Example], vocab_size: int) -> Tensor:
    """Returns the probability that the target gave each token, summed over the examples."""
    mass = torch.zeros(vocab_size, dtype=torch.float64)
    for example in examples:
        probs = example.top_log_probs.flatten().double().exp()
        mass.index_add_(0, example.top_ids.flatten().long(), probs)
    return mass


class Corpus:
    """Reads a store's examples by index, with the hidden states that the head taps.

    It holds 16 bytes for each example, and whole examples up to `data.memory_gb`.
    """

    def __init__(
        self, store: Store, shards: Sequence[Shard], teacher: Teacher, recipe: Recipe
    ) -> None:
        assert recipe.head.taps
        self.store = store
        self.teacher = teacher
        self.target = teacher.target
        self.taps = recipe.head.taps
        self._shards = shards
        self._firsts = [0, *accumulate(map(len, shards))]
        self._recomputes_states = recipe.data.states == "online"
        self._resident: dict[int, Example] = {}
        self._memory_left = recipe.data.memory_gb * 1e9
        # Of each example.
        self.anchors = array("q", (count for shard in shards for count in shard.anchors))
        self.counts = sum((shard.counts for shard in shards), Counter[str]())

    def _place(self, index: int) -> tuple[Shard, int]:
        shard = bisect_right(self._firsts, index) - 1
        return self._shards[shard], index - self._firsts[shard]

    def _read(self, index: int, with_states: bool) -> Example:
        shard, place = self._place(index)
        return shard.read(place, with_states)

    def _computed(self, examples: Sequence[Example]) -> list[Example]:
        if any(example.has_images for example in examples):
            raise DraftheadError(
                f"{self.store.folder} has the taps {self.store.taps}, and others cannot be computed "
                "without the images. Choose another data.store."
            )
        states = self.teacher.hidden_states(
            [example.tokens[:-1].tolist() for example in examples], self.taps
        )
        # Rounded as stored ones are. The copy also leaves inference mode behind.
        return [
            replace(e, states=s.to(torch.bfloat16, copy=True))
            for e, s in zip(examples, states, strict=True)
        ]

    def _with_states(self, example: Example) -> Example:
        """Gives an example the head's taps, picked from those stored or else computed again."""
        stored = self.store.taps
        if example.states is not None and set(self.taps) <= set(stored):
            states = example.states.unflatten(1, (len(stored), -1))[
                :, [stored.index(tap) for tap in self.taps]
            ]
            return replace(example, states=states.flatten(1))
        (example,) = self._computed([example])
        return replace(example, states=None if example.states is None else example.states.cpu())

    def _cached(self, index: int) -> Example:
        if index in self._resident:
            return self._resident[index]
        example = self._with_states(self._read(index, with_states=True))
        size = sum(value.nbytes for value in vars(example).values() if isinstance(value, Tensor))
        if size <= self._memory_left:
            self._resident[index] = example
            self._memory_left = self._memory_left - size
        return example

    def take(self, indices: Sequence[int]) -> list[Example]:
        if not self._recomputes_states:
            return [self._cached(index) for index in indices]
        # Never kept: their last bits depend on the company that they are packed in, which a resumed
        # run must repeat.
        return self._computed([self._read(index, with_states=False) for index in indices])

    def prefetch(self, indices: Sequence[int]) -> None:
        """Tells the teacher which hidden states `take` will ask it for."""
        are_stored = not self._recomputes_states and set(self.taps) <= set(self.store.taps)
        lacking = (
            index
            for index in indices
            if index not in self._resident and not (are_stored and self._place(index)[0].has_states)
        )
        texts = (example.tokens[:-1].tolist() for example in self.without_states(lacking))
        self.teacher.prefetch(texts)

    def aside(self, name: str) -> list[Example]:
        """Returns the "held-out" answers, which choose the head, or `audit`'s "reference" ones."""
        shard = Shard(self.store.path(name))
        return [self._with_states(shard.read(index)) for index in range(len(shard))]

    def without_states(self, indices: Iterable[int]) -> Iterator[Example]:
        """Yields examples without reading or computing their hidden states."""
        for index in indices:
            yield self._resident.get(index) or self._read(index, with_states=False)

    def token_mass(self) -> Tensor:
        """Returns the token mass of as many of the first examples as rank a vocabulary."""
        count = bisect_right(list(accumulate(self.anchors)), _MASS_TOKENS) + 1
        examples = self.without_states(range(min(count, len(self.anchors))))
        return token_mass(examples, self.target.vocab_size)
