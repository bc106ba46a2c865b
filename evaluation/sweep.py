"""Drafted against plain decoding with the batch kept full, to show where the gain ends."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request

MAX_BATCH_SIZE = 1024
_TURN = 0.25  # seconds


class _Tally:
    """Counts and times one core's decode steps with a full batch."""

    def __init__(self, core: EngineCore, requests: Sequence[Request], size: int) -> None:
        self._core = core.with_config(max_batch_size=size, prefill_chunk=None)
        self._size = size
        self._group = self._core.add(islice(cycle(requests), max(len(requests), 2 * size)))
        self.steps = 0
        self.tokens = 0
        self.positions = 0
        self.seconds = 0.0
        self.done = False

    def take_turn(self) -> None:
        deadline = time.perf_counter() + _TURN
        while not self.done and (started := time.perf_counter()) < deadline:
            self._core.step()
            outputs = list(self._group.outputs)
            self._group.outputs.clear()
            for output in outputs:
                if output.error:
                    raise output.error
            if outputs and outputs[0].phase == "prefill":
                continue
            self.done = len(outputs) < self._size  # no prompt is left to fill it
            if not self.done:
                self.seconds += time.perf_counter() - started
                self.steps += 1
                self.tokens += sum(len(output.tokens) for output in outputs)
                self.positions += sum(output.num_nodes for output in outputs)

    def close(self) -> None:
        """Gives the blocks of unfinished requests back to the pool, which other cores share."""
        self._core.clear()

    @property
    def speed(self) -> float | None:
        return self.tokens / self.seconds if self.tokens else None


def sweep_point(core: EngineCore, requests: Sequence[Request], size: int) -> dict[str, Any]:
    drafted = _Tally(core, requests, size)
    plain = _Tally(core.without_drafter(), requests, size)
    while not (drafted.done and plain.done):
        drafted.take_turn()
        plain.take_turn()
    drafted.close()
    plain.close()
    return {
        "batch": size,
        "drafted": drafted.speed,
        "plain": plain.speed,
        "speed_up": drafted.speed / plain.speed if drafted.speed and plain.speed else None,
        "tau": drafted.tokens / (drafted.steps * size) if drafted.tokens else None,
        "positions_per_token": drafted.positions / drafted.tokens if drafted.tokens else None,
    }
