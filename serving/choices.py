"""From the engine's outputs to the choices of OpenAI's responses.

A whole response is the sum of the chunks that a stream would send, so the two cannot differ.
"""

from abc import ABC, abstractmethod

from llguidance import LLTokenizer

from drafthead.inference.outputs import StepOutput, TokenLogprobs
from drafthead.inference.request import Request
from drafthead.serving.protocol import Json
from drafthead.serving.tool_calls import MessageReader

_LOWEST_LOGPROB = -9999.0  # as OpenAI's: JSON has no infinity


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _token_text(piece: bytes) -> str:
    """Part of a character is spelt as OpenAI does, which keeps different tokens apart."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _num_characters(piece: bytes) -> int:
    """Those that begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)


def _add(total: Json, chunk: Json) -> None:
    for key, value in chunk.items():
        if isinstance(value, dict):
            total[key] = total.get(key) or {}
            _add(total[key], value)
        elif isinstance(value, str | list) and total.get(key):
            total[key] += value
        elif total.get(key) is None or value is not None:
            total[key] = value


class Choice(ABC):
    def __init__(self, request: Request, pieces: LLTokenizer | None) -> None:
        """`pieces` knows the bytes of each token, for a request with logprobs."""
        self.request = request
        self.num_tokens = 0
        self.num_cached = 0
        self._pieces = pieces

    @abstractmethod
    def push(self, output: StepOutput) -> Json | None:
        """The choice in the next chunk, unless the output adds nothing that a client sees."""

    def whole(self, chunks: list[Json]) -> Json:
        total: Json = {}
        for chunk in chunks:
            _add(total, chunk)
        return total

    def _count(self, output: StepOutput) -> None:
        self.num_tokens += len(output.tokens)
        if output.completion:
            self.num_cached = output.completion.cached_tokens

    def _piece(self, token: int) -> bytes:
        assert self._pieces
        return self._pieces.decode_bytes([token])


class TextChoice(Choice):
    def __init__(
        self, request: Request, pieces: LLTokenizer | None, echo: str | None, generates: bool
    ) -> None:
        """Without `generates`, the one token that a prefill gives is dropped."""
        super().__init__(request, pieces)
        self._echo = echo  # until it is sent
        self._generates = generates
        # Nothing predicts the first token.
        self._prompt_logprobs: list[TokenLogprobs | None] = [None]
        self._offset = 0  # in the text, of the next token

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

    def _describe(self, logprobs: Json, token: int, entry: TokenLogprobs | None) -> None:
        top: Json | None = None
        if entry:
            top = {}
            for other, value in (entry.top | {token: entry.chosen}).items():
                top.setdefault(_token_text(self._piece(other)), _finite(value))
        logprobs["tokens"].append(_token_text(self._piece(token)))
        logprobs["token_logprobs"].append(_finite(entry.chosen) if entry else None)
        logprobs["top_logprobs"].append(top)
        logprobs["text_offset"].append(self._offset)

    def _describe_prompt(self, logprobs: Json, echo: str) -> None:
        """The text lacks the special tokens, and the first space, that a tokenizer adds."""
        text = echo.encode()
        place = 0
        for token, entry in zip(self.request.prompt, self._prompt_logprobs, strict=True):
            self._describe(logprobs, token, entry)
            piece = self._piece(token)
            if not text.startswith(piece, place):
                piece = piece.removeprefix(b" ")
            if text.startswith(piece, place):
                place += len(piece)
                self._offset += _num_characters(piece)
        self._offset = len(echo)

    def _describe_output(self, logprobs: Json, output: StepOutput) -> None:
        assert self._pieces and output.logprobs
        for token, entry in zip(output.tokens, output.logprobs, strict=True):
            self._describe(logprobs, token, entry)
            if not self._pieces.is_special_token(token):
                self._offset += _num_characters(self._piece(token))


class ChatChoice(Choice):
    def __init__(self, request: Request, pieces: LLTokenizer | None, reader: MessageReader) -> None:
        super().__init__(request, pieces)
        self._reader = reader

    def push(self, output: StepOutput) -> Json | None:
        if not output.tokens:
            return None
        delta: Json = {} if self.num_tokens else {"role": "assistant", "content": ""}
        self._count(output)
        parts = [part for text in output.texts for part in self._reader.read(text)]
        finish_reason: str | None = None
        if output.completion:
            parts += self._reader.finish()
            finish_reason = output.completion.finish_reason
            if finish_reason == "stop" and self._reader.num_calls:
                finish_reason = "tool_calls"
        for part in parts:
            _add(delta, part)
        logprobs = None
        if output.logprobs:
            logprobs = {"content": list(map(self._describe, output.tokens, output.logprobs))}
        if not (delta or logprobs or finish_reason):
            return None
        return {
            "index": self.request.id,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }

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
