"""Turns a request's body into the engine's requests, one for each choice. No model is run here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from drafthead.inference.arguments import prediction_tokens, sampling_params
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.sampling.chat_grammar import Function, Wanted, call_schema, chat_grammar
from drafthead.inference.sampling.grammar import response_grammar, response_schema
from drafthead.serving.chat_prompts import ChatPrompt, chat_prompt
from drafthead.serving.choices import ChatChoice, Choice, TextChoice
from drafthead.serving.protocol import (
    MAX_LOGPROBS,
    AllowedTools,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    Tool,
)
from drafthead.serving.served_model import ServedModel
from drafthead.serving.tool_calls import HeldCalls, MessageReader, ParsedMessage
from drafthead.targets.chat.dialects import Dialect
from drafthead.targets.chat.template import PromptTooLong, Template
from drafthead.targets.target import Target
from drafthead.targets.vision.images import Images
from drafthead.utils.errors import DraftheadError


@dataclass(frozen=True)
class ParsedRequest:
    requests: list[Request]  # the id of each is the index of its choice
    choices: list[Choice]
    prompt_length: int  # of all its prompts, each counted once
    n: int  # choices for each prompt

    @property
    def num_generated(self) -> int:
        return sum(choice.num_tokens for choice in self.choices)

    @property
    def num_reasoning(self) -> int:
        return sum(choice.num_reasoning for choice in self.choices)

    @property
    def num_cached(self) -> int:
        """Counts the prompts' reused tokens, as the first choice of each found them."""
        return sum(choice.num_cached for choice in self.choices[:: self.n])


@contextmanager
def refusing(param: str | None = None) -> Iterator[None]:
    """Blames a refusal on a field: by default, the first that its message names."""
    try:
        yield
    except PromptTooLong as error:
        # Clients know a full context by this code, or by these words.
        problem = f"the prompt is too long: {str(error).replace('the prompt has', 'it has', 1)}"
        raise ApiError(400, problem, param, "context_length_exceeded") from None
    except DraftheadError as error:
        named = (word for word in re.findall(r"\w+", str(error)) if word in ChatBody.model_fields)
        raise ApiError(400, str(error), param or next(named, None)) from None


