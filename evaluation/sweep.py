"""Drafted against plain decoding with the batch kept full, to show where the gain ends."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from drafthead.inference.loop import Loop, Progress
from drafthead.inference.rows import Request
from drafthead.inference.settings import Settings

_TURN = 0.25  # seconds


@dataclass
class _Tally:
    steps: Iterator[Progress]
    size: int
    seen: int = 0  # rows of full passes
    tokens: int = 0
    positions: int = 0
    seconds: float = 0
    done: bool = False

    def take_turn(self) -> None:
        began = before = time.perf_counter()
        for step in self.steps:
            now = time.perf_counter()
            self.seen += step.batch == self.size
            # Prompts' passes do not count, nor does the first full one, in which costs may be measured.
            if step.batch == self.size < self.seen:
                self.tokens, self.positions = self.tokens + len(step.tokens), self.positions + step.nodes
                self.seconds += now - before
            elif 0 < step.batch < self.size:  # no prompt is left to fill it
                break
            if (before := now) > began + _TURN:
                return
        self.done = True

    @property
    def speed(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


def sweep_point(loop: Loop, settings: Settings, requests: Sequence[Request], size: int) -> dict[str, Any]:
    count = max(len(requests), 2 * size)
    queue = [replace(request, index=index) for index, request in enumerate(islice(cycle(requests), count))]
    loops = loop.like(), loop.like(drafter=None, lookup=False)
    drafted, plain = tallies = [_Tally(one.run(queue, settings, size), size) for one in loops]
    while running := [tally for tally in tallies if not tally.done]:
        for tally in running:
            tally.take_turn()
    return {
        "batch": size,
        "drafted": drafted.speed,
        "plain": plain.speed,
        "speed_up": drafted.speed / plain.speed if drafted.speed and plain.speed else None,
        "tau": drafted.tokens / (drafted.seen - size) if drafted.tokens else None,
        "positions_per_token": drafted.positions / drafted.tokens if drafted.tokens else None,
    }
