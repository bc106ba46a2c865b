"""Prompts as tokens. Training and inference both render a conversation here.

A chat template is someone else's program, so nothing is assumed of it. Each conversation is also
rendered with a number beside each text, which shows what the template prints and what it loses.
"""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from drafthead.targets.chat import messages as spelling
from drafthead.targets.chat.marks import DUMPED_PART, HELLO, MARKS, Marked, calling, mark
from drafthead.targets.chat.messages import Message, Messages
from drafthead.targets.target import Prompt, Target
from drafthead.utils.errors import DraftheadError, first_line

Tools = Sequence[Mapping[str, Any]]
ArgumentForm = Literal["object", "text", "either"]

# What a rendering could not keep as it was given. Training counts rows by these.
CALLS_AS_TEXT = "tool calls written as JSON text: the chat template has no form for them"
RESULTS_AS_USER = "tool results written as the user's: the chat template has no role for them"
TEXT_BESIDE_CALLS = "text beside a tool call left out: the chat template does not print it"
TOOLS_LEFT_OUT = "tools left out: the chat template does not print them"

_PIECE = 1 << 15  # characters that are tokenized at a time to measure a long prompt
_PIECE_SLACK = 64  # tokens that a cut between two pieces may add


@dataclass(frozen=True)
class Rendering:
    text: str
    messages: list[Message]  # as the template was given them
    changes: frozenset[str]


