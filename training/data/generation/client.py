"""Answers from the user's own server for the target, through the OpenAI completions API.

Prompts are rendered here, so the server's chat template, and its parsers for reasoning and tool
calls, play no part.
"""

import json
import os
import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from time import monotonic, sleep
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from drafthead.targets.chat.answers import Answers, continuation
from drafthead.targets.chat.template import Template
from drafthead.training.data.options import ServerRecipe
from drafthead.utils.errors import DraftheadError

KEY_VARIABLE = "DRAFTHEAD_SERVER_KEY"
_PASSING = (408, 409, 425, 429)  # with all of 5xx, worth another try
_BAD_REQUEST = (400, 413, 422)
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0

# Values of finish_reason.
_ENDED = ("stop", "eos", "eos_token")
_INTERRUPTED = ("abort", "error")
_WITHHELD = ("content_filter", "repetition")

# A server fills what a request leaves out from the model's generation_config.json. The trainer uses
# none of it.
_STANDARD_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0}
_EXTENDED_NEUTRAL = {"repetition_penalty": 1, "top_k": -1, "min_p": 0}

Json = dict[str, Any]


class _Dialect(Enum):
    """In the order that they are tried."""

    EXTENDED = auto()  # vLLM and SGLang take token ids, and can leave special tokens in
    STANDARD = auto()
    MINIMAL = auto()  # without even the standard's penalties


