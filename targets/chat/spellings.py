"""Finds the spelling of a conversation that a chat template prints whole.

A chat template is someone else's program, so nothing is assumed of it. Each conversation is also
rendered with a number beside each text, which shows what the template prints and what it loses.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from drafthead.targets.chat.control_tokens import template_source, unescaped
from drafthead.targets.chat.marks import DUMPED_PART, HELLO, MARKS, Marked, calling, mark
from drafthead.targets.chat.messages import (
    Message,
    Messages,
    arguments_object,
    arguments_text,
    function_of,
    has_data,
    joined_content,
    other_keys,
    pictures_of,
    text_of,
    with_function,
)
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

ArgumentForm = Literal["object", "text", "either"]


@dataclass(frozen=True)
class Renderer:
    """Runs the target's chat template with one set of keywords for `apply_chat_template`."""

    target: Target
    settings: Mapping[str, Any]

    def apply(self, messages: Messages) -> str:
        settings = {**self.settings, "tokenize": False}
        try:
            return str(self.target.tokenizer.apply_chat_template(list(messages), **settings))
        except Exception as error:  # a template can raise whatever its expressions do
            cause = unescaped(first_line(error))[:300]
            raise DraftheadError(
                f"the chat template of {self.target.name} refuses the messages: {cause}"
            ) from error

    def try_apply(self, messages: Messages) -> str | None:
        try:
            return self.apply(messages)
        except DraftheadError:
            return None

    def spell(self, messages: list[Message]) -> tuple[list[Message], bool]:
        """Returns the first spelling that arrives whole, and whether text beside a call is lost."""
        # A finished conversation is read only for its last answer, and may lack what the prompt
        # before it had.
        settings = self.settings
        is_prompt = settings["add_generation_prompt"] or settings["continue_final_message"]
        first_checked = 0 if is_prompt else len(messages) - 2
        refusals = []
        losses = []
        for spelled in _spellings(messages):
            marked = Marked(spelled)
            try:
                text = self.apply(marked.messages)
            except DraftheadError as refusal:
                refusals.append(refusal)
                continue
            if DUMPED_PART.search(text):  # the template prints a list of parts as Python would
                continue
            found = set(MARKS.findall(text))
            lost = [
                what
                for index, what, number in marked.required
                if index >= first_checked and number not in found
            ]
            if not lost and is_prompt:
                lost = self._unprinted_field(marked.messages, text)
            if not lost:
                return spelled, not found.issuperset(marked.optional)
            if found:
                losses.append(lost)
        if refusals and not losses:
            raise refusals[0]
        what = min(losses, key=len)[0] if losses else "the messages' text"
        raise DraftheadError(
            f"the chat template of {self.target.name} leaves out {what}, so the model cannot see it."
        )

    def _unprinted_field(self, messages: list[Message], text: str) -> list[str]:
        """Names the first field that cannot be marked, and without which the text is the same."""
        fields = {
            (message["role"], key): index
            for index, message in enumerate(messages)
            for key in other_keys(message) + ["content"] * has_data(message)
        }
        source = template_source(self.target.tokenizer)
        for (role, key), index in fields.items():
            others = {name: value for name, value in messages[index].items() if name != key}
            without = [*messages[:index], {"content": ""} | others, *messages[index + 1 :]]
            if str(key) not in source or self.try_apply(without) == text:
                return [f'"{key!s:.100}" of message {index} ({role})']
        return []

    def argument_form(self) -> ArgumentForm | None:
        """Returns how the template takes a call's arguments, or None if it does not print calls."""

        def printed(arguments: object) -> str | None:
            for spelled in _spellings([HELLO, calling(arguments)]):
                text = self.try_apply(spelled)
                if text and MARKS.search(text):
                    return "".join(text.split())
            return None

        from_object = printed({"x": mark(1)})
        from_text = printed(f'{{"x": "{mark(1)}"}}')
        if from_object is None or "{'x':" in from_object:  # Python's spelling of a dict is not JSON
            return "text" if from_text else "object" if from_object else None
        return "either" if from_text == from_object else "object"


def with_arguments(message: Message, form: ArgumentForm) -> Message:
    if not message.get("tool_calls") or form == "either":
        return message
    convert = arguments_text if form == "text" else arguments_object
    calls = [with_function(call, arguments=convert(call)) for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields ways to say the same conversation. The first is the caller's own."""
    yield messages
    tried = [messages]
    for calls in messages, _with_call_ids(messages):
        for spell in _as_given, _as_text, _as_parts, _as_text_or_nothing, _as_system:
            spelled = [spell(message) for message in calls]
            if spelled not in tried:
                tried.append(spelled)
                yield spelled


def _as_given(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls" or value}


def _as_text(message: Message) -> Message:
    return {**_as_given(message), "content": joined_content(message)}


def _as_parts(message: Message) -> Message:
    if pictures_of([message]):
        return _as_given(message)
    return {**_as_given(message), "content": [{"type": "text", "text": text_of(message)}]}


def _as_text_or_nothing(message: Message) -> Message:
    spelled = dict(_as_text(message))
    if message.get("tool_calls") and not spelled["content"]:
        del spelled["content"]
    return spelled


def _as_system(message: Message) -> Message:
    role = "system" if message["role"] == "developer" else message["role"]
    return {**_as_text(message), "role": role}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Gives each call and its result an id of nine letters and digits, the strictest form."""
    result: list[Message] = []
    # Calls without a result yet, with the ids that they came with.
    waiting: list[tuple[object, Message]] = []
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            waiting = []
            for call in message["tool_calls"]:
                count += 1
                function = {key: function_of(call).get(key) for key in ("name", "arguments")}
                waiting.append(
                    (
                        call.get("id"),
                        {"id": f"call{count:05d}", "type": "function", "function": function},
                    )
                )
            message = {**message, "tool_calls": [call for _, call in waiting]}
        elif message["role"] == "tool" and waiting:
            old_ids = [old_id for old_id, _ in waiting]
            wanted = message.get("tool_call_id")
            _, call = waiting.pop(old_ids.index(wanted) if wanted in old_ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result
