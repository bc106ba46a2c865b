"""Writes the prompt of a chat request, with whatever of tools its chat template cannot write."""

import json
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from drafthead.inference.sampling.chat_grammar import Stage
from drafthead.serving.protocol import ApiError, ChatBody, Json
from drafthead.targets.chat.control_tokens import control_tokens, template_source
from drafthead.targets.chat.dialects import REASONING_FIELDS, Dialect, Syntax
from drafthead.targets.chat.messages import (
    Message,
    arguments_object,
    check_size,
    checked,
    function_of,
    joined_content,
    other_keys,
    pictures_of,
    text_of,
)
from drafthead.targets.chat.template import PromptTooLong, Template
from drafthead.targets.target import Target
from drafthead.targets.vision.images import EncodedPrompt, Images
from drafthead.utils.errors import DraftheadError

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_INSTRUCTING = ("system", "developer")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_PROMPT_END = 32  # tokens, in which a marker of reasoning is looked for
_DESCRIPTION = """\
You can call these functions:
<tools>
{functions}
</tools>

If you need one of them, reply with a call in this format:
{call}
Otherwise, or once you have its result, answer the user in plain text."""
# Without it, a small model makes the same call again.
_AFTER_RESULTS = "Now tell me the answer in plain words, unless you need another function."


class ChatPrompt(NamedTuple):
    tokens: list[int]
    stage: Stage
    images: Images | None


def _messages(target: Target, body: ChatBody) -> list[Message]:
    """Returns the messages, but refuses a role or content that a template would print mistyped."""
    check_size(body.messages)
    knows_developer = "developer" in template_source(target.tokenizer)
    messages = []
    for index, message in enumerate(body.messages):
        role = message.get("role")
        if role not in _ROLES:
            problem = f"message {index} needs one of the roles {', '.join(_ROLES)}."
            raise ApiError(400, problem, "messages")
        if role != "tool" and not isinstance(message.get("content"), str | list | None):
            problem = f"the content of message {index} must be a string or a list of parts."
            raise ApiError(400, problem, "messages")
        if role == "developer" and not knows_developer:
            message = message | {"role": "system"}
        messages.append(message)
    # That drops null fields, and a message must not be found to lack its content later.
    result: list[Message] = [{"content": ""} | dict(message) for message in checked(messages)]
    if any(picture.is_path for picture in pictures_of(result)):
        problem = "an image must be a data: URL, as in data:image/png;base64,… No file is opened."
        raise ApiError(400, problem, "messages")
    return result


def _joined(messages: list[Message], role: str) -> list[Message]:
    """Joins the neighbouring messages of one role."""
    result: list[Message] = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] == role and not other_keys(message):
            result[-1] = {**result[-1], "content": joined_content(result[-1], "\n\n", message)}
        else:
            result.append(message)
    return result


def _with_calls_written(target: Target, dialect: Dialect, messages: list[Message]) -> list[Message]:
    """Writes past calls as the model does, and their results as the user's."""
    escape = control_tokens(target).escape
    assert dialect.syntax
    result = []
    for message, following in pairwise([*messages, {"role": "assistant"}]):
        if message["role"] == "tool":
            if dialect.prints_tools:
                content = joined_content("<tool_response>\n", message, "\n</tool_response>")
            else:
                is_last = following["role"] == "assistant"
                content = joined_content("Result: ", message, f"\n\n{_AFTER_RESULTS}" * is_last)
            message = {**message, "role": "user", "content": content}
        elif calls := message.get("tool_calls"):
            pairs = [
                (
                    escape(function_of(call)["name"]),
                    escape(json.dumps(arguments_object(call), ensure_ascii=False)),
                )
                for call in calls
            ]
            text = "\n".join(filter(None, [text_of(message), dialect.syntax.written(pairs)]))
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            message = others | {"content": text}
        result.append(message)
    return result if result == messages else _joined(result, "user")


def _with_tools_described(
    syntax: Syntax, messages: list[Message], tools: list[Json]
) -> list[Message]:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    call = syntax.written([("function name", '{"parameter name": value}')])
    text = _DESCRIPTION.format(functions=functions, call=call)
    first, *others = messages
    if first["role"] not in _INSTRUCTING:
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "role": "system", "content": f"{text_of(first)}\n\n{text}"}, *others]


