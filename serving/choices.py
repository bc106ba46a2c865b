"""Turns the engine's outputs into the choices of OpenAI's responses.

A whole response is the sum of the chunks that a stream would send, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from itertools import chain

from drafthead.inference.core.detokenizer import Detokenizer
from drafthead.inference.outputs import StepOutput, TokenLogprobs
from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar import vocabulary
from drafthead.serving.protocol import Json
from drafthead.serving.tool_calls import MessageReader
from drafthead.targets.target import Target

_LOWEST_LOGPROB = -9999.0  # as OpenAI's: JSON has no infinity
_TEXTS = ("content", "reasoning_content")


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _token_text(piece: bytes) -> str:
    """Returns a token's text, with part of a character spelt in bytes as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _num_characters(piece: bytes) -> int:
    """Returns the number of characters that begin in some bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


def _add(total: Json, chunk: Json) -> None:
    for key, value in chunk.items():
        if isinstance(value, dict):
            total[key] = total.get(key) or {}
            _add(total[key], value)
        elif key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in value:
                if calls and calls[-1]["index"] == call["index"]:
                    _add(calls[-1], call)
                else:
                    calls.append(call)
        elif isinstance(value, str | list) and total.get(key):
            total[key] += value
        elif total.get(key) is None or value is not None:
            total[key] = value


class Choice(ABC):
    """Builds the chunks of one choice."""

    def __init__(self, target: Target, request: Request) -> None:
        self.request = request
        self.num_tokens = 0
        self.num_cached = 0
        self.num_reasoning = 0
        self.num_predicted = 0  # tokens of the request's prediction that it repeats
        self.stop_string: str | None = None  # which has ended it
        self._target = target
        has_logprobs = request.params.logprobs is not None
        self._pieces = vocabulary(target, target.eos_ids) if has_logprobs else None

    @abstractmethod
    def push(self, output: StepOutput) -> Json | None:
        """Returns the choice of the next chunk, or None if a client would see nothing new."""

    def whole(self, chunks: list[Json]) -> Json:
        total: Json = {}
        for chunk in chunks:
            _add(total, chunk)
        return total

    def _count(self, output: StepOutput) -> None:
        self.num_tokens += len(output.tokens)
        if output.completion:
            self.num_cached = output.completion.cached_tokens
            self.num_predicted = output.completion.accepted_prediction_tokens
            if stops := self.request.params.stop:
                text = self._target.decode(output.completion.token_ids)
                found = [stop for stop in stops if stop in text]
                self.stop_string = min(found, key=text.index, default=None)

    def _piece(self, token: int) -> bytes:
        assert self._pieces
        return self._pieces.decode_bytes([token])


class TextChoice(Choice):
    """Builds a choice of /v1/completions. Without `generates`, it drops the prefill's one token."""

    def __init__(self, target: Target, request: Request, echo: str | None, generates: bool) -> None:
        super().__init__(target, request)
        self._echo = echo  # until it is sent
        self._generates = generates
        self._decode = target.decode
        # Nothing predicts the first token.
        self._prompt_logprobs: list[TokenLogprobs | None] = [None]
        self._offset = len(echo or "")  # in the text, of the next token
        # The engine's own holds back what may begin a stop string, and so gives it to later tokens.
        self._detokenizer = Detokenizer(target.decode, {}, request.prompt, stops=())

    def push(self, output: StepOutput) -> Json | None:
        self._prompt_logprobs += output.prompt_logprobs or ()
        if not output.tokens:
            return None
        finish_reason = output.completion and output.completion.finish_reason
        text = self._echo or ""
        logprobs: Json | None = None
        if self._pieces:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if self._echo is not None:
                self._describe_prompt(logprobs, self._echo)
        self._echo = None
        if self._generates:
            self._count(output)
            text += "".join(output.texts)
            if logprobs:
                self._describe_output(logprobs, output)
        else:
            finish_reason = "length"
        if not (text or logprobs or finish_reason):
            return None
        return {
            "index": self.request.id,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

    def _describe(
        self, logprobs: Json, token: int, entry: TokenLogprobs | None, offset: int
    ) -> None:
        top: Json | None = None
        if entry:
            top = {}
            for other, value in (entry.top | {token: entry.chosen}).items():
                top.setdefault(_token_text(self._piece(other)), _finite(value))
        logprobs["tokens"].append(_token_text(self._piece(token)))
        logprobs["token_logprobs"].append(_finite(entry.chosen) if entry else None)
        logprobs["top_logprobs"].append(top)
        logprobs["text_offset"].append(offset)

    def _describe_prompt(self, logprobs: Json, echo: str) -> None:
        """Adds the prompt's tokens, each at the place where the echo has its bytes.

        The echo lacks the special tokens and the first space that a tokenizer adds, and may spell
        a character otherwise. The token after such a one is looked for a little further on.
        """
        assert self._pieces
        text = echo.encode()
        place = offset = slack = 0
        for token, entry in zip(self.request.prompt, self._prompt_logprobs, strict=True):
            piece = self._piece(token)
            if not text.startswith(piece, place) and not slack:
                piece = piece.removeprefix(b" ")
            start = text.find(piece, place, place + slack + len(piece))
            if start < 0:
                self._describe(logprobs, token, entry, offset)
                if not (piece.isascii() or self._pieces.is_special_token(token)):
                    slack += 3 * len(piece)
                continue
            offset += _num_characters(text[place:start])
            self._describe(logprobs, token, entry, offset)
            offset += _num_characters(piece)
            place = start + len(piece)
            slack = 0

    def _describe_output(self, logprobs: Json, output: StepOutput) -> None:
        assert self._pieces and output.logprobs
        for token, entry in zip(output.tokens, output.logprobs, strict=True):
            is_eos = token in self.request.params.eos_ids
            is_hidden = self._pieces.is_special_token(token) and not self._decode([token])
            text = self._detokenizer.push(None if is_eos or is_hidden else token, last=is_eos)
            # The text may begin with what earlier tokens left unfinished.
            own = self._piece(token).decode(errors="ignore")
            start = len(text) - len(own) if own and text.endswith(own) else 0
            self._describe(logprobs, token, entry, self._offset + (len(text) if is_eos else start))
            self._offset += len(text)


class ChatChoice(Choice):
    """Builds a choice of /v1/chat/completions.

    With `lists_tokens`, each target pass gives a chunk, which says of each token what text it adds
    and whether it was drafted.
    """

    def __init__(
        self, target: Target, request: Request, reader: MessageReader, lists_tokens: bool = False
    ) -> None:
        super().__init__(target, request)
        self._reader = reader
        self._lists_tokens = lists_tokens

    def push(self, output: StepOutput) -> Json | None:
        if not output.tokens:
            return None
        delta: Json = {} if self.num_tokens else {"role": "assistant", "content": ""}
        self._count(output)
        parts = []  # for each token
        for text in output.texts:
            parts.append(list(self._reader.read(text)))
            self.num_reasoning += self._reader.is_reasoning
        finish_reason: str | None = None
        if output.completion:
            finish_reason = output.completion.finish_reason
            parts[-1] += self._reader.finish(finish_reason == "length" or bool(self.stop_string))
            if finish_reason == "stop" and self._reader.num_calls and not self._reader.is_in_call:
                finish_reason = "tool_calls"
        for part in chain.from_iterable(parts):
            _add(delta, part)
        logprobs = None
        if output.logprobs:
            logprobs = {"content": list(map(self._describe, output.tokens, output.logprobs))}
        if not (delta or logprobs or finish_reason or self._lists_tokens):
            return None
        chunk = {
            "index": self.request.id,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }
        if self._lists_tokens:
            chunk["tokens"] = [
                {"drafted": place < output.num_drafted}
                | {key: "".join(part.get(key, "") for part in own) for key in _TEXTS}
                for place, own in enumerate(parts)
            ]
        return chunk

    def whole(self, chunks: list[Json]) -> Json:
        total = super().whole(chunks)
        message = total["message"] = total.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return total

    def _describe(self, token: int, entry: TokenLogprobs) -> Json:
        top = [self._token(other, value) for other, value in entry.top.items()]
        return self._token(token, entry.chosen) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        piece = self._piece(token)
        return {"token": _token_text(piece), "logprob": _finite(logprob), "bytes": list(piece)}
