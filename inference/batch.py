"""The plain data that scheduler, planner and runner hand each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

from drafthead.inference.outputs import Completion
from drafthead.inference.request import Request
from drafthead.targets.kv_cache.paged import PagePool

MAX_NODES = 512
MAX_DEPTH = 8
LOOKUP_LENGTH = 8
T = TypeVar("T")
Phase = Literal["prefill", "decode"]


class Capture(Protocol):
    def __call__(self, work: Callable[[], T]) -> Callable[[], T]:
        """Takes repeatable work on fixed tensors, and gives what replays it."""


@dataclass(frozen=True)
class EngineConfig:
    tree_nodes: int | None = None  # with the root; None lets the tuner choose
    lookup: bool = False
    acceptance: str = "match"
    max_batch_size: int = 16
    # Prompt tokens after which a decode step is due. None prefills each prompt whole, and at once.
    prefill_chunk: int | None = None
    copy_prefixes: bool = False  # from running requests; those of ended ones are always reused
    # For a tree of fixed shape: [depth, rank], the log of how often a draft of that rank was
    # accepted.
    rank_scores: Tensor | None = None
    capture: Capture | None = None  # with it, steps run as graphs where they can
    pool: PagePool | None = None  # with it, the KV cache is paged
    dense_slots: int | None = None  # the most rows times slots of a dense one; more requests wait
    fused_sampling: bool = False  # by the Triton kernel


@dataclass(frozen=True)
class Batch:
    """A chunk of one request's prefill, or a decode step of each.

    Never both: forwards stay rectangular.
    """

    phase: Phase
    requests: tuple[Request, ...]


class Builder(Enum):
    SEARCH = auto()  # decides on the host, level by level
    TOP_K = auto()  # fixed shapes, for graphs
    SAMPLED_CHAIN = auto()  # drawn from the drafter, for the ratio rule


@dataclass(frozen=True)
class Prices:
    """For the search: what work costs, in tokens that a request could have had in that time."""

    level: float = 0.02
    min_probability: float = 0  # no less likely node is looked at
    trees: list[float] | None = None  # entry n - 1 for n nodes; None takes all that the plan allows
    gain: float = 0.45  # about the probability that the best child which a level adds is right


@dataclass(frozen=True)
class DraftPlan:
    builder: Builder
    nodes: int  # with the root
    depth: int  # levels of the drafter; with 0 it is paused, and only lookup proposes
    children: int = 1  # candidates under each extended node
    width: int = 1  # nodes extended on each level
    lookup: bool = False
    prices: Prices = field(default=Prices(), compare=False)

    @classmethod
    def of(
        cls,
        builder: Builder,
        nodes: int,
        branching: bool,
        depth: int | None = None,
        lookup: bool = False,
        prices: Prices = Prices(),
    ) -> "DraftPlan":
        """A tree, or without `branching` a chain, in the usual proportions for its size."""
        if depth is None:
            depth = MAX_DEPTH if branching else nodes
        children = max(min(nodes - 1, 10), math.isqrt(nodes)) if branching else 1
        width = min(max(nodes // 3, 1), children)
        return cls(builder, nodes, min(depth, nodes - 1), children, width, lookup, prices)

    @property
    def lookup_length(self) -> int:
        """Of the one chain that lookup adds to a top-k tree."""
        return min(LOOKUP_LENGTH, self.nodes - 1) if self.lookup else 0

    @property
    def longest_path(self) -> int:
        """In a tree of fixed shapes, with the root."""
        return 1 + max(self.depth, self.lookup_length)


PLAIN = DraftPlan(Builder.TOP_K, nodes=1, depth=0)


class TokenLogprobs(NamedTuple):
    chosen: float
    top: dict[int, float]  # likeliest first


# These two are made for every request in every step, and a frozen one takes thrice as long to make.
@dataclass(slots=True)
class StepResult:
    """What one target pass gave one request, before stops and limits."""

    tokens: list[int]  # none while a prefill has chunks left
    num_drafted: int = 0  # how many of the tokens, from the first, were drafts
    num_nodes: int = 0  # positions that the target computed for the draft
    logprobs: list[TokenLogprobs] | None = None
    # [tokens, taps * hidden]: of the token before each of `tokens`; after a prefill, of the whole
    # text.
    hidden_states: Tensor | None = None
    num_prefilled: int = 0  # tokens that a prefill computed
    num_reused: int = 0  # and that it took from another request's cache
    prompt_logprobs: list[TokenLogprobs] | None = None  # of the token after each that it computed
    error: Exception | None = None  # ends this request alone


@dataclass(slots=True)
class StepOutput:
    """The part of a `StepResult` that is final."""

    request_id: int
    phase: Phase
    tokens: list[int]
    texts: list[str]  # for each token, the text that it made final
    num_drafted: int
    num_nodes: int
    logprobs: list[TokenLogprobs] | None
    hidden_states: Tensor | None
    completion: Completion | None  # once the request has finished
    # The next ones, from the prompt's second token on.
    prompt_logprobs: list[TokenLogprobs] | None = None
    error: Exception | None = None  # the request has failed, and these tokens mean nothing

    @property
    def is_last(self) -> bool:
        return self.completion is not None or self.error is not None
