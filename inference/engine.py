"""The public face of inference."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any

import torch

from drafthead.inference import arguments
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.threaded import SharedCore
from drafthead.inference.loading import ModelSource, load_core
from drafthead.inference.outputs import Chunk, Completion
from drafthead.inference.request import Request
from drafthead.inference.sampling.grammar import response_grammar
from drafthead.targets.chat.template import Template
from drafthead.targets.target import Prompt

# One value for all prompts, or one for each. None follows the target's `generation_config`.
Numbers = float | Sequence[float | None] | None
Integers = int | Sequence[int | None] | None


def _keywords(function: Callable[..., object]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "unknown"]


class Engine:
    """Generates what the target would, in fewer passes. Build one with `from_pretrained`.

    Any number of threads and open streams may use it at once. They share one running batch.
    """

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._shared = SharedCore(core)

    @classmethod
    def from_pretrained(
        cls,
        head: str | PathLike[str] | None,
        target: ModelSource | None = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tree_nodes: int | None = None,
        lookup: bool = True,
        *,
        fixed_tree: bool = False,
        draft_model: ModelSource | None = None,
        acceptance: str = "match",
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        quantize: str | None = None,
        **unknown: object,
    ) -> "Engine":
        """Loads a head (a folder, a hub id or "smollm2-135m") and its target, or the target given.

        `head="lookup"` drafts by prompt lookup alone, and `head=None` without a draft model is
        plain decoding. `target` and `draft_model` are hub ids, folders or loaded models.
        `tree_nodes` counts the root; None lets the engine choose. `lookup` adds continuations found
        in the text so far to a head's tree. `acceptance` is "match" (same tokens as plain
        decoding), "ratio" (same distribution) or "typical" (lossy). `fixed_tree` drafts one shape,
        the best by the acceptance measured in training, in place of a tree grown at each step.
        `quantize` is "int8" or "int4", on a CPU: it changes the target, and so its output. A target
        may also be a GGUF file.
        """
        arguments.refuse_keywords(unknown, _keywords(cls.from_pretrained))
        core = load_core(
            head,
            target,
            dtype,
            device,
            tree_nodes,
            lookup,
            fixed_tree=fixed_tree,
            draft_model=draft_model,
            acceptance=acceptance,
            tokenizer=tokenizer,
            trust_remote_code=trust_remote_code,
            quantize=quantize,
        )
        return cls(core)

    @property
    def summary(self) -> str:
        """One line on what runs where, and whether drafts are verified as trees or as chains."""
        return self._core.summary

    @property
    def tokenizer(self) -> Any:
        """The target's, or None if it has none."""
        return self._core.target.tokenizer

    @property
    def generation_config(self) -> Any:
        """The target's own, which gives each setting left at None its value."""
        return self._core.target.model.generation_config

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 128,
        temperature: Numbers = None,
        top_k: Integers = None,
        top_p: Numbers = None,
        seed: int | Sequence[int] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """One completion for each prompt, in order. `stream` explains the arguments."""
        with closing(
            self.stream(prompts, max_new_tokens, temperature, top_k, top_p, seed, **options)
        ) as chunks:
            finished = {chunk.index: chunk.completion for chunk in chunks if chunk.completion}
        return [finished[index] for index in range(len(finished))]

    def stream(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 128,
        temperature: Numbers = None,
        top_k: Integers = None,
        top_p: Numbers = None,
        seed: int | Sequence[int] | None = None,
        *,
        min_p: Numbers = None,
        repetition_penalty: Numbers = None,
        presence_penalty: Numbers = None,
        frequency_penalty: Numbers = None,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        logprobs: Integers = None,
        response_format: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **unknown: object,
    ) -> Generator[Chunk, None, None]:
        """Yields each token as it is settled. All input is checked before this returns.

        A prompt is a string, a list of messages or a list of token ids; a lone prompt counts as a
        list of one. Each number is one value, or a list with one for each prompt. Temperature 0 is
        greedy. Prompt i draws from `seed + i`, or from `seed[i]`. At most `batch_size` of the
        prompts run at once. Closing or dropping the stream frees them. `response_format` is
        OpenAI's: it holds every answer to JSON, or to a JSON schema.
        """
        arguments.refuse_keywords(unknown, _keywords(self.stream))
        target = self._core.target
        target.check_unchanged()
        if batch_size is None:
            batch_size = self._core.config.max_batch_size
        arguments.check_number("batch_size", batch_size, 1, whole=True)
        listed = arguments.list_prompts(prompts)
        all_params = arguments.sampling_params(
            target,
            len(listed),
            max_new_tokens,
            seed,
            logit_bias,
            stop,
            eos_token_id,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logprobs=logprobs,
        )
        template = Template(target, chat_template_kwargs)
        grammar = (
            response_grammar(target, all_params[0].eos_ids, response_format) if listed else None
        )
        requests = []
        for index, (prompt, params) in enumerate(zip(listed, all_params, strict=True)):
            params = replace(params, grammar=grammar)
            tokens = template.encode(prompt, tools, continue_final_message)
            label = f"prompt {index}" if len(listed) > 1 else "the prompt"
            requests.append(
                Request(
                    index, tuple(tokens), arguments.fit_context(target, len(tokens), params, label)
                )
            )
        return self._chunks(requests, batch_size)

    def _chunks(self, requests: list[Request], batch_size: int) -> Generator[Chunk, None, None]:
        with closing(self._shared.run(requests, batch_size)) as outputs:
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
