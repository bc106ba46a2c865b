"""Turns prompts into tokens. Training and inference both render a conversation here."""

import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from drafthead.targets.chat.control_tokens import control_tokens, template_source
from drafthead.targets.chat.encodings import PIXEL_KEYS, prompt_items
from drafthead.targets.chat.marks import HELLO, calling
from drafthead.targets.chat.messages import (
    Message,
    Messages,
    calls_as_content,
    check_size,
    checked,
    pictures_of,
    text_of,
    texts_of,
    with_texts,
)
from drafthead.targets.chat.spellings import ArgumentForm, Renderer, with_arguments
from drafthead.targets.target import Prompt, Target
from drafthead.targets.vision.images import EncodedPrompt
from drafthead.targets.vision.pictures import Picture
from drafthead.targets.vision.vision import vision_of
from drafthead.utils.errors import DraftheadError

Tools = Sequence[Mapping[str, Any]]

# What a rendering could not keep as it was given. Training counts rows by these.
CALLS_AS_TEXT = "tool calls written as JSON text: the chat template has no form for them"
RESULTS_AS_USER = "tool results written as the user's: the chat template has no role for them"
TEXT_BESIDE_CALLS = "text beside a tool call left out: the chat template does not print it"
TOOLS_LEFT_OUT = "tools left out: the chat template does not print them"

_PIECE = 1 << 15  # characters that are tokenized at a time to measure a long prompt
_PIECE_SLACK = 64  # tokens that a cut between two pieces may add
_NAMES_OWN_MARKER = re.compile("think|thought|reason|tool_call", re.IGNORECASE)


class PromptTooLong(DraftheadError):
    """A prompt that was refused by its size alone."""


@dataclass(frozen=True)
class Rendering:
    text: str  # in which the control tokens that users wrote are escaped
    changes: frozenset[str]
    pictures: Sequence[Picture] = ()  # one for each of the text's image markers


