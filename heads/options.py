"""The `head.*` keys of each built-in kind, kept apart from torch so that they check at once."""

from dataclasses import dataclass
from typing import Literal

from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class WindowOptions:
    """Sliding-window attention in a head, which changes its masks and none of its weights."""

    # A query at position i sees the keys at j with i - j < sliding_window, as in transformers.
    sliding_window: int | None = bounded(None, low=2)
    full_attention_layers: tuple[int, ...] | None = None  # those that keep the whole context

    def window(self, layer: int) -> int | None:
        return None if layer in (self.full_attention_layers or ()) else self.sliding_window

    def check_layers(self, num_layers: int) -> None:
        exempt = list(self.full_attention_layers or ())
        if exempt and not self.sliding_window:
            raise DraftheadError("head.full_attention_layers needs a head.sliding_window.")
        if any(layer not in range(num_layers) for layer in exempt):
            raise DraftheadError(
                f"head.full_attention_layers must lie within 0..{num_layers - 1}, not {exempt}."
            )


@dataclass(frozen=True)
class Eagle3Options(WindowOptions):
    num_layers: int = bounded(1)
    # EAGLE-3.1 is "each" with `norm_output`. llama.cpp loads neither, nor more than one layer.
    tap_norm: Literal["joined", "each", "none"] = "joined"
    norm_output: bool = False
    norm_before_residual: bool = False


@dataclass(frozen=True)
class EagleOptions(WindowOptions):
    fc_bias: bool = False  # the original has one, which vLLM drops


@dataclass(frozen=True)
class MedusaOptions:
    num_heads: int = bounded(3, high=32)
    num_layers: int = bounded(1)


@dataclass(frozen=True)
class MtpOptions(WindowOptions):
    modules: int = bounded(1, high=8)  # 1 is shared by all depths; more give each depth its own
    zero_first_embedding: bool | None = None  # at position 0, as vLLM does for some families


@dataclass(frozen=True)
class BlockOptions(WindowOptions):
    num_layers: int = bounded(2)
    block_size: int | None = bounded(None, low=2, high=33)  # with the root
    mask_token_id: int | None = bounded(None, low=0)
    # The layers in which a slot of the block does not see the slots after it.
    causal_layers: Literal["none", "sliding", "all"] = "none"
    # Multiplies the stored rows of the embedding. None takes what the target's module makes of
    # them.
    embedding_scale: float | None = bounded(None, low=1e-6)
    logit_scale: float = bounded(1.0, low=1e-6)
    logit_softcap: float | None = bounded(None, low=1e-6)

    def is_causal(self, layer: int) -> bool:
        if self.causal_layers == "sliding":
            return self.window(layer) is not None
        return self.causal_layers == "all"


@dataclass(frozen=True)
class DFlashOptions(BlockOptions):
    # DSpark's bias from the previous token, with a table over the draft vocabulary alone.
    previous_token_rank: int = bounded(0, low=0)


@dataclass(frozen=True)
class DSparkOptions(BlockOptions):
    markov_rank: int = bounded(256, low=0)
    sample_from_anchor: bool = True  # whether the root's slot drafts a token too
    # What the confidence reads: the slot's state, and perhaps the previous token's Markov row.
    confidence: Literal["none", "state", "markov"] = "markov"


@dataclass(frozen=True)
class DFlash2Options(BlockOptions):
    conv_kernel_size: int = bounded(2, high=33)
    conv_group_size: int = bounded(16)
    selector_rank: int = bounded(256)
    selector_top_k: int = bounded(16)
