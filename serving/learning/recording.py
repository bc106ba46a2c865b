"""Where a learner's examples come from: served requests, and general text that the target writes."""

import random
from collections.abc import Callable
from dataclasses import replace

from drafthead.inference.batch import EngineConfig, StepOutput
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.base import Backend
from drafthead.training.data.generation.prompts import write_prompts
from drafthead.training.data.generation.teacher import generated_example
from drafthead.training.data.store import Example
from drafthead.training.online.replay_buffer import cropped

_TEACHER_TOP = 20  # as many logprobs as a client may ask for, and so as CUDA graphs have
_GENERAL_ANSWER = 96  # tokens
# A request that arrives waits for one such step.
_GENERAL_CONFIG = EngineConfig(max_batch_size=8, prefill_chunk=16)


class Recorder:
    """Turns requests that finish into examples. Their owners see no difference."""

    def __init__(
        self, taps: tuple[int, ...], vocab_size: int, on_example: Callable[[Example], object]
    ) -> None:
        self._taps = taps
        self._top = min(_TEACHER_TOP, vocab_size)
        self._on_example = on_example
        self._unfinished: dict[int, tuple[Request, list[StepOutput]]] = {}

    def prepare(self, request: Request, is_wanted: bool = True) -> Request:
        """All get taps, since a prefix serves a recorded request only with its hidden states."""
        if is_wanted and not request.params.prompt_logprobs:
            self._unfinished[request.id] = request, []
            request = replace(request, params=replace(request.params, logprobs=self._top))
        return replace(request, taps=self._taps)

    def observe(self, output: StepOutput) -> StepOutput:
        """Returns the output as its request asked for it."""
        if output.request_id not in self._unfinished:
            return replace(output, hidden_states=None)
        request, outputs = self._unfinished[output.request_id]
        outputs.append(output)
        if output.is_last:
            self.drop(request.id)
        if output.completion:
            example = generated_example(request, outputs)
            if example.anchors:
                self._on_example(cropped(example))

        k = request.params.logprobs
        logprobs = None
        if k is not None and output.logprobs:
            logprobs = [
                entry._replace(top=dict(list(entry.top.items())[:k])) for entry in output.logprobs
            ]
        return replace(output, logprobs=logprobs, hidden_states=None)

    def drop(self, id: int) -> None:
        self._unfinished.pop(id, None)


class GeneralText:
    """The target's greedy answers to the openings that training starts its own prompts from.

    It has caches of its own, so it can rest between any two steps, and evicts no client's prefix.
    """

    def __init__(
        self, backend: Backend, taps: tuple[int, ...], on_example: Callable[[Example], object]
    ) -> None:
        self.num_tokens = 0  # written
        self._target = backend.target
        self._core = EngineCore(backend, None, _GENERAL_CONFIG)
        self._recorder = Recorder(taps, self._target.vocab_size, on_example)
        self._rng = random.Random()  # a restart writes other text

    @property
    def is_writing(self) -> bool:
        return bool(self._core.scheduler.unfinished)

    def _add_requests(self) -> None:
        target = self._target
        half = target.context // 2
        params = SamplingParams(min(_GENERAL_ANSWER, half), eos_ids=target.eos_ids)
        prompts = write_prompts(
            target, lambda starts: [[] for _ in starts], _GENERAL_CONFIG.max_batch_size, self._rng
        )
        for id, prompt in enumerate(prompts):
            self._core.add(self._recorder.prepare(Request(id, tuple(prompt[-half:]), params)))

    def step(self) -> None:
        if not self.is_writing:
            self._add_requests()
        for output in self._core.step():
            if output.error:
                raise output.error
            self.num_tokens += len(output.tokens)
            self._recorder.observe(output)
