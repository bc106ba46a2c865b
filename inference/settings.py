"""The settings of one call: checked, with the gaps filled from the target's `generation_config`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from drafthead._errors import DraftheadError

# What `generate` would act on and the engine cannot, with the value that means "off".
_UNSUPPORTED: dict[str, Any] = {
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
_UNSUPPORTED_IN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_LIMITS = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, math.inf),
    "presence_penalty": (-math.inf, math.inf),
    "frequency_penalty": (-math.inf, math.inf),
}


@dataclass(frozen=True)
class Settings:
    temperature: float = 0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    eos_ids: frozenset[int] = frozenset()

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


def check_number(name: str, value: Any, low: float, high: float = math.inf, whole: bool = False) -> None:
    numeric = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (numeric and low <= value <= high and abs(value) != math.inf):
        limits = (
            "" if low == -math.inf else f" of at least {low:g}" if high == math.inf else f" from {low:g} to {high:g}"
        )
        raise DraftheadError(f"{name} must be a {'whole ' * whole}number{limits}, not {value!r}.")


def _refuse(config: Any, name: str, cause: str) -> DraftheadError:
    return DraftheadError(
        f"the target's generation_config sets {name}={getattr(config, name)!r}, {cause}.\nTo do without it, remove "
        f"it from generation_config.json, or set engine.generation_config.{name} = None."
    )


def _logit_bias(config: Any, given: Mapping[int, float] | None, vocab_size: int) -> dict[int, float]:
    if given is None:
        biases = config.sequence_bias or []
        pairs = list(biases.items()) if isinstance(biases, Mapping) else biases
        if any(len(tokens) != 1 for tokens, _ in pairs):
            raise _refuse(config, "sequence_bias", "but the engine can bias single tokens only")
        given = {tokens[0]: bias for tokens, bias in pairs}
    for token, bias in given.items():
        check_number("a token id in logit_bias", token, 0, vocab_size - 1, whole=True)
        if bias != -math.inf:
            check_number("a value in logit_bias", bias, -math.inf)
    result = {**given, **{token: -math.inf for token in config.suppress_tokens or [] if token < vocab_size}}
    if sum(bias == -math.inf for bias in result.values()) == vocab_size:
        raise DraftheadError("logit_bias rules out every token.")
    return result


def resolve(
    config: Any,
    vocab_size: int,
    logit_bias: Mapping[int, float] | None = None,
    stop: str | Sequence[str] | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    **numbers: float | None,
) -> Settings:
    values: dict[str, Any] = {name: getattr(config, name, None) for name in _LIMITS}
    values["temperature"] = (1.0 if config.temperature is None else config.temperature) if config.do_sample else 0
    values |= {name: value for name, value in numbers.items() if value is not None}
    values = {name: value for name, value in values.items() if value is not None}
    for name, value in values.items():
        check_number(name, value, *_LIMITS[name], whole=name == "top_k")
    for name, off in (_UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if values["temperature"] else {})).items():
        if getattr(config, name, None) not in (None, off):
            raise _refuse(config, name, "which the engine cannot honour")

    stop = config.stop_strings or () if stop is None else stop
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise DraftheadError(f"stop must be one or more strings, none of them empty, not {stop!r}.")
    eos: Any = config.eos_token_id if eos_token_id is None else eos_token_id
    eos_ids = [] if eos is None else list(eos) if isinstance(eos, Sequence) else [eos]
    for token in eos_ids if eos_token_id is not None else []:
        check_number("eos_token_id", token, 0, vocab_size - 1, whole=True)
    biases = _logit_bias(config, logit_bias, vocab_size)
    return Settings(**values, logit_bias=biases, stop=stops, eos_ids=frozenset(eos_ids))
