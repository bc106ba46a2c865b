"""Checks a caller's arguments, and completes them from the target's `generation_config`."""

import math
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from drafthead.inference.request import Request, SamplingParams
from drafthead.targets.chat.template import PromptTooLong, Template
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, suggestion

# What `generate` would act on and the engine cannot, with the value that means "off".
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "force_words_ids": [],
    "dola_layers": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "max_time": None,
    "watermarking_config": None,
}
_UNSUPPORTED_IN_SAMPLING: dict[str, object] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
}
_LIMITS = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, math.inf),
    "presence_penalty": (-math.inf, math.inf),
    "frequency_penalty": (-math.inf, math.inf),
}
_TRANSFORMERS_TOP_K = 50  # what `generate` applies to a config that samples and sets none


# What takes the place of some keywords of transformers' `generate`.
_INSTEAD = {
    "do_sample": "A temperature of 0 is greedy, and any other samples.",
    "max_length": "Did you mean max_new_tokens?",
    "stop_strings": "Did you mean stop?",
}


def check_keywords(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            hint = _INSTEAD.get(name) or suggestion(name, known)
            raise DraftheadError(f"unknown keyword {name}. {hint}")


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, whole: bool = False
) -> None:
    numeric = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if numeric and low <= value <= high and abs(value) != math.inf:
        return
    kind = "a whole number" if whole else "a number"
    if high != math.inf:
        kind += f" from {low:g} to {high:g}"
    elif low != -math.inf:
        kind += f" of at least {low:g}"
    raise DraftheadError(f"{name} must be {kind}, not {value!r}.")


def _is_batch(input_ids: object) -> bool:
    if isinstance(input_ids, list | tuple):
        return bool(input_ids) and not isinstance(input_ids[0], Integral)
    return getattr(input_ids, "ndim", 0) == 2


def list_prompts(prompts: Any) -> list[Any]:
    """Lists the prompts. A lone one counts as a list of one, and a tokenized batch as its texts."""
    if isinstance(prompts, Mapping) and _is_batch(prompts.get("input_ids")):
        if len(prompts["input_ids"]) > 1 and prompts.get("pixel_values") is not None:
            raise DraftheadError(
                "a processor's output must be for one prompt. Give a list with one for each."
            )
        masks = prompts.get("attention_mask")
        masks = [None] * len(prompts["input_ids"]) if masks is None else masks
        rows = zip(prompts["input_ids"], masks, strict=True)
        # Any other key stays, so that one which carries content is refused.
        return [{**prompts, "input_ids": ids, "attention_mask": mask} for ids, mask in rows]
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    first = listed[0] if listed else None
    is_message = isinstance(first, Mapping) and "input_ids" not in first
    return [listed] if is_message or isinstance(first, Integral) else listed


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise DraftheadError(
            f"{name} must be one value, or a list of {count}: one for each prompt."
        )
    return list(value)


def _seeds(seed: object, count: int) -> list[int]:
    if seed is None:
        seed = secrets.randbits(63)
    if isinstance(seed, Integral):
        return [int(seed) + index for index in range(count)]
    seeds = [secrets.randbits(63) if one is None else one for one in _for_each("seed", seed, count)]
    if not all(isinstance(one, Integral) for one in seeds):
        raise DraftheadError(
            f"seed must be a whole number, or a list of {count}: one for each prompt."
        )
    return [int(one) for one in seeds]


def _refusal(target: Target, name: str, cause: str) -> DraftheadError:
    value = getattr(target.generation_config, name)
    return DraftheadError(
        f"the target's generation_config sets {name}={value!r}, {cause}.\nTo do without it, remove "
        f"it from generation_config.json, or set engine.generation_config.{name} = None."
    )


def _logit_bias(target: Target, given: Mapping[Any, float] | None) -> dict[int, float]:
    config = target.generation_config
    if given is None:
        biases = config.sequence_bias or []
        pairs = list(biases.items()) if isinstance(biases, Mapping) else biases
        if any(len(tokens) != 1 for tokens, _ in pairs):
            raise _refusal(target, "sequence_bias", "but the engine can bias single tokens only")
        given = {tokens[0]: bias for tokens, bias in pairs}
    if not isinstance(given, Mapping):
        raise DraftheadError(
            f"logit_bias must map token ids to numbers, not be {type(given).__name__}."
        )
    given = {  # OpenAI's keys are strings
        int(token) if isinstance(token, str) and re.fullmatch(r"\d{1,9}", token) else token: bias
        for token, bias in given.items()
    }
    for token, bias in given.items():
        check_number("a token id in logit_bias", token, 0, target.vocab_size - 1, whole=True)
        if bias != -math.inf:
            check_number("a value in logit_bias", bias, -math.inf)
    suppressed = [token for token in config.suppress_tokens or [] if token < target.vocab_size]
    result = {**given, **dict.fromkeys(suppressed, -math.inf)}
    if sum(bias == -math.inf for bias in result.values()) == target.vocab_size:
        raise DraftheadError("logit_bias rules out every token.")
    return result


