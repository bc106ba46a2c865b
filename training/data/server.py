"""Answers from the user's own server for the target, through the OpenAI completions API.

Prompts are rendered here, so the server's chat template, and its parsers for reasoning and tool calls, play no part.
"""

import json
import os
import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from time import monotonic, sleep
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from drafthead._errors import DraftheadError
from drafthead.targets.answers import Answers, continuation
from drafthead.targets.template import Template
from drafthead.training.data.options import ServerRecipe

KEY_VARIABLE = "DRAFTHEAD_SERVER_KEY"
_PASSING = (408, 409, 425, 429)  # with all of 5xx, worth another try
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class _Refused(DraftheadError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, recipe: ServerRecipe, template: Template, target_name: str, processes: int = 1) -> None:
        """Tries one request, so that a wrong address, key or model shows at once."""
        self.recipe, self.template, self.target = recipe, template, template.target
        self.url = (recipe.url or "").rstrip("/").removesuffix("/completions").removesuffix("/chat")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise DraftheadError(
                f"data.server.url must be like http://localhost:8000/v1, with any key in {KEY_VARIABLE}."
            )
        self.url += "" if parts.path else "/v1"
        self.threads = max(1, recipe.concurrency // processes)
        self.model = recipe.model or self._model(target_name)
        # vLLM and SGLang take token ids, and can leave special tokens in. Others take only the standard's text.
        self._extended = True
        probe = self._body(template.prompt([{"role": "user", "content": "Hello"}]), 1, 0, 0)
        try:
            self._call("completions", probe)
        except _Refused as refusal:
            if refusal.status not in (400, 422):
                raise
            self._extended = False
            self._call("completions", self._body(probe["prompt"], 1, 0, 0))

    def _model(self, name: str) -> str:
        """The target's name, unless the server lists just one model and that under another."""
        with suppress(_Refused, KeyError, TypeError):
            served = [entry["id"] for entry in self._call("models")["data"]]
            return str(served[0]) if len(served) == 1 else name
        return name

    def _attempt(self, path: str, body: dict[str, Any] | None) -> Any:
        payload = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.url}/{path}", payload, {"Content-Type": "application/json"})
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
        with urlopen(request, timeout=self.recipe.timeout) as response:
            reply = json.load(response)
        if body is not None and not isinstance(reply["choices"][0]["text"], str):
            raise TypeError("no text")
        return reply

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        for attempt in range(self.recipe.retries + 1):
            pause = _FIRST_PAUSE * 2 ** min(attempt, 16) * random.uniform(1, 1.5)
            try:
                return self._attempt(path, body)
            except HTTPError as error:
                with error:
                    cause = f"{error.code} {error.read(300).decode(errors='replace').strip() or error.reason}"
                if error.code < 500 and error.code not in _PASSING:
                    hint = f" Put its key in {KEY_VARIABLE}." if error.code in (401, 403) else ""
                    raise _Refused(f"{self.url}/{path} refused a request: {cause}.{hint}", error.code) from error
                with suppress(ValueError):
                    pause = max(pause, float(error.headers.get("Retry-After", 0)))
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error))
            except (ValueError, LookupError, TypeError):
                cause = "the reply is not one of the OpenAI API"
            if attempt < self.recipe.retries:
                warnings.warn(f"{self.url} failed ({cause[:80]}); trying again", stacklevel=1)  # once for each cause
                sleep(min(pause, _LONGEST_PAUSE))
        raise DraftheadError(
            f"{self.url}/{path} failed {self.recipe.retries + 1} times in a row ({cause}).\n"
            "What is written so far is kept: run the same command again once the server is up."
        )

    def _body(self, prompt: list[int], limit: int, temperature: float, seed: int) -> dict[str, Any]:
        body = {"model": self.model, "max_tokens": limit, "temperature": temperature, "top_p": 1, "seed": seed}
        if self._extended:
            return body | {"prompt": prompt, "skip_special_tokens": False, "return_token_ids": True}
        added = self.target.tokenize("")[:1]  # the BOS that the server will put in front again
        bare = prompt[len(added) :] if prompt[: len(added)] == added else prompt
        return body | {"prompt": self.target.tokenizer.decode(bare, clean_up_tokenization_spaces=False)}

    def _tokens(self, prompt: list[int], choice: dict[str, Any], limit: int) -> list[int]:
        tokens = choice.get("token_ids") or continuation(self.target, prompt, choice["text"])
        if not all(isinstance(token, int) and 0 <= token < self.target.vocab_size for token in tokens):
            raise DraftheadError(f"{self.url} answers with tokens that {self.target.name} lacks: it is another model.")
        if choice.get("finish_reason") == "stop" and not self.target.eos_ids.intersection(tokens[-1:]):
            tokens = [*tokens, *Answers(self.template).end_of_turn]
        return list(tokens[:limit])

    def answer(
        self, prompts: Sequence[list[int]], limit: int, temperature: float, rng: random.Random, deadline: float
    ) -> dict[int, list[int]]:
        """By the index of the prompt, in order. None is sent after the deadline."""

        def ask(job: tuple[int, dict[str, Any]]) -> tuple[int, Any]:
            return job[0], self._call("completions", job[1]) if monotonic() < deadline else None

        bodies = [self._body(prompt, limit, temperature, rng.getrandbits(31)) for prompt in prompts]
        # Unlike an executor's, this pool's threads do not hold up Ctrl-C or an error until their requests end.
        with ThreadPool(max(1, min(self.threads, len(bodies)))) as pool:
            replies = dict(pool.imap_unordered(ask, enumerate(bodies)))
        answered = [index for index in sorted(replies) if replies[index]]
        return {index: self._tokens(prompts[index], replies[index]["choices"][0], limit) for index in answered}
