"""Conversations as tokens. Where an answer begins and ends is asked of the chat template itself."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from drafthead._errors import DraftheadError
from drafthead.targets.target import Target

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_MARK = "\ue000"
_ASKED: Messages = [{"role": "user", "content": "Hello"}]
_CALL = {"type": "function", "id": "call00001", "function": {"name": "marked_function", "arguments": {"x": 1}}}


class Template:
    """`options` are the template's own variables. Without a template, messages are paragraphs of plain text."""

    def __init__(self, target: Target, options: Mapping[str, Any] | None = None) -> None:
        self.target, self.options = target, dict(options or {})

    @cached_property
    def _writes_calls(self) -> bool:
        called: Messages = [*_ASKED, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        try:
            return "marked_function" in self.target.render(called, add_generation_prompt=False)
        except DraftheadError:
            return False

    def _spelled(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if "reasoning_content" in message:  # templates know it under either name
            message = {**message, "thinking": message["reasoning_content"]}
        if "tool_calls" in message and not self._writes_calls:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
        return message

    def render(self, messages: Messages, tools: Tools = (), opened: bool = True) -> str:
        """`opened` adds the template's generation prompt."""
        spelled = [self._spelled(message) for message in messages]
        if not self.target.has_template:
            return "\n\n".join(message["content"] for message in spelled)
        options = self.options | {"tools": list(tools) or None, "add_generation_prompt": opened}
        return self.target.render(spelled, **options)

    def _tokenize(self, text: str) -> list[int]:
        return self.target.tokenize(text, special_tokens=not self.target.has_template)  # a template writes its own BOS

    def prompt(self, messages: Messages, tools: Tools = ()) -> list[int]:
        return self._tokenize(self.render(messages, tools))

    @cached_property
    def _ending(self) -> tuple[list[int], list[int]]:
        """The token that ends a turn, and what the template adds after it but the target never writes."""
        eos = self.target.tokenizer.eos_token_id
        marked = self.render([*_ASKED, {"role": "assistant", "content": _MARK}], opened=False)
        closing = self.target.tokenize(marked.partition(_MARK)[2], special_tokens=False)
        for index, token in enumerate(closing):
            if token in self.target.eos_ids or token == eos:
                return [token], closing[index + 1 :]
        return sorted(self.target.eos_ids)[:1], []

    @property
    def end_of_turn(self) -> list[int]:
        """One token, or none if the target has no EOS."""
        return self._ending[0]

    def answer(self, messages: Messages, tools: Tools = ()) -> tuple[list[int], list[int]]:
        """The generation prompt before the last message, and that message as the target would have to write it."""
        prompt, whole = self.render(messages[:-1], tools), self.render(messages, tools, opened=False)
        start = len(prompt)
        if not whole.startswith(prompt):  # the template rewrites earlier text, or opens with what it later drops
            marked = self.render([*messages[:-1], {"role": "assistant", "content": _MARK}], tools, opened=False)
            start = len(commonprefix([marked, whole]))  # noqa: RUF071
        asked = self._tokenize(prompt)
        answer = continuation(self.target, asked, whole[start:])
        if not self.target.has_template:
            return asked, answer + self.end_of_turn
        trailing = self._ending[1]
        return asked, answer[: -len(trailing)] if trailing and answer[-len(trailing) :] == trailing else answer


def continuation(target: Target, before: list[int], text: str) -> list[int]:
    """`text` as the tokens that follow others: at the start of a text, some tokenizers would add a space."""
    context = str(target.tokenizer.decode(before[-1:], clean_up_tokenization_spaces=False))
    alone, joined = (target.tokenize(context + more, special_tokens=False) for more in ("", text))
    return joined[len(alone) :] if joined[: len(alone)] == alone else target.tokenize(text, special_tokens=False)
