"""What the engine returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    text: str  # without special tokens, and cut before a stop string
    token_ids: list[int]  # the new tokens, EOS included
    finish_reason: FinishReason  # "stop": EOS or a stop string; "length": the token cap or the end of the context
    steps: int  # target passes after the prompt's
    lossy: bool = field(default=False, kw_only=True)  # relaxed acceptance was on

    @property
    def tau(self) -> float:
        """Tokens for each target pass. The first token comes from the prompt's pass and counts in neither."""
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One new token of a stream."""

    index: int  # of the prompt
    token_id: int
    text: str  # what has become final: empty while a character or a possible stop string is incomplete
    drafted: bool  # the drafter proposed it
    completion: Completion | None  # on a prompt's last chunk
