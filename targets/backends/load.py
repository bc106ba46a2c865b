"""Loads a target together with its back end, quickly if an earlier start has done the same."""

from typing import Any

import torch

from drafthead.targets.backends.base import Backend
from drafthead.targets.backends.cpp import CppBackend
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.remembered import recall, remember
from drafthead.targets.target import Target
from drafthead.utils.device import resolve_device, resolve_dtype


def load_backend(
    source: Any,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Backend:
    """Takes the arguments of `open_target`."""

    def open_slowly() -> Target:
        # This imports transformers' modelling code, and asks the hub for the newest revision.
        from drafthead.targets.loading.auto import open_target

        return open_target(source, dtype, device, tokenizer, trust_remote_code, quantize)

    is_named = not isinstance(source, torch.nn.Module) and tokenizer is None
    if is_named and not trust_remote_code:
        place = resolve_device("cpu" if quantize and device is None else device)
        if place.type == "cpu" and resolve_dtype(dtype, place) == torch.float32:
            if target := recall(source, quantize, lambda: open_slowly().model):
                return CppBackend(target)
            backend = choose_backend(open_slowly())
            if isinstance(backend, CppBackend) and isinstance(backend.target, MappedTarget):
                remember(source, quantize, backend.target)
            return backend
    return choose_backend(open_slowly())
