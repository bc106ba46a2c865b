"""Splits an answer's text, as it comes, into deltas of content, reasoning and tool calls."""

import json
import secrets
from collections.abc import Iterable
from typing import Protocol

from drafthead.serving.protocol import Json
from drafthead.targets.chat.messages import arguments_text, checked_call, function_of

# The names that response templates give their fields, and ours.
_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(
    ("thinking", "reasoning", "reasoning_content"), "reasoning_content"
)


class ResponseParser(Protocol):
    """Describes transformers' parser for response templates."""

    def feed(self, text: str) -> list[Json]: ...

    def finalize(self) -> tuple[Json, list[Json]]: ...


class MessageReader:
    """Takes all the text as content."""

    num_calls = 0

    def read(self, text: str) -> list[Json]:
        return [{"content": text}] if text else []

    def finish(self) -> list[Json]:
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


class ForcedCall(MessageReader):
    """Reads what `call_grammar` allows. A call that was cut short comes as content."""

    def __init__(self) -> None:
        self._text = ""

    def read(self, text: str) -> list[Json]:
        self._text += text
        return []

    def finish(self) -> list[Json]:
        try:
            name = json.loads(self._text)["name"]
        except (ValueError, RecursionError):
            return super().read(self._text)
        arguments = self._text.partition('"arguments": ')[2].removesuffix("}")
        return [self._call(name, arguments)]


class ParsedMessage(MessageReader):
    """Reads by the tokenizer's response template.

    From where that fails, the text comes as content.
    """

    def __init__(
        self, parser: ResponseParser, may_call: bool, parallel_calls: bool, continued: bool
    ) -> None:
        self._parser = parser
        self._may_call = may_call
        self._parallel_calls = parallel_calls
        self._failed = False
        self._unsent = ""  # what the parser was fed since the last delta
        # By field that has begun, its trailing whitespace. A prompt may have begun the content.
        self._spaces = {"content": ""} if continued else {}

    def read(self, text: str) -> list[Json]:
        if self._failed:
            return super().read(text)
        self._unsent += text
        try:
            return self._deltas(self._parser.feed(text))
        except Exception:  # what the model wrote goes through a template's own transforms
            self._failed = True
            return super().read(self._unsent)

    def finish(self) -> list[Json]:
        if self._failed:
            return []
        try:
            return self._deltas(self._parser.finalize()[1])
        except Exception:
            return super().read(self._unsent)

    def _deltas(self, events: Iterable[Json]) -> list[Json]:
        deltas: list[Json] = []
        for event in events:
            field = event["field"]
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
        if not self._may_call:
            raise ValueError("no tool was offered")
        calls = value if isinstance(value, list) else [value]
        functions = [function_of(checked_call(call, "the answer")) for call in calls]
        deltas = []
        for function in functions:
            if self._parallel_calls or not self.num_calls:
                deltas.append(self._call(function["name"], arguments_text(function)))
        return deltas
