"""`EngineConfig`: how an engine drafts, batches and caches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

MAX_NODES = 512
T = TypeVar("T")


class Capture(Protocol):
    def __call__(self, work: Callable[[], T]) -> Callable[[], T]:
        """Takes repeatable work on fixed tensors, and returns what replays it."""


@dataclass(frozen=True)
class EngineConfig:
    tree_nodes: int | None = None  # with the root; None lets the tuner choose
    lookup: bool = False
    share_answers: bool = False  # lookup draws on earlier answers even in a scope without a name
    fixed_tree: bool = False  # one shape, the best by the acceptance measured in training
    acceptance: str = "match"
    max_batch_size: int = 16
    # Prompt tokens after which a decode step is due. None prefills each prompt whole, and at once.
    prefill_chunk: int | None = None
    kv_cache_tokens: int | None = None  # None sizes the KV cache from the memory
    max_idle_tokens: int | None = None  # the most that the cache keeps of requests that have ended
    capture: Capture | None = None  # with it, steps run as graphs where they can
    fused_sampling: bool = False  # by the Triton kernel
    processor_kwargs: Mapping[str, Any] | None = None  # how images are prepared, unless a call says

    @property
    def draws_on_answers(self) -> bool:
        """Whether earlier answers become drafts. Under a lossy rule, they would steer later ones."""
        return self.lookup and self.acceptance != "typical"
