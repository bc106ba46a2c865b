"""Turns an answer into the tokens that the target would write behind its prompt, and back.

Where an answer begins and ends is asked of the chat template itself.
"""

import re
from dataclasses import dataclass
from functools import cached_property, partial
from os.path import commonprefix

from drafthead.targets.chat.control_tokens import control_tokens, unescaped
from drafthead.targets.chat.marks import HELLO, calling, mark
from drafthead.targets.chat.messages import Message, Messages, text_of
from drafthead.targets.chat.template import Template, Tools
from drafthead.targets.target import Target
from drafthead.targets.vision.images import Images
from drafthead.utils.errors import DraftheadError

REASONING_LEFT_OUT = "reasoning left out: the generation prompt leaves no place for it"
NO_END_OF_TURN = "answers without an end of turn: the chat template closes them with no EOS token"

_REASONING = "reasoning_content"
_TAG = r"[\w:]*(?:think|thought|reason)[\w:]*"
_OPENS_REASONING = re.compile(rf"([<\[])({_TAG}[>\]])(\s*)\Z", re.IGNORECASE)
_CLOSES_REASONING = re.compile(rf"[<\[]/{_TAG}[>\]]\s*\Z", re.IGNORECASE)
_NAMES_REASONING = re.compile(_TAG, re.IGNORECASE)
_EMPTY_BLOCK = re.compile(r"\A\s*<think>\s*</think>")
_PROMPT_END = 40  # characters in which those are looked for
_FOREIGN = "\ue000"  # a character that no answer begins with


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    answer: list[int]  # through the token that ends the turn
    changes: frozenset[str]  # what could not be kept as it was given
    images: Images | None = None  # of the prompt


@dataclass(frozen=True)
class _Ending:
    """Says how the end of the template's text for an answer differs from what the target writes."""

    token: int | None = None  # the EOS token that ends the turn
    # Up to that token, where it is written only once a message follows.
    missing: tuple[int, ...] = ()
    surplus: tuple[int, ...] = ()  # behind that token


@dataclass(frozen=True)
class _Layout:
    """Holds what the target writes around the parts of an answer."""

    before_reasoning: str = ""
    after_reasoning: str = ""  # up to the text
    before_text: str = ""  # in an answer without reasoning
    after_text: str = ""  # without special tokens


