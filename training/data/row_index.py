"""The checked rows of all sources in one scratch file, and the order in which a run takes them."""

import hashlib
import json
import math
import random
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from drafthead.training.data.options import Source
from drafthead.training.data.readers.files import Reader, with_progress
from drafthead.training.data.readers.images import without_sources
from drafthead.training.data.readers.rows import DataRow

_MOST_REPEATS = 10  # a mix is at most this many times as long as its sources together


class RowIndex:
    """Copies the checked rows to a file, and reads them back by index.

    Only each row's offset stays in memory. It pickles, so one process can write it for all.
    """

    def __init__(self, path: Path, sources: Sequence[Source], reader: Reader) -> None:
        self.path = path
        self.sources = sources
        self.counts = reader.counts
        self.revisions = reader.revisions  # of the sources on the hub, once they are read
        self.spans: list[range] = []  # the rows of each source
        self.has_images = False
        self._offsets = array("q")
        digest = hashlib.sha256(b"[")  # of all rows as one JSON list
        with path.open("wb") as file:
            for source in sources:
                first = len(self)
                for row in with_progress(reader.rows(source)):
                    others = [row.text, *([row.tools] if row.tools else [])]
                    said = content = json.dumps([row.messages, *others], default=str)
                    if row.has_images:
                        self.has_images = True
                        said = json.dumps([without_sources(row.messages), *others], default=str)
                    digest.update((", " * bool(self._offsets) + said).encode())
                    self._offsets.append(file.tell())
                    file.write(f"[{json.dumps(row.place)}, {content[1:]}\n".encode())
                self.spans.append(range(first, len(self)))
        digest.update(b"]")
        if len(sources) > 1:
            digest.update(
                repr(
                    [(len(span), s.weight) for span, s in zip(self.spans, sources, strict=True)]
                ).encode()
            )
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, indices: Iterable[int]) -> list[DataRow]:
        rows = []
        with self.path.open("rb") as file:
            for index in indices:
                file.seek(self._offsets[index])
                place, messages, text, *tools = json.loads(file.readline())
                rows.append(DataRow(place, messages, text, tools=tools[0] if tools else []))
        return rows

    def split(self, held_out: int, seed: int) -> tuple[list[int], Sequence[int]]:
        """Returns the held-out rows, and the others in the order that they are answered.

        Any stretch of either has the sources' proportions.
        """
        rng = random.Random(seed)
        weights = [
            source.weight or len(span)
            for source, span in zip(self.sources, self.spans, strict=True)
        ]
        shares = [weight / sum(weights) for weight in weights]
        spared: list[int] = []
        rests = []
        for span, share in zip(self.spans, shares, strict=True):
            shuffled = rng.sample(span, len(span))
            count = min(math.ceil(held_out * share), max(1, len(span) // 10))
            spared += shuffled[:count]
            # A single row cannot be spared, so it serves for both.
            rests.append(np.array(shuffled[count:] or shuffled))
        if not self.sources[0].weight:
            shares = [len(rest) / sum(map(len, rests)) for rest in rests]
        # Long enough for every row to come once, so a source that is small for its weight repeats.
        length = max(len(rest) / share for rest, share in zip(rests, shares, strict=True))
        length = min(length, _MOST_REPEATS * len(self))
        drawn = [
            np.resize(rest, round(length * share))
            for rest, share in zip(rests, shares, strict=True)
        ]
        times = np.concatenate([(np.arange(len(rows)) + 0.5) / max(len(rows), 1) for rows in drawn])
        return spared, array(
            "q", np.concatenate(drawn)[times.argsort(kind="stable")].astype(np.int64).tobytes()
        )
