"""The `head.*` keys of each built-in kind, kept apart from torch so that they check at once."""

from dataclasses import dataclass
from typing import Literal

from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import bounded

# A window of this size leaves most texts as they are, so a head can do without it.
LONG_WINDOW = 1024


@dataclass(frozen=True)
class WindowOptions:
    """Sliding-window attention in a head, which changes its masks and none of its weights."""

    sliding_window: int | None = bounded(None, low=2)
    """Lets a query see only this many positions, its own included."""
    full_attention_layers: tuple[int, ...] | None = None
    """Exempts these layers, counted from 0, from the window."""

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
    """Sets the number of layers."""
    tap_norm: Literal["joined", "each", "none"] = "joined"
    """Normalises the taps together, one by one, or not at all."""
    norm_output: bool = False
    """Passes the normed state to the next depth. With `tap_norm=each`, that is EAGLE-3.1."""
    norm_before_residual: bool = False
    """Adds attention's output to the normed state."""


@dataclass(frozen=True)
class EagleOptions(WindowOptions):
    fc_bias: bool = False
    """Gives the input projection a bias, as the original has and vLLM drops."""


@dataclass(frozen=True)
class MedusaOptions:
    num_heads: int = bounded(3, high=32)
    """Sets the number of tokens drafted."""
    num_layers: int = bounded(1)
    """Sets the residual blocks for each."""


@dataclass(frozen=True)
class MtpOptions(WindowOptions):
    modules: int = bounded(1, high=8)
    """Shares 1 module among all depths, or gives each depth its own."""
    zero_first_embedding: bool | None = None
    """Zeroes the embedding at position 0, as vLLM does for most families.

    Default: true for Llama, Mistral and Qwen2.
    """


@dataclass(frozen=True)
class BlockOptions(WindowOptions):
    num_layers: int = bounded(2)
    """Sets the number of layers."""
    block_size: int | None = bounded(None, low=2, high=33)
    """Sets a block's slots, the root's included. Default: 4 on a CPU, else 8."""
    mask_token_id: int | None = bounded(None, low=0)
    """Fills the block with this token's embedding. Default: the tokenizer's, or the last id."""
    causal_layers: Literal["none", "sliding", "all"] = "none"
    """Says in which layers a slot does not see the later ones."""
    embedding_scale: float | None = bounded(None, low=1e-6)
    """Multiplies the embedding's stored rows, in place of the target's own scaling."""
    logit_scale: float = bounded(1.0, low=1e-6)
    """Multiplies the logits."""
    logit_softcap: float | None = bounded(None, low=1e-6)
    """Soft-caps the logits."""

    def is_causal(self, layer: int) -> bool:
        if self.causal_layers == "sliding":
            return self.window(layer) is not None
        return self.causal_layers == "all"


@dataclass(frozen=True)
class DFlashOptions(BlockOptions):
    previous_token_rank: int = bounded(0, low=0)
    """Adds DSpark's bias of this rank, with a table over the draft vocabulary alone."""


@dataclass(frozen=True)
class DSparkOptions(BlockOptions):
    markov_rank: int = bounded(256, low=0)
    """Sets the rank of the bias from the previous token."""
    sample_from_anchor: bool = True
    """Lets the root's slot draft a token too."""
    confidence: Literal["none", "state", "markov"] = "markov"
    """Predicts each draft's acceptance from its state, or also from the previous token.

    Only other engines read it.
    """


@dataclass(frozen=True)
class DFlash2Options(BlockOptions):
    conv_kernel_size: int = bounded(2, high=33)
    """Sets how many slots a convolution spans."""
    conv_group_size: int = bounded(16)
    """Sets how many channels share a dynamic kernel."""
    selector_rank: int = bounded(256)
    """Sets the rank of the selector."""
    selector_top_k: int = bounded(16)
    """Sets how many of a slot's best tokens it rescores."""
