"""What a head records about itself and its target."""

from dataclasses import dataclass, field
from typing import Any

import torch

from drafthead.targets.models.rotary import frequencies, rope_settings
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError
from drafthead.utils.schema import bounded


@dataclass(frozen=True)
class TargetRecord:
    """The name and the shape of the model that a head was trained for."""

    name: str
    hidden_size: int = bounded()
    num_layers: int = bounded()
    vocab_size: int = bounded()
    signature: tuple[float, ...] = ()  # a few weights, to tell models of one shape apart

    @classmethod
    def of(cls, target: Target) -> "TargetRecord":
        signature = tuple(float(f"{value:.4g}") for value in target.sample_weights().values)
        return cls(target.name, target.hidden_size, target.num_layers, target.vocab_size, signature)

    def same_weights(self, other: "TargetRecord", error: float = 0) -> bool:
        """Compares the signatures, up to half precision and the `error` of quantized weights.

        One from a target without its layers is shorter, and holds only the lm_head's weights.
        """
        count = min(len(self.signature), len(other.signature))
        mine = torch.tensor(self.signature[:count])
        theirs = torch.tensor(other.signature[:count])
        return count > 0 and torch.allclose(mine, theirs, rtol=0.01, atol=1e-6 + error)

    def is_of(self, target: Target) -> bool:
        """Tells whether a target has these weights, perhaps quantized."""
        return self.same_weights(self.of(target), target.sample_weights().error)


@dataclass(frozen=True)
class LayerShape:
    """The sizes of a head's Llama-style layers, which engines load for any family of target."""

    num_heads: int = bounded()
    num_kv_heads: int = bounded()
    head_dim: int = bounded()
    intermediate_size: int = bounded()
    max_positions: int = bounded()
    norm_epsilon: float = 1e-6
    rope_parameters: dict[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False  # as in Qwen2
    qk_norm: bool = False  # as in Qwen3
    output_bias: bool = False  # in the attention's last projection

    def rope(self) -> tuple[torch.Tensor, float]:
        """Returns the frequencies of RoPE, which may cover only a part of a head, and its scale."""
        parameters = dict(self.rope_parameters)
        width = int(self.head_dim * parameters.pop("partial_rotary_factor", 1))
        return frequencies(width, self.max_positions, parameters)

    @classmethod
    def like(cls, target: Target) -> "LayerShape":
        def read(name: str, default: Any) -> Any:
            try:
                value = getattr(target.config, name, None)
            except RuntimeError:  # it differs from layer to layer
                return default
            return value if value and isinstance(value, int | float) else default

        heads = read("num_attention_heads", max(1, target.hidden_size // 64))
        kv_heads = read("num_key_value_heads", heads)
        theta = max(
            (settings.get("rope_theta", 0) for settings in rope_settings(target.config)), default=0
        )
        return cls(
            num_heads=heads,
            num_kv_heads=kv_heads if heads % kv_heads == 0 else heads,
            head_dim=(read("head_dim", target.hidden_size // heads) + 1) // 2 * 2,
            intermediate_size=read("intermediate_size", 3 * target.hidden_size),
            max_positions=target.context,
            norm_epsilon=read("rms_norm_eps", 1e-6),
            rope_parameters={"rope_type": "default", "rope_theta": float(theta or 10000)},
        )


@dataclass(frozen=True)
class HeadConfig:
    kind: str
    target: TargetRecord
    layer: LayerShape
    # Tap i enters layer i. Of n layers, tap n has passed the final norm, and tap n + 1 is the same
    # before it.
    taps: tuple[int, ...]
    draft_vocab_size: int = bounded()
    options: dict[str, Any] = field(default_factory=dict)  # the fields of the kind's `Options`
    # transformers' config of a layer in the target's own style.
    block: dict[str, Any] = field(default_factory=dict)
    # What an imported head may bring in place of the target's:
    own_outputs: int = bounded(0, low=0)  # output matrices: one, or for medusa one for each offset
    own_embedding: int = bounded(0, low=0)  # the width of an embedding, and so of the head
    # The width of a head that comes from another target, and projects this one's tables to it.
    projected_width: int = bounded(0, low=0)


def spread_taps(num_layers: int) -> tuple[int, ...]:
    """Returns the taps of an early, a middle and a late hidden state."""
    usual = (2, num_layers // 2, num_layers - 3)
    if usual[0] < usual[1] < usual[2]:
        return usual
    # Serving engines cannot tap the embedding or the final state, so those are the last resort.
    return (
        (1, num_layers // 2, num_layers - 1)
        if num_layers > 3
        else tuple(range(num_layers + 1))[-3:]
    )


def require_final_tap(config: HeadConfig) -> None:
    if config.taps != (config.target.num_layers,):
        raise DraftheadError(
            f"{config.kind} reads only the final state, so taps must be [{config.target.num_layers}]."
        )