class Template:
    """`options` are the template's own variables. Threads may share one."""

    def __init__(self, target: Target, options: Mapping[str, Any] | None = None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise DraftheadError(
                f"chat_template_kwargs must be a dict, not {type(options).__name__}."
            )
        self.target = target
        self.options = dict(options or {})
        self._argument_forms: dict[bool, ArgumentForm | None] = {}  # without tools, and with them

    def encode(
        self, prompt: Prompt, tools: Tools | None = (), continue_final_message: bool = False
    ) -> list[int]:
        """A string is a user's message where the target has a chat template, and plain text
        otherwise.
        """
        if not isinstance(tools, list | tuple | None):
            raise DraftheadError(f"tools must be a list, not {type(tools).__name__}.")
        if isinstance(prompt, str):
            tokens = self._encode_text(prompt, tools or (), continue_final_message)
        else:
            items = spelling.prompt_items(prompt)
            if len(items) > self.target.context + _PIECE:
                raise self._too_long(f"{len(items):,} tokens or messages")
            if all(isinstance(item, Integral) for item in items):
                self._refuse_chat_settings(tools, continue_final_message, "the prompt is token ids")
                tokens = [int(item) for item in items]
            else:
                tokens = self._encode_messages(items, tools or (), continue_final_message)
        if not tokens:
            raise DraftheadError("the prompt is empty.")
        size = self.target.vocab_size
        if min(tokens) < 0 or max(tokens) >= size:
            raise DraftheadError(
                f"the prompt has token ids outside 0..{size - 1}, the ids of {self.target.name}."
            )
        return tokens

    def _refuse_chat_settings(self, tools: Tools | None, continued: bool, reason: str) -> None:
        settings = {
            "tools": tools,
            "chat_template_kwargs": self.options,
            "continue_final_message": continued,
        }
        for name, value in settings.items():
            if value:
                raise DraftheadError(
                    f"{name} takes effect only through a chat template, and {reason}."
                )

    def _encode_text(self, text: str, tools: Tools, continued: bool) -> list[int]:
        if not self.target.has_template:
            self._refuse_chat_settings(tools, continued, f"{self.target.name} has none")
            return self.plain(text)
        if continued:
            raise DraftheadError(
                "continue_final_message needs messages, and the prompt is a string."
            )
        tokens = self._encode_messages([{"role": "user", "content": text}], tools, False)
        if any(special in text for special in self.target.tokenizer.all_special_tokens):
            warnings.warn(
                "a prompt has special tokens, as if a chat template had been applied. A string is a "
                "user's message and gets the template again: pass messages or token ids instead.",
                stacklevel=1,
            )
        return tokens

    def plain(self, text: str) -> list[int]:
        """Text as it stands, without the chat template."""
        self._refuse_oversized(text)
        return self.target.tokenize(text)

    def _encode_messages(self, messages: Messages, tools: Tools, continued: bool) -> list[int]:
        name = self.target.name
        if not self.target.has_template:
            raise DraftheadError(
                f"{name} has no chat template, so it takes plain text and not messages."
            )
        if unused := self.unused_options():
            raise DraftheadError(
                f"chat_template_kwargs: the chat template of {name} has no variable {unused[0]}."
            )
        rendering = self.render(messages, tools, continued=continued)
        if TOOLS_LEFT_OUT in rendering.changes:
            raise DraftheadError(
                f"the chat template of {name} does not print tools. Describe them in a message, or leave them out."
            )
        for change in rendering.changes:
            warnings.warn(change, stacklevel=1)
        self._refuse_oversized(rendering.text)
        return self.tokenize(rendering, tools, continued)

    def unused_options(self) -> list[str]:
        """Those that the template never names, and those that would steer `apply_chat_template`
        itself.
        """
        if not self.options or not self.target.has_template:
            return list(self.options)
        tokenizer = self.target.tokenizer
        reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {
            "documents"
        }
        named = tokenizer.chat_template
        source = " ".join(named.values()) if isinstance(named, Mapping) else named
        return [
            key
            for key in self.options
            if key in reserved or not re.search(rf"\b{re.escape(str(key))}\b", source)
        ]

    def _refuse_oversized(self, text: str) -> None:
        """Tokenizing takes over 100 bytes for each character, so a long text is first measured in
        pieces.
        """
        count = 0
        start = 0
        while len(text) - start > _PIECE:
            space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
            end = space if space > 0 else start + _PIECE
            count += len(self.target.tokenize(text[start:end], special_tokens=False)) - _PIECE_SLACK
            if count > self.target.context:
                raise self._too_long(f"{len(text):,} characters and more than {count} tokens")
            start = end

    def _too_long(self, size: str) -> DraftheadError:
        return DraftheadError(
            f"the prompt has {size}, which leaves no room for an answer in the context of "
            f"{self.target.name} ({self.target.context} tokens). Shorten it."
        )

    def prompt(self, messages: Messages, tools: Tools = ()) -> list[int]:
        """`encode` for training, which counts what is changed and cuts what is too long rather than
        refuse it.
        """
        return self.tokenize(self.render(messages, tools), tools)

    def tokenize(self, prompt: Rendering, tools: Tools = (), continued: bool = False) -> list[int]:
        if not self.target.has_template:
            return self.target.tokenize(prompt.text)
        if getattr(self.target.tokenizer, "sanitize_control_tokens", False):
            # Such a tokenizer reads a special token in a user's words as plain text, so it needs
            # the messages.
            settings = self._settings(tools, True, continued)
            return list(
                self.target.tokenizer.apply_chat_template(prompt.messages, **settings)["input_ids"]
            )
        # A template writes its own BOS.
        return self.target.tokenize(prompt.text, special_tokens=False)

    def render(
        self, messages: Messages, tools: Tools = (), opened: bool = True, continued: bool = False
    ) -> Rendering:
        """In the first spelling that the template prints whole. Without a template, as paragraphs.

        `opened` adds the generation prompt, and `continued` leaves the last message unfinished
        instead.
        """
        given = spelling.checked(messages)
        changes = set()
        if any(message.get("tool_calls") for message in given):
            form = self._argument_form(tools)
            if form is None:
                changes.add(CALLS_AS_TEXT)
                given = [spelling.calls_as_content(message) for message in given]
            else:
                given = [_with_arguments(message, form) for message in given]
        if not self.target.has_template:
            if tools:
                changes.add(TOOLS_LEFT_OUT)
            return Rendering("\n\n".join(map(spelling.text_of, given)), given, frozenset(changes))

        settings = self._settings(tools, opened, continued)
        try:
            spelled, lost = self._spell(given, settings)
        except DraftheadError:
            if CALLS_AS_TEXT not in changes or all(message["role"] != "tool" for message in given):
                raise
            changes.add(RESULTS_AS_USER)
            given = [
                {**message, "role": "user"} if message["role"] == "tool" else message
                for message in given
            ]
            spelled, lost = self._spell(given, settings)
        text = self._apply(spelled, settings)
        if lost:
            changes.add(TEXT_BESIDE_CALLS)
        if tools and self._try(spelled, settings | {"tools": None}) == text:
            changes.add(TOOLS_LEFT_OUT)
        return Rendering(text, spelled, frozenset(changes))

    def _settings(self, tools: Tools, opened: bool, continued: bool) -> dict[str, Any]:
        return self.options | {
            "tools": list(tools) or None,
            "add_generation_prompt": opened and not continued,
            "continue_final_message": continued,
        }

    def _apply(self, messages: Messages, settings: dict[str, Any]) -> str:
        try:
            return str(
                self.target.tokenizer.apply_chat_template(
                    list(messages), **settings | {"tokenize": False}
                )
            )
        except Exception as error:  # a template can raise whatever its expressions do
            cause = first_line(error)[:300]
            raise DraftheadError(
                f"the chat template of {self.target.name} refuses the messages: {cause}"
            ) from error

    def _try(self, messages: Messages, settings: dict[str, Any]) -> str | None:
        try:
            return self._apply(messages, settings)
        except DraftheadError:
            return None

    def _spell(
        self, messages: list[Message], settings: dict[str, Any]
    ) -> tuple[list[Message], bool]:
        """The first spelling whose texts and calls all arrive, and whether text beside a call is
        lost.
        """
        # A finished conversation is read only for its last answer, and may lack what the prompt
        # before it had.
        is_prompt = settings["add_generation_prompt"] or settings["continue_final_message"]
        first_checked = 0 if is_prompt else len(messages) - 2
        refusals = []
        losses = []
        for spelled in spelling.spellings(messages):
            marked = Marked(spelled)
            try:
                text = self._apply(marked.messages, settings)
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

    def _argument_form(self, tools: Tools) -> ArgumentForm | None:
        """How the template takes a call's arguments. None if it does not print calls."""
        if not self.target.has_template:
            return None
        if bool(tools) not in self._argument_forms:
            self._argument_forms[bool(tools)] = self._probe_calls(tools)
        return self._argument_forms[bool(tools)]

    def _probe_calls(self, tools: Tools) -> ArgumentForm | None:
        settings = self._settings(tools, False, False)

        def printed(arguments: object) -> str | None:
            for spelled in spelling.spellings([HELLO, calling(arguments)]):
                text = self._try(spelled, settings)
                if text and MARKS.search(text):
                    return "".join(text.split())
            return None

        from_object = printed({"x": mark(1)})
        from_text = printed(f'{{"x": "{mark(1)}"}}')
        if from_object is None or "{'x':" in from_object:  # Python's spelling of a dict is not JSON
            return "text" if from_text else "object" if from_object else None
        return "either" if from_text == from_object else "object"


def _with_arguments(message: Message, form: ArgumentForm) -> Message:
    if not message.get("tool_calls") or form == "either":
        return message
    convert = spelling.arguments_text if form == "text" else spelling.arguments_object
    calls = [
        spelling.with_function(call, arguments=convert(call)) for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
