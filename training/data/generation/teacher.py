"""Has the target generate examples, and keeps the hidden states and logprobs that it computes."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core
from drafthead.inference.outputs import StepOutput
from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.backends.base import Backend, Taps, TargetOutput
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.training.data.generation.turns import Text, fit_prompt
from drafthead.training.data.store import Example

TEACHER_TOP = 32  # the target's distribution is kept as this many likeliest tokens
_PIECE = 512  # tokens whose logits are held at once


@torch.inference_mode()
def read_pieces(
    backend: Backend, tokens: list[int], start: int, taps: Taps
) -> Iterator[TargetOutput]:
    """Yields in pieces the states of all but the last token, and logits for `tokens[start:]`."""
    sequence = KVSequence.alone(len(tokens))
    for first in range(start - 1, len(tokens) - 1, _PIECE):
        end = min(first + _PIECE, len(tokens) - 1)
        yield backend.prefill(sequence, tokens[:end], taps, num_logits=end - first)


def _example(text: Text, top_ids: Tensor, top_logprobs: Tensor, states: list[Tensor]) -> Example:
    # bfloat16, because a residual stream can exceed float16's range.
    kept = torch.cat(states).to("cpu", torch.bfloat16) if states else None
    return Example(
        torch.tensor(text.tokens), text.start, top_ids.cpu().int(), top_logprobs.cpu().half(), kept
    )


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
    top_ids = torch.tensor([list(top) for top in tops])
    top_logprobs = torch.tensor([list(top.values()) for top in tops])
    return _example(Text(tokens, len(request.prompt)), top_ids, top_logprobs, states)


class Teacher:
    """Runs the target to make examples, with its hidden states at `taps` if there are any.

    Work stops at a deadline on `time.monotonic`, and what is done by then is kept.
    """

    def __init__(
        self, backend: Backend, taps: tuple[int, ...], batch_size: int, max_length: int
    ) -> None:
        self.backend = backend
        self.target = backend.target
        self.taps = taps
        self.batch_size = batch_size
        self.max_length = max_length
        self.on_tokens: Callable[[int], object] = lambda count: None
        self.counts: Counter[str] = Counter()  # what was dropped or cut, by reason
        self._top = min(TEACHER_TOP, self.target.vocab_size)

    def fit(self, prompt: list[int], limit: int) -> list[int]:
        """Cuts the start off a prompt that would leave no room for `limit` tokens."""
        return fit_prompt(prompt, self.max_length - limit, self.counts)

    def _request(
        self,
        id: int,
        prompt: list[int],
        params: SamplingParams,
        rng: random.Random,
        taps: tuple[int, ...] = (),
    ) -> Request:
        params = replace(params, seed=rng.getrandbits(62), eos_ids=self.target.eos_ids)
        return Request(id, tuple(self.fit(prompt, params.max_new_tokens)), params, taps)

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

    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        """Samples a continuation of each start, without EOS."""
        requests = []
        for id, (prompt, limit) in enumerate(starts):
            params = SamplingParams(min(limit, self.max_length // 2), temperature=0.85, top_k=60)
            requests.append(self._request(id, prompt, params, rng))
        eos_ids = self.target.eos_ids
        results: list[list[int]] = [[] for _ in starts]
        for output in self._generate(requests, deadline):
            results[output.request_id] += [token for token in output.tokens if token not in eos_ids]
            self.on_tokens(0)
        return results

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        """Answers the prompts, and returns the examples by the index of their prompt.

        A prompt that the deadline leaves unread gives nothing.
        """
        params = SamplingParams(limit, temperature, logprobs=self._top)
        requests = [
            self._request(id, prompt, params, rng, self.taps) for id, prompt in enumerate(prompts)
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
        """Makes examples of texts as they stand, with the target's logprobs for each answer."""
        examples = []
        for text in texts:
            tops = []
            states = []
            for piece in read_pieces(self.backend, text.tokens, text.start, self.taps):
                tops += [
                    part.float().log_softmax(-1).topk(self._top)
                    for part in piece.logits[0].split(128)
                ]
                states.append(piece.hidden_states[0])
            top_ids = torch.cat([top.indices for top in tops])
            top_logprobs = torch.cat([top.values for top in tops])
            examples.append(_example(text, top_ids, top_logprobs, states if self.taps else []))
            self.on_tokens(len(text.tokens) - text.start)
            if time.monotonic() > deadline:
                break
        return examples
