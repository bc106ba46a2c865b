"""The teacher that runs the target in this process."""

import gc
import operator
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.base import Backend, Taps, TargetOutput
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.vision.images import EncodedPrompt, Images
from drafthead.training.data.generation.teacher import (
    TEACHER_TOP,
    Teacher,
    example_of,
    top_logprobs,
)
from drafthead.training.data.generation.turns import Text
from drafthead.training.data.store import Example

_PIECE = 512  # tokens whose logits are held at once


@torch.inference_mode()
def read_pieces(
    backend: Backend, tokens: list[int], start: int, taps: Taps, sequence: KVSequence | None = None
) -> Iterator[TargetOutput]:
    """Yields in pieces the states of all but the last token, and logits for `tokens[start:]`.

    It leaves out the states of the tokens that `sequence` has already.
    """
    sequence = sequence or KVSequence.alone(len(tokens))
    for first in range(start - 1, len(tokens) - 1, _PIECE):
        end = min(first + _PIECE, len(tokens) - 1)
        yield backend.prefill(sequence, tokens[:end], taps, num_logits=end - first)


def generated_example(request: Request, outputs: list[StepOutput]) -> Example:
    """Makes an example from the outputs of a request for logprobs, and perhaps for taps."""
    tokens = list(request.prompt)
    tops = []
    states: list[Tensor] = []
    for output in outputs:
        tokens += output.tokens
        tops += [entry.top for entry in output.logprobs or ()]
        if output.phase == "prefill":  # it has the states of the whole text
            states = []
        if output.hidden_states is not None:
            states.append(output.hidden_states)
    ids = torch.tensor([list(top) for top in tops])
    logprobs = torch.tensor([list(top.values()) for top in tops])
    return example_of(Text(tokens, len(request.prompt), request.images), ids, logprobs, states)


class LocalTeacher(Teacher):
    def __init__(
        self, backend: Backend, taps: tuple[int, ...], batch_size: int, max_length: int
    ) -> None:
        super().__init__(backend.target, taps, max_length)
        self.backend = backend
        self.batch_size = batch_size
        self.supports_trees = backend.supports_trees
        self.summary = f"verifies {backend.summary}"

    def _request(
        self,
        id: int,
        prompt: list[int],
        params: SamplingParams,
        rng: random.Random,
        taps: tuple[int, ...] = (),
        images: Images | None = None,
    ) -> Request:
        params = replace(params, seed=rng.getrandbits(62), eos_ids=self.target.eos_ids)
        tokens = prompt if images else self.fit(prompt, params.max_new_tokens)
        return Request(id, tuple(tokens), params, taps, images=images)

    @cached_property
    def _core(self) -> EngineCore:
        """Returns an engine without drafts, since tuned trees would make data depend on timing."""
        # Prompts share little but their beginnings, so there is no use in keeping many.
        config = EngineConfig(max_batch_size=self.batch_size, max_idle_tokens=self.max_length)
        if self.target.device.type == "cuda":
            return cuda_core(self.backend, None, config, self.max_length)
        return EngineCore(self.backend, None, config)

    def _generate(self, requests: list[Request], deadline: float) -> Iterator[StepOutput]:
        core = self._core
        try:
            for output in core.run(requests):
                yield output
                if time.monotonic() > deadline:
                    return
        finally:
            core.clear()  # with cached prefixes, a round would depend on the rounds before it

    def sample(
        self, asked: Sequence[tuple[list[int], SamplingParams]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        """Returns just the tokens that follow each prompt."""
        requests = [self._request(id, *one, rng) for id, one in enumerate(asked)]
        results: list[list[int]] = [[] for _ in asked]
        for output in self._generate(requests, deadline):
            results[output.request_id] += output.tokens
            self.on_tokens(0)
        return results

    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        params = SamplingParams(1, temperature=0.85, top_k=60)
        asked = [
            (prompt, replace(params, max_new_tokens=min(limit, self.max_length // 2)))
            for prompt, limit in starts
        ]
        eos_ids = self.target.eos_ids
        samples = self.sample(asked, rng, deadline)
        return [[token for token in sample if token not in eos_ids] for sample in samples]

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        encoded = list(map(EncodedPrompt, prompts))
        return self.answer_with_images(encoded, limit, temperature, rng, deadline)

    def answer_with_images(
        self,
        prompts: Sequence[EncodedPrompt],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        """Does `answer`, which only this teacher can for images. A prompt with any must fit."""
        params = SamplingParams(
            limit, temperature, logprobs=min(TEACHER_TOP, self.target.vocab_size)
        )
        requests = [
            self._request(id, tokens, params, rng, self.taps, images)
            for id, (tokens, images) in enumerate(prompts)
        ]
        # Where a pass pads its requests to the longest, those of like length should run together.
        by_length = sorted(requests, key=lambda request: -len(request.prompt))
        unfinished: dict[int, list[StepOutput]] = defaultdict(list)
        examples = {}
        for output in self._generate(by_length, deadline):
            id = output.request_id
            unfinished[id].append(output)
            self.on_tokens(len(output.tokens))
            if output.completion:
                examples[id] = generated_example(requests[id], unfinished.pop(id))
        for id, outputs in unfinished.items():
            examples[id] = generated_example(requests[id], outputs)
        return dict(sorted(examples.items()))

    def read(self, texts: Sequence[Text], deadline: float) -> list[Example]:
        """Does not read again what a text shares with the one before, such as a system prompt."""
        backend = self.backend
        can_rewind = backend.supports_trees and not (backend.recurrent or backend.rope_threshold)
        examples: list[Example] = []
        before: list[int] = []
        longest = max((len(text.tokens) for text in texts), default=0)
        for text in texts:
            shared = sum(takewhile(bool, map(operator.eq, before, text.tokens[: text.start - 1])))
            if text.images or not shared:  # all images have the same tokens
                shared = 0
                sequence = KVSequence.alone(longest if can_rewind else len(text.tokens))
                sequence.images = text.images and text.images.remembering()
            sequence.length = shared
            earlier = examples[-1].states if shared else None
            states = [] if earlier is None else [earlier[:shared]]
            tops = []
            for piece in read_pieces(backend, text.tokens, text.start, self.taps, sequence):
                tops.append(top_logprobs([piece.logits[0]]))
                if self.taps:
                    states.append(piece.hidden_states[0].to("cpu", torch.bfloat16))
            ids, logprobs = map(torch.cat, zip(*tops, strict=True))
            examples.append(example_of(text, ids, logprobs, states))
            before = text.tokens[:-1] if can_rewind and not text.images else []
            self.on_tokens(len(text.tokens) - text.start)
            if time.monotonic() > deadline:
                break
        return examples

    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        return self.backend.hidden_states(texts, taps)

    def prefetch(self, texts: Iterable[list[int]]) -> None:
        """Does nothing, since the target would compete with training for the device."""

    def stop_generating(self) -> None:
        if vars(self).pop("_core", None):
            gc.collect()  # an engine with graphs holds its KV cache in a reference cycle

    def close(self) -> None:
        self.stop_generating()
