"""Turns a request's body into the engine's requests, one for each choice. No model is run here."""

import json
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from drafthead.inference.arguments import sampling_params
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.grammar import call_grammar, response_grammar
from drafthead.serving.choices import ChatChoice, Choice, TextChoice
from drafthead.serving.protocol import (
    MAX_LOGPROBS,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    Json,
    Tool,
)
from drafthead.serving.tool_calls import ForcedCall, MessageReader, ParsedMessage
from drafthead.targets.chat.control_tokens import template_source
from drafthead.targets.chat.messages import Messages, checked, text_of
from drafthead.targets.chat.template import TOOLS_LEFT_OUT, Template
from drafthead.targets.target import Target

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@dataclass(frozen=True)
class ParsedRequest:
    requests: list[Request]  # the id of each is the index of its choice
    choices: list[Choice]
    prompt_length: int  # of all its prompts, each counted once


def _max_tokens(body: Body, default: int, may_be_zero: bool = False) -> int:
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    limit = next(iter(limits), None)
    if limit == 0 and not may_be_zero:
        raise ApiError(
            400, "max_tokens must be at least 1, unless the prompt is echoed.", "max_tokens"
        )
    return default if limit is None else limit


def _params(
    target: Target, body: Body, max_tokens: int, logprobs: int | None
) -> list[SamplingParams]:
    """Returns the settings of each choice. Choice i of a prompt draws from `seed + i`."""
    count = body.num_choices
    seeds = None if body.seed is None else [body.seed + index % body.n for index in range(count)]
    return sampling_params(
        target,
        count,
        max_tokens,
        seeds,
        body.logit_bias,
        body.stop,
        eos_token_id=[] if body.ignore_eos else None,
        temperature=body.temperature,
        top_k=body.top_k and max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logprobs=logprobs,
    )


def _requests(
    core: EngineCore,
    prompts: list[list[int]],
    all_params: list[SamplingParams],
    cache_salt: str,
) -> list[Request]:
    """Returns a request for each of the prompts with the settings beside it."""
    requests = [
        core.fit(Request(id, tuple(prompt), params, cache_salt=cache_salt))
        for id, (prompt, params) in enumerate(zip(prompts, all_params, strict=True))
    ]
    if (num_top := all_params[0].logprobs) is not None:
        count = sum(request.params.max_new_tokens for request in requests) * (1 + num_top)
        if count > MAX_LOGPROBS:
            problem = (
                f"the answers could have {count:,} logprobs, and the limit is {MAX_LOGPROBS:,}. "
                "Lower max_tokens, n or the number of likeliest tokens."
            )
            raise ApiError(400, problem, "logprobs")
    return requests


def _check_prompt_logprobs(core: EngineCore, prompts: list[list[int]], per_token: int) -> None:
    if sum(map(len, prompts)) * per_token > MAX_LOGPROBS:
        raise ApiError(
            400, f"echo may return at most {MAX_LOGPROBS:,} logprobs of prompts.", "echo"
        )
    threshold = core.backend.rope_threshold
    # It would be one chunk, with all its logits.
    if threshold and max(map(len, prompts)) > threshold:
        raise ApiError(
            400, f"with this model, echo scores prompts of at most {threshold} tokens.", "echo"
        )