class _Refused(DraftheadError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Failed(Exception):
    """One attempt."""

    def __init__(self, cause: str, status: int = 503, wait: float = 0) -> None:
        super().__init__(cause)
        self.status = status
        self.wait = wait


class CompletionsClient:
    def __init__(
        self, recipe: ServerRecipe, template: Template, target_name: str, processes: int = 1
    ) -> None:
        """Tries one request, so that a wrong address, key or model shows at once."""
        self.recipe = recipe
        self.target = template.target
        self.answers = Answers(template)
        address = urlsplit(recipe.url or "")
        if address.scheme not in ("http", "https") or not address.hostname or address.username:
            raise DraftheadError(
                f"data.server.url must be like http://localhost:8000/v1, with any key in {KEY_VARIABLE}."
            )
        path = address.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.url = f"{address.scheme}://{address.netloc}{path}"
        # May hold a key, so messages leave it out.
        self._query = f"?{address.query}" if address.query else ""
        self._told_of_refusal = False
        self.threads = max(1, recipe.concurrency // processes)
        self.model = recipe.model or self._model(target_name)
        self._find_dialect(template.prompt([{"role": "user", "content": "Hello"}]))

    def _model(self, name: str) -> str:
        """The target's name, unless the server lists just one model and that under another."""
        with suppress(_Refused, KeyError, TypeError):
            served = [entry["id"] for entry in self._call("models")["data"]]
            return str(served[0]) if len(served) == 1 else name
        return name

    def _find_dialect(self, prompt: list[int]) -> None:
        for dialect in _Dialect:
            self._dialect = dialect
            is_last = dialect is _Dialect.MINIMAL
            try:
                self._call("completions", self._body(prompt, 1, 0, 0), crash_is_refusal=not is_last)
            except _Refused as refusal:
                if is_last or refusal.status not in (*_BAD_REQUEST, 200, 500):
                    raise
            else:
                return

    def _attempt(self, path: str, body: Json | None) -> Json:
        payload = None if body is None else json.dumps(body).encode()
        request = Request(
            f"{self.url}/{path}{self._query}", payload, {"Content-Type": "application/json"}
        )
        if key := os.environ.get(KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
        try:
            with urlopen(request, timeout=self.recipe.timeout) as response:
                reply: Json = json.load(response)
            if body is not None:
                _check_completion(reply)
        except HTTPError as error:
            with error:
                said = error.read(300).decode(errors="replace").strip() or error.reason
            raise _Failed(
                f"{error.code} {said}", error.code, _seconds(error.headers.get("Retry-After"))
            ) from error
        except (OSError, HTTPException) as error:
            raise _Failed(str(getattr(error, "reason", error))) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _Failed("the reply is not one of the OpenAI API") from error
        return reply

    def _call(self, path: str, body: Json | None = None, crash_is_refusal: bool = False) -> Json:
        """`crash_is_refusal` gives up at a second 500, which is how some servers meet a field they
        do not know.
        """
        crashes = 0
        for attempt in range(self.recipe.retries + 1):
            try:
                return self._attempt(path, body)
            except _Failed as error:
                failure = error
            is_last = attempt == self.recipe.retries
            if failure.status == 500:
                crashes += 1
            crashed = crash_is_refusal and failure.status == 500 and (crashes > 1 or is_last)
            if crashed or (failure.status < 500 and failure.status not in _PASSING):
                hint = f" Put its key in {KEY_VARIABLE}." if failure.status in (401, 403) else ""
                raise _Refused(
                    f"{self.url}/{path} refused a request: {failure}.{hint}", failure.status
                ) from failure
            if not is_last:
                warnings.warn(
                    f"{self.url} failed ({str(failure)[:80]}); trying again", stacklevel=1
                )
                pause = _FIRST_PAUSE * 2 ** min(attempt, 16) * random.uniform(1, 1.5)
                sleep(min(max(pause, failure.wait), _LONGEST_PAUSE))
        raise DraftheadError(
            f"{self.url}/{path} failed {self.recipe.retries + 1} times in a row ({failure}).\n"
            "What is written so far is kept: run the same command again once the server is up."
        )

    def _body(self, prompt: list[int], limit: int, temperature: float, seed: int) -> Json:
        body: Json = {
            "model": self.model,
            "max_tokens": limit,
            "temperature": temperature,
            "top_p": 1,
            "seed": seed,
        }
        if self._dialect is not _Dialect.MINIMAL:
            body |= _STANDARD_NEUTRAL
        if self._dialect is _Dialect.EXTENDED:
            return (
                body
                | _EXTENDED_NEUTRAL
                | {"prompt": prompt, "skip_special_tokens": False, "return_token_ids": True}
            )
        added = self.target.tokenize("")[:1]  # the BOS that the server will put in front again
        bare = prompt[len(added) :] if prompt[: len(added)] == added else prompt
        return body | {
            "prompt": self.target.tokenizer.decode(bare, clean_up_tokenization_spaces=False)
        }

    def _tokens(self, prompt: list[int], choice: Json, limit: int) -> list[int]:
        tokens = choice.get("token_ids") or continuation(
            self.target, prompt, choice.get("text") or ""
        )
        if not all(
            isinstance(token, int) and 0 <= token < self.target.vocab_size for token in tokens
        ):
            raise DraftheadError(
                f"{self.url} answers with tokens that {self.target.name} lacks: it is another model."
            )
        if choice.get("finish_reason") in _ENDED and not self.target.eos_ids.intersection(
            tokens[-1:]
        ):
            tokens = [*tokens, *self.answers.end_of_turn]
        return list(tokens[:limit])

    def _choice(self, body: Json) -> Json | None:
        """None if the server will not answer this one prompt, as for one that is longer than its
        context.
        """
        try:
            choice: Json = self._call("completions", body)["choices"][0]
        except _Refused as refusal:
            if refusal.status not in _BAD_REQUEST:
                raise
            if not self._told_of_refusal:
                self._told_of_refusal = True
                warnings.warn(
                    f"{refusal} The target answers such prompts in the trainer.", stacklevel=1
                )
            return None
        return None if choice.get("finish_reason") in _WITHHELD else choice

    def answer(
        self,
        prompts: Sequence[list[int]],
        limit: int,
        temperature: float,
        rng: random.Random,
        deadline: float,
    ) -> dict[int, list[int] | None]:
        """By the index of the prompt, in order, with None for a refusal.

        No request is sent after the deadline.
        """
        bodies = [self._body(prompt, limit, temperature, rng.getrandbits(31)) for prompt in prompts]
        choices: dict[int, Json | None] = {}

        def ask(index: int) -> None:
            if monotonic() < deadline:
                choices[index] = self._choice(bodies[index])

        # Unlike an executor's, this pool's threads do not hold up Ctrl-C or an error until their
        # requests end.
        with ThreadPool(max(1, min(self.threads, len(bodies)))) as pool:
            list(pool.imap_unordered(ask, range(len(bodies))))
        answers: dict[int, list[int] | None] = {}
        for index, choice in sorted(choices.items()):
            answers[index] = None if choice is None else self._tokens(prompts[index], choice, limit)
        return answers


def _check_completion(reply: Json) -> None:
    """A status of 200 does not promise an answer."""
    error = reply if reply.get("object") == "error" else reply.get("error")
    if error:
        details = error if isinstance(error, dict) else {"message": error}
        code = details.get("code")
        raise _Failed(
            str(details.get("message", error))[:300], code if isinstance(code, int) else 200
        )
    choice = reply["choices"][0]
    reason = choice.get("finish_reason")
    if reason in _INTERRUPTED:
        raise _Failed(f"the answer ended with finish_reason={reason}")
    if choice.get("text") is None:
        if not choice.get("token_ids") and reason not in (*_ENDED, *_WITHHELD):
            raise _Failed(f"its reply has no text: {json.dumps(choice)[:300]}", 200)
    elif not isinstance(choice["text"], str):
        raise TypeError("the text is no string")


def _seconds(retry_after: str | None) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return float(retry_after or 0)
    with suppress(ValueError):
        date = parsedate_to_datetime(retry_after or "")
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return 0
