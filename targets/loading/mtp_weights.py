"""The MTP weights that some checkpoints carry beside the model's own."""

import copy
import re
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

_PLACES = {"mtp_block.": "block.model.layers.0.", "post_norm.": "block.model.norm."}


class _Declared(SimpleNamespace):
    """A model whose config declares MTP layers in the way that transformers' loader expects."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def looks_for_mtp(target: Target, prefix: str) -> bool:
    """Returns whether transformers would find a module under `prefix`.

    It goes by the tensors that the model itself skips.
    """
    return any(
        re.search(pattern, prefix)
        for pattern in target.model._keys_to_ignore_on_load_unexpected or ()
    )


def read_mtp(target: Target) -> list[dict[str, Tensor]]:
    """Reads each module's tensors, under the names of `heads.mtp`, through transformers."""
    config = copy.deepcopy(target.model.config)
    text = config.get_text_config(decoder=True)
    count = (
        getattr(text, "num_mtp_layers", None) or getattr(text, "mtp_num_hidden_layers", None) or 1
    )
    text.num_mtp_layers = count
    if getattr(text, "layer_types", None) and not getattr(text, "mtp_layer_types", None):
        text.mtp_layer_types = ["full_attention"] * count
    try:
        from transformers.modeling_layers import MtpModel

        loaded = MtpModel.from_pretrained(_Declared(wrapped=target.model, config=config))
    except Exception as error:  # absent weights show in many ways
        raise DraftheadError(
            f"found no MTP weights that transformers can read in {target.name} ({first_line(error)[:200]}).\n"
            "Train a head instead: drafthead train head.kind=mtp --target ..."
        ) from error
    modules = []
    for layer in loaded.layers:
        tensors = {name: value.float().cpu() for name, value in layer.state_dict().items()}
        # Some families store a norm's weight less one.
        offset = 1 - float(type(layer.enorm)(1).weight.detach())
        tensors |= {name: tensors[name] + offset for name in ("enorm.weight", "hnorm.weight")}
        if getattr(text, "mtp_hidden_states_first", False):
            tensors["eh_proj.weight"] = tensors["eh_proj.weight"].roll(target.hidden_size, 1)
        for old, new in _PLACES.items():
            tensors = {
                new + name.removeprefix(old) if name.startswith(old) else name: x
                for name, x in tensors.items()
            }
        modules.append(tensors)
    return modules
