"""Chooses a device and a dtype, and moves tensors there."""

import torch
from torch import Tensor

from drafthead.utils.errors import DraftheadError, first_line, suggestion

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device(
            "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
        )
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DraftheadError(f"cannot use the device {device}: {first_line(error)}") from error


def default_dtype(device: torch.device) -> torch.dtype:
    # A plan may be for a GPU that this machine does not have.
    if device.type == "cuda" and (
        not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False)
    ):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if dtype is None:
        return default_dtype(device)
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise DraftheadError(f"unknown dtype {name}. {suggestion(name, DTYPES)}")
    return DTYPES[name]


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device, without waiting for the work that is queued on a GPU."""
    return x.to(device, non_blocking=device.type == "cuda")
