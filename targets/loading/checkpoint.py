"""Loads a model and its tokenizer, and refuses what transformers would load wrongly."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location, hub_problem

LOAD_ERRORS = (OSError, ValueError, KeyError, RuntimeError, ImportError, SafetensorError)
# Tensors without which a quantized weight's values mean nothing. Scales of activations and of the
# KV cache are not.
_QUANTIZATION_TENSOR = re.compile(
    r"weight_\w*scale|scale_\w*weight|scale_inv|^w?_?scales?$|zero|absmax|^SCB$"
)
# Tensors that the text model's forward does without, by a part of their name.
_SIDE_TENSOR = re.compile(
    r"""
    (^|[._])(mtp|nextn|medusa|draft|eagle)[._]  # modules that draft
    | vision|visual|image|audio|speech|talker|multi_modal|mm_projector|connector|cross_?att
    | ^(v_head|value_head|reward_head|score|classifier|multiple_choice_head)\.  # other tasks' heads
    | \.(inv_freq|cos_cached|sin_cached|masked_bias|causal_mask|_extra_state)$  # computed anew
    | \.(attn|attention)\.bias$  # a causal mask, in old checkpoints
    | \.(input|q|k|v|kv)_scale$  # of activations and the KV cache
    """,
    re.VERBOSE,
)
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    "vocab.txt",
)


def hub_options(location: Location) -> dict[str, str | None]:
    """Returns the keywords that `from_pretrained` takes beside `location.repository`."""
    return {"revision": location.revision, "subfolder": location.subfolder}


class _AsWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (
            not record.pathname.endswith("loading_report.py")
            and "LOAD REPORT" not in record.getMessage()
        ):
            warnings.warn(f"transformers: {record.getMessage()}", stacklevel=1)


@contextmanager
def warnings_shown() -> Iterator[None]:
    """Turns what transformers logs into warnings, where a command has silenced its log."""
    logger = logging.getLogger("transformers")
    if logger.isEnabledFor(logging.WARNING):
        yield
        return
    level = logger.level
    handlers = logger.handlers
    logger.handlers = [_AsWarnings()]
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers = handlers


def load_config(location: Location, trust_remote_code: bool) -> PreTrainedConfig:
    options = hub_options(location)
    config = AutoConfig.from_pretrained(
        location.repository, trust_remote_code=trust_remote_code, **options
    )
    if config.is_encoder_decoder:
        raise DraftheadError(
            f"{location} is an encoder-decoder model; only decoder-only models can be drafted for."
        )
    method = quantization_method(config)
    if method not in (None, "bitsandbytes", *AUTO_QUANTIZATION_CONFIG_MAPPING):
        raise DraftheadError(
            f"{location} is quantized with {method}, which transformers cannot read: it would "
            "take the stored values without their scales. Use the original model."
        )
    return config


def quantization_method(config: PreTrainedConfig) -> str | None:
    for part in config, config.get_text_config(decoder=True):
        if settings := getattr(part, "quantization_config", None):
            method = (settings if isinstance(settings, dict) else vars(settings)).get(
                "quant_method"
            )
            return getattr(method, "value", method)
    return None


def model_class(config: PreTrainedConfig) -> Any:
    wrapper = type(config) not in AutoModelForCausalLM._model_mapping and hasattr(
        config, "text_config"
    )
    return AutoModelForImageTextToText if wrapper else AutoModelForCausalLM


def load_model(location: Location, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    config = load_config(location, trust_remote_code)
    try:
        model, report = model_class(config).from_pretrained(
            location.repository,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
            **hub_options(location),
        )
    except ImportError as error:
        method = quantization_method(config)
        what = f"is quantized with {method}, which needs" if method else "needs"
        raise DraftheadError(
            f"{location} {what} another package: {' '.join(str(error).split())}"
        ) from error
    _check_report(location, model, report)
    return model


def _check_report(location: Location, model: PreTrainedModel, report: dict[str, Any]) -> None:
    """Refuses a checkpoint whose tensors are not those of its model.

    transformers skips a tensor that it has no place for, and fills one that it lacks at random.
    """
    unused = sorted(report["unexpected_keys"])
    modules = {name for name, _ in model.named_modules()}
    for key in unused:
        owner, _, name = key.rpartition(".")
        if owner.removesuffix(".weight") in modules and _QUANTIZATION_TENSOR.search(name):
            raise DraftheadError(
                f"{location} is quantized in a way that its config does not tell transformers of: "
                f"{key} would be ignored, and the weights read without their scales. Use the "
                "original model."
            )
    if report["missing_keys"]:
        raise DraftheadError(
            f"{location} is not a whole causal language model: it lacks {min(report['missing_keys'])}."
        )
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise DraftheadError(
            f"{location} does not fit its config: {key} has shape {list(stored)}, not {list(wanted)}."
        )
    mtp_layers = _mtp_layers(model, unused)
    stray = [key for key in unused if not (_SIDE_TENSOR.search(key) or key.startswith(mtp_layers))]
    if stray:
        raise DraftheadError(
            f"{location} does not fit its config: a {type(model).__name__} would leave out "
            f"{len(stray)} of its tensors, such as {stray[0]}.\n"
            "Mend config.json, or remove those tensors if they are no part of the text model."
        )


def _mtp_layers(model: PreTrainedModel, unused: list[str]) -> tuple[str, ...]:
    """Returns the prefixes of MTP modules that are stored as layers behind the decoder's last."""
    config = model.config.get_text_config(decoder=True)
    declared = getattr(config, "num_nextn_predict_layers", None) or 0
    return tuple(
        found[0]
        for key in unused
        if (found := re.match(r".*?\blayers\.(\d+)\.", key))
        and (".eh_proj." in key or 0 <= int(found[1]) - config.num_hidden_layers < declared)
    )


def load_tokenizer(
    locations: list[Location], trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """Returns the first tokenizer that loads, from a repository's root if its subfolder has none.

    Without one, token ids still work.
    """
    roots = [
        Location(place.repository, "", place.revision) for place in locations if place.subfolder
    ]
    failure = None
    for location in filter(_has_tokenizer, [*locations, *roots]):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                location.repository, trust_remote_code=trust_remote_code, **hub_options(location)
            )
        except (*LOAD_ERRORS, TypeError) as error:
            failure = f"cannot load the tokenizer of {location}, so only token ids will work: {hub_problem(error)}"
            continue
        if not tokenizer.chat_template:
            tokenizer.chat_template = _template_beside(locations)
        return tokenizer
    if failure:
        warnings.warn(failure, stacklevel=2)
    return None


def _has_tokenizer(location: Location) -> bool:
    """Says whether a tokenizer's files exist. Without them, transformers makes an empty one."""
    if location.local:
        folder = Path(location.repository)
        return any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
    return any(location.optional_file(name) for name in _TOKENIZER_FILES)


def _template_beside(locations: list[Location]) -> str | None:
    """Returns a chat template that is kept with a processor, or with an adapter's base model."""
    for location in locations:
        if path := location.optional_file("chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        for name in "chat_template.json", "processor_config.json":
            path = location.optional_file(name)
            try:
                template = json.loads(path.read_bytes()).get("chat_template") if path else None
            except (ValueError, AttributeError) as error:
                raise DraftheadError(
                    f"{name} of {location} is not a JSON object: {error}"
                ) from error
            if isinstance(template, str):
                return template
    return None