def _stop_strings(target: Target, given: str | Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        given = target.generation_config.stop_strings or ()
    stops = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(text, str) and text for text in stops):
        raise DraftheadError(
            f"stop must be one or more strings, none of them empty, not {given!r}."
        )
    if stops and target.tokenizer is None:
        raise DraftheadError(
            f"stop strings need a tokenizer, and {target.name} has none. "
            "Give --tokenizer (in Python, tokenizer=)."
        )
    return stops


def _eos_ids(target: Target, given: int | Sequence[int] | None) -> frozenset[int]:
    if given is None:
        return target.eos_ids
    tokens = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    for token in tokens:
        check_number("eos_token_id", token, 0, target.vocab_size - 1, whole=True)
    return frozenset(tokens)


def _config_numbers(target: Target) -> dict[str, Any]:
    config = target.generation_config
    values = {name: getattr(config, name, None) for name in _LIMITS}
    if not config.do_sample:
        values["temperature"] = 0
    else:
        values["temperature"] = 1.0 if config.temperature is None else config.temperature
        values["top_k"] = _TRANSFORMERS_TOP_K if config.top_k is None else config.top_k
    return {name: value for name, value in values.items() if value is not None}


def _refuse_unsupported(target: Target, sampling: bool) -> None:
    unsupported = _UNSUPPORTED | _UNSUPPORTED_IN_SAMPLING if sampling else _UNSUPPORTED
    for name, off in unsupported.items():
        if getattr(target.generation_config, name, None) not in (None, off):
            raise _refusal(target, name, "which the engine cannot honour")


def sampling_params(
    target: Target,
    count: int,
    max_new_tokens: int | Sequence[int],
    seed: int | Sequence[int] | None = None,
    logit_bias: Mapping[int, float] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    **numbers: float | Sequence[float | None] | None,
) -> list[SamplingParams]:
    """Makes the parameters of `count` prompts. `numbers` are `logprobs` and those in `_LIMITS`."""
    shared = SamplingParams(
        logit_bias=_logit_bias(target, logit_bias),
        stop=_stop_strings(target, stop),
        eos_ids=_eos_ids(target, eos_token_id),
    )
    defaults = _config_numbers(target)
    limits = _LIMITS | {"logprobs": (0, target.vocab_size)}
    caps = _for_each("max_new_tokens", max_new_tokens, count)
    columns = {name: _for_each(name, value, count) for name, value in numbers.items()}

    result = []
    for index, own_seed in enumerate(_seeds(seed, count)):
        given = {
            name: column[index] for name, column in columns.items() if column[index] is not None
        }
        values = defaults | given
        check_number("max_new_tokens", caps[index], 1, whole=True)
        for name, value in values.items():
            low, high = limits[name]
            check_number(name, value, low, high, whole=name in ("top_k", "logprobs"))
        result.append(replace(shared, max_new_tokens=caps[index], seed=own_seed, **values))
    _refuse_unsupported(target, sampling=any(params.temperature for params in result))
    return result


def prediction_tokens(target: Target, given: object) -> tuple[int, ...]:
    """Returns the tokens of one prediction: a text, token ids or None."""
    if given is None or isinstance(given, str):
        with suppress(PromptTooLong):
            tokens = Template(target).plain(given, special_tokens=False) if given else []
            if len(tokens) <= target.context:
                return tuple(token for token in tokens if token < target.vocab_size)
        raise DraftheadError(
            f"prediction is longer than the context of {target.name} ({target.context} tokens)."
        )
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        raise DraftheadError(f"prediction must be a text or token ids, not {type(given).__name__}.")
    for token in given:
        check_number("a token id in prediction", token, 0, target.vocab_size - 1, whole=True)
    return tuple(map(int, given))


def predictions(target: Target, given: Any, count: int) -> list[tuple[int, ...]]:
    """Returns the tokens of each prompt's prediction, from one for all or a list of them."""
    if isinstance(given, list | tuple) and given and not isinstance(given[0], Integral):
        return [prediction_tokens(target, one) for one in _for_each("prediction", given, count)]
    return [prediction_tokens(target, given)] * count


def fit_context(
    target: Target, request: Request, label: str, capacity: float = math.inf
) -> Request:
    """Cuts `max_new_tokens` to what the context and a KV cache of `capacity` tokens leave.

    `label` names the prompt in an error.
    """
    length = len(request.prompt)
    max_length = int(min(target.context, capacity))
    if length < max_length:
        return request.capped(max_length - length)
    limit = f"the context of {target.name} ({target.context} tokens). Shorten it."
    if length < target.context:
        limit = (
            f"the KV cache ({capacity} tokens). Shorten it, or raise --kv-cache-tokens "
            "(in Python, kv_cache_tokens=)."
        )
    raise PromptTooLong(
        f"{label} has {length} tokens, which leaves no room for an answer in {limit}"
    )
