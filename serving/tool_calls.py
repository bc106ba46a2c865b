"""Splits an answer's text, as it comes, into deltas of content, reasoning and tool calls."""

import secrets
from collections.abc import Iterable
from typing import Protocol

from drafthead.inference.sampling.chat_grammar import Function, Stage, Wanted
from drafthead.serving.call_arguments import Arguments, XmlArguments
from drafthead.serving.protocol import Json
from drafthead.targets.chat.dialects import REASONING_FIELDS, Dialect, around
from drafthead.targets.chat.messages import arguments_text, checked_call, function_of

# The names that response templates give their fields, and ours.
_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(REASONING_FIELDS, "reasoning_content")


class ResponseParser(Protocol):
    """Describes transformers' parser for response templates."""

    def feed(self, text: str) -> list[Json]: ...

    def finalize(self) -> tuple[Json, list[Json]]: ...


class MessageReader:
    """Takes all the text as content."""

    num_calls = 0
    is_in_call = False
    is_reasoning = False

    def read(self, text: str) -> list[Json]:
        return [{"content": text}] if text else []

    def finish(self, is_cut: bool = False) -> list[Json]:
        """Returns what was held back. `is_cut` says that a limit or a stop string ends the text."""
        return []

    def _call(self, name: str, arguments: str) -> Json:
        function = {"name": name, "arguments": arguments}
        call = {
            "index": self.num_calls,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": function,
        }
        self.num_calls += 1
        return {"tool_calls": [call]}


class ParsedMessage(MessageReader):
    """Reads by a response template, which gives a call only once it is whole.

    From where the template fails, the text comes as content.
    """

    def __init__(
        self, parser: ResponseParser, dialect: Dialect, stage: Stage, wanted: Wanted
    ) -> None:
        self.is_reasoning = stage == "reasoning"
        self._parser: ResponseParser | None = parser
        self._wanted = wanted
        self._unsent = ""  # what the parser was fed since the last delta
        self._has_open_call = False
        # By field that has begun, its trailing whitespace. A prompt may have begun the content.
        self._spaces = {"content": ""} if stage == "text" else {}
        # Whether a marker is mere text once the content has begun.
        has_end = dialect.response_template["fields"].get("content")
        self._ends_plain = wanted.schema is not None or (dialect.is_built_in and not has_end)

    @property
    def _has_content(self) -> bool:
        return "content" in self._spaces

    def read(self, text: str) -> list[Json]:
        deltas = self._parsed(None) if self._has_content and self._ends_plain else []
        return deltas + self._parsed(text)

    def finish(self, is_cut: bool = False) -> list[Json]:
        if is_cut and self._has_open_call:
            self._unsent = ""
        return self._parsed(None)

    def _parsed(self, text: str | None) -> list[Json]:
        """Feeds the parser some text, or with None takes what it holds back and retires it."""
        parser = self._parser
        if parser is None:
            return self._stripped("content", text or "")
        self._unsent += text or ""
        try:
            if text is None:
                self._parser = None
            return self._deltas(parser.finalize()[1] if text is None else parser.feed(text))
        except Exception:  # what the model wrote goes through a template's own transforms
            self._parser = None
            return self._stripped("content", self._unsent)

    def _deltas(self, events: Iterable[Json]) -> list[Json]:
        deltas: list[Json] = []
        for event in events:
            field = event["field"]
            if field in REASONING_FIELDS:
                self.is_reasoning = event["type"] != "region_close"
            if field == "tool_calls":
                self._has_open_call = event["type"] != "region_close"
            if field == "tool_calls" and event["type"] == "region_close":
                deltas += self._calls(event["value"])
                self._unsent = ""
            elif field in _TEXT_FIELDS and event["type"] != "region_open":
                deltas += self._stripped(_TEXT_FIELDS[field], event.get("text", ""))
                self._unsent = ""
        return deltas

    def _stripped(self, field: str, text: str) -> list[Json]:
        """Returns a delta without the whitespace around its field, which belongs to the template."""
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        kept = text.rstrip()
        if text:
            self._spaces[field] = text[len(kept) :]
        return [{field: kept}] if kept else []

    def _calls(self, value: Json | list[Json]) -> list[Json]:
        calls = value if isinstance(value, list) else [value]
        functions = [function_of(checked_call(call, "the answer")) for call in calls]
        deltas = []
        for function in functions:
            if self._wanted.parallel_calls or not self.num_calls:
                deltas.append(self._call(function["name"], arguments_text(function)))
        return deltas


