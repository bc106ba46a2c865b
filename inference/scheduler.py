"""Decides what runs next: queues, admission, stops and aborts. It computes on no tensor."""

from collections import deque

from drafthead.inference.batch import Batch, Phase, StepOutput, StepResult
from drafthead.inference.detokenizer import Detokenizer
from drafthead.inference.request import Request
from drafthead.inference.sequence import Sequence
from drafthead.targets.target import Target


def _special_tokens(target: Target) -> dict[int, str]:
    added = getattr(target.tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if not target.decode([index])}


class Scheduler:
    """First come, first served. A waiting request is prefilled as soon as the batch has room for it."""

    def __init__(self, target: Target, max_batch_size: int, reread_at: int | None, lossy: bool) -> None:
        """A text is prefilled again when `reread_at` of its tokens are cached."""
        self.max_batch_size = max_batch_size
        self._decode = target.decode
        self._special = _special_tokens(target)
        self._reread_at = reread_at
        self._lossy = lossy
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Sequence] = {}
        # The order of the batch. Requests keep their places where they can, since a dense KV cache has
        # to copy one that moves. An id that is no longer running marks a vacant place.
        self._places: list[int] = []

    @property
    def unfinished(self) -> list[int]:
        return [*self._running, *(request.id for request in self._waiting)]

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, id: int) -> None:
        if self._running.pop(id, None) is None:
            self._waiting = deque(request for request in self._waiting if request.id != id)

    def clear(self) -> None:
        self._waiting.clear()
        self._running.clear()

    def schedule(self) -> Batch | None:
        vacant = [place for place, id in enumerate(self._places) if id not in self._running]
        if self._waiting and len(self._running) < self.max_batch_size:
            return self._admit(self._waiting.popleft(), vacant)
        for place in reversed(vacant):
            last = self._places.pop()
            if place < len(self._places):
                self._places[place] = last
        sequences = [self._running[id] for id in self._places]
        for sequence in sequences:
            if sequence.num_cached == self._reread_at:
                return Batch("prefill", (sequence.request,))
        return Batch("decode", tuple(sequence.request for sequence in sequences)) if sequences else None

    def _admit(self, request: Request, vacant: list[int]) -> Batch:
        detokenizer = Detokenizer(self._decode, self._special, request.prompt, request.params.stop)
        self._running[request.id] = Sequence(request, detokenizer)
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
        texts = sequence.append_until_stop(result.tokens)
        count = len(texts)
        logprobs = result.logprobs and result.logprobs[:count]
        sequence.logprobs += logprobs or []
        hidden_states = result.hidden_states
        if hidden_states is not None and phase == "decode":
            hidden_states = hidden_states[:count]
        if sequence.finish_reason:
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
            completion=sequence.completion(self._lossy),
        )
