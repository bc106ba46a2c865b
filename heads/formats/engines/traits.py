"""Lists what sets a head apart from the plainest of its kind.

An engine has to know each such trait to draft as we do.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from drafthead.heads.config import HeadConfig
from drafthead.heads.embedding import embedding_multiplier, keeps_directions
from drafthead.heads.formats.engines.families import sglang_ids, taps_from_sglang
from drafthead.heads.formats.layouts.published import BLOCK_KINDS
from drafthead.heads.registry import options_class
from drafthead.targets.target import Target
from drafthead.utils.schema import build


class Trait(NamedTuple):
    name: str
    description: str
    key: str = ""  # the recipe key that trains a head without it


def default_taps(num_layers: int) -> tuple[int, ...]:
    """Returns the taps that every engine takes for EAGLE-3 when a config is silent."""
    return 2, num_layers // 2, num_layers - 3


def options_of(config: HeadConfig) -> Any:
    """Returns the head's options, with defaults for those that a stored head predates."""
    return build(options_class(config.kind), config.options, "head.")


def embedding_scale(config: HeadConfig, target: Target) -> float | None:
    """Returns the factor on the stored rows that the head reads, or None if it reads others."""
    if stated := getattr(options_of(config), "embedding_scale", None):
        return float(stated)
    return 1.0 if config.own_embedding else embedding_multiplier(target)


def _table_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    size = config.draft_vocab_size
    if size < target.vocab_size:
        yield Trait(
            "draft_vocab",
            f"a draft vocabulary of {size} tokens",
            f"draft_vocab_size={target.vocab_size}",
        )
    if config.own_outputs:
        yield Trait("own_output", "an lm_head of its own")
    if config.own_outputs > 1 and size < target.vocab_size:
        yield Trait("reduced_outputs", "several reduced output matrices")
    if config.own_embedding == target.hidden_size:
        yield Trait("own_embedding", "an embedding of its own")
    elif config.own_embedding:
        yield Trait("own_width", "another width than its target's")


def _attention_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    layer = config.layer
    rope = layer.rope_parameters.get("rope_type", "default")
    if rope != "default":
        yield Trait(f"rope_{rope}", f"RoPE scaling of the type {rope}")
    if "partial_rotary_factor" in layer.rope_parameters:
        yield Trait("partial_rope", "RoPE on only a part of each attention head")
    if layer.qkv_bias and layer.output_bias:
        yield Trait("attention_bias", "biases on all four projections of its attention")
    elif layer.qkv_bias:
        yield Trait("qkv_bias", "biases on its queries, keys and values")
    elif layer.output_bias:
        yield Trait("output_bias", "a bias on its attention's output alone")
    if layer.qk_norm and config.kind not in BLOCK_KINDS:
        yield Trait("qk_norm", "norms on its queries and keys")
    if layer.head_dim * layer.num_heads != (config.own_embedding or target.hidden_size):
        yield Trait("head_dim", "attention of another width than its states")


def _window_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    options = options_of(config)
    if options.sliding_window:
        yield Trait("window", "a sliding window", "sliding_window=null")
    if options.full_attention_layers:
        yield Trait("mixed_windows", "a window in only some layers", "full_attention_layers=null")


def _tap_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    inner = f"taps within 1..{target.num_layers - 1}"
    if config.taps[0] == 0 or target.num_layers in config.taps:
        yield Trait("outer_taps", "a tap on the embedding or the final state", inner)
    if config.taps[-1] > target.num_layers:
        yield Trait("last_output", "a tap on the last layer's output", inner)