class HeldCalls(ParsedMessage):
    """Also streams the calls that a grammar holds. A call begins once its head names a function.

    The parser's template must have no field for calls.
    """

    def __init__(
        self, parser: ResponseParser, dialect: Dialect, stage: Stage, wanted: Wanted
    ) -> None:
        super().__init__(parser, dialect, stage, wanted)
        assert dialect.syntax
        self._syntax = dialect.syntax
        self._knows_reasoning = bool(dialect.reasoning)
        self._brace = "" if dialect.syntax.arguments == "xml" else "{"  # which ends a name
        self._expect(dialect.syntax.calls)
        self._initials = {head[0] for head in self._heads}
        self._pending = ""  # what may become a head
        self._arguments: Arguments | None = None

    def _expect(self, forms: Iterable[str | None]) -> None:
        """Lists the heads that may come next, and of each the part that shows its name to be whole."""
        self._heads: dict[str, Function] = {}
        self._namings: dict[str, str] = {}
        for form in filter(None, forms):
            for function in self._wanted.functions:
                head = around(form, function.name)[0] + self._brace
                self._heads[head] = function
                self._namings[head[: form.index("NAME") + len(function.name) + 1]] = function.name

    def read(self, text: str) -> list[Json]:
        self._pending += text
        deltas = [] if self.num_calls else self._read_text()
        while self.num_calls or self._head():
            if self._arguments is None:
                if not (head := self._head()):
                    break
                deltas += self._begin_call(head)
            assert self._arguments
            if piece := self._arguments.read(self._pending):
                call = {"index": self.num_calls - 1, "function": {"arguments": piece}}
                deltas.append({"tool_calls": [call]})
            self._pending = ""
            if not self._arguments.is_complete:
                break
            self._pending, self._arguments, self.is_in_call = self._arguments.rest, None, False
        return deltas

    def finish(self, is_cut: bool = False) -> list[Json]:
        for naming, name in self._namings.items():
            if is_cut and naming in self._pending:
                self.is_in_call = True
                return [*super().finish(), self._call(name, "")]
        if self.num_calls:
            return []
        return (
            super().read("" if is_cut and self._has_opened() else self._pending) + super().finish()
        )

    def _has_opened(self) -> bool:
        """Returns whether the grammar holds the pending text as a call."""
        is_other_than_json = self._wanted.schema is not None and not self._pending.startswith("{")
        triggers = tuple(text[:-1] for text in self._syntax.triggers)  # which may fire early
        return self._wanted.must_call or is_other_than_json or self._pending.startswith(triggers)

    def _may_open(self, text: str) -> bool:
        """Returns whether the grammar would hold a call that begins here with that text."""
        if not self._has_content:
            if self.is_reasoning and self._knows_reasoning:
                return False
        elif text.startswith("{") or self._wanted.schema is not None:
            return False
        return any(head.startswith(text[: len(head)]) for head in self._heads)

    def _read_text(self) -> list[Json]:
        """Reads the pending text up to where a call may begin."""
        deltas = []
        text = self._pending
        start = 0
        for place in (place for place, one in enumerate(text) if one in self._initials):
            deltas += super().read(text[start:place])
            start = place
            if self._may_open(text[place:]):
                self._pending = text[place:]
                return deltas
        self._pending = ""
        return deltas + super().read(text[start:])

    def _head(self) -> str | None:
        """Returns the first whole head in the pending text."""
        found = [head for head in self._heads if head in self._pending] if self._pending else []
        return min(found, key=self._pending.index, default=None)

    def _begin_call(self, head: str) -> list[Json]:
        function = self._heads[head]
        self._pending = self._brace + self._pending.partition(head)[2]
        self._arguments = (Arguments if self._brace else XmlArguments)(function.parameters)
        self._expect([self._syntax.further_call])
        self.is_in_call = True
        return [*super().finish(), self._call(function.name, "")]
