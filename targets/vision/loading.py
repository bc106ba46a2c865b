"""Loads what a target needs for images: its processor, and its vision tower without its decoder."""

import copy
import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors.torch import load_file

from drafthead.targets.loading.file_tensors import safetensors_files
from drafthead.targets.target import Target
from drafthead.targets.vision.families import FAMILIES
from drafthead.utils.errors import DraftheadError
from drafthead.utils.hub import Location, hub_problem

# transformers is imported where it is needed, so that a quick start stays so until an image comes.

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_NOT_OF_TOWER = re.compile(r"language_model|text_model|lm_head")
_DECODERS = ("language_model", "text_model")  # what the families' wrappers call theirs


def model_type(target: Target) -> str:
    """Returns the type of the whole model, of which the target may have loaded just the decoder."""
    if getattr(target, "is_from_gguf", False):
        return "GGUF"
    if path := target.stored_at and target.stored_at.optional_file("config.json"):
        return str(json.loads(path.read_bytes()).get("model_type"))
    return str(target.model.config.model_type)


def reads_images(target: Target) -> bool:
    return model_type(target) in FAMILIES


@contextmanager
def _explained(what: str, target: Target) -> Iterator[None]:
    from drafthead.targets.loading.checkpoint import LOAD_ERRORS

    try:
        yield
    except DraftheadError:
        raise
    except (*LOAD_ERRORS, TypeError) as error:
        cause = " ".join(hub_problem(error).split())
        raise DraftheadError(f"cannot load the {what} of {target.name}: {cause}") from error


def load_config(target: Target) -> Any:
    from drafthead.targets.loading import checkpoint

    if not target.stored_at:
        return target.model.config
    with _explained("config", target):
        return checkpoint.load_config(target.stored_at, trust_remote_code=False)


def without_videos(kind: Any) -> Any:
    """Returns a processor's class without its part for videos, which would need torchvision."""
    if "video_processor" not in kind.get_attributes():
        return kind

    class ImagesOnly(kind):  # type: ignore[misc]
        @classmethod
        def from_pretrained(cls, name: str, **options: Any) -> Any:
            return super().from_pretrained(name, video_processor=False, **options)

        def check_argument_for_proper_class(self, name: str, argument: object) -> None:
            if name != "video_processor":
                super().check_argument_for_proper_class(name, argument)

    return ImagesOnly


def load_processor(target: Target, config: Any) -> Any:
    from transformers import PROCESSOR_MAPPING

    from drafthead.targets.loading.checkpoint import hub_options

    places = [target.stored_at] if target.stored_at else []
    if not places and (base := target.model.name_or_path):  # an adapter's may be with its base
        places = [Location.parse(name) for name in dict.fromkeys([target.name, base])]
    for place in places:
        if any(map(place.optional_file, _PROCESSOR_FILES)):
            with _explained("processor", target):
                kind = without_videos(PROCESSOR_MAPPING[type(config)])
                return kind.from_pretrained(
                    place.repository, trust_remote_code=False, **hub_options(place)
                )
    raise DraftheadError(
        f"{target.name} has no {_PROCESSOR_FILES[0]}, which says how to prepare an image. "
        "Save its processor there, or in Python give a processor's output as the prompt."
    )


@contextmanager
def _without_load_report() -> Iterator[None]:
    logger = logging.getLogger("transformers.modeling_utils")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of empty tensors
            yield
    finally:
        logger.disabled = was_disabled


def _decoder_name(model: Any) -> str:
    return next(name for name in _DECODERS if hasattr(model.model, name))


def _without_decoder(config: Any) -> Any:
    """Returns a config whose text and audio parts are next to empty."""
    config = copy.deepcopy(config)
    sizes = {"num_hidden_layers": 0, "vocab_size": 1, "vocab_size_per_layer_input": 1}
    config.text_config.update(sizes | {"pad_token_id": None})
    config.audio_config = None
    return config


def load_tower(target: Target, config: Any) -> Any:
    """Returns the family's whole model. Where that is loaded for this, it has no decoder."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    from drafthead.targets.hf_target import HFTarget

    location = target.stored_at
    if not location or (type(target) is HFTarget and hasattr(target.model, "get_image_features")):
        return target.model
    if files := getattr(target, "files", None):
        files.check()
    with _explained("vision tower", target), _without_load_report():
        tensors = {
            name: tensor
            for path in safetensors_files(location)
            for name, tensor in load_file(path).items()
            if not _NOT_OF_TOWER.search(name)
        }
        model, report = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].from_pretrained(
            None,
            config=_without_decoder(config),
            state_dict=tensors,
            dtype=target.dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    decoder = _decoder_name(model)
    for key in sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        if not key.startswith((f"model.{decoder}.", "lm_head.")):
            raise DraftheadError(
                f"the vision tower of {target.name} does not fit its config: {key} is missing "
                "from its safetensors files, or has another shape."
            )
    setattr(model.model, decoder, None)
    model.lm_head = None
    for weight in model.parameters():  # it may be a view of its file
        weight.data = weight.data.to(target.device, copy=True)
    return model.to(target.device).eval().requires_grad_(False)


def with_decoder(tower: Any, stock: Target) -> Any:
    """Returns a whole model for transformers to run, of a tower and `Target.as_hf`'s decoder."""
    whole = copy.deepcopy(tower, {id(weight): weight for weight in tower.parameters()})
    setattr(whole.model, _decoder_name(whole), stock.decoder)
    whole.lm_head = stock.model.get_output_embeddings()
    whole.config.text_config = stock.config
    whole.model.vocab_size = stock.vocab_size
    whole.generation_config = stock.generation_config
    return whole
