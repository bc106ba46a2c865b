"""Puts numbers into messages, to see where a chat template prints them and whether it does."""

import re

from drafthead.targets.chat.messages import (
    Message,
    function_of,
    texts_of,
    with_function,
    with_texts,
)

HELLO: Message = {"role": "user", "content": "Hello"}
_STEM = "8350917"  # marks are digits, which survive escaping and changes of case
MARKS = re.compile(_STEM + r"\d{8}")
DUMPED_PART = re.compile(r"""["']text["']: ?["']""" + _STEM)


def mark(number: int) -> str:
    return f"{_STEM}{number:08d}"


def calling(arguments: object) -> Message:
    """Returns an answer that is one tool call, for probing a template."""
    call = {
        "type": "function",
        "id": "call00001",
        "function": {"name": f"f{mark(0)}", "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class Marked:
    """Holds a conversation with a mark on each side of each text, and one in each call."""

    def __init__(self, messages: list[Message]) -> None:
        # The message's index, what is marked, and the mark.
        self.required: list[tuple[int, str, str]] = []
        self.optional: list[str] = []
        self._count = 0
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def _next(self) -> str:
        self._count += 1
        return mark(self._count)

    def _message(self, index: int, message: Message) -> Message:
        texts = [
            self._text(index, message, text) if text.strip() else text for text in texts_of(message)
        ]
        message = with_texts(message, texts)
        if message.get("tool_calls"):
            message = {
                **message,
                "tool_calls": [self._call(index, call) for call in message["tool_calls"]],
            }
        return message

    def _text(self, index: int, message: Message, text: str) -> str:
        before = self._next()
        after = self._next()
        what = f"the text of message {index} ({message['role']})"
        if message.get("tool_calls"):  # many formats have no place for it
            self.optional.append(after)
        else:
            self.required.append((index, what, after))
        # An answer may begin with reasoning, which templates strip on purpose.
        if message["role"] != "assistant":
            self.required.append((index, what, before))
        return before + text + after

    def _call(self, index: int, call: Message) -> Message:
        number = self._next()
        function = function_of(call)
        self.required.append((index, f"the call to {function['name']} in message {index}", number))
        arguments = (
            f'{{"x": "{number}"}}' if isinstance(function.get("arguments"), str) else {"x": number}
        )
        return with_function(call, name=function["name"] + number, arguments=arguments)