def parse_completion(
    core: EngineCore, body: CompletionBody, default_max_tokens: int, cache_salt: str
) -> ParsedRequest:
    target = core.target
    template = Template(target)
    prompts = [
        template.encode(template.plain(prompt) if isinstance(prompt, str) else prompt)
        for prompt in body.prompt
    ]
    max_tokens = _max_tokens(body, default_max_tokens, may_be_zero=body.echo)
    scores_prompt = body.echo and body.logprobs is not None
    if scores_prompt:
        _check_prompt_logprobs(core, prompts, body.n * (1 + (body.logprobs or 0)))
    eos_ids = frozenset() if body.ignore_eos else target.eos_ids
    grammar = response_grammar(target, eos_ids, body.response_format)
    all_params = [
        replace(params, grammar=grammar, prompt_logprobs=scores_prompt)
        for params in _params(target, body, max(max_tokens, 1), body.logprobs)
    ]
    repeated = [prompt for prompt in prompts for _ in range(body.n)]
    requests = _requests(core, repeated, all_params, cache_salt)
    echoes = [
        (given if isinstance(given, str) else target.decode(given)) if body.echo else None
        for given in body.prompt
    ]
    choices: list[Choice] = [
        TextChoice(target, request, echoes[request.id // body.n], generates=max_tokens > 0)
        for request in requests
    ]
    return ParsedRequest(requests, choices, sum(map(len, prompts)))


def _forced_tools(body: ChatBody) -> list[Tool]:
    """Returns the tools of which the answer must call one, or none if it need not."""
    if body.tool_choice in ("none", "auto"):
        return []
    if not body.tools:
        raise ApiError(400, "tool_choice asks for a call, but there are no tools.", "tool_choice")
    if body.continue_final_message:
        problem = "a forced call is a whole answer, so it cannot continue the final message."
        raise ApiError(400, problem, "tool_choice")
    if len({tool.function.name for tool in body.tools}) < len(body.tools):
        raise ApiError(400, "two of the tools have the same name.", "tools")
    forced = body.tools
    if isinstance(body.tool_choice, Tool):
        forced = [tool for tool in forced if tool.function.name == body.tool_choice.function.name]
    if not forced:
        raise ApiError(
            400, "tool_choice asks for a function that is not among the tools.", "tool_choice"
        )
    return forced


def _check_free_calls(target: Target, body: ChatBody, has_parser: bool) -> None:
    way_out = 'Set tool_choice to "required", "none" or a function.'
    if not has_parser:
        cause = f"the tokenizer of {target.name} has no response_template to find calls with"
        raise ApiError(
            400, f'tool_choice "auto" is not supported, as {cause}. {way_out}', "tool_choice"
        )
    if body.has_schema:
        raise ApiError(
            400, f'response_format leaves no room for the calls of "auto". {way_out}', "tool_choice"
        )


def _messages(target: Target, body: ChatBody) -> list[Json]:
    """Returns the messages, but refuses a role or content that a template would print mistyped."""
    knows_developer = "developer" in template_source(target.tokenizer)
    messages = []
    for index, message in enumerate(body.messages):
        role = message.get("role")
        if role not in _ROLES:
            problem = f"message {index} needs one of the roles {', '.join(_ROLES)}."
            raise ApiError(400, problem, "messages")
        if role != "tool" and not isinstance(message.get("content"), str | list | None):
            problem = f"the content of message {index} must be a string or a list of text parts."
            raise ApiError(400, problem, "messages")
        if role == "developer" and not knows_developer:
            role = "system"
        messages.append(message | {"role": role})
    return messages


def _with_tools_described(messages: list[Json], tools: list[Json]) -> Messages:
    """Returns the messages with the tools in the system message, for a template without tools."""
    lines = ["Functions:", *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)]
    first, *others = checked(messages)
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": "\n".join(lines)}, *messages]
    return [
        {**first, "role": "system", "content": "\n".join([text_of(first) + "\n", *lines])},
        *others,
    ]


def _chat_prompt(target: Target, body: ChatBody, forced: bool) -> list[int]:
    if body.add_generation_prompt == body.continue_final_message:
        problem = "add_generation_prompt must be the opposite of continue_final_message."
        raise ApiError(400, problem, "add_generation_prompt")
    template = Template(target, body.chat_template_kwargs)
    tools = (
        []
        if body.tool_choice == "none"
        else [tool.model_dump(exclude_none=True) for tool in body.tools]
    )
    messages = _messages(target, body)
    if forced and TOOLS_LEFT_OUT in template.render(messages, tools, must_fit=True).changes:
        return template.encode(_with_tools_described(messages, tools))
    return template.encode(messages, tools, body.continue_final_message)


def parse_chat(
    core: EngineCore, body: ChatBody, default_max_tokens: int, cache_salt: str
) -> ParsedRequest:
    target = core.target
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    has_parser = bool(getattr(target.tokenizer, "response_template", None))
    forced = _forced_tools(body)
    may_call = bool(body.tools) and body.tool_choice == "auto"
    if may_call:
        _check_free_calls(target, body, has_parser)
    prompt = _chat_prompt(target, body, bool(forced))
    all_params = _params(
        target,
        body,
        _max_tokens(body, default_max_tokens),
        body.top_logprobs if body.logprobs else None,
    )
    eos_ids = all_params[0].eos_ids
    if forced:
        schemas = {
            tool.function.name: {"type": "object"} | (tool.function.parameters or _NO_PARAMETERS)
            for tool in forced
        }
        grammar: LLMatcher | None = call_grammar(target, eos_ids, schemas)
    else:
        grammar = response_grammar(target, eos_ids, body.response_format)
    parsed = has_parser and grammar is None
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]

    def reader() -> MessageReader:
        if not parsed:
            return ForcedCall() if forced else MessageReader()
        parser = target.tokenizer.get_response_parser(prefix=prompt, tools=tools)
        return ParsedMessage(
            parser, may_call, body.parallel_tool_calls, body.continue_final_message
        )

    all_params = [
        replace(params, grammar=grammar, show_special_tokens=parsed) for params in all_params
    ]
    requests = _requests(core, [prompt] * body.n, all_params, cache_salt)
    choices: list[Choice] = [ChatChoice(target, request, reader()) for request in requests]
    return ParsedRequest(requests, choices, len(prompt))
