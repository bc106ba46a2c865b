"""Turns a call's arguments into JSON as they come. A grammar has held them to their syntax."""

import json
import re

from drafthead.inference.sampling.argument_rules import (
    GEMMA_KEY,
    GEMMA_QUOTE,
    XML_END,
    XML_KEY,
    xml_members,
    xml_texts,
)
from drafthead.inference.sampling.grammar import Schema, quoted

_IN_STRING = re.compile(r'(?:[^"\\]|\\.)+|"')
# A word counts once the character behind it shows whether it is a key.
_OUTSIDE = re.compile(rf'(?P<key>{GEMMA_KEY}):|{GEMMA_KEY}(?=[,\]}} ])|[{{}}\[\],: "]')
_XML_KEY = re.compile(XML_KEY.format("(.*?)"), re.DOTALL)
_NULLS = ("null", "None")  # Qwen's template prints the second


class Arguments:
    """Reads JSON, in which keys may be bare and strings may be in Gemma's quotes."""

    def __init__(self, parameters: Schema) -> None:
        self.is_complete = False
        self.rest = ""  # what has come but is not read, and at the end what follows the arguments
        self._parameters = parameters
        self._depth = 0
        self._in_string = False
        self._end = ""  # of the verbatim stretch that it is in, if any
        self._is_text = False  # whether that stretch is a string's characters

    def read(self, text: str) -> str:
        self.rest += text
        pieces = []
        while not self.is_complete and (piece := self._verbatim() if self._end else self._next()):
            pieces.append(piece)
        return "".join(pieces)

    def _take(self, count: int) -> str:
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _verbatim(self) -> str:
        text, is_over, behind = self.rest.partition(self._end)
        if is_over:
            self.rest, self._end = behind, ""
        else:
            places = range(max(len(text) - len(self._end), 0), len(text) + 1)
            text = self._take(next(at for at in places if self._end.startswith(text[at:])))
        if self._is_text:
            return quoted(text)[1 : None if is_over else -1]
        return text or (self._next() if is_over else "")

    def _next(self) -> str:
        if not self._in_string and self.rest.startswith(GEMMA_QUOTE):
            self._take(len(GEMMA_QUOTE))
            self._end, self._is_text = GEMMA_QUOTE, True
            return '"'
        if not (found := (_IN_STRING if self._in_string else _OUTSIDE).match(self.rest)):
            return ""
        piece = self._take(found.end())
        if piece == '"':
            self._in_string = not self._in_string
        elif not self._in_string:
            self._depth += (piece == "{") - (piece == "}")
            self.is_complete = not self._depth
            if found["key"]:
                return json.dumps(found["key"]) + ":"
        return piece


class XmlArguments(Arguments):
    """Reads <parameter> elements, whose values are bare text or else JSON."""

    def _next(self) -> str:
        if self.rest.startswith("</"):
            self.is_complete = True
            return "}" if self._depth else "{}"
        if not (found := _XML_KEY.match(self.rest)):
            return ""
        schema, _ = xml_members(self._parameters).get(found[1], ({"type": "string"}, False))
        texts, may_be_null = xml_texts(schema, self._parameters)
        value = self.rest[found.end() :]
        nulls = [word + XML_END for word in _NULLS if texts and may_be_null]
        if any(null.startswith(value) and null != value for null in nulls):
            return ""
        opening = f"{', ' if self._depth else '{'}{quoted(found[1])}: "
        self._depth = 1
        if value.startswith(tuple(nulls)):
            self.rest = value.partition(XML_END)[2]
            return opening + "null"
        self.rest, self._end, self._is_text = value, XML_END, bool(texts)
        return opening + '"' * self._is_text
