"""Says which parts of an answer a grammar holds. Reasoning is free, as is text before a tool call.

Free text needs no mask. It is only searched for the few markers that end it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_TAIL = 256  # bytes of the text that are kept, and so the longest marker


class Trigger(NamedTuple):
    """A text that ends free text."""

    text: bytes
    tokens: tuple[int, ...] = ()  # which take the matcher to the end of that text
    must_be_first: bool = False


class Place(NamedTuple):
    """Where an answer stands, between two tokens."""

    is_held: bool = True
    is_reasoning: bool = False
    is_first: bool = False  # whether `tail` is all the text so far, reasoning apart
    tail: bytes = b""
    entry: tuple[int, ...] = ()  # what the matcher reads first, where free text has just ended


@dataclass(frozen=True)
class Grammar:
    matcher: LLMatcher  # at its start; requests share it, and never advance it
    vocabulary: LLTokenizer
    start: Place = Place()  # noqa: RUF009
    triggers: tuple[Trigger, ...] = ()  # without any, the matcher holds all but the reasoning
    reasoning: tuple[bytes, Trigger] | None = None  # what opens it, and what closes it

    def after(self, place: Place, token: int) -> Place:
        """Returns the place behind one more token."""
        if place.is_held and not place.is_first:
            return place
        text = place.tail + self.vocabulary.decode_bytes([token])
        num_seen = len(place.tail)
        is_first = place.is_first
        if self.reasoning:
            opening, closing = self.reasoning
            if place.is_reasoning:
                if not (self.triggers and closing.text in text):
                    entered = self._entered(closing, text, num_seen)
                    return entered or Place(False, True, tail=text[-_TAIL:])
                text, num_seen, is_first = text.partition(closing.text)[2], 0, True
            elif is_first and text.lstrip().startswith(opening):
                return Place(False, True, tail=text.partition(opening)[2])
        for trigger in self.triggers:
            if trigger.must_be_first and not (is_first and text.lstrip().startswith(trigger.text)):
                continue
            if trigger.text in text and (entered := self._entered(trigger, text, num_seen)):
                return entered
        if is_first and not text.strip():
            text = text[-1:]
        return Place(place.is_held, False, is_first and len(text) <= _TAIL, text[-_TAIL:])

    def _entered(self, trigger: Trigger, text: bytes, num_seen: int) -> Place | None:
        """Returns the held place if the newest token ends the trigger, and all of it may follow."""
        start = text.find(trigger.text, max(num_seen - len(trigger.text) + 1, 0))
        if start < 0:
            return None
        rest = text[start + len(trigger.text) :].decode(errors="replace")
        entry = [*trigger.tokens, *self.vocabulary.greedy_tokenize(rest)]
        fits = self.matcher.deep_copy().validate_tokens(entry) == len(entry)
        return Place(entry=tuple(entry)) if fits else None
