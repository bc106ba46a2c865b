"""Collects a learner's examples: served requests, and general text that the target writes."""

import random
from collections.abc import Callable
from dataclasses import replace

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.sequence import RequestGroup
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.base import Backend
from drafthead.training.data.generation.local_teacher import generated_example
from drafthead.training.data.generation.prompts import write_prompts
from drafthead.training.data.store import Example
from drafthead.training.online.replay_buffer import cropped

_TEACHER_TOP = 20  # as many logprobs as a client may ask for, and so as CUDA graphs have
_GENERAL_ANSWER = 96  # tokens
# A request that arrives waits for one such step.
_GENERAL_CONFIG = EngineConfig(max_batch_size=8, prefill_chunk=16, kv_cache_tokens=2048)


class Recording:
    """Turns one request into an example once it finishes. Its owner sees no difference."""

    def __init__(
        self,
        request: Request,
        taps: tuple[int, ...],
        vocab_size: int,
        on_example: Callable[[Example], object] | None,
    ) -> None:
        """Adds taps and logprobs to a request.

        Without `on_example` it adds only taps, so that its prefix can serve a recorded request.
        """
        self._asked = request
        self._on_example = None if request.params.prompt_logprobs else on_example
        self._outputs: list[StepOutput] = []
        params = request.params
        if self._on_example:
            params = replace(params, logprobs=min(_TEACHER_TOP, vocab_size))
        self.request = replace(request, params=params, taps=taps)  # for the engine to run

    def observe(self, output: StepOutput) -> StepOutput:
        """Returns the output as its request asked for it."""
        if self._on_example is None:
            return replace(output, hidden_states=None)
        request = self._asked
        self._outputs.append(output)
        if output.completion:
            example = generated_example(request, self._outputs)
            self._outputs = []
            if example.anchors:
                self._on_example(cropped(example))

        k = request.params.logprobs
        logprobs = None
        if k is not None and output.logprobs:
            logprobs = [
                entry._replace(top=dict(list(entry.top.items())[:k])) for entry in output.logprobs
            ]
        return replace(output, logprobs=logprobs, hidden_states=None)


class GeneralText:
    """Has the target answer the openings that training starts its own prompts from.

    It has a KV cache of its own, so it can rest between any two steps, and evicts no client's prefix.
    """

    def __init__(
        self, backend: Backend, taps: tuple[int, ...], on_example: Callable[[Example], object]
    ) -> None:
        self.num_tokens = 0  # written
        self._target = backend.target
        self._core = EngineCore(backend, None, _GENERAL_CONFIG)
        self._taps = taps
        self._on_example = on_example
        self._group = RequestGroup()
        self._recordings: list[Recording] = []
        self._rng = random.Random()  # a restart writes other text

    @property
    def is_writing(self) -> bool:
        return not self._group.is_finished

    def _add_requests(self) -> None:
        target = self._target
        half = min(target.context, self._core.kv_cache_manager.max_length) // 2
        params = SamplingParams(min(_GENERAL_ANSWER, half), eos_ids=target.eos_ids)
        prompts = write_prompts(
            target, lambda starts: [[] for _ in starts], _GENERAL_CONFIG.max_batch_size, self._rng
        )
        requests = [Request(id, tuple(prompt[-half:]), params) for id, prompt in enumerate(prompts)]
        self._recordings = [
            Recording(request, self._taps, target.vocab_size, self._on_example)
            for request in requests
        ]
        self._group = self._core.add(recording.request for recording in self._recordings)

    def step(self) -> None:
        if not self.is_writing:
            self._add_requests()
        self._core.step()
        while self._group.outputs:
            output = self._group.outputs.popleft()
            if output.error:
                raise output.error
            self.num_tokens += len(output.tokens)
            self._recordings[output.request_id].observe(output)
