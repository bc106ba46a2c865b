"""Reads the MTP module that a Qwen3.5 file may hold as one more block."""

from torch import Tensor

from drafthead.targets.loading.gguf.header import read_parts
from drafthead.targets.loading.gguf.tensors import TensorReader
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.matrices import ALL_ROWS, StoredMatrix
from drafthead.utils.errors import DraftheadError


def read_module(target: MappedTarget) -> dict[str, Tensor]:
    """Returns its tensors in float32, under the names of `heads.mtp`."""
    target.files.check()
    spec = target.spec
    hidden = spec.hidden_size
    block = len(spec.layers)
    reader = TensorReader(read_parts(target.files.paths), spec)
    nextn = f"blk.{block}.nextn"
    if f"{nextn}.eh_proj.weight" not in reader.unused or not spec.attentions:
        raise DraftheadError("the file has none")
    own_norm = f"{nextn}.shared_head_norm.weight"
    norm = reader.floats(own_norm if own_norm in reader.unused else "output_norm.weight", hidden)
    tensors = {
        "enorm.weight": reader.floats(f"{nextn}.enorm.weight", hidden),
        "hnorm.weight": reader.floats(f"{nextn}.hnorm.weight", hidden),
        "eh_proj.weight": reader.floats(f"{nextn}.eh_proj.weight", hidden, 2 * hidden),
        "block.model.norm.weight": norm - spec.norm_offset,
    }
    # Its layer has the shapes of the target's last with attention.
    index = max(spec.attentions)
    experts = spec.layers[index].experts
    prefix = f"model.layers.{index}."
    for name, shape in target.shapes.items():
        if name.startswith(prefix):
            weight = reader.read(name, shape, block)
            weight = weight.original(ALL_ROWS) if isinstance(weight, StoredMatrix) else weight
            name = f"block.model.layers.0.{name.removeprefix(prefix)}"
            if experts and ".experts." in name:
                name = name.removesuffix(".weight")
                weight = weight.unflatten(0, (experts.num_experts, -1))
            tensors[name] = weight
    return tensors
