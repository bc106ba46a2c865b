"""Turns tokens into text as they come, giving out only what can no longer change."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tokenizers.decoders import ByteLevel

from drafthead.inference.request import Request
from drafthead.targets.target import Target

Decode = Callable[[Sequence[int]], str]  # leaves special tokens out
# A token's text if that is the same after any whole character, and otherwise "".
OwnText = Callable[[int], str]
_INCOMPLETE = "\ufffd"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


def own_texts(tokenizer: object, decode: Decode) -> OwnText | None:
    """Makes an `OwnText` for a byte-level decoder, which only joins its tokens' bytes."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.decoder, ByteLevel):
        return None

    @cache
    def own_text(token: int) -> str:
        text = decode([token])
        return "" if _INCOMPLETE in text else text

    return own_text


def _context(prompt: Sequence[int], decode: Decode, special: Mapping[int, str]) -> list[int]:
    """Returns the prompt's last whole character, as tokens.

    Some decoders drop the space that begins a text.
    """
    if prompt and prompt[-1] not in special:
        for length in range(1, _LONGEST_CHARACTER + 1):
            if _INCOMPLETE not in decode(prompt[-length:]):
                return list(prompt[-length:])
    return []


class Detokenizer:
    """Decodes one answer, and ends it at a stop string.

    `special` has each special token's text: shown or not, it may be part of a stop string.
    """

    def __init__(
        self,
        decode: Decode,
        special: Mapping[int, str],
        prompt: Sequence[int],
        stops: Sequence[str],
        show_special: bool = False,
        own_text: OwnText | None = None,
    ) -> None:
        self.text = ""
        self.stopped = False
        self._decode = decode
        self._own_text = own_text
        self._special = special
        self._stops = stops
        self._show_special = show_special
        # A token's text can depend on its neighbours, so new tokens are decoded behind the last
        # finished.
        self._window = _context(prompt, decode, special)
        self._num_finished = len(self._window)  # tokens of the window that are wholly read
        self._num_read = len(decode(self._window))  # characters of its text that are read
        # Its last texts that ended in U+FFFD.
        self._unsettled: deque[str] = deque(maxlen=_LONGEST_CHARACTER)
        # Characters that may begin a stop string, each with whether it is shown.
        self._held: list[tuple[str, bool]] = []

    def push(self, token: int | None, last: bool) -> str:
        """Adds a token (None for one without text), and returns the text that has become final."""
        final = self._read(token, last)
        if self._show_special and token is not None:
            final += self._special.get(token, "")
        if self._stops:
            self._held += [(character, True) for character in final]
            if token is not None and token in self._special and not self._show_special:
                self._held += [(character, False) for character in self._special[token]]
            final = self._release(last)
        self.text += final
        return final

    def _read(self, token: int | None, last: bool) -> str:
        """Returns the whole characters that a token adds."""
        if token is not None and token not in self._special:
            if self._own_text and not self._unsettled and (fresh := self._own_text(token)):
                self._window = [token]
                self._num_finished = 1
                self._num_read = len(fresh)
                return fresh
            self._window.append(token)
        elif not last:
            return ""
        decoded = self._decode(self._window)
        if last or not decoded.endswith(_INCOMPLETE):
            fresh = decoded[self._num_read :]
            self._unsettled.clear()
            if fresh:
                self._window = self._window[self._num_finished :]
                self._num_finished = len(self._window)
                self._num_read = len(self._decode(self._window))
            return fresh

        settled = decoded.rstrip(_INCOMPLETE)
        self._unsettled.append(decoded)
        if len(self._unsettled) == _LONGEST_CHARACTER:
            # A character has ended within these tokens, so the text itself holds U+FFFD. An
            # unfinished character adds one or more of them, so the shortest text is right up to its
            # last.
            settled = max(settled, min(self._unsettled, key=len)[:-1], key=len)
        fresh = settled[self._num_read :]
        self._num_read += len(fresh)
        return fresh

    def _release(self, last: bool) -> str:
        """Gives out the held text before any stop string, or before what may still become one."""
        everything = list(range(len(self._held)))
        shown = [place for place in everything if self._held[place][1]]
        hits = []
        beginnings = []
        for places in (shown, everything) if shown != everything else (shown,):
            text = "".join(self._held[place][0] for place in places)
            hits += [places[text.index(stop)] for stop in self._stops if stop in text]
            for index, place in enumerate(places):
                if not last and any(stop.startswith(text[index:]) for stop in self._stops):
                    beginnings.append(place)
                    break
        self.stopped = bool(hits)
        end = min(hits or beginnings, default=len(self._held))
        released = "".join(character for character, is_shown in self._held[:end] if is_shown)
        del self._held[:end]
        return released


def detokenizers(target: Target) -> Callable[[Request], Detokenizer]:
    """Returns what makes each request's detokenizer. They share what is known of single tokens."""
    added = getattr(target.tokenizer, "added_tokens_decoder", {})
    special = {index: token.content for index, token in added.items() if not target.decode([index])}
    own_text = own_texts(target.tokenizer, target.decode)
    # Half of a detokenizer's calls are for a single token, and a GPU waits while they run.
    decode_one = cache(lambda token: target.decode([token]))

    def decode(tokens: Sequence[int]) -> str:
        return decode_one(tokens[0]) if len(tokens) == 1 else target.decode(tokens)

    def new(request: Request) -> Detokenizer:
        params = request.params
        return Detokenizer(
            decode, special, request.prompt, params.stop, params.show_special_tokens, own_text
        )

    return new