class Answers:
    """Converts between assistant messages and the tokens that the target writes for them."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.target = template.target
        self._endings: dict[tuple[bool, bool], _Ending] = {}

    def turn(self, messages: Messages, tools: Tools = ()) -> Turn:
        """Returns the prompt before the last message, and that message as the target writes it."""
        prompt = self.template.render(messages[:-1], tools)
        text, changes = self._text(prompt.text, messages, tools)
        prompt_ids, images = self.template.encoded(prompt)
        answer = continuation(self.target, prompt_ids, text)
        if not self.target.has_template:
            return Turn(prompt_ids, answer + self.end_of_turn, changes | prompt.changes)

        ending = self._ending(bool(messages[-1].get("tool_calls")), tools)
        if ending.surplus and tuple(answer[-len(ending.surplus) :]) == ending.surplus:
            answer = answer[: -len(ending.surplus)]
        if not self._stops.intersection(answer[-1:]):
            answer += ending.missing
        if not self._stops.intersection(answer[-1:]):
            changes |= {NO_END_OF_TURN}
        return Turn(prompt_ids, answer, changes | prompt.changes, images)

    def text(self, messages: Messages, tools: Tools = ()) -> str:
        """Returns the answer of `turn`, before it is tokenized and its end is mended."""
        return self._text(self.template.render(messages[:-1], tools).text, messages, tools)[0]

    def _text(self, prompt: str, messages: Messages, tools: Tools) -> tuple[str, frozenset[str]]:
        """Returns the text that follows the prompt, and what had to be changed for it.

        Reasoning goes where the template puts it, or else in a think block.
        """
        *history, answer = messages
        reasoning = answer.get(_REASONING, "").strip()
        content = text_of(answer)
        bare = {key: value for key, value in answer.items() if key != _REASONING}
        text, changes = self._behind(prompt, [*history, bare], tools)
        if not reasoning and "</think>" in content and content.strip() not in unescaped(text or ""):
            # Logs of a model whose prompt opens the block hold only its closing tag.
            reasoning, _, content = content.partition("</think>")
            split = bare | {
                _REASONING: reasoning.strip().removeprefix("<think>"),
                "content": content.lstrip(),
            }
            return self._text(prompt, [*history, split], tools)

        prompt_end = prompt[-_PROMPT_END:]
        opened = _OPENS_REASONING.search(prompt_end)
        closed = _CLOSES_REASONING.search(prompt_end) or (
            text is None and _NAMES_REASONING.search(prompt_end)
        )
        if text is None:
            text = self._body([*history, bare], tools)
        if opened:
            text = _closed(text, opened)
        if not reasoning:
            return text, changes
        if closed and not opened:
            return text, changes | {REASONING_LEFT_OUT}

        if self._prints_reasoning([*history, bare], tools):
            reasoned = bare | {_REASONING: reasoning, "thinking": reasoning}
            whole, whole_changes = self._behind(prompt, [*history, reasoned], tools)
            if whole is not None:
                return whole, whole_changes
            if not opened:
                return text, changes | {REASONING_LEFT_OUT}
        escaped = control_tokens(self.target).escape(reasoning)
        if opened:
            return escaped + text, changes
        inline = bare | {"content": _block(reasoning) + content}
        whole, _ = self._behind(prompt, [*history, inline], tools)
        if whole is not None and reasoning in unescaped(whole):
            return whole, changes
        return _block(escaped) + _EMPTY_BLOCK.sub("", text), changes

    def _prints_reasoning(self, messages: Messages, tools: Tools) -> bool:
        marked = {**messages[-1], _REASONING: mark(0), "thinking": mark(0)}
        try:
            return (
                mark(0) in self.template.render([*messages[:-1], marked], tools, opened=False).text
            )
        except DraftheadError:
            return False

    def _behind(
        self, prompt: str, messages: Messages, tools: Tools
    ) -> tuple[str | None, frozenset[str]]:
        """Returns what the finished conversation has behind the generation prompt.

        That is None if the two do not fit.
        """
        whole = self.template.render(messages, tools, opened=False)
        if whole.text.startswith(prompt):
            return whole.text[len(prompt) :], whole.changes
        # The template may rewrite earlier turns, so the two are compared from the end of the
        # message before.
        *earlier, before, answer = messages
        earlier.append({**before, "content": text_of(before) + mark(0)})
        _, in_prompt, opening = self.template.render(earlier, tools).text.partition(mark(0))
        _, in_whole, turn = self.template.render(
            [*earlier, answer], tools, opened=False
        ).text.partition(mark(0))
        if in_prompt and in_whole and turn.startswith(opening):
            return turn[len(opening) :], whole.changes
        return None, whole.changes

    def _body(self, messages: Messages, tools: Tools) -> str:
        """Returns the text from the answer's first word or call on.

        It serves where the generation prompt opens with what the template later drops.
        """
        whole = self.template.render(messages, tools, opened=False).text
        other = [*messages[:-1], {"role": "assistant", "content": _FOREIGN}]
        marked = self.template.render(other, tools, opened=False).text
        start = len(commonprefix([marked, whole]))  # noqa: RUF071
        if not marked[start:].lstrip().startswith(_FOREIGN):
            raise DraftheadError(
                f"the chat template of {self.target.name} writes message {len(messages) - 1} in a "
                "way that does not follow its own generation prompt, so the answer's tokens are "
                "unknown. Use data.answers=target."
            )
        return whole[start:]

    @cached_property
    def _stops(self) -> frozenset[int]:
        eos = self.target.tokenizer.eos_token_id
        return self.target.eos_ids | ({eos} if eos is not None else set())

    def _ending(self, calls: bool, tools: Tools = ()) -> _Ending:
        key = (calls, bool(tools))
        if key not in self._endings:
            try:
                self._endings[key] = self._probe_ending(calls, tools)
            except DraftheadError:
                self._endings[key] = _Ending()
        return self._endings[key]

    def _probe_ending(self, calls: bool, tools: Tools) -> _Ending:
        answer = calling({"x": mark(0)}) if calls else {"role": "assistant", "content": mark(0)}
        closing = self.template.render([HELLO, answer], tools, opened=False).text.rpartition(
            mark(0)
        )[2]
        tokens = self.target.tokenize(closing, special_tokens=False)
        for index, token in enumerate(tokens):
            if token in self._stops:
                return _Ending(token, surplus=tuple(tokens[index + 1 :]))

        # In some formats the target stops by writing the next role's token.
        following = {
            "role": "tool" if calls else "user",
            "content": mark(1),
            "tool_call_id": "call00001",
        }
        longer = self.template.render([HELLO, answer, following], tools).text
        between = longer.partition(mark(1))[0].rpartition(mark(0))[2]
        tokens = self.target.tokenize(between.removeprefix(closing), special_tokens=False)
        for index, token in enumerate(tokens):
            if token in self._stops and between.startswith(closing):
                return _Ending(token, missing=tuple(tokens[: index + 1]))
        return _Ending()

    @property
    def end_of_turn(self) -> list[int]:
        """Returns the token that ends an answer in a list, which is empty without an EOS."""
        token = self._ending(calls=False).token if self.target.has_template else None
        return sorted(self.target.eos_ids)[:1] if token is None else [token]

    @cached_property
    def _layout(self) -> _Layout:
        answer = {"role": "assistant", "content": mark(2)}
        try:
            alone = self.text([HELLO, answer])
            reasoned = self.text([HELLO, answer | {_REASONING: mark(1)}])
        except DraftheadError:  # the template shows no way from its generation prompt to an answer
            return _Layout()
        before_text, _, after_text = alone.partition(mark(2))
        before_reasoning, _, after_reasoning = reasoned.partition(mark(2))[0].partition(mark(1))
        return _Layout(
            before_reasoning=before_reasoning.strip(),
            after_reasoning=after_reasoning.strip(),
            before_text=before_text.strip(),
            after_text=self._without_special_tokens(after_text).strip(),
        )

    def message(self, tokens: list[int]) -> Message:
        """Splits what the target wrote into reasoning and text, for the history of later turns."""
        layout = self._layout if self.target.has_template else _Layout()
        text = str(
            self.target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        ).lstrip()
        reasoning = ""
        if layout.after_reasoning and layout.after_reasoning in text:
            reasoning, _, content = text.removeprefix(layout.before_reasoning).partition(
                layout.after_reasoning
            )
            content = self._without_special_tokens(content).lstrip()
        elif layout.before_text and text.startswith(layout.before_text):
            content = self._without_special_tokens(text.removeprefix(layout.before_text)).lstrip()
        elif layout.after_reasoning and text.startswith(layout.before_reasoning):
            # It was cut off while it was reasoning.
            reasoning = text.removeprefix(layout.before_reasoning)
            content = ""
        else:
            content = self.target.decode(tokens)
        message = {"role": "assistant", "content": content.removesuffix(layout.after_text)}
        reasoning = self._without_special_tokens(reasoning).strip() if reasoning else ""
        return message | {_REASONING: reasoning, "thinking": reasoning} if reasoning else message

    def _without_special_tokens(self, text: str) -> str:
        return self.target.decode(self.target.tokenize(text, special_tokens=False))


def _closed(text: str, opened: re.Match[str]) -> str:
    """Returns an answer that first closes the block of reasoning which its prompt opened."""
    bracket, name, space = opened.groups()
    closing = f"{bracket}/{name}"
    if text.lstrip().startswith(closing):
        return text
    return f"\n{closing}\n\n{text}" if "\n" in space else closing + text


def _block(reasoning: str) -> str:
    if "\n" in reasoning:
        return f"<think>\n{reasoning}\n</think>\n\n"
    return f"<think>{reasoning}</think>"


def continuation(target: Target, before: list[int], text: str) -> list[int]:
    """Returns the tokens of a text behind others, without the space that a tokenizer may add."""
    tokenize = partial(control_tokens(target).tokenize, target)
    context = str(target.tokenizer.decode(before[-1:], clean_up_tokenization_spaces=False))
    alone = tokenize(context)
    joined = tokenize(context + text)
    return joined[len(alone) :] if joined[: len(alone)] == alone else tokenize(text)