class Template:
    """Encodes prompts through a target's chat template. Threads may share one.

    `options` are the template's own variables, and `processor_kwargs` say how to prepare images.
    """

    def __init__(
        self,
        target: Target,
        options: Mapping[str, Any] | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value in ("chat_template", options), ("processor", processor_kwargs):
            if not isinstance(value, Mapping | None):
                raise DraftheadError(f"{name}_kwargs must be a dict, not {type(value).__name__}.")
        self.target = target
        self.options = dict(options or {})
        self.processor_kwargs = dict(processor_kwargs or {})
        self._argument_forms: dict[bool, ArgumentForm | None] = {}  # without tools, and with them

    def encode(
        self, prompt: Prompt, tools: Tools | None = (), continue_final_message: bool = False
    ) -> list[int]:
        """Does `read` for a prompt that must be text alone."""
        tokens, images = self.read(prompt, tools, continue_final_message)
        if images:
            raise DraftheadError("this prompt cannot have images.")
        return tokens

    def read(
        self, prompt: Prompt, tools: Tools | None = (), continue_final_message: bool = False
    ) -> EncodedPrompt:
        """Returns a prompt's tokens and images, and refuses what the model could not see of it.

        A string is a user's message where the target has a chat template, and plain text otherwise.
        """
        if not isinstance(tools, list | tuple | None):
            raise DraftheadError(f"tools must be a list, not {type(tools).__name__}.")
        images = None
        if isinstance(prompt, str):
            tokens = self._encode_text(prompt, tools or (), continue_final_message)
        else:
            items = prompt_items(prompt)
            if len(items) > self.target.context + _PIECE:
                raise self._too_long(f"{len(items):,} tokens or messages")
            if all(isinstance(item, Integral) for item in items):
                self._refuse_chat_settings(tools, continue_final_message, "the prompt is token ids")
                tokens = [int(item) for item in items]
                if isinstance(prompt, Mapping) and any(
                    prompt.get(key) is not None for key in PIXEL_KEYS
                ):
                    images = vision_of(self.target).adopt(tokens, prompt)
            else:
                tokens, images = self._encode_messages(items, tools or (), continue_final_message)
        if not tokens:
            raise DraftheadError("the prompt is empty.")
        size = self.target.vocab_size
        if min(tokens) < 0 or max(tokens) >= size:
            raise DraftheadError(
                f"the prompt has token ids outside 0..{size - 1}, the ids of {self.target.name}."
            )
        return EncodedPrompt(tokens, images)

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
        tokens = self._encode_messages([{"role": "user", "content": text}], tools, False).tokens
        if any(special in text for special in self.target.tokenizer.all_special_tokens):
            warnings.warn(
                "a prompt has special tokens, as if a chat template had been applied. A string is a "
                "user's message, in which they are ordinary text: pass messages or token ids instead.",
                stacklevel=1,
            )
        return tokens

    def plain(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns the tokens of a text as it stands, without the chat template."""
        self._refuse_oversized(text)
        return self.target.tokenize(text, special_tokens)

    def _encode_messages(self, messages: Messages, tools: Tools, continued: bool) -> EncodedPrompt:
        name = self.target.name
        if not self.target.has_template:
            raise DraftheadError(
                f"{name} has no chat template, so it takes plain text and not messages."
            )
        if unused := self.unused_options():
            raise DraftheadError(
                f"chat_template_kwargs: the chat template of {name} has no variable {unused[0]}."
            )
        rendering = self.render(messages, tools, continued=continued, must_fit=True)
        if TOOLS_LEFT_OUT in rendering.changes:
            raise DraftheadError(
                f"the chat template of {name} does not print tools. Describe them in a message, or leave them out."
            )
        for change in rendering.changes:
            warnings.warn(change, stacklevel=1)
        return self.encoded(rendering)

    def unused_options(self) -> list[str]:
        """Returns the options that the template never names, or that would steer transformers."""
        if not self.options or not self.target.has_template:
            return list(self.options)
        tokenizer = self.target.tokenizer
        steering = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        source = template_source(tokenizer)
        return [
            key
            for key in self.options
            if key in {"messages", *steering}
            or not re.search(rf"\b{re.escape(str(key))}\b", source)
        ]

    def _refuse_oversized(self, text: str) -> None:
        """Measures a long text in pieces, since tokenizing takes over 100 bytes a character."""
        count = 0
        start = 0
        while len(text) - start > _PIECE:
            space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
            end = space if space > 0 else start + _PIECE
            count += len(self.target.tokenize(text[start:end], special_tokens=False)) - _PIECE_SLACK
            if count > self.target.context:
                raise self._too_long(f"{len(text):,} characters and more than {count} tokens")
            start = end

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {size}, which leaves no room for an answer in the context of "
            f"{self.target.name} ({self.target.context} tokens). Shorten it."
        )

    def prompt(self, messages: Messages, tools: Tools = ()) -> EncodedPrompt:
        """Encodes a prompt for training, however long or changed its text is."""
        return self.encoded(self.render(messages, tools))

    def _tokenize(self, text: str) -> list[int]:
        # A template writes its own BOS.
        target = self.target
        return control_tokens(target).tokenize(target, text, not target.has_template)

    def encoded(self, prompt: Rendering) -> EncodedPrompt:
        """Tokenizes a rendering, with what the processor writes for each image in its place."""
        if not prompt.pictures:
            return EncodedPrompt(self._tokenize(prompt.text))
        vision = vision_of(self.target)
        text, *following = prompt.text.split(vision.marker)
        prepared = []
        for picture, after in zip(prompt.pictures, following, strict=True):
            prepared.append(vision.prepare(picture, self.processor_kwargs))
            text += vision.text_of(prepared[-1]) + after
            if (count := sum(len(one.tokens) for one in prepared)) >= self.target.context:
                raise self._too_long(f"{count:,} tokens in its first {len(prepared)} images")
        tokens = self._tokenize(text)
        return EncodedPrompt(tokens, vision.place(tokens, prepared))

    def render(
        self,
        messages: Messages,
        tools: Tools = (),
        opened: bool = True,
        continued: bool = False,
        must_fit: bool = False,
    ) -> Rendering:
        """Renders the first spelling that the template prints whole, or paragraphs without one.

        `opened` adds the generation prompt, and `continued` leaves the last message unfinished
        instead. With `must_fit`, a text that is far longer than the context is refused.
        """
        check_size([messages, tools, self.options])
        given = checked(messages)
        pictures = pictures_of(given)
        marker = vision_of(self.target).marker if pictures else ""
        escape = control_tokens(self.target).escape
        changes = set()
        if any(message.get("tool_calls") for message in given):
            form = self._argument_form(tools)
            if form is None:
                changes.add(CALLS_AS_TEXT)
                given = [calls_as_content(message, escape) for message in given]
            else:
                given = [with_arguments(message, form) for message in given]
        if not self.target.has_template:
            if tools:
                changes.add(TOOLS_LEFT_OUT)
            if pictures:
                raise DraftheadError(f"{self.target.name} has no chat template to place an image.")
            return Rendering(escape("\n\n".join(map(text_of, given))), frozenset(changes))

        renderer = self._renderer(tools, opened, continued)
        try:
            spelled, lost = renderer.spell(given)
        except DraftheadError:
            if CALLS_AS_TEXT not in changes or all(message["role"] != "tool" for message in given):
                raise
            changes.add(RESULTS_AS_USER)
            given = [
                {**message, "role": "user"} if message["role"] == "tool" else message
                for message in given
            ]
            spelled, lost = renderer.spell(given)
        text = renderer.apply(spelled)
        if must_fit:
            self._refuse_oversized(text)
        if lost:
            changes.add(TEXT_BESIDE_CALLS)
        if tools and self._renderer((), opened, continued).try_apply(spelled) == text:
            changes.add(TOOLS_LEFT_OUT)
        text = self._escaped(text, renderer, spelled)
        if pictures and text.count(marker) != len(pictures):
            raise DraftheadError(
                f"the chat template of {self.target.name} prints {text.count(marker)} places for "
                f"the messages' {len(pictures)} images, so the model cannot see them as given."
            )
        return Rendering(text, frozenset(changes), pictures)

    def _renderer(self, tools: Tools, opened: bool = False, continued: bool = False) -> Renderer:
        settings = {
            "tools": list(tools) or None,
            "add_generation_prompt": opened and not continued,
            "continue_final_message": continued,
        }
        return Renderer(self.target, self.options | settings)

    def _argument_form(self, tools: Tools) -> ArgumentForm | None:
        if not self.target.has_template:
            return None
        if bool(tools) not in self._argument_forms:
            self._argument_forms[bool(tools)] = self._renderer(tools).argument_form()
        return self._argument_forms[bool(tools)]

    def _escaped(self, text: str, renderer: Renderer, messages: list[Message]) -> str:
        """Returns the rendered text with the control tokens that came from its input escaped."""
        controls = control_tokens(self.target)
        try:
            settings = controls.escape_input(renderer.settings)
            escaped = [self._escaped_message(message) for message in messages]
        except RecursionError:
            raise DraftheadError("the messages or tools are nested too deeply.") from None
        if settings == renderer.settings and escaped == messages:
            return text
        safe = Renderer(self.target, settings).apply(escaped)
        return text if controls.find(safe) == controls.find(text) else controls.tidy(safe)

    def _escaped_message(self, message: Message) -> Message:
        controls = control_tokens(self.target)
        escaped: Message = controls.escape_input(message)
        if message["role"] != "assistant":
            return escaped
        texts = texts_of(escaped)
        for marker in {"<think>", "</think>", *controls.find(text_of(message))}:
            if _NAMES_OWN_MARKER.search(marker) or marker in self._own_markers:
                texts = [text.replace(controls.escape_input(marker), marker) for text in texts]
        return with_texts(escaped, texts)

    @cached_property
    def _own_markers(self) -> set[str]:
        """Returns the control tokens that the model writes within an answer, and not around it."""
        tokenizer = self.target.tokenizer
        renderer = self._renderer(())
        answer = {"role": "assistant", "content": "a"}
        call = with_arguments(calling({"x": "a"}), self._argument_form(()) or "object")
        reasoned = {"reasoning_content": "a", "thinking": "a"}
        inside = [renderer.try_apply([HELLO, {**one, **reasoned}]) for one in (answer, call)]
        around = renderer.try_apply([HELLO, answer, HELLO, answer])
        if around is None:
            return set()
        controls = control_tokens(self.target)
        found = controls.find(f"{inside} {getattr(tokenizer, 'response_template', None)}")
        own = {marker for marker in found if controls.ids[marker] not in self.target.eos_ids}
        return own - set(controls.find(around))
