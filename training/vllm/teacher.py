"""The teacher that has vLLM run the target's layers. See docs/training.md."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from drafthead.targets.backends.base import Taps
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.tables import TablesOnlyTarget
from drafthead.training.data.generation.client import CompletionsClient, Json, ServerDown
from drafthead.training.data.generation.servers import Servers
from drafthead.training.data.generation.teacher import (
    Teacher,
    example_of,
    top_logprobs,
)
from drafthead.training.data.generation.turns import Text
from drafthead.training.data.store import Example
from drafthead.training.recipe import Recipe
from drafthead.training.vllm.launch import (
    SPARE_TOKENS,
    layer_ids,
    longest_text,
    serve_command,
    states_folder,
)
from drafthead.training.vllm.state_files import Mismatch, StateFiles, Unwritten
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location

T = TypeVar("T")
_FILE_ATTEMPTS = 3
# Lower than the local teacher's, since a request with top_k crashes vLLM 0.32's CPU build here.
_PROMPT_TEMPERATURE = 0.75
_PIECE = 512  # tokens whose logits are held at once
_CHECKED_TOP = 5
# The mean difference in their logprobs that rounding explains.
_FLOAT32_TOLERANCE = 0.02
_HALF_TOLERANCE = 0.4


class _Served(NamedTuple):
    tokens: list[int]  # of the prompt and the answer
    states: Tensor  # [len(tokens) - 1, layer ids, hidden]
    choice: Json


class VllmTeacher(Teacher):
    """Takes text and hidden states from one request, and computes the logprobs from the last state."""

    target: TablesOnlyTarget
    supports_trees = True

    def __init__(self, target: TablesOnlyTarget, recipe: Recipe, processes: int = 1) -> None:
        """Connects only once a server is needed, or `connect` is called."""
        super().__init__(target, (), longest_text(recipe, target))
        self._recipe = recipe
        self._processes = processes
        self._layer_ids = layer_ids(recipe, target)
        self._files = StateFiles(
            states_folder(recipe, target),
            (len(self._layer_ids), target.hidden_size),
            recipe.data.server.timeout,
        )
        self._fetching: dict[tuple[int, ...], AsyncResult[_Served]] = {}
        self.summary = f"its layers run in vLLM, servers: {len(recipe.data.server.url)}"

    @cached_property
    def _servers(self) -> Servers:
        template = Template(self.target, self._recipe.data.template)
        servers = Servers(self._recipe.data.server, template, self.target.name, self._processes)
        for client in servers.clients:
            self._check(client, template.prompt([{"role": "user", "content": "Hello"}]).tokens)
        return servers

    @cached_property
    def _pool(self) -> ThreadPool:
        return self._servers.pool()

    def connect(self) -> None:
        """Refuses a server that has another model or other taps."""
        self._pool  # noqa: B018

    def _check(self, client: CompletionsClient, prompt: list[int]) -> None:
        listed = client.listed_model
        wanted = PurePosixPath(Location.parse(self.target.name).repository).name
        served = str(listed.get("root") or wanted)
        if not self._recipe.data.server.model and PurePosixPath(served).name != wanted:
            raise DraftheadError(
                f"{client.url} runs {served}, and not {self.target.name}. If that is the same "
                f"model, perhaps quantized, set data.server.model={client.model}."
            )
        needed = self.max_length + SPARE_TOKENS
        if (longest := listed.get("max_model_len") or math.inf) < needed:
            cause = f"it takes {longest} tokens, and data.max_length needs {needed}"
            raise self._wrong_server(client, cause)
        _, states, choice = self._ask(
            client,
            prompt[-(self.max_length - 1) :],
            1,
            logprobs=_CHECKED_TOP,
            return_tokens_as_token_ids=True,
        )
        ours = self.target.logits(states[-1:, -1])[0].log_softmax(-1).tolist()
        try:
            (theirs,) = choice["logprobs"]["top_logprobs"]
            difference = fmean(abs(ours[int(key.split(":")[-1])] - theirs[key]) for key in theirs)
        except (LookupError, TypeError, ValueError):
            raise self._wrong_server(client, "it gives no logprobs of this vocabulary") from None
        is_exact = states.dtype == self.target.dtype == torch.float32
        if not difference <= (_FLOAT32_TOLERANCE if is_exact else _HALF_TOLERANCE):
            raise self._wrong_server(
                client,
                f"its last state does not give its own logprobs through the lm_head of "
                f"{self.target.name}, so it has another model or other taps",
            )

    def _wrong_server(self, client: CompletionsClient, cause: object) -> DraftheadError:
        command = serve_command(self._recipe, self.target)
        return DraftheadError(f"{client.url} cannot teach: {cause}. Start it with:\n{command}")

    def _ask(
        self,
        client: CompletionsClient,
        prompt: list[int],
        limit: int,
        temperature: float = 0,
        seed: int = 0,
        **extra: Any,
    ) -> _Served:
        extra["kv_transfer_params"] = {"include_output_tokens": True}
        for _ in range(_FILE_ATTEMPTS):
            reply = client.complete(prompt, limit, temperature, seed, extra)
            choice = reply["choices"][0]
            tokens = prompt + client.checked(choice.get("token_ids") or [])
            named = (reply.get("kv_transfer_params") or {}).get("hidden_states_path")
            try:
                return _Served(tokens, self._files.take(named, tokens[:-1]), choice)
            except Mismatch as error:
                raise self._wrong_server(client, error) from None
            except Unwritten as error:
                cause = str(error)
        raise ServerDown(f"{client.url} hands over no states. {cause}")

    def _fetch(
        self, prompt: list[int], limit: int, temperature: float = 0, seed: int = 0
    ) -> _Served:
        return self._servers.call(
            lambda client: self._ask(client, prompt, limit, temperature, seed)
        )

    def _until(
        self, deadline: float, job: Callable[[int], T], count: int
    ) -> Iterator[tuple[int, T]]:
        """Yields the results of numbered jobs in order. None but the first starts after the deadline."""

        def in_time(index: int) -> T | None:
            return None if index and time.monotonic() > deadline else job(index)

        for index, result in enumerate(self._pool.imap(in_time, range(count))):
            if result is not None:
                yield index, result

    def _select(self, states: Tensor, taps: Taps) -> Tensor:
        """Returns some of our taps [tokens, taps * hidden], on the target's device."""
        target = self.target

        def one(tap: int) -> Tensor:
            layer_id = min(tap, target.num_layers)
            if layer_id not in self._layer_ids:
                raise DraftheadError(
                    f"the store keeps tap {tap}, which the server is not asked for. Set "
                    "data.states=online, or choose another data.store."
                )
            state = states[:, self._layer_ids.index(layer_id)].to(target.device, target.dtype)
            return target.final_state(state) if tap == target.num_layers else state

        return torch.cat([one(tap) for tap in taps], -1)

    def _example(self, text: Text, states: Tensor) -> Example:
        pieces = states[text.start - 1 :, -1].split(_PIECE)
        ids, logprobs = top_logprobs(map(self.target.logits, pieces))
        self.on_tokens(len(ids))
        return example_of(
            text, ids, logprobs, [self._select(states, self.taps)] if self.taps else []
        )

    def proceed(
        self, starts: list[tuple[list[int], int]], rng: random.Random, deadline: float
    ) -> list[list[int]]:
        limits = [min(limit, self.max_length // 2) for _, limit in starts]
        prompts = [
            self.fit(prompt, limit) for (prompt, _), limit in zip(starts, limits, strict=True)
        ]
        seeds = [rng.getrandbits(31) for _ in starts]

        def sample(index: int) -> list[int]:
            served = self._fetch(prompts[index], limits[index], _PROMPT_TEMPERATURE, seeds[index])
            new = served.tokens[len(prompts[index]) :]
            return [token for token in new if token not in self.target.eos_ids]

        samples = dict(self._until(deadline, sample, len(starts)))
        return [samples.get(index, []) for index in range(len(starts))]

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, Example]:
        prompts = [self.fit(prompt, limit) for prompt in prompts]
        seeds = [rng.getrandbits(31) for _ in prompts]
        answers = self._until(
            deadline,
            lambda index: self._fetch(prompts[index], limit, temperature, seeds[index]),
            len(prompts),
        )
        return {
            index: self._example(Text(served.tokens, len(prompts[index])), served.states)
            for index, served in answers
        }

    def read(self, texts: Sequence[Text], deadline: float) -> list[Example]:
        examples: list[Example] = []
        read = self._until(deadline, lambda i: self._fetch(texts[i].tokens[:-1], 1), len(texts))
        for index, served in read:
            if index == len(examples):  # none may be missing before it
                examples.append(self._example(texts[index], served.states))
        return examples

    def prefetch(self, texts: Iterable[list[int]]) -> None:
        for text in texts:
            if tuple(text) not in self._fetching:
                self._fetching[tuple(text)] = self._pool.apply_async(self._fetch, (text, 1))

    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        self.prefetch(texts)
        fetched = {key: self._fetching.pop(key).get() for key in dict.fromkeys(map(tuple, texts))}
        return [self._select(fetched[tuple(text)].states, taps) for text in texts]

    def stop_generating(self) -> None:
        """Does nothing, since the server holds the KV cache."""

    def close(self) -> None:
        """Waits a moment for open requests, so that their files are deleted."""
        deadline = time.monotonic() + 5
        while self._fetching:
            self._fetching.popitem()[1].wait(max(deadline - time.monotonic(), 0))
        if pool := vars(self).pop("_pool", None):
            pool.terminate()
