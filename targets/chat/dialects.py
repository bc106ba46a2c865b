"""Finds out how a model writes its reasoning and its tool calls. `dialects.yaml` has the known ways.

A dialect is recognised by a test: its response template reads back a call that the model's chat
template has printed.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from drafthead.targets.chat.answers import Answers
from drafthead.targets.chat.control_tokens import template_source
from drafthead.targets.chat.marks import HELLO, calling, mark
from drafthead.targets.chat.messages import checked_call, function_of
from drafthead.targets.chat.template import CALLS_AS_TEXT, TOOLS_LEFT_OUT, Template
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

GENERIC = "generic"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_Form = Annotated[str, Field(pattern=r"(?s)^.+NAME.*ARGUMENTS")]
_NAME = f"f{mark(0)}"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A"}}}
_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A", "parameters": _PARAMETERS}}
]
_ARGUMENTS = {
    "json": '{"x": "a"}',
    "xml": "<parameter=x>\na\n</parameter>\n",
    "gemma": '{x:<|"|>a<|"|>}',
}


class Syntax(BaseModel, frozen=True, extra="forbid"):
    """Gives the exact text of calls. In a form, NAME and ARGUMENTS stand for those of a call."""

    calls: tuple[_Form, ...] = Field(min_length=1)  # the forms of an answer's first call
    # Beginnings of those, which open a call. One that begins with a brace does so only before text.
    triggers: tuple[Annotated[str, Field(min_length=2)], ...] = Field(min_length=1)
    further_call: _Form | None = None  # without it, an answer has one call at most
    after_calls: str = ""
    arguments: Literal["json", "xml", "gemma"] = "json"
    after_reasoning: str = ""
    before_text: str = ""

    @model_validator(mode="after")
    def _check_triggers(self) -> Self:
        if not all(form.startswith(self.triggers) for form in self.calls):
            raise ValueError("each of the calls must begin with one of the triggers")
        return self

    def written(self, calls: list[tuple[str, str]]) -> str:
        """Returns the text of some calls, from each one's name and the text of its arguments."""
        forms = [self.calls[0], *[self.further_call or "\n" + self.calls[0]] * (len(calls) - 1)]
        texts = (
            text.join(around(form, name)) for form, (name, text) in zip(forms, calls, strict=True)
        )
        return "".join(texts) + self.after_calls


def around(form: str, name: str) -> tuple[str, str]:
    """Returns the text before a call's arguments, and that behind them."""
    head, _, tail = form.partition("ARGUMENTS")
    return head.replace("NAME", name), tail


@dataclass(frozen=True)
class Dialect:
    name: str
    response_template: Mapping[str, Any]
    syntax: Syntax | None  # None if calls can be read but not held to a grammar
    # Whether the chat template writes tools, and past calls, in this dialect.
    prints_tools: bool = False
    prints_calls: bool = False
    is_built_in: bool = False

    @property
    def reasoning(self) -> tuple[str, str] | None:
        """The markers around the reasoning, if the response template has fixed ones."""
        for name in REASONING_FIELDS:
            match self.response_template["fields"].get(name):
                case {"open": str(opening), "close": str(closing)}:
                    return opening, closing
        return None

    @property
    def summary(self) -> str:
        remarks = [f"tool calls follow the dialect {self.name}"]
        if not self.prints_tools:
            remarks.append("the tools are described in the system message")
        if not self.syntax:
            remarks.append("calls that are not forced are NOT held to their schemas")
        return "; ".join(remarks)

    def without(self, *names: str) -> Self:
        """Returns the dialect without some of its response template's fields."""
        fields = self.response_template["fields"]
        kept = {name: field for name, field in fields.items() if name not in names}
        return replace(self, response_template={**self.response_template, "fields": kept})

    def held(self) -> Self:
        """Returns the dialect without the markers that a grammar would not let the model write."""
        if self.is_built_in or (self.syntax and self.syntax.before_text):
            return self
        fields: dict[str, Any] = {"content": {}}
        if self.reasoning:
            fields["reasoning"] = dict(zip(("open", "close"), self.reasoning, strict=True))
        return replace(self, response_template={**self.response_template, "fields": fields})

    def with_generic_calls(self) -> Self:
        syntax = built_in()[GENERIC].syntax
        return replace(self, syntax=syntax, prints_tools=False, prints_calls=False)


def _parsed(name: str, entry: Mapping[str, Any]) -> Dialect:
    template = {key: value for key, value in entry.items() if key != "grammar"}
    syntax = Syntax.model_validate(entry["grammar"]) if "grammar" in entry else None
    return Dialect(name, template, syntax)


@cache
def built_in() -> dict[str, Dialect]:
    entries = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return {name: replace(_parsed(name, one), is_built_in=True) for name, one in entries.items()}


