"""One decoder layer of the target's own family, whose attention is handed to the caller."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModel

from drafthead.targets.kernels.attention import attend
from drafthead.targets.models.rotary import length_threshold, rope_settings
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

Mixer = Callable[[Tensor, Tensor, Tensor], Tensor]
_HANDED_OVER = "drafthead_block"
_mixer: ContextVar[Mixer] = ContextVar("mixer")
_ONE_LAYER = {
    "num_hidden_layers": 1,
    "vocab_size": 2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def _interface(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> Any:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise DraftheadError("its attention is not a plain softmax.")
    scale = (options.get("scaling") or query.shape[-1] ** -0.5) * query.shape[-1] ** 0.5
    return _mixer.get()(query * scale, key, value), None


AttentionInterface.register(_HANDED_OVER, _interface)


class _Captured(Exception):
    """Leaves a layer's forward once its keys and values are known."""


class FamilyBlock(nn.Module):
    """A one-layer model without its embedding: rotary positions, the layer, and the final norm."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        try:
            built = AutoConfig.for_model(**json.loads(json.dumps(config | _ONE_LAYER)))
            self.model = AutoModel.from_config(built, dtype=torch.float32, trust_remote_code=False)
        except Exception as error:  # configs are checked by several libraries
            raise DraftheadError(
                f"cannot build its {config.get('model_type')} layer: {first_line(error)}"
            ) from error
        self.model.config._attn_implementation = _HANDED_OVER
        self.model.set_input_embeddings(None)
        self.model.eval()  # no dropout, so that training computes what drafting does

    def run(self, x: Tensor, positions: Tensor, mixer: Mixer) -> Tensor:
        token = _mixer.set(mixer)
        try:
            unused_mask = x.new_zeros(1, 1, 1, 1)
            output = self.model(
                inputs_embeds=x, position_ids=positions, attention_mask=unused_mask, use_cache=False
            )
        finally:
            _mixer.reset(token)
        state: Tensor = output.last_hidden_state
        return state

    def keys_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Computes only keys and values, for slots that need not pay for the rest of the layer."""

        def capture(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            raise _Captured(keys, values)

        try:
            self.run(x, positions, capture)
        except _Captured as captured:
            return captured.args[0], captured.args[1]
        raise DraftheadError("its attention cannot be replaced.")


def family_config(target: Target) -> dict[str, Any] | None:
    """Returns the config of a block like the target's last full-attention layer, if that serves."""
    kinds = getattr(target.config, "layer_types", None)
    if (
        not rope_settings(target.config)
        or length_threshold(target.config)
        or "full_attention" not in (kinds or ["full_attention"])
    ):
        return None
    values = json.loads(target.config.to_json_string(use_diff=False))
    for key in (
        "_name_or_path",
        "architectures",
        "auto_map",
        "dtype",
        "quantization_config",
        "id2label",
        "label2id",
    ):
        values.pop(key, None)
    last = max(i for i in range(target.num_layers) if not kinds or kinds[i] == "full_attention")
    values = {
        k: [v[last]] if isinstance(v, list) and "layer" in k and len(v) == target.num_layers else v
        for k, v in values.items()
    }
    if "first_k_dense_replace" in values:
        values["first_k_dense_replace"] = max(values["first_k_dense_replace"] - last, 0)
    return values if _serves(values, target.hidden_size) else None


@torch.no_grad()
def _serves(config: dict[str, Any], hidden: int) -> bool:
    """Returns whether the layer mixes tokens through attention alone, so that keys suffice."""
    x = torch.randn(1, 4, hidden, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(4)[None]
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    try:
        block = FamilyBlock(config)
        keys, values = block.keys_values(x, positions)
        whole = block.run(x, positions, partial(attend, mask=mask))
        alone = block.run(
            x[:, 3:],
            positions[:, 3:],
            lambda query, *_: attend(query, keys, values, mask[:, :, 3:]),
        )
    except Exception:  # an unknown family may fail in any way
        return False
    return torch.allclose(whole[:, 3:], alone, atol=1e-3)
