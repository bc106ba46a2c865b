"""Moves tensors to a device."""

import torch
from torch import Tensor


def send(x: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to a device, without waiting for the work that is queued on a GPU."""
    return x.to(device, non_blocking=device.type == "cuda")
