"""A request: a prompt and how to continue it. `arguments.py` checks a caller's values once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from drafthead.inference.sampling.triggers import Grammar
from drafthead.targets.vision.images import Images


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int = 128  # at least 1, and within the target's context
    temperature: float = 0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    eos_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: bool = False  # `logprobs` also covers the prompt, which then reuses no prefix
    show_special_tokens: bool = False  # in the text, but for EOS
    grammar: Grammar | None = None  # compiled for `eos_ids`

    @property
    def penalised(self) -> bool:
        return (
            self.repetition_penalty != 1
            or self.presence_penalty != 0
            or self.frequency_penalty != 0
        )


@dataclass(frozen=True)
class Request:
    id: int  # the caller's own, which its outputs carry
    prompt: tuple[int, ...]
    params: SamplingParams
    taps: tuple[int, ...] = ()  # the hidden states to return
    cache_salt: str | None = None  # requests share cached prefixes only if theirs is the same
    has_named_scope: bool = False  # the caller chose that scope, so its answers may be drafted from
    prediction: tuple[int, ...] = ()  # what the answer is expected to repeat much of
    images: Images | None = None  # those of the prompt

    def capped(self, max_new_tokens: int) -> Request:
        limit = min(max_new_tokens, self.params.max_new_tokens)
        return replace(self, params=replace(self.params, max_new_tokens=limit))
