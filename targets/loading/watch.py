"""Notices when a model that the caller still holds, or a file that is mapped, is changed."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from drafthead.utils.errors import DraftheadError

_SAMPLES = 61  # of each weight
_ADAPTER_SWITCHES = (
    "_active_adapter",
    "_disable_adapters",
    "merged_adapters",
    "scaling",
)  # of peft's layers


class ModelWatch:
    """Compares a model with what it was.

    torch counts a tensor's changes in place, but not those made through `.data`. Samples show those.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._adapters = [module for module in self._modules if "_active_adapter" in vars(module)]
        # Offloaded and quantized weights are replaced by their own forward, so they cannot be
        # watched.
        self._slots = [
            (module, name)
            for module in self._modules
            for name, weight in module.named_parameters(recurse=False)
            if type(weight) is nn.Parameter and not weight.is_meta
        ]
        views: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        for weight in self._weights():
            if weight is not None and weight.is_contiguous():
                step = max(1, weight.numel() // _SAMPLES)
                views[weight.device, weight.dtype].append(weight.detach().view(-1)[::step])
        self._views = list(views.values())
        self._state_before = self._state()
        self._samples_before = self._samples()

    def _weights(self) -> list[nn.Parameter | None]:
        return [module._parameters.get(name) for module, name in self._slots]

    def _state(self) -> list[object]:
        children = [child for module in self._modules for child in module._modules.values()]
        switches = [
            repr(vars(module).get(name)) for module in self._adapters for name in _ADAPTER_SWITCHES
        ]
        return [children, switches, [_version(weight) for weight in self._weights()]]

    def _samples(self) -> list[Tensor]:
        """Returns them as bytes, in which a NaN equals itself."""
        return [torch.cat(views).view(torch.uint8) for views in self._views]

    def changed(self) -> bool:
        if self._state() != self._state_before:
            return True
        return not all(map(torch.equal, self._samples(), self._samples_before))


def _version(weight: Tensor | None) -> tuple[int, int] | None:
    if weight is None:
        return None
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class FileWatch:
    """Notices when a mapped file is written over. One that is renamed or deleted stays as it was."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.paths = list(paths)
        self._descriptors = [os.open(path, os.O_RDONLY) for path in self.paths]
        for descriptor in self._descriptors:
            weakref.finalize(self, os.close, descriptor)
        self._before = self._stamps()

    def _stamps(self) -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.fstat, self._descriptors)]

    def check(self) -> None:
        for path, before, now in zip(self.paths, self._before, self._stamps(), strict=True):
            if now != before:
                raise DraftheadError(f"{path} has changed since it was loaded. Load it again.")
