"""The examples that a learner holds. They are in memory only, and bounded in tokens."""

import random
from collections import deque
from collections.abc import Iterable
from typing import Literal

from drafthead.training.data.store import Example
from drafthead.utils.files import checksum

Origin = Literal["traffic", "general"]

MAX_PROMPT = 1536  # tokens of an example, from the prompt's end
MAX_ANSWER = 512  # and from the answer's start
TRAFFIC_TOKENS = 65536
GENERAL_TOKENS = 32768
HELD_OUT_REQUESTS = 24
HELD_OUT_ANSWER = 128  # tokens
_HELD_OUT_EVERY = 10  # prompts
_MOST_EPOCHS = 4
_GENERAL_SHARE = 0.08  # of a batch
_PROMPT_COST = 1 / 8  # of a token that gives only keys and values, against an anchor


def cropped(example: Example, max_answer: int = MAX_ANSWER) -> Example:
    """Returns a bounded copy of an example, since a view would keep the whole text alive."""
    assert example.states is not None
    first = max(example.start - MAX_PROMPT, 0)
    end = min(example.start + max_answer, len(example.tokens))
    return Example(
        example.tokens[first:end].clone(),
        example.start - first,
        example.top_ids[:max_answer].clone(),
        example.top_log_probs[:max_answer].clone(),
        example.states[first : end - 1].clone(),
    )


def is_held_out(example: Example) -> bool:
    """Decides by the prompt, so that one which comes again is never on both sides."""
    return checksum(example.tokens[: example.start]) % _HELD_OUT_EVERY == 0


def cost(examples: Iterable[Example]) -> float:
    """Returns the cost of training on the examples, in anchors."""
    return sum(example.anchors + _PROMPT_COST * example.start for example in examples)


class Window:
    """The newest examples. Each is drawn once before any is drawn again."""

    def __init__(self, max_tokens: int) -> None:
        self.examples: deque[Example] = deque()
        self.unseen: deque[Example] = deque()  # the newest of those
        self._free_tokens = max_tokens

    def add(self, example: Example) -> None:
        self.examples.append(example)
        self.unseen.append(example)
        self._free_tokens -= len(example.tokens)
        while self._free_tokens < 0:
            self._free_tokens += len(self.examples.popleft().tokens)
            if len(self.unseen) > len(self.examples):
                self.unseen.popleft()

    def draw(self, wanted: float, rng: random.Random) -> list[Example]:
        """Draws examples at a `cost` of about `wanted`, if it has as many."""
        num_seen = len(self.examples) - len(self.unseen)
        places = rng.sample(range(num_seen), num_seen)
        drawn: list[Example] = []
        while wanted > 0 and (self.unseen or places):
            drawn.append(self.unseen.popleft() if self.unseen else self.examples[places.pop()])
            wanted -= cost(drawn[-1:])
        return drawn


class Mixture:
    """Batches of traffic with some general text, for as long as the traffic has more to teach."""

    def __init__(self, batch_tokens: int) -> None:
        self.traffic = Window(TRAFFIC_TOKENS)
        self.general = Window(GENERAL_TOKENS)
        # Three batches must fit the window, even if it is all prompts.
        self._batch_cost = min(batch_tokens, TRAFFIC_TOKENS * _PROMPT_COST / 4)
        self._allowance = 0.0  # the cost that may yet be trained on
        self._rng = random.Random(0)

    def add(self, example: Example, origin: Origin) -> None:
        if origin == "general":
            self.general.add(example)
            return
        self.traffic.add(example)
        self._allowance = min(
            self._allowance + _MOST_EPOCHS * cost([example]),
            _MOST_EPOCHS * cost(self.traffic.examples),
        )

    @property
    def wants_more(self) -> bool:
        return cost(self.traffic.unseen) < 3 * self._batch_cost

    @property
    def has_batch(self) -> bool:
        is_varied = cost(self.traffic.examples) >= 3 * self._batch_cost
        return is_varied and self._allowance > 0

    def batch(self) -> list[Example]:
        general = self.general.draw(_GENERAL_SHARE * self._batch_cost, self._rng)
        traffic = self.traffic.draw((1 - _GENERAL_SHARE) * self._batch_cost, self._rng)
        self._allowance -= cost(traffic)
        return traffic + general