def _alternating(messages: list[Message], num_system: int) -> list[Message]:
    """Returns the messages for a strict template: one system message at most, and then turns."""
    result: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] in _INSTRUCTING:
            message = {**message, "role": "system" if index < num_system else "user"}
        if message.get("tool_calls") and message["content"]:  # gpt-oss has one place for both
            message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        if message["role"] == "user" and result and result[-1]["role"] == "tool":
            result.append({"role": "assistant", "content": "OK."})
        result.append(message)
    return _joined(_joined(result, "system"), "user")


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages as they are, and then for ever stricter templates."""
    yield messages
    tried = [messages]
    leading = takewhile(lambda message: message["role"] in _INSTRUCTING, messages)
    for num_system in len(list(leading)), 0:
        if (arranged := _alternating(messages, num_system)) not in tried:
            tried.append(arranged)
            yield arranged


def _template(
    target: Target, body: ChatBody, processor_kwargs: Mapping[str, Any] | None
) -> Template:
    """Returns the template with those of the request's variables that it knows."""
    options: Json = {}
    if effort := body.reasoning_effort:
        options = dict.fromkeys(_THINKING_SWITCHES, effort != "none")
        nearest = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
        options["reasoning_effort"] = nearest.get(effort, effort)
    options |= body.chat_template_kwargs or {}
    unused = Template(target, options).unused_options()
    known = {key: value for key, value in options.items() if key not in unused}
    return Template(target, known, processor_kwargs)


def _is_continued(body: ChatBody, last: Message) -> bool:
    if body.add_generation_prompt is None and body.continue_final_message is None:
        is_answer = last["role"] == "assistant" and not last.get("tool_calls")
        return is_answer and not (body.must_call or body.has_response_schema)
    continued = bool(body.continue_final_message)
    if body.add_generation_prompt == continued:
        problem = "add_generation_prompt must be the opposite of continue_final_message."
        raise ApiError(400, problem, "add_generation_prompt")
    if continued and last["role"] != "assistant":
        problem = "continue_final_message needs a final message of the assistant."
        raise ApiError(400, problem, "continue_final_message")
    if continued and body.must_call:
        problem = "a forced call is a whole answer, so it cannot continue the final message."
        raise ApiError(400, problem, "tool_choice")
    return continued


def _stage(target: Target, dialect: Dialect, tokens: list[int], begun: str) -> Stage:
    """Returns how far a prompt has taken the answer, of whose text it holds `begun`."""
    if not dialect.reasoning:
        return "text" if begun else "new"
    opening, closing = (marker.strip() for marker in dialect.reasoning)
    if begun:
        is_open = begun.lstrip().startswith(opening) and closing not in begun
        return "reasoning" if is_open else "text"
    end = target.tokenizer.decode(tokens[-_PROMPT_END:], clean_up_tokenization_spaces=False)
    if end.rstrip().endswith(opening):
        return "reasoning"
    return "reasoned" if end.rstrip().endswith(closing) else "new"


def _encoded(
    template: Template, messages: list[Message], tools: list[Json], continued: bool
) -> EncodedPrompt:
    refusals = []
    for arranged in _arrangements(messages):
        try:
            return template.read(arranged, tools, continued)
        except PromptTooLong:
            raise
        except DraftheadError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def chat_prompt(
    target: Target,
    dialect: Dialect,
    body: ChatBody,
    processor_kwargs: Mapping[str, Any] | None = None,
) -> ChatPrompt:
    messages = _messages(target, body)
    begun = ""
    if _is_continued(body, messages[-1]) and not (begun := text_of(messages[-1])):
        messages = messages[:-1] or messages
    tools = [tool.for_template() for tool in body.tools if body.tool_choice != "none"]
    if dialect.syntax and not dialect.prints_calls:
        messages = _with_calls_written(target, dialect, messages)
    if dialect.syntax and tools and not dialect.prints_tools:
        check_size(tools)
        messages, tools = _with_tools_described(dialect.syntax, messages, tools), []
    template = _template(target, body, processor_kwargs)
    tokens, images = _encoded(template, messages, tools, bool(begun))
    stage = _stage(target, dialect, tokens, begun)
    if dialect.reasoning and stage == "reasoning" and body.reasoning_effort == "none" and not begun:
        # The template has no switch, so the block that it opens is closed at once.
        closing = target.tokenize(f"\n{dialect.reasoning[1]}\n\n", special_tokens=False)
        return ChatPrompt(tokens + closing, "reasoned", images)
    return ChatPrompt(tokens, stage, images)