def _max_tokens(
    model: ServedModel, body: Body, logprobs: int | None, may_be_zero: bool = False
) -> int:
    limits = {body.max_tokens, body.max_completion_tokens} - {None, -1}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    limit = next(iter(limits), None)
    if limit == 0 and not may_be_zero:
        unless = ", unless the prompt is echoed" * isinstance(body, CompletionBody)
        raise ApiError(400, f"max_tokens must be at least 1{unless}.", "max_tokens")
    if limit is not None:
        return limit
    limit = model.max_tokens or model.max_length
    if logprobs is None:
        return limit
    return max(min(limit, MAX_LOGPROBS // (body.num_choices * (1 + logprobs))), 1)


@refusing()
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
    body: Body,
    prompts: list[list[int]],
    all_params: list[SamplingParams],
    cache_salt: str,
    images: Images | None = None,
) -> list[Request]:
    """Returns a request for each of the prompts with the settings beside it."""
    with refusing("prediction"):
        prediction = prediction_tokens(core.target, body.prediction and body.prediction.text)
    request = partial(
        Request, cache_salt=cache_salt, has_named_scope=body.has_named_scope, prediction=prediction
    )
    try:
        requests = [
            core.fit(request(id, tuple(prompt), params, images=images))
            for id, (prompt, params) in enumerate(zip(prompts, all_params, strict=True))
        ]
    except DraftheadError as error:
        raise PromptTooLong(*error.args) from None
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


@refusing("prompt")
def parse_completion(model: ServedModel, body: CompletionBody, cache_salt: str) -> ParsedRequest:
    target = model.target
    template = Template(target)
    prompts = [
        template.encode(template.plain(prompt) if isinstance(prompt, str) else prompt)
        for prompt in body.prompt
    ]
    max_tokens = _max_tokens(model, body, body.logprobs, may_be_zero=body.echo)
    scores_prompt = body.echo and body.logprobs is not None
    if scores_prompt:
        _check_prompt_logprobs(model.core, prompts, body.n * (1 + (body.logprobs or 0)))
    eos_ids = frozenset() if body.ignore_eos else target.eos_ids
    with refusing("response_format"):
        grammar = response_grammar(target, eos_ids, body.response_format)
    all_params = [
        replace(params, grammar=grammar, prompt_logprobs=scores_prompt)
        for params in _params(target, body, max(max_tokens, 1), body.logprobs)
    ]
    repeated = [prompt for prompt in prompts for _ in range(body.n)]
    requests = _requests(model.core, body, repeated, all_params, cache_salt)
    echoes = [
        (given if isinstance(given, str) else target.decode(given)) if body.echo else None
        for given in body.prompt
    ]
    choices: list[Choice] = [
        TextChoice(target, request, echoes[request.id // body.n], generates=max_tokens > 0)
        for request in requests
    ]
    return ParsedRequest(requests, choices, sum(map(len, prompts)), body.n)


def _wanted(body: ChatBody) -> Wanted:
    choice = body.tool_choice
    tools = [] if choice == "none" else body.tools
    if not isinstance(choice, str):
        chosen = choice.allowed_tools.tools if isinstance(choice, AllowedTools) else [choice]
        names = {tool.function.name for tool in chosen}
        tools = [tool for tool in tools if tool.function.name in names]
        if len(tools) < len(names):
            problem = "tool_choice asks for a function that is not among the tools."
            raise ApiError(400, problem, "tool_choice")
    if body.must_call and not tools:
        raise ApiError(400, "tool_choice asks for a call, but there are no tools.", "tool_choice")
    functions = [
        Function(one.name, call_schema(one.parameters), bool(one.strict))
        for one in (tool.function for tool in tools)
    ]
    with refusing("response_format"):
        schema = response_schema(body.response_format)
    parallel_calls = body.parallel_tool_calls and not isinstance(choice, Tool)
    return Wanted(functions, body.must_call, parallel_calls, schema)


def _dialect(model: ServedModel, body: ChatBody) -> Dialect:
    """Returns the dialect for a request, whose response template finds only what it may meet."""
    dialect = model.dialect
    has_tools = bool(body.tools) and body.tool_choice != "none"
    is_held = body.must_call or body.has_response_schema
    if has_tools and not dialect.syntax and (is_held or body.tool_choice != "auto"):
        dialect = dialect.with_generic_calls()
    if is_held:
        dialect = dialect.held()
    return dialect.without("tool_calls") if dialect.syntax or not has_tools else dialect


@refusing("messages")
def prompt_of(model: ServedModel, body: ChatBody) -> ChatPrompt:
    return chat_prompt(
        model.target, _dialect(model, body), body, model.core.config.processor_kwargs
    )


def _reader(target: Target, dialect: Dialect, prompt: ChatPrompt, wanted: Wanted) -> MessageReader:
    template = dict(dialect.response_template)
    if not wanted.functions and not any(template["fields"].values()):
        return MessageReader()
    prefix: str | list[int] = prompt.tokens
    if dialect.is_built_in:  # whose anchor need not be this model's
        prefix = dialect.reasoning[0] if dialect.reasoning and prompt.stage == "reasoning" else ""
    parser = target.tokenizer.get_response_parser(
        template,
        prefix=prefix,
        tools=[{"name": one.name, "parameters": one.parameters} for one in wanted.functions],
    )
    kind = HeldCalls if dialect.syntax and wanted.functions else ParsedMessage
    return kind(parser, dialect, prompt.stage, wanted)


@refusing("messages")
def parse_chat(model: ServedModel, body: ChatBody, cache_salt: str) -> ParsedRequest:
    target = model.target
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    dialect = _dialect(model, body)
    prompt = prompt_of(model, body)
    wanted = _wanted(body)
    logprobs = body.top_logprobs if body.logprobs else None
    all_params = _params(target, body, _max_tokens(model, body, logprobs), logprobs)
    with refusing("tools" if wanted.functions else "response_format"):
        grammar = chat_grammar(target, all_params[0].eos_ids, dialect, prompt.stage, wanted)
    readers = [_reader(target, dialect, prompt, wanted) for _ in range(body.n)]
    shows_markers = model.has_special_markers and isinstance(readers[0], ParsedMessage)
    all_params = [
        replace(params, grammar=grammar, show_special_tokens=shows_markers) for params in all_params
    ]
    repeated = [prompt.tokens] * body.n
    requests = _requests(model.core, body, repeated, all_params, cache_salt, prompt.images)
    lists_tokens = bool(body.stream and body.stream_options.include_drafts)
    choices: list[Choice] = [
        ChatChoice(target, one, readers[one.id], lists_tokens) for one in requests
    ]
    return ParsedRequest(requests, choices, len(prompt.tokens), body.n)