def named_dialect(name: str) -> Dialect:
    """Returns a built-in dialect, or the one in a file of JSON or YAML."""
    if name in built_in():
        return built_in()[name]
    try:
        entry = yaml.safe_load(Path(name).expanduser().read_bytes())
        if not isinstance(entry, dict):
            raise ValueError("it must hold one object")
        return _parsed(name, entry)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, ['grammar', *problem['loc']]))}: {problem['msg']}"
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = first_line(error)
    raise DraftheadError(
        f"cannot read the response template {name}: {cause}. Give a file, or one of "
        f"{', '.join(built_in())}."
    )


def _reads(target: Target, dialect: Dialect, answer: str) -> bool:
    """Returns whether a dialect's response template finds the test's call in a text, and no more."""
    parser = target.tokenizer.get_response_parser(dict(dialect.response_template), prefix="")
    if dialect.reasoning:  # which the prompt may have opened
        answer = answer.rpartition(dialect.reasoning[1])[2]
    try:
        parser.feed(answer)
        message = parser.finalize()[0]
        calls = message["tool_calls"]
        (call,) = calls if isinstance(calls, list) else [calls]
        function = function_of(checked_call(call, "the answer"))
    except Exception:  # the text goes through a template's own transforms
        return False
    is_same = (function["name"], function.get("arguments")) == (_NAME, {"x": "a"})
    return is_same and not message.get("content")


def _possible_syntaxes(dialect: Dialect) -> Iterator[Syntax]:
    yield from (known.syntax for known in built_in().values() if known.syntax)
    match dialect.response_template["fields"].get("tool_calls"):
        case {"open": str(opening), "close": str(closing), **others} if len(opening) > 1:
            form = opening + '{"name": "NAME", "arguments": ARGUMENTS}' + closing
            further = form if others.get("repeats") else None
            yield Syntax(calls=(form,), triggers=(opening,), further_call=further)


def _completed(target: Target, dialect: Dialect) -> Dialect:
    """Checks someone else's response template, and looks for a syntax whose calls it reads."""
    try:
        target.tokenizer.get_response_parser(dict(dialect.response_template), prefix="")
        if "content" not in dialect.response_template["fields"]:
            raise ValueError("it has no field named content")
    except Exception as error:
        raise DraftheadError(
            f"the response template {dialect.name} is not valid: {first_line(error)}. "
            "--response-template gives another."
        ) from error
    readable = (
        syntax
        for syntax in _possible_syntaxes(dialect)
        if _reads(target, dialect, syntax.written([(_NAME, _ARGUMENTS[syntax.arguments])]))
    )
    return replace(dialect, syntax=dialect.syntax or next(readable, None))


def _probe(target: Target) -> tuple[str, str]:
    """Returns the chat template's prompt with a tool, and its call. What it lacks is empty."""
    template = Template(target)
    prompt = call = ""
    with suppress(DraftheadError):
        rendering = template.render([HELLO], _TOOLS)
        prompt = "" if TOOLS_LEFT_OUT in rendering.changes else rendering.text
        turn = Answers(template).turn([HELLO, calling({"x": "a"})], _TOOLS)
        if CALLS_AS_TEXT not in turn.changes:
            tokens = turn.answer[: -1 if turn.answer[-1] in target.eos_ids else None]
            call = target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return prompt, call


def _recognised(target: Target, prompt: str, call: str) -> Dialect:
    for dialect in built_in().values() if prompt else ():
        assert dialect.syntax
        # A template that prints no calls may still show their markers in its prompt.
        head = dialect.syntax.calls[0].partition("NAME")[0].removesuffix('"')
        is_shown = head in prompt and not head.startswith("{")
        if _reads(target, dialect, call) if call else is_shown:
            return dialect
    return built_in()[GENERIC]


def find_dialect(target: Target, given: Dialect | None = None) -> Dialect:
    """Fits a dialect to the target: the given one, its tokenizer's, or that of its chat template."""
    tokenizer = target.tokenizer
    if not target.has_template:
        return built_in()[GENERIC]
    prompt, call = _probe(target)
    if not given and (own := getattr(tokenizer, "response_template", None)):
        given = Dialect("of the tokenizer", own, None)
    dialect = given or _recognised(target, prompt, call)
    if not dialect.is_built_in:
        dialect = _completed(target, dialect)
    elif not given and dialect.reasoning:
        opening = dialect.reasoning[0].strip()
        if opening not in template_source(tokenizer) and opening not in tokenizer.get_added_vocab():
            dialect = dialect.without(*REASONING_FIELDS)

    has_calls = dialect.syntax or "tool_calls" in dialect.response_template["fields"]
    can_be_written = dialect.syntax and dialect.syntax.arguments == "json"
    if dialect.name == GENERIC or not has_calls or not (can_be_written or (prompt and call)):
        return dialect.with_generic_calls()
    return replace(dialect, prints_tools=bool(prompt), prints_calls=bool(call))
