"""Spreads requests over the user's servers, and carries on with the others if one goes down."""

import random
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from time import monotonic
from typing import Self, TypeVar

from drafthead.targets.chat.template import Template
from drafthead.training.data.generation.client import CompletionsClient, ServerDown
from drafthead.training.data.options import ServerRecipe

T = TypeVar("T")


class Servers:
    def __init__(
        self, recipe: ServerRecipe, template: Template, target_name: str, processes: int = 1
    ) -> None:
        self.clients = [CompletionsClient(url, recipe, template, target_name) for url in recipe.url]
        self._threads = max(1, recipe.concurrency // processes)
        self._num_open = Counter(dict.fromkeys(self.clients, 0))  # requests, on servers that are up
        self._lock = threading.Lock()

    @classmethod
    def for_answers(
        cls, recipe: ServerRecipe, template: Template, target_name: str, processes: int = 1
    ) -> Self:
        """Connects to servers of any make, and finds the form of request that each takes."""
        servers = cls(recipe, template, target_name, processes)
        for client in servers.clients:
            client.find_dialect(template.prompt([{"role": "user", "content": "Hello"}]).tokens)
        return servers

    def pool(self) -> ThreadPool:
        """Returns a thread for each request that this process may have open.

        Unlike an executor's, they do not hold up Ctrl-C or an error until their requests end.
        """
        return ThreadPool(self._threads)

    def call(self, job: Callable[[CompletionsClient], T]) -> T:
        """Runs a job on the server that is least busy. It fails once the last server has."""
        while True:
            with self._lock:
                client = min(self._num_open, key=self._num_open.__getitem__)
                self._num_open[client] += 1
            try:
                return job(client)
            except ServerDown as error:
                with self._lock:
                    if [*self._num_open] == [client]:
                        raise
                    if self._num_open.pop(client, None):
                        cause = str(error).partition("\n")[0]
                        warnings.warn(f"{cause} The other servers take over.", stacklevel=1)
            finally:
                with self._lock:
                    if client in self._num_open:
                        self._num_open[client] -= 1

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, list[int] | None]:
        """Returns the answers by the index of their prompt, with None for a refusal.

        No request is sent after the deadline.
        """
        seeds = [rng.getrandbits(31) for _ in prompts]
        answers: dict[int, list[int] | None] = {}

        def ask(index: int) -> None:
            if monotonic() < deadline:
                answers[index] = self.call(
                    lambda client: client.answer(prompts[index], limit, temperature, seeds[index])
                )

        with self.pool() as pool:
            list(pool.imap_unordered(ask, range(len(prompts))))
        return dict(sorted(answers.items()))