def _eagle3_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    options = options_of(config)
    taps = config.taps
    usual = default_taps(target.num_layers)
    usual_key = f"taps={list(usual)}".replace(" ", "") if target.num_layers > 6 else ""
    if taps != usual:
        yield Trait("taps", f"the taps {list(taps)}", usual_key)
    if taps[0] == 1 and taps_from_sglang(sglang_ids(taps, target), target)[0] != 1:
        yield Trait("first_tap", "a first tap of 1, on a target like DeepSeek", usual_key)
    if len(taps) != 3:
        yield Trait("tap_count" if len(taps) > 1 else "one_tap", "other than three taps", usual_key)
    if options.tap_norm == "joined":
        yield Trait("joined_norm", "a norm on the joined taps", "tap_norm=none")
    if options.tap_norm == "each":
        yield Trait("tap_norms", "a norm for each tap", "tap_norm=none")
    if options.norm_output:
        yield Trait("norm_output", "a normed state for its next step", "norm_output=false")
    if options.norm_before_residual:
        yield Trait("normed_residual", "a normed residual", "norm_before_residual=false")
    if options.num_layers > 1:
        yield Trait("layers", f"{options.num_layers} layers", "num_layers=1")
    if not config.own_embedding and not keeps_directions(target):
        yield Trait("normed_embedding", "a target that norms its embedding")


def _eagle_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    if options_of(config).fc_bias:
        yield Trait("fc_bias", "a bias in fc", "fc_bias=false")
    if embedding_scale(config, target) != 1:
        yield Trait("scaled_embedding", "a target that scales its embedding", "kind=eagle3")


def _block_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    options = options_of(config)
    scale = embedding_scale(config, target)
    if scale is None:
        yield Trait("normed_embedding", "a target that norms its embedding", "kind=eagle3")
    elif scale != 1:
        yield Trait(
            "scaled_embedding",
            "a target or an option that scales its embedding",
            "embedding_scale=1",
        )
    causal = [layer for layer in range(options.num_layers) if options.is_causal(layer)]
    if any(options.window(layer) is None for layer in causal):
        yield Trait(
            "causal_full", "causal blocks in a layer without a window", "causal_layers=none"
        )
    if 0 < len(causal) < options.num_layers:
        yield Trait("mixed_causal", "causal blocks in only some layers", "causal_layers=none")
    # Without a bias or a selector after them, these two leave the order of the tokens as it is.
    if config.kind != "dflash" and options.logit_scale != 1:
        yield Trait("logit_scale", "a factor on its logits", "logit_scale=1")
    if config.kind != "dflash" and options.logit_softcap:
        yield Trait("logit_softcap", "a cap on its logits", "logit_softcap=null")


def _dspark_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    if not options_of(config).markov_rank:
        yield Trait("no_markov", "no Markov bias", "markov_rank=256")


def _dflash2_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    # llama.cpp returns a slot's candidates and their scores in the place of its state.
    count = options_of(config).selector_top_k
    if count * (count + 1) > target.hidden_size:
        most = (math.isqrt(4 * target.hidden_size + 1) - 1) // 2
        yield Trait(
            "many_candidates", f"{count} candidates for each slot", f"selector_top_k={most}"
        )


def _medusa_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    options = options_of(config)
    if options.num_layers > 1:
        yield Trait("layers", f"{options.num_layers} layers", "num_layers=1")
    if options.num_heads > 5:
        yield Trait("many_heads", "more than five offsets", "num_heads=5")


def _mtp_traits(config: HeadConfig, target: Target) -> Iterator[Trait]:
    options = options_of(config)
    if options.modules > 1:
        yield Trait("modules", "a module for each depth", "modules=1")
    if options.zero_first_embedding:
        yield Trait(
            "zeroed_first", "a zeroed embedding at position 0", "zero_first_embedding=false"
        )
    else:
        yield Trait(
            "kept_first", "an embedding that is kept at position 0", "zero_first_embedding=true"
        )


_BLOCK = (_attention_traits, _window_traits, _tap_traits, _block_traits)
_FINDERS = {
    "eagle3": (_attention_traits, _window_traits, _tap_traits, _eagle3_traits),
    "eagle": (_attention_traits, _window_traits, _eagle_traits),
    "medusa": (_medusa_traits,),
    "mtp": (_window_traits, _mtp_traits),
    "dflash": _BLOCK,
    "dspark": (*_BLOCK, _dspark_traits),
    "dflash2": (*_BLOCK, _dflash2_traits),
}


def traits(config: HeadConfig, target: Target) -> list[Trait]:
    finders = (_table_traits, *_FINDERS[config.kind])
    return [trait for find in finders for trait in find(config, target)]
