"""A frozen target spread over the processes of one machine, with torch's `fully_shard`.

A pass gathers one layer at a time from all of them, so they must all make the same number of
passes. `lockstep` sees to that: whoever runs out of work makes idle passes until the others have
too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from drafthead.targets.hf_target import HFTarget
from drafthead.targets.target import Target


def sharded_layers(target: Target) -> list[nn.Module]:
    """Heads read the embedding, the output rows and, to recognise their target, the last layer.

    Those stay whole.
    """
    return target.layers[:-1]


def _gathered(kind: type[nn.Module]) -> type[nn.Module]:
    """Makes a subclass, since a layer of a plain type would be copied whole by a fast path."""
    return type(f"Gathered{kind.__name__}", (kind,), {})


class ShardedTarget(HFTarget):
    def __init__(
        self, whole: Target, device: torch.device, processes: int, patience: timedelta
    ) -> None:
        """Takes over `whole`, on the CPU, and shares it among each run of `processes` ranks."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        vars(self)["fingerprint"] = whole.fingerprint
        self.group = dist.new_subgroups(processes, timeout=patience)[0]
        mesh = DeviceMesh.from_group(self.group, device.type)
        for layer in sharded_layers(whole):
            for module in layer.modules():
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                    module.__class__ = _gathered(type(module))
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        # A root that holds no weights of its own: it lets the layers share their streams and
        # buffers.
        fully_shard(whole.decoder, mesh=mesh, ignored_params={*whole.decoder.parameters()})
        super().__init__(whole.model.to(device), whole.tokenizer, whole.name)
        self.revision = whole.revision
        self.stored_at = whole.stored_at
        self._idle = False
        self.model.register_forward_pre_hook(self._announce)

    def _anyone_busy(self) -> bool:
        busy = torch.tensor([float(not self._idle)], device=self.device)
        dist.all_reduce(busy, group=self.group)
        return bool(busy)

    def _announce(self, *_: Any) -> None:
        if not self._idle:
            self._anyone_busy()

    @torch.inference_mode()
    def run_dummy_forwards(self) -> None:
        self._idle = True
        while self._anyone_busy():
            self.model(
                input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=False
            )
        self._idle = False


@contextmanager
def lockstep(target: Target) -> Iterator[None]:
    """Keeps a sharded target's processes in step. Every one of them must enter the block.

    Within it, each may run the target as often as it likes.
    """
    yield
    if isinstance(target, ShardedTarget):
        target.run_dummy_forwards()


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in model.parameters())


def held_bytes(model: nn.Module) -> int:
    """Returns the size of the weights that this process holds."""
    local = [
        weight.to_local() if hasattr(weight, "to_local") else weight
        for weight in model.parameters()
    ]
    return sum(weight.numel() * weight.element_size() for weight in local)


def too_large(target: Target) -> bool:
    """Returns whether the whole target would leave a GPU less than half its memory to train in."""
    if target.device.type != "cuda" or not torch.cuda.is_available():
        return False
    return bool(
        weight_bytes(target.model)
        > torch.cuda.get_device_properties(target.device).total_memory / 2
    )
