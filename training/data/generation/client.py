"""Gets the target's answers from the user's own server, through the OpenAI completions API.

Prompts are rendered here, so the server's chat template, and its parsers for reasoning and tool
calls, play no part.
"""

import json
import os
import warnings
from contextlib import suppress
from enum import Enum, auto
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from drafthead.targets.chat.answers import Answers, continuation
from drafthead.targets.chat.template import Template
from drafthead.training.data.options import KEY_VARIABLE, ServerRecipe
from drafthead.utils.errors import DraftheadError

_PASSING = (408, 409, 429)  # with all of 5xx, those that OpenAI's client tries again
_BAD_REQUEST = (400, 413, 422)
_FAILED_INSIDE = 424  # stands for a reply of 200 that holds a failure with no status of its own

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
    """The forms of a request, in the order that they are tried."""

    EXTENDED = auto()  # vLLM and SGLang take token ids, and can leave special tokens in
    STANDARD = auto()
    MINIMAL = auto()  # without even the standard's penalties


class ServerDown(DraftheadError):
    """A server has failed for longer than its retries last."""


class _Refused(DraftheadError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class CompletionsClient:
    """Asks one server for completions, in the richest dialect that it accepts."""

    def __init__(
        self, url: str, recipe: ServerRecipe, template: Template, target_name: str
    ) -> None:
        self.recipe = recipe
        self.target = template.target
        self.answers = Answers(template)
        address = urlsplit(url)
        path = address.path.rstrip("/").removesuffix("/completions").removesuffix("/chat") or "/v1"
        self.url = f"{address.scheme}://{address.netloc}{path}"
        self._is_probing = False
        self._client = self._connect(dict(parse_qsl(address.query, keep_blank_values=True)))
        self._told_of_refusal = False
        self._dialect = _Dialect.EXTENDED
        self.listed_model = self._listed_model()
        self.model = recipe.model or str(self.listed_model.get("id", target_name))

    def _connect(self, query: dict[str, str]) -> openai.OpenAI:
        """Makes the client out of sight of the OPENAI_* variables, which are for another server."""
        hidden = {
            name: os.environ.pop(name) for name in {*os.environ} if name.startswith("OPENAI_")
        }
        try:
            return openai.OpenAI(
                base_url=self.url,
                api_key=os.environ.get(KEY_VARIABLE, "").strip() or "none",
                default_query=query,
                timeout=self.recipe.timeout,
                max_retries=self.recipe.retries,
                on_retry=self._warn_of_retry,
                http_client=openai.DefaultHttpxClient(
                    follow_redirects=False, event_hooks={"response": [self._judge]}
                ),
            )
        finally:
            os.environ |= hidden

    def _warn_of_retry(self, event: openai.RetryEvent) -> None:
        cause = event.status_code or "no reply"
        warnings.warn(f"{self.url} failed ({cause}); trying again", stacklevel=1)

    def _judge(self, response: Any) -> None:
        """Marks a reply so that the client tries it again if, and only if, that may help."""
        if response.status_code == 200 and response.request.method == "POST":
            response.status_code, response.extensions["cause"] = _true_status(response.read())
        is_retry = response.request.headers.get("x-stainless-retry-count") != "0"
        # Some servers meet a field that they do not know with a 500.
        if response.status_code == 500 and self._is_probing and is_retry:
            response.headers["x-should-retry"] = "false"

    def _listed_model(self) -> Json:
        """Returns what the server says of the recipe's model, or of its only one."""
        with suppress(_Refused, ValueError, KeyError, TypeError):
            listed = self._call("models")["data"]
            (entry,) = (one for one in listed if self.recipe.model in (None, one["id"]))
            return dict(entry)
        return {}

    def find_dialect(self, prompt: list[int]) -> None:
        """Tries requests until one works, so that a wrong key or model shows at once too."""
        for dialect in _Dialect:
            self._dialect = dialect
            self._is_probing = dialect is not _Dialect.MINIMAL
            try:
                self._call("completions", self._body(prompt, 1, 0, 0))
            except _Refused as refusal:
                if not (
                    self._is_probing and refusal.status in (*_BAD_REQUEST, _FAILED_INSIDE, 500)
                ):
                    raise
            else:
                self._is_probing = False
                return

    def _call(self, path: str, body: Json | None = None) -> Any:
        try:
            if body is None:
                return json.loads(self._client.get(path, cast_to=bytes))
            return json.loads(self._client.post(path, body=body, cast_to=bytes))
        except openai.APIConnectionError as error:
            cause = str(error.__cause__ or error)
        except openai.APIStatusError as error:
            status, response = error.status_code, error.response
            cause = response.extensions.get("cause") or f"{status} {response.text[:300]}"
            if (status < 500 and status not in _PASSING) or (status == 500 and self._is_probing):
                hint = f" Put its key in {KEY_VARIABLE}." if status in (401, 403) else ""
                message = f"{self.url}/{path} refused a request: {cause}.{hint}"
                raise _Refused(message, status) from error
        raise ServerDown(
            f"{self.url}/{path} keeps failing ({cause}).\n"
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

    def _gains_control_tokens(self, prompt: list[int], sent: str | list[int]) -> bool:
        """Returns whether a server that takes only text would read a user's words as markers."""
        if not isinstance(sent, str):
            return False
        added = self.target.tokenizer.added_tokens_decoder
        read = self.target.tokenize(sent, special_tokens=False)
        return sum(token in added for token in read) > sum(token in added for token in prompt)

    def checked(self, tokens: list[int]) -> list[int]:
        if not all(
            isinstance(token, int) and 0 <= token < self.target.vocab_size for token in tokens
        ):
            raise DraftheadError(
                f"{self.url} answers with tokens that {self.target.name} lacks: it is another model."
            )
        return tokens

    def _tokens(self, prompt: list[int], choice: Json, limit: int) -> list[int]:
        text = choice.get("text") or ""
        tokens = self.checked(choice.get("token_ids") or continuation(self.target, prompt, text))
        if choice.get("finish_reason") in _ENDED and not self.target.eos_ids.intersection(
            tokens[-1:]
        ):
            tokens = [*tokens, *self.answers.end_of_turn]
        return list(tokens[:limit])

    def complete(
        self, prompt: list[int], limit: int, temperature: float, seed: int, extra: Json
    ) -> Json:
        """Returns the whole reply to one request."""
        return dict(self._call("completions", self._body(prompt, limit, temperature, seed) | extra))

    def answer(
        self, prompt: list[int], limit: int, temperature: float, seed: int
    ) -> list[int] | None:
        """Returns the server's answer, or None if it refuses this one prompt, as one too long."""
        body = self._body(prompt, limit, temperature, seed)
        if self._gains_control_tokens(prompt, body["prompt"]):
            return None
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
        is_withheld = choice.get("finish_reason") in _WITHHELD
        return None if is_withheld else self._tokens(prompt, choice, limit)


def _true_status(content: bytes) -> tuple[int, str]:
    """Returns the status that a completion sent as a 200 should have, and any failure's cause."""
    try:
        reply = json.loads(content)
        if error := reply if reply.get("object") == "error" else reply.get("error"):
            details = error if isinstance(error, dict) else {"message": error}
            code = details.get("code")
            status = int(code or 0) if code in range(400, 600) else _FAILED_INSIDE
            return status, str(details.get("message", error))[:300]
        choice = reply["choices"][0]
        reason = choice.get("finish_reason")
    except (ValueError, LookupError, TypeError, AttributeError):
        return 503, "the reply is not one of the OpenAI API"
    if reason in _INTERRUPTED:
        return 503, f"the answer ended with finish_reason={reason}"
    needs_no_text = choice.get("token_ids") or reason in (*_ENDED, *_WITHHELD)
    if not isinstance(choice.get("text"), str | None if needs_no_text else str):
        return _FAILED_INSIDE, f"its reply has no text: {json.dumps(choice)[:300]}"
    return 200, ""
