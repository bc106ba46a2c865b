"""What the engine returns."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

FinishReason = Literal["stop", "length"]
Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Completion:
    text: str  # without special tokens, and cut before a stop string
    token_ids: list[int]  # the new tokens, EOS included
    # "stop": EOS or a stop string; "length": the cap, or the end of the context or of the KV cache.
    finish_reason: FinishReason
    steps: int  # target passes after the prefill
    _: KW_ONLY
    lossy: bool = False  # relaxed acceptance was on
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)  # of those, reused from another request
    # The tokens of the `prediction` that the answer repeats, and the others.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    # With `logprobs=k`, from the target's raw logits: of each token, and of the k likeliest in its
    # place.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None

    @property
    def tau(self) -> float:
        """The acceptance length: tokens for each target pass.

        The prefill and its token count in neither.
        """
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One new token of a stream."""

    index: int  # of the prompt
    token_id: int
    # What has become final: empty while a character or a possible stop string is incomplete.
    text: str
    drafted: bool  # the drafter proposed it
    completion: Completion | None  # on a prompt's last chunk


class TokenLogprobs(NamedTuple):
    chosen: float
    top: dict[int, float]  # likeliest first


# One is made for every request in every step, and a frozen one takes thrice as long to make.
@dataclass(slots=True)
class StepOutput:
    """What one target pass gave one request."""

    request_id: int
    phase: Phase
    tokens: list[int]  # none while a prefill has chunks left
    num_drafted: int = 0  # how many of the tokens, from the first, were drafts
    num_nodes: int = 0  # positions that the target computed for the draft
    logprobs: list[TokenLogprobs] | None = None
    # [tokens, taps * hidden], of the token before each of `tokens`. After a prefill, of the whole text.
    hidden_states: Tensor | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # the next ones, from the second token on
    texts: list[str] = field(default_factory=list)  # for each token, the text that it made final
    completion: Completion | None = None  # once the request has finished
    error: Exception | None = None  # this request alone has failed, and its tokens mean nothing

    @property
    def is_last(self) -> bool:
        return self.completion is not None or self.error is not None
