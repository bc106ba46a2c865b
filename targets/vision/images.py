"""The images of one prompt, as the scheduler, the KV cache and the back ends see them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.targets.vision.families import BothWays


@dataclass(frozen=True, eq=False)
class Image:
    """One picture, or all those of a processor's output."""

    places: list[int]  # of its placeholders among the prompt's tokens, ascending
    digest: bytes  # of all that its embeddings depend on
    # Gives the processor's tensors. They are many times the file's size, so they are not kept.
    pixels: Callable[[], dict[str, Tensor]]


class MRope(NamedTuple):
    """Qwen's positions, which have three axes within an image and skip less than its length."""

    positions: Tensor  # [3, tokens], up to the end of the last image
    axes: Tensor  # [frequencies] the axis that each goes by

    @property
    def offset(self) -> int:
        """What a later token adds to its slot, to get its position."""
        return int(self.positions.max()) + 1 - self.positions.shape[1]

    def between(self, start: int, end: int) -> MRope:
        later = torch.arange(self.positions.shape[1], max(end, self.positions.shape[1]))
        positions = torch.cat([self.positions, (later + self.offset).expand(3, -1)], 1)
        return self._replace(positions=positions[:, start:end])

    def by_frequency(self) -> Tensor:
        """Returns the positions as [1, tokens, frequencies]."""
        return self.positions[self.axes].T[None].contiguous()


class ImageChunk(NamedTuple):
    """What images change in one prefill pass of a single text."""

    places: Tensor  # of the placeholders among the pass's tokens
    embeddings: list[Tensor]  # of each image, [its places, hidden]
    stand_in: int  # the token that is looked up there, in any other table
    mrope: MRope | None
    both_ways: BothWays
    ahead: Tensor  # [tokens] how many later tokens each sees, in the layers of `both_ways`

    def sees_ahead(self, has_window: bool) -> bool:
        return self.both_ways == "all" or (self.both_ways == "window" and has_window)

    def tokens(self, tokens: Tensor) -> Tensor:
        return tokens.index_fill(1, self.places.to(tokens.device), self.stand_in)

    def embedded(self, x: Tensor) -> Tensor:
        """Puts the embeddings into those of the tokens, [1, tokens, hidden]."""
        if not self.embeddings:
            return x
        return x.index_copy(1, self.places.to(x.device), torch.cat(self.embeddings).to(x)[None])


@dataclass(frozen=True, eq=False)
class Images:
    items: tuple[Image, ...]  # in the prompt's order
    embed: Callable[[Image], Tensor]  # runs the vision tower, or finds its result
    stand_in: int
    both_ways: BothWays
    mrope: Callable[[], MRope] | None

    @property
    def end(self) -> int:
        """The place after the last placeholder."""
        return self.items[-1].places[-1] + 1

    @property
    def rope_offset(self) -> int:
        return self.mrope().offset if self.mrope else 0

    def remembering(self) -> Images:
        """Returns the same images, of which each is encoded once. It is for work outside an engine."""
        return replace(self, embed=cache(self.embed))

    def digests(self, start: int, end: int) -> bytes:
        """Returns the digests of the images that begin within some of the prompt's tokens."""
        return b"".join(image.digest for image in self.items if start <= image.places[0] < end)

    def runs(self) -> list[range]:
        """Lists the runs of placeholders whose tokens see each other, so that one pass reads each."""
        runs: list[range] = []
        if self.both_ways != "none":
            for place in (place for image in self.items for place in image.places):
                first = runs.pop().start if runs and runs[-1].stop == place else place
                runs.append(range(first, place + 1))
        return runs

    def chunk_end(self, start: int, end: int) -> int:
        """Moves the end of a pass out of a run: to its beginning if it can, or else to its end."""
        for run in self.runs():
            if run.start < end < run.stop:
                return run.start if run.start > start else run.stop
        return end

    def chunk(self, start: int, end: int) -> ImageChunk | None:
        """Encodes the images among some of the prompt's tokens, if there are any."""
        places: list[int] = []
        embeddings = []
        for image in self.items:
            rows = slice(bisect_left(image.places, start), bisect_left(image.places, end))
            if own := image.places[rows]:
                places += own
                embeddings.append(self.embed(image)[rows])
        if not places and not (self.mrope and start < self.end):
            return None
        ahead = torch.zeros(end - start, dtype=torch.long)
        for run in self.runs():
            inside = torch.arange(max(run.start, start), max(min(run.stop, end), run.start, start))
            ahead[inside - start] = run.stop - 1 - inside
        return ImageChunk(
            torch.tensor(places, dtype=torch.long) - start,
            embeddings,
            self.stand_in,
            self.mrope().between(start, end) if self.mrope else None,
            self.both_ways,
            ahead,
        )


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    images: Images | None = None
