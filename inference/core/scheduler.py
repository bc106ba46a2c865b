"""Decides what runs next: queues, admission, stops and aborts. It computes on no tensor."""

import math
from collections import deque
from collections.abc import Callable
from functools import cache

from drafthead.inference.batch import Batch, EngineConfig, Phase, StepOutput, StepResult
from drafthead.inference.core.detokenizer import Decode, Detokenizer, own_texts
from drafthead.inference.core.sequence import Sequence
from drafthead.inference.request import Request
from drafthead.targets.target import Target


def _special_tokens(target: Target) -> dict[int, str]:
    added = getattr(target.tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if not target.decode([index])}


def _remembering(decode: Decode) -> Decode:
    """Half of a detokenizer's calls are for a single token, and a GPU waits while they run."""
    decode_one = cache(lambda token: decode([token]))
    return lambda tokens: decode_one(tokens[0]) if len(tokens) == 1 else decode(tokens)


class Scheduler:
    """First come, first served.

    A waiting request is prefilled as soon as the batch has room for it.

    One prompt is prefilled at a time, and after each chunk's worth of tokens the others take a
    step.
    """

    def __init__(
        self,
        target: Target,
        config: EngineConfig,
        reread_at: int | None,
        lossy: bool,
        has_room: Callable[[Request], bool],
    ) -> None:
        """A text is prefilled again when `reread_at` of its tokens are cached.

        A request for which the KV cache has no room waits for running ones to end.
        """
        self._has_room = has_room
        self.max_batch_size = config.max_batch_size
        self._prefill_chunk = config.prefill_chunk or math.inf
        self._num_prefilled = 0  # tokens, since the last decode step
        self._prefilling: Sequence | None = None  # the running request that has no token yet
        self._decode = _remembering(target.decode)
        self._own_text = own_texts(target.tokenizer, target.decode)
        self._special = _special_tokens(target)
        self._reread_at = reread_at
        self._lossy = lossy
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Sequence] = {}
        # The order of the batch. Requests keep their places where they can, since a dense KV cache
        # has to copy one that moves. An id that is no longer running marks a vacant place.
        self._places: list[int] = []

    @property
    def unfinished(self) -> list[int]:
        return [*self._running, *(request.id for request in self._waiting)]

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, id: int) -> None:
        sequence = self._running.pop(id, None)
        if sequence is None:
            self._waiting = deque(request for request in self._waiting if request.id != id)
        elif sequence is self._prefilling:
            self._prefilling = None

    def clear(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._prefilling = None

    def schedule(self) -> Batch | None:
        vacant = [place for place, id in enumerate(self._places) if id not in self._running]
        if (self._prefilling or self._waiting) and not self._decode_is_due():
            if self._prefilling:
                return Batch("prefill", (self._prefilling.request,))
            if self._can_admit(self._waiting[0]):
                return self._admit(self._waiting.popleft(), vacant)
        self._num_prefilled = 0
        for place in reversed(vacant):
            last = self._places.pop()
            if place < len(self._places):
                self._places[place] = last
        sequences = [self._running[id] for id in self._places if self._running[id].output]
        for sequence in sequences:
            if sequence.num_cached == self._reread_at:
                return Batch("prefill", (sequence.request,))
        return (
            Batch("decode", tuple(sequence.request for sequence in sequences))
            if sequences
            else None
        )

    def _can_admit(self, request: Request) -> bool:
        if len(self._running) >= self.max_batch_size:
            return False
        return not self._running or self._has_room(request)

    def _decode_is_due(self) -> bool:
        decoding = any(sequence.output for sequence in self._running.values())
        return decoding and self._num_prefilled >= self._prefill_chunk

    def _admit(self, request: Request, vacant: list[int]) -> Batch:
        params = request.params
        detokenizer = Detokenizer(
            self._decode,
            self._special,
            request.prompt,
            params.stop,
            params.show_special_tokens,
            self._own_text,
        )
        self._prefilling = Sequence(request, detokenizer)
        self._running[request.id] = self._prefilling
        if request.id not in self._places:  # an id may be used again
            if vacant:
                self._places[vacant[0]] = request.id
            else:
                self._places.append(request.id)
        return Batch("prefill", (request,))

    def update(self, batch: Batch, results: list[StepResult]) -> list[StepOutput]:
        """Appends each request's tokens, up to EOS, a stop string or its length limit."""
        return [
            self._update(self._running[request.id], batch.phase, result)
            for request, result in zip(batch.requests, results, strict=True)
        ]

    def _update(self, sequence: Sequence, phase: Phase, result: StepResult) -> StepOutput:
        if sequence.output:
            sequence.steps += 1
        else:
            sequence.num_reused += result.num_reused
            self._num_prefilled += result.num_prefilled
            if result.tokens or result.error:
                self._prefilling = None
        texts = sequence.append_until_stop(result.tokens)
        count = len(texts)
        logprobs = result.logprobs and result.logprobs[:count]
        sequence.logprobs += logprobs or []
        hidden_states = result.hidden_states
        if hidden_states is not None and phase == "decode":
            hidden_states = hidden_states[:count]
        if sequence.finish_reason or result.error:
            del self._running[sequence.request.id]
        return StepOutput(
            request_id=sequence.request.id,
            phase=phase,
            tokens=result.tokens[:count],
            texts=texts,
            num_drafted=min(count, result.num_drafted),
            num_nodes=result.num_nodes,
            logprobs=logprobs,
            hidden_states=hidden_states,
            completion=None if result.error else sequence.completion(self._lossy),
            prompt_logprobs=result.prompt_logprobs,
            error=result.error,
        )
