"""What sets a head apart from the plainest of its kind. An engine has to know each such trait to draft as we do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from drafthead._schema import build
from drafthead.heads.config import HeadConfig
from drafthead.heads.formats.families import sglang_ids, taps_from_sglang
from drafthead.heads.kinds import head_class
from drafthead.targets.target import Target


class Trait(NamedTuple):
    name: str
    description: str
    key: str = ""  # the recipe key that trains a head without it


def default_taps(num_layers: int) -> tuple[int, ...]:
    """What every engine takes for EAGLE-3 when a config is silent."""
    return 2, num_layers // 2, num_layers - 3


def options_of(config: HeadConfig) -> Any:
    """With defaults for the options that a stored head predates."""
    return build(head_class(config.kind).Options, config.options, "head.")


def _scales_embedding(target: Target) -> bool:
    if target.quantization:  # only the Llama shape is quantized, and its table may not hold floats
        return False
    ids = torch.arange(min(8, target.vocab_size), device=target.device)
    return not torch.equal(target.embed(ids), target.embedding.get_parameter("weight")[ids])


def _candidates(config: HeadConfig, target: Target) -> Iterator[tuple[object, Trait]]:
    kind, options, layer, taps = config.kind, options_of(config), config.layer, config.taps
    size, vocab_size, depth = config.draft_vocab_size, target.vocab_size, target.num_layers
    width = config.own_embedding or target.hidden_size
    reduced = size < vocab_size
    yield reduced, Trait("draft_vocab", f"a draft vocabulary of {size} tokens", f"draft_vocab_size={vocab_size}")
    yield config.own_outputs, Trait("own_output", "output rows of its own")
    yield config.own_outputs > 1 and reduced, Trait("reduced_outputs", "several reduced output matrices")
    yield config.own_embedding and width == target.hidden_size, Trait("own_embedding", "an embedding of its own")
    yield width != target.hidden_size, Trait("own_width", "another width than its target's")
    if kind in ("eagle3", "eagle", "dflash"):
        rope = layer.rope_parameters.get("rope_type", "default")
        yield rope != "default", Trait(f"rope_{rope}", f"RoPE scaling of the type {rope}")
        yield layer.qkv_bias, Trait("qkv_bias", "biases in its attention")
        yield layer.qk_norm and kind != "dflash", Trait("qk_norm", "norms on its queries and keys")
        yield layer.head_dim * layer.num_heads != width, Trait("head_dim", "attention of another width than its states")
    if kind in ("eagle", "dflash"):  # the other kinds norm the embedding, or do not read it
        yield _scales_embedding(target), Trait("scaled", "a target that scales its embedding", "kind=eagle3")
    if kind in ("eagle3", "dflash"):
        inner = f"taps within 1..{depth - 1}"
        yield taps[0] == 0 or taps[-1] == depth, Trait("outer_taps", "a tap on the embedding or the final state", inner)
    if kind == "eagle3":
        usual = f"taps={list(default_taps(depth))}".replace(" ", "") if depth > 6 else ""
        yield taps != default_taps(depth), Trait("taps", f"the taps {list(taps)}", usual)
        misread = taps[0] > 0 and taps_from_sglang(sglang_ids(taps, target), target) != taps
        yield misread, Trait("first_tap", "a first tap of 1, on a target like DeepSeek", usual)
        yield len(taps) != 3, Trait("tap_count" if len(taps) > 1 else "one_tap", "other than three taps", usual)
        yield options.tap_norm == "joined", Trait("joined_norm", "a norm on the joined taps", "tap_norm=none")
        yield options.tap_norm == "each", Trait("tap_norms", "a norm for each tap", "tap_norm=none")
        yield options.norm_output, Trait("norm_output", "a normed state for its next step", "norm_output=false")
        yield options.norm_before_residual, Trait("normed_residual", "a normed residual", "norm_before_residual=false")
    if kind in ("eagle3", "medusa"):
        yield options.num_layers > 1, Trait("layers", f"{options.num_layers} layers", "num_layers=1")
    if kind == "medusa":
        yield options.num_heads > 5, Trait("many_heads", "more than five offsets", "num_heads=5")
    if kind == "eagle":
        yield options.fc_bias, Trait("fc_bias", "a bias in fc", "fc_bias=false")
    if kind == "dflash":
        yield options.previous_token_rank, Trait("dspark", "a bias from the previous token", "previous_token_rank=0")
    if kind == "mtp":
        yield options.modules > 1, Trait("modules", "a module for each depth", "modules=1")
        zeroed = Trait("zeroed_first", "a zeroed embedding at position 0", "zero_first_embedding=false")
        kept = Trait("kept_first", "an embedding that is kept at position 0", "zero_first_embedding=true")
        yield True, zeroed if options.zero_first_embedding else kept


def traits(config: HeadConfig, target: Target) -> list[Trait]:
    return [trait for present, trait in _candidates(config, target) if present]
