"""The scheduler's record of a request."""

from dataclasses import dataclass, field

from drafthead.inference.batch import TokenLogprobs
from drafthead.inference.core.detokenizer import Detokenizer
from drafthead.inference.outputs import Completion, FinishReason
from drafthead.inference.request import Request


@dataclass
class Sequence:
    request: Request
    detokenizer: Detokenizer
    output: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    steps: int = 0
    num_reused: int = 0  # tokens of the prompt that another request had cached
    finish_reason: FinishReason | None = None

    @property
    def num_cached(self) -> int:
        """After its prefill, the target has read all tokens but the newest."""
        return len(self.request.prompt) + len(self.output) - 1

    def append_until_stop(self, tokens: list[int]) -> list[str]:
        """Returns, for each token that was appended, the text that it made final."""
        params = self.request.params
        texts = []
        for token in tokens:
            self.output.append(token)
            is_eos = token in params.eos_ids
            at_limit = len(self.output) >= params.max_new_tokens
            texts.append(self.detokenizer.push(None if is_eos else token, last=is_eos or at_limit))
            if is_eos or self.detokenizer.stopped:
                self.finish_reason = "stop"
            elif at_limit:
                self.finish_reason = "length"
            if self.finish_reason:
                break
        return texts

    def completion(self, lossy: bool) -> Completion | None:
        if self.finish_reason is None:
            return None
        has_logprobs = self.request.params.logprobs is not None
        return Completion(
            text=self.detokenizer.text,
            token_ids=self.output,
            finish_reason=self.finish_reason,
            steps=self.steps,
            lossy=lossy,
            prompt_tokens=len(self.request.prompt),
            cached_tokens=self.num_reused,
            logprobs=[entry.chosen for entry in self.logprobs] if has_logprobs else None,
            top_logprobs=[entry.top for entry in self.logprobs] if has_logprobs else None,
        )
