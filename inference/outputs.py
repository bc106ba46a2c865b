"""What the engine returns."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    text: str  # without special tokens, and cut before a stop string
    token_ids: list[int]  # the new tokens, EOS included
    # "stop": EOS or a stop string; "length": the cap or the context's end.
    finish_reason: FinishReason
    steps: int  # target passes after the prefill
    _: KW_ONLY
    lossy: bool = False  # relaxed acceptance was on
    prompt_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)  # of those, reused from another request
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
