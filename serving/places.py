"""Counts the places that requests hold in the queue. Each API key has a queue of its own."""

from collections import Counter
from collections.abc import Callable

from drafthead.serving.protocol import MAX_BODY_BYTES, MAX_CHOICES, MAX_QUEUE, ApiError

Release = Callable[[int], None]  # gives back the places of so many choices


class Places:
    def __init__(self) -> None:
        self.num_choices = 0  # that run or wait
        self._taken: Counter[int] = Counter()  # by key

    def take(self, key: int, num_choices: int, body_bytes: int) -> Release:
        """Takes a place for each choice. A body with large images holds more, until its last ends."""
        if num_choices > MAX_CHOICES:
            problem = f"a request may have at most {MAX_CHOICES} choices: n for each prompt."
            raise ApiError(400, problem, "n")
        for_body = (body_bytes - 1) // MAX_BODY_BYTES
        if self._taken[key] + num_choices + for_body > MAX_QUEUE:
            problem = f"the queue holds at most {MAX_QUEUE} choices. Try again later."
            raise ApiError(429, problem, code="queue_full")
        self._taken[key] += num_choices + for_body
        self.num_choices += num_choices

        def release(count: int) -> None:
            nonlocal num_choices
            num_choices -= count
            self.num_choices -= count
            self._taken[key] -= count + (for_body if count and not num_choices else 0)

        return release
