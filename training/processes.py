"""Small helpers for code that runs in one process or in several."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list
from tqdm import tqdm

from drafthead.utils.console import note
from drafthead.utils.errors import DraftheadError

T = TypeVar("T")
# For the slowest process to read the rows, or to write a round of examples.
PATIENCE = timedelta(hours=2)


def take_fsdp_request() -> bool:
    """Tells whether the launcher asks for FSDP, and hides that from Accelerate and transformers.

    They would shard the model that trains. Here that is the small one, and the frozen target is
    what needs sharding.
    """
    return os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"


def start(cpu: bool, wandb: bool) -> Accelerator:
    for name in "DeepSpeed", "Megatron_LM":
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise DraftheadError(
                f"the launcher's config turns on {name}, which is not supported: a head trains under DDP. "
                "Use a MULTI_GPU config, or an FSDP one to shard the target; see docs/training.md."
            )
    # A batch need not reach every expert.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, gradient_as_bucket_view=True)
    handlers = [InitProcessGroupKwargs(timeout=PATIENCE), ddp]
    # Precision and accumulation are the recipe's to say, so that a launcher's config cannot change
    # a run's result.
    return Accelerator(
        cpu=cpu, mixed_precision="no", log_with="wandb" if wandb else None, kwargs_handlers=handlers
    )


def keep_freed_memory(chunked: bool) -> None:
    """Has glibc keep freed memory, so that each step need not fault its pages in anew.

    Chunks of a loss must go back, though: small tensors would split each freed one, and the heap
    grow with every chunk.

    oneDNN's cached kernels split it too: by default it keeps a thousand, each for a shape that one
    batch had. It reads these limits at its first product in bfloat16.
    """
    for limit in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(limit, "64")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << (24 if chunked else 30))


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def say(text: str) -> None:
    """Prints a remark, from the first process only."""
    if os.environ.get("RANK", "0") == "0":
        note(text)


def on_main(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Runs the work in the first process, and gives all processes its result or its error."""
    if accelerator.num_processes == 1:
        return work()
    outcome: list[Any] = [None, None]
    if accelerator.is_main_process:
        try:
            outcome[0] = work()
        except (DraftheadError, OSError) as error:
            outcome[1] = str(error)
    result: T
    result, failure = broadcast_object_list(outcome)
    if failure:
        raise DraftheadError(failure)
    return result


def agree(accelerator: Accelerator, *values: float) -> list[float]:
    """Returns the largest of each value over all processes, so that all make one decision."""
    if accelerator.num_processes == 1:
        return [float(value) for value in values]
    mine = torch.tensor([values], dtype=torch.float32, device=accelerator.device)
    return list(accelerator.gather(mine).amax(0).tolist())


def progress_bar(
    title: str, accelerator: Accelerator, initial: float = 0, hidden: bool = False
) -> "tqdm[Any]":
    """Returns a bar that goes from 0 to 1. In a log file it writes a line now and then."""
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
