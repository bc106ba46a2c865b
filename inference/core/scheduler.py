"""Decides what runs next: queues, admission and preemption. It computes on no tensor."""

import math
from typing import NamedTuple

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.kv_cache_manager import KVCacheManager
from drafthead.inference.core.sequence import RequestGroup, Sequence
from drafthead.inference.outputs import Phase
from drafthead.targets.backends.base import PREFILL_CHUNK, Backend
from drafthead.utils.errors import DraftheadError

_BACKLOG = 1024  # unread outputs, from which on a group starts no further request


class Batch(NamedTuple):
    """One target pass: a prefill of each sequence, or a decode step of each. It is never both."""

    phase: Phase
    sequences: list[Sequence]
    ends: list[int]  # in a prefill, how far the pass reads each text


class Scheduler:
    """Prefills waiting requests as soon as they fit, and decodes the running ones in between.

    The group with the fewest running requests goes first. When places or blocks run out, the newest
    request of the group with the most is preempted: it waits again, and later resumes from whatever
    of its text is still cached.
    """

    def __init__(self, backend: Backend, manager: KVCacheManager, config: EngineConfig) -> None:
        self._backend = backend
        self._manager = manager
        self._max_batch_size = config.max_batch_size
        self._prefill_chunk = config.prefill_chunk or math.inf
        self._num_prefilled = 0  # tokens, since the last decode step
        self.groups: list[RequestGroup] = []  # those that are unfinished, oldest first
        self.running: list[Sequence] = []  # oldest first

    def add(self, group: RequestGroup) -> None:
        if group.waiting:
            self.groups.append(group)

    def finish(self, sequence: Sequence) -> None:
        self._stop(sequence)
        if sequence.group.is_finished:
            self.groups.remove(sequence.group)

    def abort(self, group: RequestGroup) -> None:
        for sequence in [one for one in self.running if one.group is group]:
            self._stop(sequence)
        group.waiting.clear()
        if group in self.groups:
            self.groups.remove(group)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.group.num_running -= 1
        self._manager.free(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        sequence.group.waiting.appendleft(sequence)

    def preempt_all(self) -> None:
        for sequence in self.running[::-1]:
            self._preempt(sequence)

    def _decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.is_prefilled]

    def _victim(self) -> Sequence | None:
        """Picks the request to preempt."""
        return max(reversed(self._decoding()), key=lambda one: one.group.num_running, default=None)

    def schedule(self) -> Batch | None:
        """Returns the next pass. A decode step is due after each chunk's worth of prefill."""
        if self._num_prefilled < self._prefill_chunk and (batch := self._schedule_prefill()):
            return batch
        self._num_prefilled = 0
        return self._schedule_decode() or self._schedule_prefill()

    def _schedule_decode(self) -> Batch | None:
        for sequence in self._decoding():
            if sequence.is_prefilled and sequence.target_kv.length == self._backend.reread_at:
                self._preempt(sequence)
            if sequence.is_prefilled:
                self._grow(sequence)
        sequences = self._decoding()
        return Batch("decode", sequences, []) if sequences else None

    def _schedule_prefill(self) -> Batch | None:
        """Takes one prompt's next chunk, and those of any short prompts that can share its pass."""
        manager = self._manager
        batch = Batch("prefill", [], [])
        counts: list[int] = []

        def add(sequence: Sequence) -> None:
            batch.sequences.append(sequence)
            batch.ends.append(self._chunk_end(sequence))
            counts.append(batch.ends[-1] - sequence.target_kv.length)

        unfinished = [sequence for sequence in self.running if not sequence.is_prefilled]
        for paused in unfinished:
            count = len(paused.tokens) - paused.target_kv.length
            if self._can_join(paused, batch, [*counts, count]) and self._grow(paused):
                add(paused)
        while len(unfinished) <= len(counts) and (sequence := self._next_waiting()):
            count = manager.num_uncached_tokens(sequence)
            if (
                not self._can_join(sequence, batch, [*counts, count])
                or any(manager.would_repeat(sequence, other) for other in batch.sequences)
                or not self._admit(sequence)
            ):
                break
            add(sequence)
        if not counts:
            return self._schedule_prefill() if unfinished else None
        self._num_prefilled += sum(counts)
        manager.ready_memory(self.running)
        return batch

    def _grow(self, sequence: Sequence) -> bool:
        """Finds blocks for a request's next pass. Returns whether it is still running."""
        while not self._manager.grow(sequence):
            victim = self._victim() or sequence
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _can_join(self, sequence: Sequence, batch: Batch, counts: list[int]) -> bool:
        return not batch.sequences or (
            sum(counts) <= min(self._prefill_chunk, PREFILL_CHUNK)
            and not (sequence.prefills_alone or batch.sequences[0].prefills_alone)
            and self._backend.can_prefill_together(counts)
        )

    def _chunk_end(self, sequence: Sequence) -> int:
        start = sequence.target_kv.length
        length = len(sequence.tokens)
        if length > (self._backend.rope_threshold or length):
            # Keys then depend on how many tokens a pass knew of, so the passes must be those of
            # `generate`: the prompt or the text that it reads again, and then each token alone.
            first_pass = len(sequence.request.prompt)
            if (reread_at := self._backend.reread_at) and first_pass <= reread_at:
                first_pass = reread_at + 1
            return max(first_pass, start + 1)
        end = int(min(start + self._prefill_chunk, self._manager.next_pause(sequence)))
        return sequence.target_kv.chunk_end(end)

    def _next_waiting(self) -> Sequence | None:
        ready = [
            group
            for group in self.groups
            if group.waiting
            and group.num_running < (group.batch_size or math.inf)
            and len(group.outputs) < _BACKLOG
        ]
        return min(ready, key=lambda group: group.num_running).waiting[0] if ready else None

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting request, if need be in the place of a much larger group's."""
        group = sequence.group
        places = max(self._max_batch_size, *(one.batch_size or 0 for one in self.groups))
        # With a spare block for each running request, the next step need not preempt this one.
        while len(self.running) >= places or not self._manager.allocate(
            sequence, len(self.running)
        ):
            if not self.running:
                raise DraftheadError("the KV cache is full of another engine's requests.")
            victim = self._victim()
            if victim is None or victim.group.num_running < group.num_running + 2:
                return False
            self._preempt(victim)
        group.waiting.popleft()
        group.num_running += 1
        self.running.append(sequence)
        return True
