"""The public face of inference."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from os import PathLike
from typing import Any, TypedDict, Unpack

from drafthead.heads.names import AUTO
from drafthead.inference import arguments
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.threaded import ThreadedCore
from drafthead.inference.loading import EngineArgs, ModelSource, load_core
from drafthead.inference.outputs import Chunk, Completion
from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar import response_grammar
from drafthead.targets.chat.template import Template
from drafthead.targets.target import Prompt
from drafthead.utils.errors import DraftheadError

# One value for all prompts, or one for each. None follows the target's `generation_config`.
Numbers = float | Sequence[float | None] | None
Integers = int | Sequence[int | None] | None
Prediction = str | Sequence[int] | None


class Settings(TypedDict, total=False):
    """The keywords of `generate` and `stream`."""

    temperature: Numbers  # 0 is greedy
    top_k: Integers
    top_p: Numbers
    min_p: Numbers
    repetition_penalty: Numbers
    presence_penalty: Numbers
    frequency_penalty: Numbers
    seed: int | Sequence[int] | None  # prompt i draws from seed + i, or from seed[i]
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stop: str | Sequence[str] | None
    eos_token_id: int | Sequence[int] | None
    logprobs: Integers
    response_format: Mapping[str, Any] | None  # OpenAI's: JSON, or JSON that follows a schema
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    processor_kwargs: Mapping[str, Any] | None  # for images, in place of the engine's own
    continue_final_message: bool
    batch_size: int | None  # the most of the prompts that run at once
    # Calls share cached prefixes only if theirs is the same. With one, they share answers as drafts.
    cache_salt: str | None
    prediction: Prediction | Sequence[Prediction]  # what the answer is expected to repeat much of


class Engine:
    """Generates what the target would, in fewer passes. Build one with `from_pretrained`.

    Any number of threads and open streams may use it at once. They share one running batch.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._threaded = ThreadedCore(core)

    @classmethod
    def from_pretrained(
        cls,
        head: str | PathLike[str] | None = AUTO,
        target: ModelSource | None = None,
        **options: Any,
    ) -> "Engine":
        """Loads a head (a folder, a hub id or "smollm2-135m") and its target, or the target given.

        The default, "auto", takes the `draft_model` if there is one, or a shipped head that matches
        the target, or the target's own MTP module, or else prompt lookup, and `summary` says which.
        "lookup" drafts by prompt lookup alone, and None without a draft model is plain decoding.

        `target` is a hub id, a folder, a GGUF file or a loaded model. `options` are the other
        fields of `EngineArgs`, such as `quantize`, `tree_nodes` and `kv_cache_tokens`.
        """
        arguments.check_keywords(options, [field.name for field in fields(EngineArgs)])
        return cls(load_core(head, target, **options))

    @property
    def summary(self) -> str:
        """One line on what runs where, and whether drafts are verified as trees or as chains."""
        return self._core.summary

    @property
    def tokenizer(self) -> Any:
        """The target's tokenizer, or None if it has none."""
        return self._core.target.tokenizer

    @property
    def generation_config(self) -> Any:
        """The target's own config, which gives each setting left at None its value."""
        return self._core.target.generation_config

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 128,
        **settings: Unpack[Settings],
    ) -> list[Completion]:
        """Returns one completion for each prompt, in order. `stream` explains the arguments."""
        with closing(self.stream(prompts, max_new_tokens, **settings)) as chunks:
            finished = {chunk.index: chunk.completion for chunk in chunks if chunk.completion}
        return [finished[index] for index in range(len(finished))]

    def stream(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 128,
        **settings: Unpack[Settings],
    ) -> Generator[Chunk, None, None]:
        """Yields each token as it is settled. All input is checked before this returns.

        A prompt is a string, a list of messages, a list of token ids, or the output of a tokenizer
        or a processor; a lone prompt counts as a list of one. Each number is one value, or a list
        with one for each prompt. Closing or dropping the stream frees the unfinished prompts.
        """
        arguments.check_keywords(settings, ["max_new_tokens", *Settings.__annotations__])
        target = self._core.target
        target.check_unchanged()
        given: dict[str, Any] = dict(settings)
        batch_size = given.pop("batch_size", None)
        if batch_size is None:
            batch_size = self._core.config.max_batch_size
        arguments.check_number("batch_size", batch_size, 1, whole=True)
        cache_salt = given.pop("cache_salt", None)
        if not isinstance(cache_salt, str | None):
            raise DraftheadError(f"cache_salt must be a string, not {cache_salt!r}.")
        processor_kwargs = given.pop("processor_kwargs", None)
        if processor_kwargs is None:
            processor_kwargs = self._core.config.processor_kwargs
        template = Template(target, given.pop("chat_template_kwargs", None), processor_kwargs)
        tools = given.pop("tools", None)
        continued = given.pop("continue_final_message", False)
        response_format = given.pop("response_format", None)

        listed = arguments.list_prompts(prompts)
        predictions = arguments.predictions(target, given.pop("prediction", None), len(listed))
        all_params = arguments.sampling_params(target, len(listed), max_new_tokens, **given)
        grammar = (
            response_grammar(target, all_params[0].eos_ids, response_format) if listed else None
        )
        requests = []
        for index, (prompt, params) in enumerate(zip(listed, all_params, strict=True)):
            tokens, images = template.read(prompt, tools, continued)
            request = Request(
                index,
                tuple(tokens),
                replace(params, grammar=grammar),
                cache_salt=cache_salt,
                has_named_scope=bool(cache_salt),
                prediction=predictions[index],
                images=images,
            )
            label = f"prompt {index}" if len(listed) > 1 else "the prompt"
            requests.append(self._core.fit(request, label))
        return self._chunks(requests, batch_size)

    def _chunks(self, requests: list[Request], batch_size: int) -> Generator[Chunk, None, None]:
        with closing(self._threaded.run(requests, batch_size)) as outputs:
            for output in outputs:
                last = len(output.tokens) - 1
                for place, token in enumerate(output.tokens):
                    yield Chunk(
                        index=output.request_id,
                        token_id=token,
                        text=output.texts[place],
                        drafted=place < output.num_drafted,
                        completion=output.completion if place == last else None,
                    )
