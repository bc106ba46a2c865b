"""The MTP weights that some checkpoints carry beside the model's own."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from safetensors import safe_open
from torch import Tensor

from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, first_line

_PLACES = {"mtp_block.": "block.model.layers.0.", "post_norm.": "block.model.norm."}
COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


class _Declared(SimpleNamespace):
    """A model whose config declares MTP layers in the way that transformers' loader expects."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _holds_mtp(path: Path) -> bool:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return any("mtp" in name.split(".") for name in file.keys())  # noqa: SIM118
    from drafthead.targets.loading.gguf.header import read_header

    return any(".nextn." in name for name in read_header(path).tensors)


def has_mtp(target: Target) -> bool:
    """Tells whether a checkpoint seems to carry an MTP module, without loading its model."""
    if not isinstance(target, MappedTarget):
        return any(getattr(target.config, key, None) for key in COUNT_KEYS)
    # Of the kernel's families only Qwen3.5 has one, and its config says so even where it was cut.
    is_qwen3_5 = any(layer.delta_net for layer in target.spec.layers)
    return is_qwen3_5 and any(map(_holds_mtp, target.files.paths))


def looks_for_mtp(target: Target, prefix: str) -> bool:
    """Returns whether transformers would find a module under `prefix`.

    It goes by the tensors that the model itself skips.
    """
    return any(
        re.search(pattern, prefix)
        for pattern in target.model._keys_to_ignore_on_load_unexpected or ()
    )


def _absent(target: Target, error: Exception) -> DraftheadError:
    cause = first_line(error).replace(_Declared.__name__, "the model")
    return DraftheadError(
        f"found no MTP weights that can be read in {target.name} ({cause[:200]}).\n"
        "Train a head instead: drafthead train head.kind=mtp --target ..."
    )


def read_mtp(target: Target) -> list[dict[str, Tensor]]:
    """Reads each module's tensors, under the names of `heads.mtp`."""
    if isinstance(target, MappedTarget) and target.is_from_gguf:
        from drafthead.targets.loading.gguf.mtp import read_module

        try:
            return [read_module(target)]
        except DraftheadError as error:
            raise _absent(target, error) from error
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
        raise _absent(target, error) from error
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
