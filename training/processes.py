"""Small helpers for code that runs in one process or in several."""

import sys
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm


def agree(accelerator: Accelerator, *values: float) -> list[float]:
    """The largest of each value over all processes, so that clocks and signals lead all to one decision."""
    if accelerator.num_processes == 1:
        return [float(value) for value in values]
    mine = torch.tensor([values], dtype=torch.float32, device=accelerator.device)
    return list(accelerator.gather(mine).amax(0).tolist())


def progress_bar(title: str, accelerator: Accelerator, initial: float = 0, hidden: bool = False) -> "tqdm[Any]":
    """From 0 to 1. In a log file it writes a line now and then."""
    return tqdm(
        desc=title,
        total=1.0,
        initial=initial,
        disable=hidden or not accelerator.is_main_process,
        mininterval=0.5 if sys.stderr.isatty() else 30,
        maxinterval=60,
        miniters=0,
        smoothing=0,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {elapsed} gone, {remaining} left{postfix}",
    )
