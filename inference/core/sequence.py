"""The engine's record of a request, and of the requests that came in one call."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from drafthead.inference.core.detokenizer import Detokenizer
from drafthead.inference.core.window_pool import WindowTable
from drafthead.inference.outputs import Completion, FinishReason, StepOutput, TokenLogprobs
from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar_state import GrammarState
from drafthead.inference.sampling.sampler import SamplingState
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.known import KnownTexts, num_repeated
from drafthead.inference.spec_decode.search import Lookup
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.target import Target


@dataclass(eq=False)
class RequestGroup:
    """The requests of one call. Groups share the batch fairly, and each has its own outputs."""

    batch_size: int | None = None  # the most of them that run at once
    waiting: deque["Sequence"] = field(default_factory=deque)
    num_running: int = 0
    outputs: deque[StepOutput] = field(default_factory=deque)  # for the caller to take
    error: BaseException | None = None  # a step has failed as a whole, and ended them all

    @property
    def is_finished(self) -> bool:
        return not (self.waiting or self.num_running)


class Sequence:
    """A request's text so far, and all that is kept for it between steps."""

    # While it runs, the KV cache manager gives it these three, on one block table.
    target_kv: KVSequence
    drafter_kv: KVSequence
    recorded: KVSequence  # the target's hidden states, for a request with taps of its own

    def __init__(
        self, request: Request, group: RequestGroup, target: Target, detokenizer: Detokenizer
    ) -> None:
        self.request = request
        self.group = group
        self.tokens = list(request.prompt)  # and the output
        self.is_prefilled = False  # whether the target has read all tokens but the newest
        self.steps = 0
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens = 0  # of the prompt, that another request had computed
        self.block_hashes: list[bytes] = []
        self.num_shared_blocks = 0  # from its first on, that other requests can find
        self.origin: bytes | None = None  # the hash of the last block that it has reused
        self.checkpoints: list[int] = []  # numbers of blocks, after which others may want to start
        self.windows: list[WindowTable] = []
        self.pending: list[Tensor] = []  # hidden states that the drafter has yet to read
        self.lookup = Lookup.empty()
        self.known: KnownTexts | None = None  # from its first token on, if it follows any
        self._logprobs: list[TokenLogprobs] = []
        self._target = target
        self._detokenizer = detokenizer

    @cached_property
    def sampling(self) -> SamplingState:
        return SamplingState(self.request, self._target.vocab_size, self._target.device)

    @cached_property
    def grammar(self) -> GrammarState | None:
        params = self.request.params
        return GrammarState(params, self._target.vocab_size) if params.grammar else None

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether its next prefill is to give the logprobs of the prompt."""
        return self.request.params.prompt_logprobs and not self.num_generated

    @property
    def prefills_alone(self) -> bool:
        """Whether its prefill needs an eager pass of its own."""
        return self.scores_prompt or self.request.images is not None

    def updated_lookup(self) -> Lookup:
        """Indexes the newest tokens, which is left until now since many steps do without."""
        ngrams = self.lookup.ngrams
        ngrams.extend(self.tokens[ngrams.size :])
        return self.lookup

    def defer(self, hidden_states: Tensor) -> None:
        """Queues hidden states [tokens, taps * hidden] for the drafter."""
        self.pending.append(hidden_states.clone())  # a view would keep its whole batch alive

    def flush_pending(self, drafter: Drafter) -> None:
        """Has the drafter read what was deferred."""
        if self.pending:
            text = self.tokens[: self.target_kv.length + 1]
            drafter.prefill(self.drafter_kv, text, torch.cat(self.pending)[None])
            self.pending = []

    def append(self, output: StepOutput, lossy: bool) -> None:
        """Takes a pass's tokens up to EOS, a stop string or the limit, and cuts `output` to match."""
        params = self.request.params
        self.steps += self.num_generated > 0
        for token in output.tokens:
            self.tokens.append(token)
            is_eos = token in params.eos_ids
            at_limit = self.num_generated >= params.max_new_tokens
            output.texts.append(
                self._detokenizer.push(None if is_eos else token, is_eos or at_limit)
            )
            if is_eos or at_limit or self._detokenizer.stopped:
                self.finish_reason = "stop" if is_eos or self._detokenizer.stopped else "length"
                break
        count = len(output.texts)
        if not count:
            return
        del output.tokens[count:]
        output.num_drafted = min(output.num_drafted, count)
        if output.logprobs:
            del output.logprobs[count:]
            self._logprobs += output.logprobs
        if output.hidden_states is not None and output.phase == "decode":
            output.hidden_states = output.hidden_states[:count]
        self.is_prefilled = True
        self.sampling.extend(output.tokens)
        if self.grammar:
            self.grammar.extend(output.tokens)
        if self.finish_reason and not output.error:
            output.completion = self._completion(self.finish_reason, lossy)

    def _completion(self, finish_reason: FinishReason, lossy: bool) -> Completion:
        has_logprobs = self.request.params.logprobs is not None
        answer = self.tokens[len(self.request.prompt) :]
        prediction = self.request.prediction
        num_predicted = num_repeated(prediction, answer) if prediction else 0
        return Completion(
            text=self._detokenizer.text,
            token_ids=answer,
            finish_reason=finish_reason,
            steps=self.steps,
            lossy=lossy,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.num_cached_tokens,
            accepted_prediction_tokens=num_predicted,
            rejected_prediction_tokens=len(prediction) - num_predicted,
            logprobs=[entry.chosen for entry in self._logprobs] if has_logprobs else None,
            top_logprobs=[entry.top for entry in self._logprobs] if has_logprobs else None,
        )
